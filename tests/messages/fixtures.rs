//! What the modules here share.

use libfabric::*;
use std::{
    any::Any,
    cell::Cell,
    net::{TcpListener, TcpStream, UdpSocket},
    rc::Rc,
    sync::OnceLock,
    time::Instant,
};
use support::*;

/// Longer than any provider sends without its receiver's help.
pub const LARGE: usize = 16 << 20;

/// [`tested`] and, unless those were chosen, the providers that are layered over another.
pub fn reliable() -> Vec<String> {
    let layered = ["tcp;ofi_rxm", "udp;ofi_rxd"].map(str::to_owned);
    let is_chosen = std::env::var_os("TEST_PROVIDERS").is_some();
    tested()
        .into_iter()
        .chain(
            layered
                .into_iter()
                .filter(|name| !is_chosen && !stands_for_tcp(name)),
        )
        .collect()
}

/// On old versions, asking for tcp gives the layered provider.
fn stands_for_tcp(name: &str) -> bool {
    static TCP: OnceLock<Info> = OnceLock::new();
    TCP.get_or_init(|| info("tcp", Caps::MSG)).provider() == name
}

/// Those of [`reliable`] that move data only while they are polled.
pub fn polled() -> Vec<String> {
    let all = ["tcp", "shm", "tcp;ofi_rxm", "udp;ofi_rxd"];
    all.into_iter()
        .filter(|name| !stands_for_tcp(name))
        .map(str::to_owned)
        .collect()
}

/// [`polled`] and sockets: for what hardware does differently, such as sharing an address vector.
pub fn software() -> Vec<String> {
    [polled(), vec!["sockets".into()]].concat()
}

/// An acquainted pair in two domains, so that a wait at one end does not move the other.
pub fn apart(info: &Info) -> Result<Pair> {
    let open = || Endpoint::open(&Domain::open(info)?);
    let pair = Pair::of(open()?, open()?)?;
    let _polling = pair.b.domain().progress_thread()?;
    assert_delivers(&pair.a, pair.to_b, &pair.b);
    Ok(pair)
}

/// Runs `test` on each of [`reliable`].
#[track_caller]
pub fn everywhere(caps: Caps, test: impl Fn(&Info) -> TestResult) {
    on(&reliable(), caps, test);
}

pub fn udp() -> Result<Info> {
    Hints::dgram()
        .provider("udp")
        .caps(Caps::MSG | Caps::SOURCE)
        .loopback()
        .first()
}

/// Defines tests whose bodies run on each of [`tested`] in `Shared` mode, and on each of
/// [`reliable`] in `Local` mode.
macro_rules! in_both_modes {
    ($(#[caps($caps:expr)] fn $name:ident<$mode:ident>($info:ident: &Info) -> TestResult $body:block)*) => {$(
        #[test]
        fn $name() {
            fn run<$mode: Threading>($info: &Info) -> TestResult $body
            support::each($caps, run::<Shared>);
            $crate::fixtures::everywhere($caps, run::<Local>);
        }
    )*};
}
pub(crate) use in_both_modes;

/// Asserts that an untagged message gets through.
#[track_caller]
pub fn assert_delivers<M: Threading>(from: &Endpoint<M>, peer: Peer, to: &Endpoint<M>) {
    let incoming = to.recv(vec![0u8; 16]).post().unwrap();
    from.send(peer, b"still works")
        .post()
        .unwrap()
        .wait_timeout(LONG)
        .unwrap();
    assert_eq!(
        incoming.wait_timeout(LONG).unwrap().message(),
        b"still works"
    );
}

/// A pair that has made first contact, before which a provider may refuse to send.
pub fn acquainted<M: Threading>(info: &Info) -> Result<Pair<M>> {
    let pair = Pair::open_as::<M>(info)?;
    assert_delivers(&pair.a, pair.to_b, &pair.b);
    Ok(pair)
}

#[track_caller]
pub fn poll_until<M: Threading>(domain: &Domain<M>, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < LONG, "it did not happen");
        domain.progress().unwrap();
        std::thread::yield_now();
    }
}

/// Asserts that the operation failed so, and gives the buffer, which must have come back.
#[track_caller]
pub fn returned<T, B>(result: Result<T, Failed<B>>, kind: ErrorKind, part: &str) -> B {
    let (error, buffer) = result.err().expect("it should have failed").into_parts();
    assert_fails(Err::<(), _>(error), kind, part);
    buffer.expect("the buffer comes back")
}

/// An address that never answers: a port that is held and not listened on, or else an endpoint that
/// is never polled.
pub struct Nobody {
    pub address: Address,
    _held: Box<dyn Any>,
}

impl Nobody {
    pub fn on(info: &Info) -> Result<Self, Box<dyn std::error::Error>> {
        if !info.address_format().to_string().contains("SOCKADDR") {
            let idle = Endpoint::open(&Domain::open(info)?)?;
            return Ok(Self {
                address: idle.address()?,
                _held: Box::new(idle),
            });
        }
        let hold = || {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let stream = TcpStream::connect(listener.local_addr()?)?;
            let silent = UdpSocket::bind(stream.local_addr()?)?;
            std::io::Result::Ok(Self {
                address: silent.local_addr()?.into(),
                _held: Box::new((listener, stream, silent)),
            })
        };
        // The same number may be taken for UDP.
        Ok(hold().or_else(|_| hold()).or_else(|_| hold())?)
    }
}

/// A buffer that runs a closure when it is dropped. Use it with one thread only.
pub struct Hooked(Vec<u8>, Box<dyn FnMut()>);

impl Hooked {
    pub fn new(bytes: Vec<u8>, on_drop: impl FnMut() + 'static) -> Self {
        Self(bytes, Box::new(on_drop))
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        self.1();
    }
}

impl Buffer for Hooked {
    type Item = u8;
    type Owned = Self;

    fn into_owned(self) -> Self {
        self
    }
}

// SAFETY: the segments are a `Vec`'s, and no test lets another thread poll a domain that holds one.
unsafe impl<M: Threading> SendBuffer<M> for Hooked {
    fn segments(&self, out: &mut Segments<M>) {
        self.0.segments(out);
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl<M: Threading> RecvBuffer<M> for Hooked {
    fn segments_mut(&mut self, out: &mut Segments<M>) {
        self.0.segments_mut(out);
    }
}

/// Counts the drops of the buffers that it makes.
#[derive(Default)]
pub struct Drops(Rc<Cell<usize>>);

impl Drops {
    pub fn watch(&self, bytes: Vec<u8>) -> Hooked {
        let count = self.0.clone();
        Hooked::new(bytes, move || count.set(count.get() + 1))
    }

    pub fn count(&self) -> usize {
        self.0.get()
    }
}

/// Unwinds without a word from the panic hook.
pub fn unwind() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}

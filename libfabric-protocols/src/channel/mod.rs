//! Messages with bounded memory.

mod frame;
mod link;
mod ring;
mod state;

pub use link::Link;

use crate::invalid;
use libfabric::{
    Address, Caps, Domain, Endpoint, EndpointType, Error, ErrorKind, Order, Result, wait_until,
};
use link::LEAST_WINDOW;
use parking_lot::Mutex;
use state::{Sending, State, TICK};
use std::{
    fmt,
    future::poll_fn,
    mem, slice,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread::{self, JoinHandle},
    time::Duration,
};

/// How long dropping a channel waits for its peers to confirm that they have everything.
const FAREWELL: Duration = Duration::from_secs(1);

/// What a [`Channel`] asks of its peers.
#[derive(Debug, Clone)]
#[must_use]
pub struct ChannelOptions {
    window: usize,
    timeout: Duration,
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self {
            window: 1 << 20,
            timeout: Duration::from_secs(10),
        }
    }
}

impl ChannelOptions {
    /// The most bytes that one link's messages take while they wait to be received, counting 256
    /// more for each 4 KiB or less. The default is 1 MiB, and the least 256 KiB.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = bytes;
        self
    }

    /// How long a peer may be silent before its link fails: 10 s by default, and at least 100 ms.
    /// While a long message is under way, it gets 10 ms more for each megabyte of that.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

/// Messages of any size to and from many peers, in order on each [`Link`], with bounded memory.
///
/// A sender waits while its receiver's [window](ChannelOptions::window) is full. A message above
/// 64 KiB is not copied: its receiver reads it, and `send` returns once that is done. One above
/// half the window is read only when `recv` asks for it. A thread of the channel's own sends
/// heartbeats, accepts links and wakes tasks, on any executor.
///
/// ```
/// use libfabric::{Caps, Domain, Hints};
/// use libfabric_protocols::Channel;
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::MSG | Caps::RMA).loopback().first()?;
/// let server = Channel::open(&Domain::open(&info)?)?;
/// let client = Channel::open(&Domain::open(&info)?)?;
///
/// client.send(client.connect(server.address())?, b"ping".to_vec())?;
/// let (link, request) = server.recv(Vec::new())?;
/// assert_eq!(request?, b"ping");
/// server.send(link, b"pong".to_vec())?;
/// assert_eq!(client.recv(Vec::new())?.1?, b"pong");
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Channel {
    shared: Arc<Shared>,
    address: Address,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    domain: Domain,
}

impl Shared {
    /// Call `Domain::check_process` first: a child of `fork` has no thread of the channel, and perhaps
    /// a lock that it held.
    #[inline]
    fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = work(&mut state);
        if let Some(wakers) = state.take_wakers() {
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// Tries `step` until it gives something; `None` at the deadline.
    fn wait<R>(
        &self,
        timeout: Option<Duration>,
        mut step: impl FnMut(&mut State) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        self.domain.check_process()?;
        wait_until(slice::from_ref(&self.domain), timeout, || {
            self.with(&mut step).transpose()
        })?
        .transpose()
    }

    /// The thread. It polls for tasks, and for transfers that the program has left alone.
    fn run(&self) -> Result<()> {
        let is_needed = |state: &mut State| {
            let is_attended = mem::take(&mut state.is_attended);
            !state.wakers.is_empty() || (!is_attended && state.has_work())
        };
        loop {
            let is_idle = self.wait(None, |state| {
                let has_moved = (!state.is_attended || !state.wakers.is_empty()) && state.poll()?;
                state.pass_time()?;
                Ok(match () {
                    () if state.is_dropped => Some(None),
                    () if has_moved => Some(Some(false)),
                    () => (!is_needed(state)).then_some(Some(true)),
                })
            })?;
            match is_idle.flatten() {
                None => return Ok(()),
                Some(true) => thread::park_timeout(TICK),
                Some(false) => {}
            }
        }
    }
}

/// Takes in what has come, and tries to send.
fn send_step(state: &mut State, link: Link, sending: &mut Sending) -> Result<Option<Vec<u8>>> {
    state.is_attended = true;
    state.poll()?;
    state.try_send(link, sending).transpose()
}

impl Channel {
    /// Opens an endpoint of its own in `domain`, which needs [`Caps::MSG`] and [`Caps::RMA`].
    pub fn open(domain: &Domain) -> Result<Self> {
        Self::open_with(domain, ChannelOptions::default())
    }

    /// Like [`open`](Self::open), with another window or timeout.
    pub fn open_with(
        domain: &Domain,
        ChannelOptions { window, timeout }: ChannelOptions,
    ) -> Result<Self> {
        let info = domain.info();
        let is_ordered =
            info.endpoint_type() == EndpointType::Rdm && info.transmit_order().contains(Order::SAS);
        if !(is_ordered && info.caps().contains(Caps::MSG | Caps::RMA)) {
            let message = format!(
                "a channel needs FI_MSG, FI_RMA and reliable messages in order, which {info} lacks"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if window < LEAST_WINDOW {
            return Err(invalid(format!(
                "a window has at least {LEAST_WINDOW} bytes, not {window}"
            )));
        }
        if timeout < 10 * TICK {
            return Err(invalid(format!(
                "a timeout is at least {:?}, not {timeout:?}",
                10 * TICK
            )));
        }
        let endpoint = Endpoint::open(domain)?;
        let address = endpoint.address()?;
        let state = Mutex::new(State::new(endpoint, window, timeout)?);
        let shared = Arc::new(Shared {
            state,
            domain: domain.clone(),
        });
        let own = shared.clone();
        let run = move || {
            if let Err(error) = own.run() {
                log::error!("a channel has stopped: {error}");
            }
        };
        let thread = thread::Builder::new().name("ofi-channel".into()).spawn(run);
        let thread = thread.map_err(|error| {
            Error::new(
                ErrorKind::Exhausted,
                format!("cannot start a thread: {error}"),
            )
        })?;
        Ok(Self {
            shared,
            address,
            thread: Some(thread),
        })
    }

    /// What peers give to [`connect`](Self::connect).
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Begins a link to the channel at `address`, and does not wait for the answer. That channel
    /// accepts by itself, and its program learns of the link with the first message.
    pub fn connect(&self, address: &Address) -> Result<Link> {
        self.shared.domain.check_process()?;
        self.shared.with(|state| state.connect(address))
    }

    /// Sends `message`, and gives its buffer back. It blocks while the receiver is full.
    ///
    /// # Errors
    /// Why the link has ended, as for [`recv`](Self::recv). Earlier messages may then be lost too.
    #[inline]
    pub fn send(&self, link: Link, message: Vec<u8>) -> Result<Vec<u8>> {
        self.shared.domain.check_process()?;
        let mut sending = Sending::Unsent(message);
        self.shared
            .with(|state| state.try_send(link, &mut sending))
            .unwrap_or_else(|| {
                let sent = self
                    .shared
                    .wait(None, |state| send_step(state, link, &mut sending))?;
                Ok(sent.expect("there is no deadline"))
            })
    }

    /// Like [`send`](Self::send), for a task. If it is dropped, the message arrives whole or not at
    /// all.
    pub async fn send_async(&self, link: Link, message: Vec<u8>) -> Result<Vec<u8>> {
        let mut sending = Sending::Unsent(message);
        let mut step = |state: &mut State| match state.try_send(link, &mut sending) {
            None => send_step(state, link, &mut sending),
            sent => sent.transpose(),
        };
        poll_fn(|context| self.poll(context, &mut step)).await
    }

    /// Blocks for the next message of any link. `buffer` is used for it where that saves
    /// allocating, so pass the last one back in.
    ///
    /// After a link's last message comes, once, the reason why it has ended: `Closed`, `TimedOut`
    /// for a silent peer, `Unreachable` for one that is known to have gone, or `Unsupported` for
    /// another version.
    #[inline]
    pub fn recv(&self, mut buffer: Vec<u8>) -> Result<(Link, Result<Vec<u8>>)> {
        self.shared.domain.check_process()?;
        match self.shared.with(|state| state.try_recv(&mut buffer))? {
            Some(next) => Ok(next),
            None => self.recv_timeout(buffer, Duration::MAX),
        }
    }

    /// Like [`recv`](Self::recv), but fails with `TimedOut` at the deadline. Nothing is lost then.
    pub fn recv_timeout(
        &self,
        mut buffer: Vec<u8>,
        timeout: Duration,
    ) -> Result<(Link, Result<Vec<u8>>)> {
        let next = self
            .shared
            .wait(Some(timeout), |state| state.try_recv(&mut buffer))?;
        next.ok_or_else(|| {
            Error::new(
                ErrorKind::TimedOut,
                format!("no message came within {timeout:?}"),
            )
        })
    }

    /// Like [`recv`](Self::recv), for a task. Dropping the future loses nothing.
    pub async fn recv_async(&self, mut buffer: Vec<u8>) -> Result<(Link, Result<Vec<u8>>)> {
        poll_fn(|context| self.poll(context, |state| state.try_recv(&mut buffer))).await
    }

    /// Ends a link, after the messages whose `send` has returned.
    pub fn close(&self, link: Link) {
        if self.shared.domain.check_process().is_ok() {
            self.shared.with(|state| state.close(link));
        }
    }

    fn poll<R>(
        &self,
        context: &Context<'_>,
        step: impl FnOnce(&mut State) -> Result<Option<R>>,
    ) -> Poll<Result<R>> {
        self.shared.domain.check_process()?;
        let found = self.shared.with(|state| {
            let found = step(state).transpose();
            if found.is_none()
                && !state
                    .wakers
                    .iter()
                    .any(|waker| waker.will_wake(context.waker()))
            {
                state.wakers.push(context.waker().clone());
            }
            found
        });
        found.map_or_else(
            || {
                self.thread
                    .iter()
                    .for_each(|thread| thread.thread().unpark());
                Poll::Pending
            },
            Poll::Ready,
        )
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.shared.domain.check_process().is_err() {
            return mem::forget(thread);
        }
        self.shared
            .with(|state| state.live().into_iter().for_each(|link| state.close(link)));
        let _ = self.shared.wait(Some(FAREWELL), |state| {
            state.poll().map(|_| state.live().is_empty().then_some(()))
        });
        self.shared.with(|state| state.is_dropped = true);
        // A waker may drop the last handle on that very thread.
        if let Some(thread) = thread.filter(|own| own.thread().id() != thread::current().id()) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.address).finish()
    }
}

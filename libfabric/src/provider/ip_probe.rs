//! Probes for providers whose endpoints are IP ports. The peer's kernel answers, so its process
//! need not run.

use super::liveness::{Presence, Probe};
use crate::os::socket_address;
use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt},
};
use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::{AsRawFd, OwnedFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// Between the packets that go to a peer which is not known to be absent.
const INTERVAL: Duration = Duration::from_secs(2);
/// So that probing many peers leaves the program its descriptors.
const MOST_UNANSWERED: usize = 128;

static UNANSWERED: AtomicUsize = AtomicUsize::new(0);

/// For a provider that listens on a TCP port.
pub(super) fn tcp(address: &[u8]) -> Option<(Box<dyn Probe>, bool)> {
    TcpProbe::open(address, false)
}

/// The same, where each connection costs the peer something for good. The first that succeeds is
/// kept, and watched.
pub(super) fn tcp_with_one_connection(address: &[u8]) -> Option<(Box<dyn Probe>, bool)> {
    TcpProbe::open(address, true)
}

/// For a provider on a UDP port, which ignores the datagram `harmless`.
pub(super) fn udp(address: &[u8], harmless: &'static [u8]) -> Option<(Box<dyn Probe>, bool)> {
    let peer = socket_address::parse(address)?;
    let mut probe = UdpProbe {
        peer,
        harmless,
        pace: Pace::default(),
        question: None,
    };
    let has_lived = peer.ip().is_loopback() && probe.look() == Presence::Present;
    probe.pace = Pace::default();
    Some((Box::new(probe), has_lived))
}

/// The same, for a peer that is known to have lived.
pub(super) fn udp_at(peer: SocketAddr, harmless: &'static [u8]) -> Box<dyn Probe> {
    Box::new(UdpProbe {
        peer,
        harmless,
        pace: Pace::default(),
        question: None,
    })
}

pub(super) fn ip_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&v4| v4.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&v6| v6.into()))
}

#[derive(Default)]
struct Pace {
    last_asked: Option<Instant>,
}

impl Pace {
    fn is_due(&self) -> bool {
        self.last_asked
            .is_none_or(|last| last.elapsed() >= INTERVAL)
    }

    /// Leave to send a packet now.
    fn ask(&mut self) -> Option<Unanswered> {
        let leave = self.is_due().then(Unanswered::new)??;
        self.last_asked = Some(Instant::now());
        Some(leave)
    }

    /// A port where nobody listens can be asked at any rate.
    fn record(&mut self, presence: Presence) -> Presence {
        if presence == Presence::Absent {
            self.last_asked = None;
        }
        presence
    }
}

/// Counts towards `MOST_UNANSWERED`.
struct Unanswered(());

impl Unanswered {
    fn new() -> Option<Self> {
        let counted = Self(());
        (UNANSWERED.fetch_add(1, Relaxed) < MOST_UNANSWERED).then_some(counted)
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        UNANSWERED.fetch_sub(1, Relaxed);
    }
}

struct TcpProbe {
    peer: SocketAddr,
    keeps_connection: bool,
    pace: Pace,
    attempt: Option<(TcpStream, Unanswered)>,
    kept: Option<TcpStream>,
}

impl TcpProbe {
    fn open(address: &[u8], keeps_connection: bool) -> Option<(Box<dyn Probe>, bool)> {
        let peer = socket_address::parse(address)?;
        let probe = Self {
            peer,
            keeps_connection,
            pace: Pace::default(),
            attempt: None,
            kept: None,
        };
        let has_lived = probe.listens_here();
        Some((Box::new(probe), has_lived))
    }

    fn socket(&self) -> nix::Result<OwnedFd> {
        let family = if self.peer.is_ipv4() {
            AddressFamily::Inet
        } else {
            AddressFamily::Inet6
        };
        socket::socket(
            family,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
            None,
        )
    }

    /// With `SO_REUSEADDR`, only a listener is in a socket's way, and the socket is not in the way
    /// of a new one.
    fn listens_here(&self) -> bool {
        let bind = |socket: OwnedFd| {
            socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
            socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(self.peer))
        };
        self.socket().and_then(bind) == Err(Errno::EADDRINUSE)
    }

    fn connect(&self) -> nix::Result<TcpStream> {
        let socket = self.socket()?;
        // Closing then resets the connection, which leaves nothing behind on either host.
        socket::setsockopt(
            &socket,
            sockopt::Linger,
            &libc::linger {
                l_onoff: 1,
                l_linger: 0,
            },
        )?;
        match socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(self.peer)) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket.into()),
            Err(error) => Err(error),
        }
    }

    fn read_answer(&mut self) -> Presence {
        let Some((stream, counted)) = self.attempt.take() else {
            return Presence::Unknown;
        };
        match (stream.take_error(), stream.peer_addr()) {
            (Ok(Some(error)), _) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Presence::Absent
            }
            // A socket can be given the very port that it connects to.
            (Ok(None), Ok(peer)) if stream.local_addr().is_ok_and(|own| own == peer) => {
                Presence::Absent
            }
            (Ok(None), Ok(_)) => {
                self.kept = self.keeps_connection.then_some(stream);
                Presence::Present
            }
            (Ok(None), Err(_)) if !self.pace.is_due() => {
                self.attempt = Some((stream, counted));
                Presence::Unknown
            }
            _ => Presence::Unknown,
        }
    }
}

impl Probe for TcpProbe {
    fn look(&mut self) -> Presence {
        let is_open = |kept: &TcpStream| {
            kept.peek(&mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        self.kept = self.kept.take().filter(is_open);
        if self.kept.is_some() || self.listens_here() {
            return Presence::Present;
        }
        if self.attempt.is_none() {
            if let Some(counted) = self.pace.ask() {
                match self.connect() {
                    Ok(stream) => self.attempt = Some((stream, counted)),
                    Err(Errno::ECONNREFUSED) => return self.pace.record(Presence::Absent),
                    Err(_) => {}
                }
            }
        }
        let answer = self.read_answer();
        self.pace.record(answer)
    }

    fn rest(&mut self) {
        self.attempt = None;
    }
}

struct UdpProbe {
    peer: SocketAddr,
    harmless: &'static [u8],
    pace: Pace,
    question: Option<(UdpSocket, Unanswered)>,
}

impl UdpProbe {
    fn send(&self) -> io::Result<UdpSocket> {
        let any = if self.peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
        socket.set_nonblocking(true)?;
        socket.connect(self.peer)?;
        socket.send(self.harmless)?;
        Ok(socket)
    }
}

impl Probe for UdpProbe {
    fn look(&mut self) -> Presence {
        let is_new = self.question.is_none();
        if is_new {
            self.question = self
                .pace
                .ask()
                .and_then(|counted| Some((self.send().ok()?, counted)));
        }
        let Some((socket, _)) = &self.question else {
            return Presence::Unknown;
        };
        let answer = match socket.take_error() {
            Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused => Presence::Absent,
            // On loopback a refusal comes at once.
            _ if self.peer.ip().is_loopback() => Presence::Present,
            _ if is_new => return Presence::Unknown,
            _ => Presence::Unknown,
        };
        self.question = None;
        self.pace.record(answer)
    }

    fn rest(&mut self) {
        self.question = None;
    }
}

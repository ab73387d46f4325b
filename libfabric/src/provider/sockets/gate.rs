//! A thread that accepts connections in the provider's place, and hands it only those that a peer
//! has greeted on.
//!
//! The provider takes a connection only by `accept`. So it is left with a hidden port, to which the
//! gate connects once for each peer; the peer's socket then takes the place of the one that was
//! accepted. No byte is read or relayed.
#![allow(unsafe_code)]

use super::{
    descriptors::{Socket, epoll_sets, set_option},
    greeting::{Greeting, LONGEST, Owner},
    roster::Roster,
};
use crate::{ffi::fid::Fid, os::socket_address, sync::contain};
use libfabric_sys as sys;
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
    socket::{
        AddressFamily, SockFlag, SockType, SockaddrStorage, connect, setsockopt, socket, sockopt,
    },
};
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

/// Beyond this many connections that have not greeted, the oldest is closed.
const MOST_SILENT: usize = 512;
/// The hidden port ignores packets with a lower time to live, which is all but the gate's.
const PASS: i32 = 255;
/// How often the gate looks whether the provider has accepted, each time waiting longer: about 2 s
/// in all.
const LOOKS: u32 = 450;
const LOOK_STEP: Duration = Duration::from_micros(20);
/// The keys of events. Later ones are connections, in the order of their arrival.
const STOP: u64 = 0;
const PORT: u64 = 1;

/// Stops the thread when dropped.
struct Gate {
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

struct Keeper {
    owner: Owner,
    roster: Option<Arc<Roster>>,
    port: TcpListener,
    hidden: SocketAddr,
    events: Epoll,
    silent: BTreeMap<u64, TcpStream>,
    last_key: u64,
    /// The provider's epoll sets, once they are known.
    sets: Vec<RawFd>,
}

/// Guards the port of `fid` until that closes. Where it cannot, as without `/proc`, the provider
/// keeps the port.
///
/// # Safety
/// `fid` is an enabled connectionless endpoint of sockets, which stays open during the call.
/// `address` is its name.
pub(crate) unsafe fn guard_endpoint(fid: &Fid, address: SocketAddr, roster: Option<Arc<Roster>>) {
    // SAFETY: the caller's contract.
    log_outcome(address, unsafe {
        guard(fid, Owner::Endpoint, address, roster)
    });
}

/// As `guard_endpoint`. The port is bound here, since the provider's thread must find the hidden
/// one from its start.
///
/// # Safety
/// `fid` is a new passive endpoint of sockets that is not listening yet, and `source` is the
/// address in its `fi_info`.
pub(crate) unsafe fn guard_listener(fid: &Fid, source: &[u8]) {
    let mut name = [0_u64; 16];
    let mut len = size_of_val(&name);
    // SAFETY: the caller's contract; each length is that of its address. If binding fails,
    // `fi_listen` says so.
    unsafe {
        if sys::fi_setname(fid.raw(), source.as_ptr().cast_mut().cast(), source.len()) == 0
            && sys::fi_getname(fid.raw(), name.as_mut_ptr().cast(), &mut len) == 0
        {
            if let Some(address) = socket_address::parse(bytemuck::bytes_of(&name)) {
                log_outcome(address, guard(fid, Owner::Listener, address, None));
            }
        }
    }
}

fn log_outcome(address: SocketAddr, outcome: io::Result<()>) {
    contain(|| match outcome {
        Ok(()) => log::debug!("screening the connections to {address} for sockets"),
        Err(error) => log::warn!(
            "stray traffic to {address} can stop sockets, since it cannot be screened: {error}"
        ),
    });
}

/// # Safety
/// As `Socket::listening_at`.
unsafe fn guard(
    fid: &Fid,
    owner: Owner,
    address: SocketAddr,
    roster: Option<Arc<Roster>>,
) -> io::Result<()> {
    // SAFETY: the caller's contract.
    let listener = unsafe { Socket::listening_at(address) }.ok_or(ErrorKind::NotFound)?;
    let watches = listener.watches(&epoll_sets())?;
    if watches.len() != usize::from(owner == Owner::Endpoint) {
        return Err(ErrorKind::Unsupported.into());
    }
    let hidden = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    set_option(&hidden, libc::IPPROTO_IP, libc::IP_MINTTL, PASS)?;
    hidden.set_nonblocking(true)?;
    let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
    let keeper = Keeper {
        owner,
        roster,
        port: listener.duplicate()?.into(),
        hidden: hidden.local_addr()?,
        events: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        silent: BTreeMap::new(),
        last_key: PORT,
        sets: Vec::new(),
    };
    keeper
        .events
        .add(&*stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
    keeper
        .events
        .add(&keeper.port, EpollEvent::new(EpollFlags::EPOLLIN, PORT))?;
    let thread = thread::Builder::new()
        .name("sockets-gate".into())
        .spawn(move || keeper.run())?;
    let gate = Gate {
        stop,
        thread: Some(thread),
    };
    listener.replace(&hidden, watches)?;
    fid.drop_before_closing(Box::new(gate));
    Ok(())
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = self.stop.write(1);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Keeper {
    fn run(mut self) {
        let mut event = [EpollEvent::empty()];
        loop {
            match self
                .events
                .wait(&mut event, EpollTimeout::NONE)
                .map(|_| event[0].data())
            {
                Ok(STOP) => return,
                Ok(PORT) => self.accept(),
                Ok(key) => self.examine(key, event[0].events().contains(EpollFlags::EPOLLRDHUP)),
                Err(_) => {}
            }
        }
    }

    fn accept(&mut self) {
        match self.port.accept() {
            Ok((stream, _)) => {
                self.last_key += 1;
                let changes = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
                if stream.set_nonblocking(true).is_ok()
                    && self
                        .events
                        .add(&stream, EpollEvent::new(changes, self.last_key))
                        .is_ok()
                {
                    self.silent.insert(self.last_key, stream);
                }
                if self.silent.len() > MOST_SILENT {
                    self.silent.pop_first();
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The process has run out of descriptors.
            Err(_) if self.silent.pop_first().is_some() => {}
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }

    fn examine(&mut self, key: u64, has_ended: bool) {
        let Some(stream) = self.silent.remove(&key) else {
            return;
        };
        let mut bytes = [0; LONGEST];
        let len = stream.peek(&mut bytes).unwrap_or(0);
        match Greeting::read(self.owner, &bytes[..len]) {
            Greeting::Incomplete if !has_ended => drop(self.silent.insert(key, stream)),
            Greeting::From(sender) => {
                if let Some(roster) = &self.roster {
                    roster.enrol(sender);
                }
                if let Err(error) = self.hand_over(&stream) {
                    contain(|| {
                        log::warn!("sockets could not take a connection from {sender}: {error}")
                    });
                }
            }
            _ => contain(|| {
                log::debug!("closing a connection on which no peer of sockets has greeted")
            }),
        }
    }

    fn hand_over(&mut self, stream: &TcpStream) -> io::Result<()> {
        self.events.delete(stream)?;
        let decoy = TcpStream::from(socket(
            AddressFamily::Inet,
            SockType::Stream,
            SockFlag::SOCK_CLOEXEC,
            None,
        )?);
        decoy.set_ttl(PASS as u32)?;
        // It leaves no port in TIME_WAIT.
        setsockopt(
            &decoy,
            sockopt::Linger,
            &libc::linger {
                l_onoff: 1,
                l_linger: 0,
            },
        )?;
        connect(decoy.as_raw_fd(), &SockaddrStorage::from(self.hidden))?;
        let client = decoy.local_addr()?;
        // An endpoint watches a connection in a set of its own, and in its domain's.
        let watchers = if self.owner == Owner::Endpoint { 2 } else { 1 };
        for look in 1..=LOOKS {
            thread::sleep(LOOK_STEP * look);
            // SAFETY: the provider closes a connection only once that has ended, or after the gate
            // has stopped.
            let Some(accepted) = (unsafe { Socket::accepted(self.hidden, client) }) else {
                continue;
            };
            let watches = accepted.watches(&if self.sets.is_empty() {
                epoll_sets()
            } else {
                self.sets.clone()
            })?;
            if watches.len() == watchers {
                self.sets = watches.iter().map(|watch| watch.epoll).collect();
                return accepted.replace(stream, watches);
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

//! The system calls that the standard library lacks.

use crate::{
    error::{Error, Result},
    os::descriptors,
};
use nix::{
    errno::Errno,
    poll::{PollFlags, ppoll},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        socket::{self, Backlog, MsgFlags},
    },
};
use std::{
    io,
    net::TcpListener,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
        unix::ffi::OsStringExt,
    },
    time::Duration,
};

/// A descriptor to wait for.
pub(super) struct Watch {
    descriptor: RawFd,
    events: PollFlags,
    is_ready: bool,
}

impl Watch {
    pub(super) fn new(descriptor: BorrowedFd<'_>, read: bool, write: bool) -> Self {
        let mut events = PollFlags::empty();
        events.set(PollFlags::POLLIN, read);
        events.set(PollFlags::POLLOUT, write);
        Self {
            descriptor: descriptor.as_raw_fd(),
            events,
            is_ready: false,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.is_ready
    }
}

pub(super) fn poll(watches: &mut [Watch], timeout: Duration) -> Result<()> {
    let is_wanted = |watch: &&mut Watch| !watch.events.is_empty();
    let mut polled: Vec<_> = watches
        .iter_mut()
        .filter(is_wanted)
        .map(|watch| descriptors::watch(watch.descriptor, watch.events))
        .collect();
    match ppoll(
        &mut polled,
        Some(timeout.min(Duration::from_secs(3600)).into()),
        None,
    ) {
        Ok(_) | Err(Errno::EINTR) => {}
        Err(code) => return Err(Error::from_code("ppoll", code as i32)),
    }
    for (watch, polled) in watches.iter_mut().filter(is_wanted).zip(polled) {
        watch.is_ready = polled.any().unwrap_or(true);
    }
    Ok(())
}

/// Many descriptors as one, so that a wait costs the same however many there are.
pub(super) struct ReadSet(Epoll);

impl ReadSet {
    pub(super) fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        epoll
            .map(Self)
            .map_err(|code| Error::from_code("epoll_create", code as i32))
    }

    pub(super) fn add(&self, descriptor: BorrowedFd<'_>, key: usize) -> Result<()> {
        let added = self
            .0
            .add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, key as u64));
        added.map_err(|code| Error::from_code("epoll_ctl", code as i32))
    }

    pub(super) fn watch(&self) -> Watch {
        Watch::new(self.0.0.as_fd(), true, false)
    }

    /// The keys of some that can be read.
    pub(super) fn ready(&self) -> impl Iterator<Item = usize> + use<> {
        let mut events = [EpollEvent::empty(); 256];
        let count = self.0.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        events
            .into_iter()
            .take(count)
            .map(|event| event.data() as usize)
    }
}

#[cfg(test)]
thread_local!(pub(super) static SENT: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[cfg(test)]
thread_local!(pub(super) static IS_BEHIND_FIREWALL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

// These two ask not to block call by call: `O_NONBLOCK` would also change an inherited socket for
// its other holders.

pub(super) fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    let count = socket::send(
        socket.as_fd().as_raw_fd(),
        bytes,
        MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
    )?;
    #[cfg(test)]
    SENT.set(SENT.get() + count);
    Ok(count)
}

pub(super) fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(socket::recv(
        socket.as_fd().as_raw_fd(),
        buffer,
        MsgFlags::MSG_DONTWAIT,
    )?)
}

/// Lets as many connections queue as the system allows: every rank connects at the same moment.
pub(super) fn widen_backlog(listener: &TcpListener) -> io::Result<()> {
    Ok(socket::listen(listener, Backlog::MAXALLOWABLE)?)
}

pub(super) fn host_name() -> Result<Vec<u8>> {
    let name =
        nix::unistd::gethostname().map_err(|code| Error::from_code("gethostname", code as i32))?;
    Ok(name.into_vec())
}

//! The system calls that the standard library lacks.
#![allow(unsafe_code)]

use crate::{Error, Result};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{fs::File, io, net::TcpListener, os::unix::fs::FileTypeExt, ptr, time::Duration};

/// A descriptor to wait for.
#[repr(transparent)]
pub(super) struct Watch(libc::pollfd);

impl Watch {
    pub(super) fn new(descriptor: BorrowedFd<'_>, read: bool, write: bool) -> Self {
        let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
        Self(libc::pollfd { fd: if events == 0 { -1 } else { descriptor.as_raw_fd() }, events, revents: 0 })
    }

    pub(super) fn is_ready(&self) -> bool {
        self.0.revents != 0
    }
}

pub(super) fn poll(watches: &mut [Watch], timeout: Duration) -> Result<()> {
    let timeout = timeout.min(Duration::from_secs(3600));
    let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
    // SAFETY: `Watch` is a transparent `pollfd`, and the pointer and count are those of one exclusive slice.
    let ready = unsafe { libc::ppoll(watches.as_mut_ptr().cast(), watches.len() as _, &timeout, ptr::null()) };
    if ready < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
        return Err(Error::last_os_error("ppoll"));
    }
    Ok(())
}

/// Our own descriptor for an inherited socket. The original is not ours to close.
pub(super) fn duplicate_socket(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `F_DUPFD_CLOEXEC` takes an integer, and refuses a descriptor that is not open.
    let duplicate = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3) };
    if duplicate < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor was made just now, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(duplicate) };
    if !file.metadata()?.file_type().is_socket() {
        return Err(io::Error::from_raw_os_error(libc::ENOTSOCK));
    }
    Ok(file.into())
}

// These two ask not to block call by call: `O_NONBLOCK` would also change an inherited socket for its other holders.

pub(super) fn send(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the pointer and length are those of one slice.
    let sent = unsafe { libc::send(socket.as_fd().as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), flags) };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

pub(super) fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    let descriptor = socket.as_fd().as_raw_fd();
    // SAFETY: the pointer and length are those of one exclusive slice.
    let received = unsafe { libc::recv(descriptor, buffer.as_mut_ptr().cast(), buffer.len(), libc::MSG_DONTWAIT) };
    usize::try_from(received).map_err(|_| io::Error::last_os_error())
}

/// Lets as many connections queue as the system allows: every rank connects at the same moment.
pub(super) fn widen_backlog(listener: &TcpListener) -> io::Result<()> {
    // SAFETY: `listen` takes only integers, and `listener` keeps the descriptor open.
    if unsafe { libc::listen(listener.as_raw_fd(), libc::c_int::MAX) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

pub(super) fn host_name() -> Result<Vec<u8>> {
    let mut name = [0u8; 256];
    // SAFETY: the pointer and length are those of one exclusive array.
    if unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) } != 0 {
        return Err(Error::last_os_error("gethostname"));
    }
    Ok(name.into_iter().take_while(|&byte| byte != 0).collect())
}

//! Descriptors that others own, such as a provider or a launcher, and may close at any moment.
//!
//! Each call here only looks at one, so a number that has closed or been reused gives an error or a
//! useless answer.
#![allow(unsafe_code)]

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags},
    sys::socket::{getsockopt, sockopt::AcceptConn},
};
use std::{
    fs::{self, File},
    io,
    os::{
        fd::{BorrowedFd, OwnedFd, RawFd},
        unix::fs::FileTypeExt,
    },
};

fn borrow(descriptor: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the callers neither read, write nor close it. No descriptor has the largest number.
    unsafe {
        BorrowedFd::borrow_raw(if descriptor < 0 {
            RawFd::MAX
        } else {
            descriptor
        })
    }
}

/// None without `/proc`.
pub(crate) fn all() -> impl Iterator<Item = RawFd> {
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(crate) fn is_listening(descriptor: RawFd) -> bool {
    getsockopt(&borrow(descriptor), AcceptConn) == Ok(true)
}

pub(crate) fn watch(descriptor: RawFd, events: PollFlags) -> PollFd<'static> {
    PollFd::new(borrow(descriptor), events)
}

/// A descriptor that is readable when any of these is.
#[cfg(feature = "async-io")]
pub(crate) fn any_of(descriptors: &[RawFd]) -> io::Result<OwnedFd> {
    use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

    let set = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    for &descriptor in descriptors {
        set.add(borrow(descriptor), EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    }
    Ok(set.0)
}

/// Our own descriptor for another's socket.
pub(crate) fn duplicate_socket(descriptor: RawFd) -> io::Result<OwnedFd> {
    let file = File::from(borrow(descriptor).try_clone_to_owned()?);
    if !file.metadata()?.file_type().is_socket() {
        return Err(Errno::ENOTSOCK.into());
    }
    Ok(file.into())
}

//! Finding the provider's sockets among this process's descriptors, and putting others in their
//! place.
#![allow(unsafe_code)]

use crate::{
    os::descriptors::{all, is_listening},
    provider::ip_probe::ip_address,
};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::{
        socket::{getpeername, getsockname},
        stat::fstat,
    },
};
use std::{
    fs, io,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
};

/// A socket of the provider's.
pub(super) struct Socket(RawFd);

/// A socket's entry in one of the provider's epoll sets.
pub(super) struct Watch {
    pub(super) epoll: RawFd,
    event: libc::epoll_event,
}

pub(super) fn epoll_sets() -> Vec<RawFd> {
    let target = |fd| fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
    all()
        .filter(|&fd| target(fd).as_os_str() == "anon_inode:[eventpoll]")
        .collect()
}

/// Of a descriptor that may have closed since it was listed.
pub(super) fn option(fd: RawFd, level: i32, name: i32) -> Option<i32> {
    let mut value = 0_i32;
    let mut len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `len` is the room that there is.
    (unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) } == 0)
        .then_some(value)
}

pub(super) fn set_option(
    socket: &impl AsRawFd,
    level: i32,
    name: i32,
    value: i32,
) -> io::Result<()> {
    // SAFETY: the length is that of the value.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            4,
        )
    })
}

fn check(code: i32) -> io::Result<()> {
    if code < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

impl Socket {
    /// # Safety
    /// What listens at `address` is the provider's, and stays open while the result lives.
    pub(super) unsafe fn listening_at(address: SocketAddr) -> Option<Self> {
        let is_there = |own: SocketAddr| own.port() == address.port() && own.ip() == address.ip();
        let mut bound = all().filter(|&fd| {
            getsockname(fd)
                .ok()
                .and_then(ip_address)
                .is_some_and(is_there)
        });
        bound.find(|&fd| is_listening(fd)).map(Self)
    }

    /// The end that `listener` has accepted of a connection from `client`.
    ///
    /// # Safety
    /// The listener is the provider's, which keeps the connection open while the result lives.
    pub(super) unsafe fn accepted(listener: SocketAddr, client: SocketAddr) -> Option<Self> {
        let mut connected =
            all().filter(|&fd| getpeername(fd).ok().and_then(ip_address) == Some(client));
        connected
            .find(|&fd| getsockname(fd).ok().and_then(ip_address) == Some(listener))
            .map(Self)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the contracts of the constructors.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }

    pub(super) fn duplicate(&self) -> io::Result<OwnedFd> {
        self.fd().try_clone_to_owned()
    }

    /// Its entries in `sets`. Only `/proc` tells what the provider has attached to one.
    pub(super) fn watches(&self, sets: &[RawFd]) -> io::Result<Vec<Watch>> {
        let inode = fstat(self.fd())?.st_ino;
        let parse = |epoll, line: &str| {
            let words: Vec<&str> = line
                .split([' ', ':'])
                .filter(|word| !word.is_empty())
                .collect();
            let [
                "tfd",
                fd,
                "events",
                events,
                "data",
                data,
                "pos",
                _,
                "ino",
                own,
                ..,
            ] = words[..]
            else {
                return None;
            };
            let hex = |text| u64::from_str_radix(text, 16).ok();
            let event = libc::epoll_event {
                events: hex(events)? as u32,
                u64: hex(data)?,
            };
            (fd.parse() == Ok(self.0) && hex(own)? == inode).then_some(Watch { epoll, event })
        };
        let find = |&epoll: &RawFd| {
            let text = fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")).ok()?;
            text.lines().find_map(|line| parse(epoll, line))
        };
        Ok(sets.iter().filter_map(find).collect())
    }

    /// Makes the provider's descriptor, and its `watches`, stand for `other`, which is given the
    /// same settings.
    pub(super) fn replace(self, other: &impl AsFd, watches: Vec<Watch>) -> io::Result<()> {
        let other = other.as_fd();
        fcntl(
            other,
            FcntlArg::F_SETFL(OFlag::from_bits_retain(fcntl(
                self.fd(),
                FcntlArg::F_GETFL,
            )?)),
        )?;
        let of_tcp = [
            libc::TCP_NODELAY,
            libc::TCP_KEEPIDLE,
            libc::TCP_KEEPINTVL,
            libc::TCP_KEEPCNT,
        ];
        let of_tcp = of_tcp.map(|name| (libc::IPPROTO_TCP, name));
        for (level, name) in of_tcp
            .into_iter()
            .chain([(libc::SOL_SOCKET, libc::SO_KEEPALIVE)])
        {
            option(self.0, level, name)
                .map_or(Ok(()), |value| set_option(&other, level, name, value))?;
        }
        let control = |operation| {
            watches.iter().try_for_each(|&Watch { epoll, mut event }| {
                // SAFETY: the set is open as long as the socket that it watches.
                check(unsafe { libc::epoll_ctl(epoll, operation, self.0, &mut event) })
            })
        };
        control(libc::EPOLL_CTL_DEL)?;
        // SAFETY: the descriptor stays open throughout, and stays the provider's to close.
        let replaced = check(unsafe { libc::dup3(other.as_raw_fd(), self.0, libc::O_CLOEXEC) });
        control(libc::EPOLL_CTL_ADD).and(replaced)
    }
}

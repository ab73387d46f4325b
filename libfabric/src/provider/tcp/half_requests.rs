//! Keeping tcp from waiting for the rest of a connection request that never comes.
#![allow(unsafe_code)]

use nix::sys::socket::{SockaddrStorage, getsockname};
use std::{fs, net::SocketAddr, os::fd::RawFd};

/// A peer sends its request in one packet. The kernel rounds this up to a tick.
const LONGEST_WAIT: libc::timeval = libc::timeval { tv_sec: 0, tv_usec: 1000 };

/// Gives the provider's listening socket a timeout for reads, which the sockets that it accepts inherit.
///
/// `address` is that of an open endpoint of tcp. Without `/proc`, this does nothing.
pub(crate) fn limit_wait(address: SocketAddr) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for socket in descriptors.filter(|&each| listens_at(each, address)) {
        let (wait, len) = (LONGEST_WAIT, size_of::<libc::timeval>() as _);
        // SAFETY: the length is that of the value.
        unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVTIMEO, (&raw const wait).cast(), len) };
    }
}

/// The descriptor may be anybody's, and may have closed.
fn listens_at(descriptor: RawFd, address: SocketAddr) -> bool {
    let (mut listens, mut len) = (0_i32, size_of::<i32>() as _);
    // SAFETY: `len` is the room that there is. A failure leaves it zero.
    unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, (&raw mut listens).cast(), &mut len) };
    listens != 0 && getsockname::<SockaddrStorage>(descriptor).is_ok_and(|name| name == address.into())
}

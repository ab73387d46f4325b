//! Keeping tcp from waiting for the rest of a connection request that never comes.

use crate::os::descriptors;
use nix::sys::{
    socket::{SockaddrStorage, getsockname, setsockopt, sockopt::ReceiveTimeout},
    time::TimeVal,
};
use std::net::SocketAddr;

/// A peer sends its request in one packet. The kernel rounds this up to a tick.
const LONGEST_WAIT: TimeVal = TimeVal::new(0, 1000);

/// Gives the provider's listening socket a timeout for reads, which the sockets that it accepts
/// inherit.
///
/// `address` is that of an open endpoint of tcp. Without `/proc`, this does nothing.
pub(crate) fn limit_wait(address: SocketAddr) {
    let is_there =
        |&each: &_| getsockname::<SockaddrStorage>(each).is_ok_and(|name| name == address.into());
    let listeners = descriptors::all()
        .filter(|&each| descriptors::is_listening(each))
        .filter(is_there);
    for socket in listeners.flat_map(descriptors::duplicate_socket) {
        let _ = setsockopt(&socket, ReceiveTimeout, &LONGEST_WAIT);
    }
}

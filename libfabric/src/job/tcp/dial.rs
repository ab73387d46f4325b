//! Calling another rank.

use super::frame::Frame;
use crate::job::{Place, link::Link, wait::Wait};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

/// Long enough for one lost SYN, short enough to get to a host's other addresses.
const DIAL_TIME: Duration = Duration::from_secs(2);

pub(super) fn dial(address: SocketAddr, wait: &Wait<'_>) -> io::Result<Link> {
    let stream =
        TcpStream::connect_timeout(&address, wait.after(DIAL_TIME).saturating_sub(wait.now()))?;
    // Dialling a free port of this host can connect a socket to itself, which would keep rank 0 off
    // that port.
    if stream.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(super::link(stream))
}

pub(super) fn hello(job: u64, place: Place) -> Frame {
    Frame::Hello {
        job,
        rank: place.rank as u32,
        size: place.size as u32,
    }
}

//! What the cases share.

use libfabric::{Caps, Domain, Endpoint, Peer, Result};
use std::time::{Duration, Instant};
use support::*;

/// Long enough for what is under way on this host to arrive.
pub const SOON: Duration = Duration::from_millis(150);

/// A tagged endpoint with a domain of its own.
pub fn open(provider: &str, more: Caps) -> Result<Endpoint> {
    let [endpoint] = endpoints(provider, more)?;
    Ok(endpoint)
}

/// Tagged endpoints of one domain.
pub fn endpoints<const N: usize>(provider: &str, more: Caps) -> Result<[Endpoint; N]> {
    let domain = Domain::open(&info(provider, Caps::TAGGED | more))?;
    let all: Result<Vec<_>> = (0..N).map(|_| Endpoint::open(&domain)).collect();
    Ok(all?.try_into().expect("there are N"))
}

/// Keeps the domain of `endpoint` moving for `time`.
pub fn poll(endpoint: &Endpoint, time: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < time {
        endpoint.domain().progress()?;
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

/// One message between two endpoints of one domain.
pub fn exchange(from: &Endpoint, peer: Peer, to: &Endpoint, len: usize, tag: u64) -> TestResult {
    let incoming = to.recv(vec![0u8; len]).tag(tag).post()?;
    let outgoing = from.send(peer, pattern(len, tag as u8)).tag(tag).post()?;
    assert!(
        incoming.wait_timeout(LONG)?.message() == pattern(len, tag as u8),
        "the bytes are wrong"
    );
    outgoing.wait_timeout(LONG)?;
    Ok(())
}

//! Threads, fork, exit and signals.

mod child;
mod exit;
mod fork;
mod locks;
mod neighbours;
mod per_thread;
mod signals;

use libfabric::{Caps, Threading};
use support::{LONG, Pair, TestResult};

const CAPS: Caps = Caps::MSG.union(Caps::RMA);

/// Sends one message from `a` to `b`.
fn exchange<M: Threading>(pair: &Pair<M>) -> TestResult {
    let incoming = pair.b.recv(vec![0u8; 8]).post()?;
    pair.a.send(pair.to_b, b"ping").post()?.wait_timeout(LONG)?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"ping");
    Ok(())
}

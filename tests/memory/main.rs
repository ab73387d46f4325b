//! Memory, tickets, reads and writes, atomics and counters.

mod atomics;
mod bad_input;
mod counters;
mod devices;
mod examples;
mod host_memory;
mod immediates;
mod interrupted;
mod loans;
mod modes;
mod passive;
mod tickets;
mod transfers;

use libfabric::{bytemuck::Pod, *};
use support::*;

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// The tested providers, and tcp under rxm where plain `tcp` means another implementation.
fn providers() -> Vec<String> {
    let mut names = tested();
    if names.iter().any(|name| name == "tcp") && info("tcp", Caps::RMA).provider() == "tcp" {
        names.push("tcp;ofi_rxm".into());
    }
    names
}

fn software_providers() -> Vec<&'static str> {
    let rxm = (info("tcp", Caps::RMA).provider() == "tcp").then_some("tcp;ofi_rxm");
    ["tcp", "sockets", "shm"].into_iter().chain(rxm).collect()
}

#[track_caller]
fn each_pair(caps: Caps, test: impl Fn(&Pair) -> TestResult) {
    on(&providers(), caps, |info| test(&Pair::open(info)?));
}

/// A region that holds `elements`, and that peers may read and write.
fn exposed<T: Pod, M: Threading>(on: &Endpoint<M>, elements: Vec<T>) -> Result<MemoryRegion<T, M>> {
    MemoryRegion::new(on, &Memory::from_vec(elements), BOTH)
}

/// Polls `domain` until `is_done`.
#[track_caller]
fn poll_until<M: Threading>(
    domain: &Domain<M>,
    mut is_done: impl FnMut() -> Result<bool>,
) -> TestResult {
    let start = std::time::Instant::now();
    while !is_done()? {
        assert!(start.elapsed() < LONG, "it never happened");
        domain.progress()?;
        std::thread::yield_now();
    }
    Ok(())
}

/// Polls until the region holds `expected`.
#[track_caller]
fn await_contents<T: Pod + PartialEq, M: Threading>(
    domain: &Domain<M>,
    region: &MemoryRegion<T, M>,
    expected: &[T],
) -> TestResult {
    poll_until(domain, || Ok(region.memory().to_vec(..)? == expected))
}

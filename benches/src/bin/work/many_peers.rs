//! Sending to each of `size` peers in turn. They are in a second process, which is not measured.

use crate::{Result, TAG, Task};
use libfabric::*;
use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub fn send<M: Threading>(task: &Task) -> Result {
    let endpoint = Endpoint::open(&task.domain::<M>()?)?;
    let mut others = Command::new(std::env::current_exe()?)
        .args(["peers-receive", task.info.provider(), "local"])
        .args([task.count, task.size].map(|number| number.to_string()))
        .stdout(Stdio::piped())
        .spawn()?;
    let mut lines = BufReader::new(others.stdout.take().ok_or("it has no output")?).lines();
    let mut peers = Vec::new();
    for line in lines.by_ref().take(task.size) {
        peers.push(endpoint.insert(&line?.parse()?)?);
    }
    greet(&endpoint, &peers)?;
    let start = Instant::now();
    measured(&endpoint, &peers, task.count)?;
    let elapsed = start.elapsed();
    others
        .wait()?
        .success()
        .then_some(elapsed)
        .ok_or("a peer has failed".into())
}

/// How long connecting takes varies, so `compare` counts only what `measured` does.
fn greet<M: Threading>(endpoint: &Endpoint<M>, peers: &[Peer]) -> Result<()> {
    let greetings = peers
        .iter()
        .map(|&peer| endpoint.send(peer, vec![0u64]).tag(TAG).post());
    for greeting in greetings.collect::<std::result::Result<Vec<_>, _>>()? {
        greeting.wait()?;
    }
    Ok(())
}

#[inline(never)]
fn measured<M: Threading>(endpoint: &Endpoint<M>, peers: &[Peer], count: usize) -> Result<()> {
    for &peer in peers.iter().cycle().take(count) {
        endpoint.send(peer, &[1u64]).tag(TAG).wait()?;
    }
    Ok(())
}

pub fn receive<M: Threading>(task: &Task) -> Result {
    let domain = task.domain::<M>()?;
    let queue = CompletionQueue::open(&domain)?;
    let endpoints = (0..task.size).map(|_| Endpoint::builder(&domain).queue(&queue).open());
    let endpoints = endpoints.collect::<libfabric::Result<Vec<_>>>()?;
    let mut receives = OpSet::new();
    for endpoint in endpoints.iter().cycle().take(task.size + task.count) {
        receives.insert((), endpoint.recv(vec![0u64]).tag(TAG).post()?);
    }
    for endpoint in &endpoints {
        println!("{}", endpoint.address()?);
    }
    while let Some(((), received)) = receives.wait_next_timeout(Duration::from_secs(60))? {
        received?;
    }
    Ok(Duration::ZERO)
}

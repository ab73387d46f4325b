//! A `Channel`, and the same messages over a bare `Endpoint`, one at a time.

use crate::{Result, Task, two_processes::swap};
use libfabric::*;
use libfabric_protocols::Channel;
use std::{
    os::{fd::AsFd, unix::net::UnixStream},
    time::Instant,
};

/// Of 8 bytes, in one thread.
pub fn messages(task: &Task) -> Result {
    let domain = task.domain::<Shared>()?;
    let (a, b) = (Channel::open(&domain)?, Channel::open(&domain)?);
    let to_b = a.connect(b.address())?;
    let buffers = (a.send(to_b, vec![1; 8])?, b.recv(Vec::new())?.1?);
    let start = Instant::now();
    measured(&a, to_b, &b, buffers, task.count)?;
    Ok(start.elapsed())
}

/// The channels' threads work by the clock, so `compare` counts only this.
#[inline(never)]
fn measured(
    a: &Channel,
    to_b: libfabric_protocols::Link,
    b: &Channel,
    (mut outgoing, mut incoming): (Vec<u8>, Vec<u8>),
    count: usize,
) -> Result<()> {
    for _ in 0..count {
        outgoing = a.send(to_b, outgoing)?;
        incoming = b.recv(incoming)?.1?;
    }
    assert_eq!(incoming, outgoing);
    Ok(())
}

/// Of `size` bytes, from the leader to the other process.
pub fn transfers(task: &Task) -> Result {
    let other = &mut UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let domain = task.domain::<Shared>()?;
    let mut meet = |own: &Address| -> Result<Address> {
        Ok(Address::from_bytes(&swap(other, &own.to_bytes())?)?)
    };
    if task.work == "channel-send" {
        let channel = Channel::open(&domain)?;
        let theirs = meet(channel.address())?;
        let link = task.leads.then(|| channel.connect(&theirs)).transpose()?;
        timed(task, |buffer| match link {
            Some(link) => channel.send(link, buffer),
            None => channel.recv(buffer)?.1,
        })
    } else {
        let endpoint = Endpoint::open(&domain)?;
        let peer = endpoint.insert(&meet(&endpoint.address()?)?)?;
        meet(&endpoint.address()?)?;
        timed(task, |buffer| match task.leads {
            true => Ok(endpoint.send(peer, buffer).wait()?),
            false => Ok(endpoint.recv(buffer).wait()?.into_buffer()),
        })
    }
}

/// The first tenth warms up.
fn timed(task: &Task, mut transfer: impl FnMut(Vec<u8>) -> libfabric::Result<Vec<u8>>) -> Result {
    let buffer = (0..task.count / 10).try_fold(vec![1; task.size], |buffer, _| transfer(buffer))?;
    let start = Instant::now();
    (0..task.count).try_fold(buffer, |buffer, _| transfer(buffer))?;
    Ok(start.elapsed())
}

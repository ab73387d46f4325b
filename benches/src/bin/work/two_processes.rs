//! Work between two processes, whose standard inputs are the ends of one socket.

use crate::{Result, TAG, Task};
use libfabric::*;
use std::{
    io::{Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    time::Instant,
};

const WINDOW: usize = 4;

struct Side<M: Threading> {
    endpoint: Endpoint<M>,
    peer: Peer,
    region: MemoryRegion<u8, M>,
    remote: RemoteRegion,
    leads: bool,
}

pub fn swap(link: &mut UnixStream, bytes: &[u8]) -> Result<Vec<u8>> {
    link.write_all(&[&[bytes.len() as u8], bytes].concat())?;
    let mut len = [0];
    link.read_exact(&mut len)?;
    let mut theirs = vec![0; len[0].into()];
    link.read_exact(&mut theirs)?;
    Ok(theirs)
}

pub fn run<M: Threading>(task: &Task) -> Result {
    let link = &mut UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let endpoint = Endpoint::open(&task.domain::<M>()?)?;
    let memory = Memory::zeroed(WINDOW * task.size)?;
    memory.write(0, &vec![1; memory.len()])?;
    let region = MemoryRegion::new(
        &endpoint,
        &memory,
        Access::REMOTE_READ | Access::REMOTE_WRITE,
    )?;
    let peer = endpoint.insert(&Address::from_bytes(&swap(
        link,
        &endpoint.address()?.to_bytes(),
    )?)?)?;
    let remote = RemoteRegion::from_bytes(&swap(link, &region.remote().to_bytes())?)?;
    let side = Side {
        endpoint,
        peer,
        region,
        remote,
        leads: task.leads,
    };
    let timed = |total| -> Result {
        let start = Instant::now();
        if task.is_persistent {
            side.round_trips_in_place(total)
        } else if task.work == "latency" {
            side.round_trips(total)
        } else {
            side.transfers(task, total)
        }?;
        Ok(start.elapsed())
    };
    // The first tenth warms up.
    let elapsed = timed(task.count / 10).and_then(|_| timed(task.count))?;
    swap(link, &[])?;
    Ok(elapsed)
}

impl<M: Threading> Side<M> {
    fn round_trips(&self, trips: usize) -> libfabric::Result<()> {
        let mut incoming = vec![0u64];
        let send = || {
            self.endpoint
                .send(self.peer, &[0u64])
                .tag(TAG)
                .inject()
                .wait()
        };
        for _ in 0..trips {
            let receive = self.endpoint.recv(incoming).tag(TAG).post()?;
            if self.leads {
                send()?;
            }
            incoming = receive.wait()?.into_buffer();
            if !self.leads {
                send()?;
            }
        }
        Ok(())
    }

    fn round_trips_in_place(&self, trips: usize) -> libfabric::Result<()> {
        let mut receive = self.endpoint.recv(vec![0u64]).tag(TAG).persistent()?;
        let mut send = self
            .endpoint
            .send(self.peer, vec![0u64])
            .tag(TAG)
            .inject()
            .persistent()?;
        for _ in 0..trips {
            receive.start()?;
            if !self.leads {
                receive.wait()?;
            }
            send.start()?;
            send.wait()?;
            receive.wait()?;
        }
        Ok(())
    }

    fn transfers(&self, task: &Task, total: usize) -> libfabric::Result<()> {
        let mut transmits = OpSet::new();
        let mut receives = OpSet::new();
        let work = task.work.as_str();
        for _ in (0..total)
            .step_by(WINDOW)
            .filter(|_| self.leads || work == "send")
        {
            for range in (0..WINDOW).map(|place| place * task.size..(place + 1) * task.size) {
                let own = self.region.slice(range.clone())?;
                let theirs = self.remote.slice(range)?;
                match work {
                    _ if !self.leads => receives.insert((), self.endpoint.recv(own).tag(0).post()?),
                    "send" => {
                        transmits.insert((), self.endpoint.send(self.peer, own).tag(0).post()?)
                    }
                    "write" => {
                        transmits.insert((), self.endpoint.write(self.peer, own, &theirs).post()?)
                    }
                    _ => transmits.insert((), self.endpoint.read(self.peer, own, &theirs).post()?),
                }
            }
            std::iter::from_fn(|| transmits.wait_next())
                .try_for_each(|((), done)| done.map(drop))?;
            std::iter::from_fn(|| receives.wait_next())
                .try_for_each(|((), done)| done.map(drop))?;
        }
        self.round_trips(1)
    }
}

//! Work between two endpoints of one domain, each with a queue of its own.

use crate::{Result, TAG, Task};
use efa::{RailRegion, Rails};
use libfabric::*;
use std::{hint::black_box, sync::Barrier, thread, time::Instant};

const STREAM: usize = 64;
const PAGES: usize = 1024;
const PAGE: usize = 4096;

struct Pair<M: Threading> {
    a: Endpoint<M>,
    b: Endpoint<M>,
    to_b: Peer,
}

impl<M: Threading> Pair<M> {
    fn open(domain: &Domain<M>) -> Result<Self> {
        let a = Endpoint::open(domain)?;
        let b = Endpoint::open(domain)?;
        b.insert(&a.address()?)?;
        Ok(Self {
            to_b: a.insert(&b.address()?)?,
            a,
            b,
        })
    }

    fn run(&self, task: &Task) -> Result {
        match task.is_persistent {
            true => self.exchange_in_place(task.count),
            false => self.exchange(task.count),
        }
    }

    #[inline(never)]
    fn exchange_in_place(&self, count: usize) -> Result {
        let start = Instant::now();
        let mut receive = self.b.recv(vec![0u64]).tag(TAG).persistent()?;
        let mut send = self
            .a
            .send(self.to_b, vec![0u64])
            .tag(TAG)
            .inject()
            .persistent()?;
        for number in 0..count as u64 {
            receive.start()?;
            send.wait()?[0] = number + 1;
            send.start()?;
            receive.wait()?;
        }
        assert_eq!(receive.wait()?.message(), [count as u64]);
        Ok(start.elapsed())
    }

    #[inline(never)]
    fn exchange(&self, count: usize) -> Result {
        let start = Instant::now();
        let mut incoming = vec![0u64];
        for number in 0..count as u64 {
            let receive = self.b.recv(incoming).tag(TAG).post()?;
            self.a
                .send(self.to_b, &[number + 1])
                .tag(TAG)
                .inject()
                .wait()?;
            incoming = receive.wait()?.into_buffer();
        }
        assert_eq!(incoming, [count as u64]);
        Ok(start.elapsed())
    }
}

pub fn messages<M: Threading>(task: &Task) -> Result {
    Pair::open(&task.domain::<M>()?)?.run(task)
}

pub fn persistent_sends<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let (mut receives, mut sends) = (Vec::new(), Vec::new());
    for _ in 0..STREAM {
        receives.push(b.recv(vec![0u64]).tag(TAG).persistent()?);
        sends.push(a.send(to_b, vec![1u64]).tag(TAG).persistent()?);
    }
    let start = Instant::now();
    for _ in 0..task.count / STREAM {
        for receive in &mut receives {
            receive.start()?;
        }
        for send in &mut sends {
            send.start()?;
        }
        for (send, receive) in sends.iter_mut().zip(&mut receives) {
            send.wait()?;
            receive.wait()?;
        }
    }
    assert_eq!(receives[STREAM - 1].wait()?.message(), [1]);
    Ok(start.elapsed())
}

pub fn persistent_writes<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let target = MemoryRegion::new(&b, &Memory::<u64>::zeroed(STREAM)?, Access::REMOTE_WRITE)?;
    let mut writes = Vec::new();
    for place in 0..STREAM {
        writes.push(
            a.write(to_b, vec![1u64], &target.remote().slice(place..)?)
                .persistent()?,
        );
    }
    let start = Instant::now();
    for _ in 0..task.count / STREAM {
        for write in &mut writes {
            write.start()?;
        }
        for write in &mut writes {
            write.wait()?;
        }
        b.domain().progress()?;
    }
    assert_eq!(target.memory().to_vec(..)?, [1; STREAM]);
    Ok(start.elapsed())
}

/// No two pages follow each other on both sides.
fn reversed() -> impl Iterator<Item = (usize, usize)> {
    (0..PAGES).map(|page| (page, PAGES - 1 - page))
}

pub fn pages<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let target = MemoryRegion::new(&b, &Memory::zeroed(PAGES * PAGE)?, Access::REMOTE_WRITE)?;
    let source = vec![1u8; PAGES * PAGE];
    let start = Instant::now();
    for _ in 0..task.count / PAGES {
        a.write_pages(to_b, &source, &target.remote(), PAGE, reversed())
            .wait()?;
        b.domain().progress()?;
    }
    assert_eq!(target.memory().to_vec(..1)?, [1]);
    Ok(start.elapsed())
}

pub fn rail_pages<M: Threading>(task: &Task) -> Result {
    let open = || Rails::open_as::<M>(&[task.info.clone(), task.info.clone()]);
    let (a, b) = (open()?, open()?);
    b.insert(&a.address()?)?;
    let to_b = a.insert(&b.address()?)?;
    let target = RailRegion::new(&b, &Memory::zeroed(PAGES * PAGE)?, Access::REMOTE_WRITE)?;
    let source = RailRegion::new(
        &a,
        &Memory::from_vec(vec![1u8; PAGES * PAGE]),
        Access::empty(),
    )?;
    let (local, remote) = (source.slice(..)?, target.remote());
    let start = Instant::now();
    for _ in 0..task.count / PAGES {
        let write = a
            .write_pages(&to_b, &local, &remote, PAGE, reversed())
            .post()?;
        while !write.is_done() {
            b.progress()?;
        }
        write.wait()?;
        b.progress()?;
    }
    assert_eq!(target.memory().to_vec(..1)?, [1]);
    Ok(start.elapsed())
}

pub fn awaited_messages<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let start = Instant::now();
            let mut incoming = vec![0u64];
            let mut outgoing = vec![0u64];
            for number in 1..=task.count as u64 {
                outgoing[0] = number;
                let receive = b.recv(incoming).tag(TAG).post()?;
                outgoing = a.send(to_b, outgoing).tag(TAG).await?;
                incoming = receive.await?.into_buffer();
            }
            assert_eq!(incoming, outgoing);
            Ok(start.elapsed())
        })
}

pub fn sends<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let mut receives = OpSet::new();
    let mut sends = OpSet::new();
    let mut empty = vec![vec![0u64]; STREAM];
    let mut full = vec![vec![1u64]; STREAM];
    let start = Instant::now();
    for _ in 0..task.count / STREAM {
        while let Some(buffer) = empty.pop() {
            receives.insert((), b.recv(buffer).tag(TAG).post()?);
        }
        while let Some(buffer) = full.pop() {
            sends.insert((), a.send(to_b, buffer).tag(TAG).post()?);
        }
        while let Some(((), sent)) = sends.wait_next() {
            full.push(sent?);
        }
        while let Some(((), received)) = receives.wait_next() {
            empty.push(received?.into_buffer());
        }
    }
    assert_eq!(empty, full);
    Ok(start.elapsed())
}

pub fn writes<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let target = MemoryRegion::new(&b, &Memory::<u64>::zeroed(STREAM)?, Access::REMOTE_WRITE)?;
    let places = (0..STREAM)
        .map(|place| target.remote().slice(place..=place))
        .collect::<libfabric::Result<Vec<_>>>()?;
    let mut writes = OpSet::new();
    let mut buffers = vec![vec![1u64]; STREAM];
    let start = Instant::now();
    for _ in 0..task.count / STREAM {
        for (buffer, place) in buffers.drain(..).zip(&places) {
            writes.insert((), a.write(to_b, buffer, place).post()?);
        }
        while let Some(((), written)) = writes.wait_next() {
            buffers.push(written?);
        }
        b.domain().progress()?;
    }
    assert_eq!(target.memory().to_vec(..)?, [1; STREAM]);
    Ok(start.elapsed())
}

/// Keeps `size` receives posted, in one set.
pub fn outstanding<M: Threading>(task: &Task) -> Result {
    let Pair { a, b, to_b } = Pair::open(&task.domain::<M>()?)?;
    let mut receives = OpSet::new();
    for _ in 0..task.size {
        receives.insert((), b.recv(vec![0u64]).tag(TAG).post()?);
    }
    let start = Instant::now();
    for turn in 0..task.count + task.size {
        a.send(to_b, &[1u64]).tag(TAG).wait()?;
        let buffer = receives
            .wait_next()
            .ok_or("the set is empty")?
            .1?
            .into_buffer();
        if turn < task.count {
            receives.insert((), b.recv(buffer).tag(TAG).post()?);
        }
    }
    Ok(start.elapsed())
}

/// The time from when both threads are ready until both are done.
fn in_two_threads<M: Threading>(
    task: &Task,
    domain: impl Fn() -> Result<Domain<M>> + Sync,
) -> Result {
    let ready = Barrier::new(2);
    let run = || {
        let pair = domain().and_then(|domain| Pair::open(&domain));
        ready.wait();
        let elapsed = pair
            .as_ref()
            .map_err(|error| error.to_string().into())
            .and_then(|pair| pair.run(task));
        ready.wait();
        elapsed
    };
    let [first, second] =
        thread::scope(|s| [s.spawn(run), s.spawn(run)].map(|each| each.join().expect("no panic")));
    Ok(first?.max(second?))
}

pub fn local_threads(task: &Task) -> Result {
    in_two_threads(task, || task.domain::<Local>())
}

pub fn shared_threads(task: &Task) -> Result {
    let domain = task.domain::<Shared>()?;
    in_two_threads(task, || Ok(domain.clone()))
}

pub fn copies(task: &Task) -> Result {
    let memory = Memory::from_vec(vec![1u8; task.size]);
    let mut other = vec![1u8; task.size];
    let mut plain = vec![2u8; task.size];
    let start = Instant::now();
    for _ in 0..task.count {
        match task.work.as_str() {
            "copy-in" => memory.write(0, black_box(&plain))?,
            "copy-out" => memory.read(0, black_box(&mut plain))?,
            _ => black_box(&mut other).copy_from_slice(black_box(&plain)),
        }
    }
    Ok(start.elapsed())
}

//! Carrying out a pattern on the fabric, and checking what arrives.

use super::{
    Arguments, Mode,
    pattern::{Flow, Pattern},
};
use crate::{Outcome, size};
use libfabric::{
    Access, Domain, Endpoint, Error, Local, Memory, MemoryRegion, Op, Peer, Received, RegionSlice,
    RemoteRegion, Result, job::Job,
};
use std::time::{Duration, Instant};

/// The most memory that a rank takes for messages.
const MOST_MEMORY: usize = 4 << 30;
/// In a tag, beside the sender's rank: the message only keeps two ranks in step.
const MEETING: u64 = 1 << 20;

type Slice = RegionSlice<u8, Local>;

/// An endpoint that knows every rank, and memory that they all know: the outgoing slots, then the
/// incoming ones.
pub struct Exchange {
    /// Each operation comes with the rank at its other end.
    transmits: Vec<(usize, Op<Slice, Local>)>,
    receives: Vec<(Flow, Op<Received<Slice>, Local>)>,
    region: MemoryRegion<u8, Local>,
    endpoint: Endpoint<Local>,
    peers: Vec<Peer>,
    remotes: Vec<RemoteRegion>,
    rank: usize,
    mode: Mode,
    timeout: Duration,
    verifies: bool,
    /// From one slot to the next. Messages that nobody checks share one.
    stride: usize,
    inbox_start: usize,
    /// Differs between any two calls of `run` that use the same slots, and is the same at both
    /// ends.
    pub epoch: u64,
}

impl Exchange {
    pub fn open(
        arguments: &Arguments,
        job: &Job,
        domain: &Domain<Local>,
        slots: usize,
    ) -> Outcome<Self> {
        let slot_len = arguments
            .sizes()
            .into_iter()
            .max()
            .unwrap_or(0)
            .max(1)
            .next_multiple_of(64);
        let stride = if arguments.verify { slot_len } else { 0 };
        let inbox_start = (slots - 1) * stride + slot_len;
        if 2 * inbox_start > MOST_MEMORY {
            let needed = size::show(2 * inbox_start);
            let most = size::show(MOST_MEMORY);
            return Err(format!(
                "checking {slots} messages at once takes {needed}, and the limit is {most}"
            )
            .into());
        }
        let memory = Memory::zeroed(2 * inbox_start)?;
        // A page that was never written is the system's one page of zeros, which reads faster than
        // real data.
        (0..memory.len())
            .step_by(4096)
            .try_for_each(|offset| memory.write(offset, &[0]))?;
        let access = match arguments.mode {
            Mode::Message => Access::empty(),
            Mode::Write => Access::REMOTE_WRITE,
            Mode::Read => Access::REMOTE_READ,
        };
        let endpoint = Endpoint::open(domain)?;
        let region = MemoryRegion::new(&endpoint, &memory, access)?;
        Ok(Self {
            transmits: Vec::new(),
            receives: Vec::new(),
            peers: job.peers(&endpoint)?,
            remotes: if arguments.mode == Mode::Message {
                Vec::new()
            } else {
                job.remote_regions(domain, &region)?
            },
            region,
            endpoint,
            rank: job.rank(),
            mode: arguments.mode,
            timeout: arguments.network.timeout,
            verifies: arguments.verify,
            stride,
            inbox_start,
            epoch: 0,
        })
    }

    /// The time that each of `rounds` takes.
    pub fn run(&mut self, pattern: &Pattern, rounds: u32) -> Outcome<Vec<Duration>> {
        let mut times = Vec::with_capacity(rounds as usize);
        for round in 0..rounds {
            if self.verifies {
                pattern
                    .outgoing
                    .iter()
                    .try_for_each(|flow| self.fill(flow, round))?;
                self.meet(&pattern.partners)?;
            }
            let start = Instant::now();
            match self.mode {
                Mode::Message => self.exchange_messages(pattern, round + 1 < rounds)?,
                Mode::Write => pattern
                    .outgoing
                    .iter()
                    .try_for_each(|flow| self.write(flow))?,
                Mode::Read => pattern
                    .incoming
                    .iter()
                    .try_for_each(|flow| self.read(flow))?,
            }
            self.finish_transmits()?;
            times.push(start.elapsed());
            if self.verifies {
                self.meet(&pattern.partners)?;
                pattern
                    .incoming
                    .iter()
                    .try_for_each(|flow| self.check(flow, round))?;
            }
        }
        Ok(times)
    }

    /// Returns once each of `partners` has come to meet this rank too.
    pub fn meet(&mut self, partners: &[usize]) -> Outcome {
        let nothing = self.region.slice(..0)?;
        let tag = MEETING | self.rank as u64;
        let mut greetings = Vec::new();
        for &rank in partners {
            greetings.push((
                rank,
                self.endpoint
                    .recv(nothing.clone())
                    .tag(MEETING | rank as u64)
                    .post()?,
            ));
            self.transmits.push((
                rank,
                self.endpoint
                    .send(self.peers[rank], nothing.clone())
                    .tag(tag)
                    .post()?,
            ));
        }
        greetings
            .into_iter()
            .try_for_each(|(rank, op)| complete(op, rank, self.timeout).map(drop))?;
        Ok(self.finish_transmits()?)
    }

    fn exchange_messages(&mut self, pattern: &Pattern, has_next_round: bool) -> Outcome {
        if self.receives.is_empty() {
            self.post_receives(pattern)?;
        }
        if pattern.is_passive {
            self.finish_receives()?;
            // The next window must find its receives. A single one is posted while the answer
            // travels.
            if has_next_round && pattern.incoming.len() > 1 {
                self.post_receives(pattern)?;
            }
        }
        let inject_size = self.endpoint.info().inject_size();
        for flow in &pattern.outgoing {
            let send = self
                .endpoint
                .send(self.peers[flow.rank], self.outgoing(flow)?)
                .tag(self.rank as u64);
            self.transmits.push((
                flow.rank,
                if flow.len <= inject_size {
                    send.inject().post()
                } else {
                    send.post()
                }?,
            ));
        }
        if pattern.is_passive {
            Ok(())
        } else {
            self.finish_receives()
        }
    }

    fn post_receives(&mut self, pattern: &Pattern) -> Result<()> {
        for flow in &pattern.incoming {
            self.receives.push((
                *flow,
                self.endpoint
                    .recv(self.incoming(flow)?)
                    .tag(flow.rank as u64)
                    .post()?,
            ));
        }
        Ok(())
    }

    fn write(&mut self, flow: &Flow) -> Result<()> {
        let remote =
            self.remotes[flow.rank].slice(self.inbox_start + flow.their_slot * self.stride..)?;
        let op = self
            .endpoint
            .write(self.peers[flow.rank], self.outgoing(flow)?, &remote)
            .delivered()
            .post()?;
        self.transmits.push((flow.rank, op));
        Ok(())
    }

    fn read(&mut self, flow: &Flow) -> Result<()> {
        let remote = self.remotes[flow.rank].slice(flow.their_slot * self.stride..)?;
        let op = self
            .endpoint
            .read(self.peers[flow.rank], self.incoming(flow)?, &remote)
            .post()?;
        self.transmits.push((flow.rank, op));
        Ok(())
    }

    fn finish_transmits(&mut self) -> Result<()> {
        self.transmits
            .drain(..)
            .try_for_each(|(rank, op)| complete(op, rank, self.timeout).map(drop))
    }

    fn finish_receives(&mut self) -> Outcome {
        for (Flow { rank, len, .. }, op) in self.receives.drain(..) {
            let found = complete(op, rank, self.timeout)?.byte_len();
            if found != len {
                return Err(
                    format!("a message from rank {rank} has {found} bytes, not {len}").into(),
                );
            }
        }
        Ok(())
    }

    fn outgoing(&self, flow: &Flow) -> Result<Slice> {
        let start = flow.slot * self.stride;
        self.region.slice(start..start + flow.len)
    }

    fn incoming(&self, flow: &Flow) -> Result<Slice> {
        let start = self.inbox_start + flow.slot * self.stride;
        self.region.slice(start..start + flow.len)
    }

    fn fill(&self, flow: &Flow, round: u32) -> Result<()> {
        let contents = self.contents([self.rank, flow.rank, flow.slot], round, flow.len);
        self.region
            .memory()
            .write(flow.slot * self.stride, &contents)
    }

    fn check(&self, flow: &Flow, round: u32) -> Outcome {
        let start = self.inbox_start + flow.slot * self.stride;
        let Flow { rank, len, .. } = *flow;
        let found = self.region.memory().to_vec(start..start + len)?;
        let expected = self.contents([rank, self.rank, flow.their_slot], round, len);
        if found == expected {
            return Ok(());
        }
        let place = found
            .iter()
            .zip(&expected)
            .take_while(|(found, expected)| found == expected)
            .count();
        Err(format!("byte {place} of a message of {len} bytes from rank {rank} is wrong").into())
    }

    /// Bytes that differ with the sender, the receiver, the sender's slot, the round and their
    /// place.
    fn contents(&self, route: [usize; 3], round: u32, len: usize) -> Vec<u8> {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let parts = route
            .into_iter()
            .map(|part| part as u64)
            .chain([self.epoch, round.into()]);
        let seed = parts.fold(ODD, |seed, part| {
            (seed ^ part).wrapping_mul(ODD).rotate_left(29)
        });
        let words: Vec<_> = (0..len.div_ceil(8) as u64)
            .map(|place| seed ^ place.wrapping_mul(ODD))
            .collect();
        libfabric::bytemuck::cast_slice(&words)[..len].to_vec()
    }
}

#[inline]
fn complete<T: libfabric::Outcome>(op: Op<T, Local>, rank: usize, timeout: Duration) -> Result<T> {
    op.wait_timeout(timeout)
        .map_err(|failed| Error::from(failed).context(format_args!("with rank {rank}")))
}

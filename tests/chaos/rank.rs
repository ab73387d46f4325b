//! One of the four processes.

use crate::{
    conductor::order,
    plan::{Fate, LONGEST_ACCESS, LONGEST_UNTAGGED, Message, RANKS, Round},
};
use fastrand::Rng;
use libfabric::*;
use std::{
    collections::{HashMap, HashSet},
    os::unix::net::UnixDatagram,
    thread,
    time::{Duration, Instant},
};
use support::{LONG, TestResult, pattern};

const TICKET_LEN: usize = 38;
/// A region has a counter for each rank, then a part to read, then a part for each rank to write.
const READABLE: usize = 8 * RANKS;
/// An untagged message begins with its round's seed and its sender's rank.
const HEADER: usize = 9;
/// More than the victims' messages can hold up.
const UNTAGGED_RECEIVES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Send(usize),
    SendUntagged,
    Receive(usize),
    Read,
    Write,
    Atomic(u64),
}

/// An operation of one round, with one other rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Job {
    seed: u64,
    other: usize,
    kind: Kind,
}

struct Rank {
    own: usize,
    round: Round,
    random: Rng,
    endpoint: Endpoint,
    region: Option<MemoryRegion>,
    peers: HashMap<usize, (Peer, RemoteRegion)>,
    receives: OpSet<Received<Vec<u8>>, Job>,
    untagged: OpSet<Received<Vec<u8>>>,
    transfers: OpSet<Vec<u8>, Job>,
    atomics: OpSet<Vec<u64>, Job>,
    /// With the peer that each was posted for.
    unfinished: HashMap<Job, Peer>,
    /// The senders of this round's untagged messages.
    heard: HashSet<usize>,
    /// Receives of the victim's messages that are left until its fate is known.
    postponed: Vec<Job>,
}

pub fn run(info: &Info, own: usize, link: &UnixDatagram) -> TestResult {
    let mut rank = Rank {
        own,
        round: Round::new(0),
        random: Rng::with_seed(0),
        endpoint: Endpoint::open(&Domain::open(info)?)?,
        region: None,
        peers: HashMap::new(),
        receives: OpSet::new(),
        untagged: OpSet::new(),
        transfers: OpSet::new(),
        atomics: OpSet::new(),
        unfinished: HashMap::new(),
        heard: HashSet::new(),
        postponed: Vec::new(),
    };
    link.set_nonblocking(true)?;
    let mut bytes = [0; 1024];
    loop {
        let mut len = 0;
        rank.wait(4 * LONG, |_| {
            link.recv(&mut bytes).map(|received| len = received).is_ok()
        })?;
        let mut answer = Vec::new();
        match bytes[0] {
            order::PREPARE => {
                answer = rank.prepare(u64::from_ne_bytes(bytes[1..len].try_into()?))?
            }
            order::MEET => rank.meet(&bytes[1..len])?,
            order::RUN if rank.round.victim == own && rank.round.fate == Fate::DropsEndpoint => {
                return rank.desert();
            }
            order::RUN => rank.exchange()?,
            order::MOURN => rank.mourn()?,
            order::INCLUDE => rank.include_victim()?,
            order::CHECK => rank.check_region()?,
            _ => {
                rank.wait(LONG, |rank| {
                    rank.unfinished.keys().all(|job| rank.may_never_end(job))
                })?;
                return Ok(link.send(&[]).map(drop)?);
            }
        }
        link.send(&answer)?;
    }
}

fn is_lost(seed: u64, rank: usize) -> bool {
    let round = Round::new(seed);
    round.victim == rank && round.fate != Fate::StoppedThenResumed
}

fn contents(seed: u64, from: usize, to: usize, len: usize) -> Vec<u8> {
    pattern(len, (seed as usize * 16 + from * RANKS + to + len) as u8)
}

fn written_by(rank: usize) -> usize {
    READABLE + (1 + rank) * LONGEST_ACCESS
}

impl Rank {
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.own;
        (0..RANKS).filter(move |&rank| rank != own)
    }

    fn has(&self, caps: Caps) -> bool {
        self.endpoint.info().caps().contains(caps)
    }

    /// efa does not say whose message a receive from anyone has begun to take; see docs/providers.md.
    fn may_never_end(&self, job: &Job) -> bool {
        let is_directed =
            || self.has(Caps::DIRECTED_RECV) && message(*job, job.other, self.own).is_directed;
        self.endpoint.info().provider() == "efa"
            && matches!(job.kind, Kind::Receive(_))
            && !is_directed()
    }

    fn prepare(&mut self, seed: u64) -> Result<Vec<u8>> {
        self.round = Round::new(seed);
        self.random = Rng::with_seed(!(seed * RANKS as u64 + self.own as u64));
        self.heard.clear();
        let memory = Memory::<u8>::zeroed(written_by(RANKS))?;
        memory.write(
            READABLE,
            &contents(seed, self.own, self.own, LONGEST_ACCESS),
        )?;
        let region = self
            .region
            .insert(MemoryRegion::new(&self.endpoint, &memory, Access::all())?);
        Ok([
            region.remote().to_bytes(),
            self.endpoint.address()?.to_bytes(),
        ]
        .concat())
    }

    fn meet(&mut self, mut cards: &[u8]) -> Result<()> {
        for rank in 0..RANKS {
            let card;
            (card, cards) = cards[1..].split_at(cards[0].into());
            if rank == self.own {
                continue;
            }
            let peer = self
                .endpoint
                .insert(&Address::from_bytes(&card[TICKET_LEN..])?)?;
            if let Some((former, _)) = self
                .peers
                .insert(rank, (peer, RemoteRegion::from_bytes(&card[..TICKET_LEN])?))
            {
                self.endpoint.address_vector().remove(former)?;
            }
        }
        Ok(())
    }

    /// This round's operations, in the order of posting: expected receives, transmits, and late
    /// receives.
    fn jobs(&mut self) -> Vec<Job> {
        let seed = self.round.seed;
        let mut stages = [Vec::new(), Vec::new(), Vec::new()];
        for other in self.others() {
            let job = |kind| Job { seed, other, kind };
            for (number, message) in self
                .round
                .traffic(other, self.own)
                .messages
                .iter()
                .enumerate()
            {
                match message.is_early {
                    false => stages[0].push(job(Kind::Receive(number))),
                    true if other == self.round.victim && self.random.bool() => {
                        self.postponed.push(job(Kind::Receive(number)));
                    }
                    true => stages[2].push(job(Kind::Receive(number))),
                }
            }
            let outgoing = self.round.traffic(self.own, other);
            stages[1].extend((0..outgoing.messages.len()).map(Kind::Send).map(job));
            stages[1].extend([Kind::SendUntagged, Kind::Read, Kind::Write].map(job));
            stages[1].extend(
                (0..outgoing.atomics)
                    .filter(|_| self.has(Caps::ATOMIC))
                    .map(Kind::Atomic)
                    .map(job),
            );
        }
        for stage in &mut stages {
            self.random.shuffle(stage);
        }
        stages.concat()
    }

    fn exchange(&mut self) -> TestResult {
        for job in self.jobs() {
            self.post(job)?;
            for _ in 0..self.random.u8(..3) {
                self.poll()?;
            }
        }
        while self.untagged.len() < UNTAGGED_RECEIVES {
            self.receive_untagged(vec![0; HEADER + LONGEST_UNTAGGED])?;
        }
        let victim = self.round.victim;
        // A victim that is resumed finishes its part after the survivors have.
        self.finish_with(|rank| rank.0 != victim && rank.1 != victim)
    }

    /// `select` is given this rank and another.
    fn finish_with(&mut self, select: impl Fn((usize, usize)) -> bool) -> TestResult {
        let own = self.own;
        self.wait(LONG, |rank| {
            let is_due = |job: &Job| job.seed == rank.round.seed && select((own, job.other));
            let is_silent = |other| select((own, other)) && !rank.heard.contains(&other);
            !rank.unfinished.keys().any(is_due) && !rank.others().any(is_silent)
        })
    }

    /// Drops the endpoint in the middle of the round, and polls what is left of it.
    fn desert(mut self) -> TestResult {
        let jobs = self.jobs();
        let steps = (self.round.moment * 2.0 * jobs.len() as f64) as usize;
        for step in 0..steps {
            jobs.get(step).map_or(Ok(()), |&job| self.post(job))?;
            self.poll()?;
            thread::yield_now();
        }
        let Self {
            endpoint,
            mut random,
            ..
        } = self;
        let domain = endpoint.domain().clone();
        drop(endpoint);
        for _ in 0..random.u8(..) {
            domain.progress()?;
            thread::yield_now();
        }
        Ok(())
    }

    fn mourn(&mut self) -> TestResult {
        for job in std::mem::take(&mut self.postponed) {
            self.post(job)?;
            self.poll()?;
        }
        // Nothing tells a receive from anyone that its message will never come.
        let is_directed = self.has(Caps::DIRECTED_RECV);
        let own = self.own;
        self.receives
            .cancel(|job| !(is_directed && message(*job, job.other, own).is_directed));
        Ok(())
    }

    fn include_victim(&mut self) -> TestResult {
        for job in std::mem::take(&mut self.postponed) {
            self.post(job)?;
        }
        self.finish_with(|_| true)
    }

    fn check_region(&self) -> TestResult {
        let seed = self.round.seed;
        let memory = self.region.as_ref().expect("the round has begun").memory();
        for other in self.others().filter(|&other| !is_lost(seed, other)) {
            let traffic = self.round.traffic(other, self.own);
            let written =
                memory.to_vec(written_by(other)..written_by(other) + traffic.write_len)?;
            assert!(
                written == contents(seed, other, self.own, traffic.write_len),
                "the write of {other} is wrong"
            );
            let count = memory.cast::<u64>()?.to_vec(other..=other)?[0];
            assert_eq!(
                count,
                if self.has(Caps::ATOMIC) {
                    traffic.atomics
                } else {
                    0
                },
                "the atomics of {other}"
            );
        }
        Ok(())
    }

    fn post(&mut self, job: Job) -> TestResult {
        let peer = self.peers[&job.other].0;
        self.unfinished.insert(job, peer);
        self.start(job).or_else(|error| self.end(job, Err(error)))
    }

    fn start(&mut self, job: Job) -> Result<()> {
        let Job { seed, other, kind } = job;
        let (peer, remote) = self.peers[&other].clone();
        let traffic = self.round.traffic(self.own, other);
        let bytes = |len| contents(seed, self.own, other, len);
        let endpoint = &self.endpoint;
        let transfer = match kind {
            Kind::Receive(_) => {
                let message = message(job, other, self.own);
                let receive = endpoint.recv(vec![0u8; message.len]).tag(message.tag);
                let is_directed = message.is_directed && self.has(Caps::DIRECTED_RECV);
                self.receives.insert(
                    job,
                    if is_directed {
                        receive.source(peer)
                    } else {
                        receive
                    }
                    .post()?,
                );
                return Ok(());
            }
            Kind::Atomic(number) => {
                let counter = remote.cast::<u64>()?.slice(self.own..=self.own)?;
                let op = match number % 2 == 0
                    && endpoint.fetch_atomic_limit::<u64>(atomic::Sum).is_ok()
                {
                    true => endpoint
                        .fetch_atomic(peer, atomic::Sum, vec![1], &counter)
                        .post()?,
                    false => endpoint
                        .atomic(peer, atomic::Sum, vec![1], &counter)
                        .delivered()
                        .post()?,
                };
                self.atomics.insert(job, op);
                return Ok(());
            }
            Kind::Send(_) => {
                let message = message(job, self.own, other);
                let send = endpoint.send(peer, bytes(message.len)).tag(message.tag);
                let send = message
                    .data
                    .into_iter()
                    .fold(send, |send, data| send.data(data));
                if message.is_delivered {
                    send.delivered()
                } else {
                    send
                }
                .post()?
            }
            Kind::SendUntagged => {
                let message = [
                    &seed.to_ne_bytes()[..],
                    &[self.own as u8],
                    &bytes(traffic.untagged_len),
                ]
                .concat();
                endpoint.send(peer, message).post()?
            }
            Kind::Read => endpoint
                .read(peer, vec![0; traffic.read_len], &remote.slice(READABLE..)?)
                .post()?,
            Kind::Write => {
                let place = remote.slice(written_by(self.own)..)?;
                endpoint
                    .write(peer, bytes(traffic.write_len), &place)
                    .delivered()
                    .post()?
            }
        };
        self.transfers.insert(job, transfer);
        Ok(())
    }

    fn receive_untagged(&mut self, buffer: Vec<u8>) -> TestResult {
        self.untagged.insert((), self.endpoint.recv(buffer).post()?);
        Ok(())
    }

    /// Only an operation with a victim may fail.
    fn end(&mut self, job: Job, result: Result<()>) -> TestResult {
        self.unfinished
            .remove(&job)
            .expect("an operation ends once");
        let Err(error) = result else { return Ok(()) };
        let is_cancelled =
            matches!(job.kind, Kind::Receive(_)) && error.kind() == ErrorKind::Cancelled;
        // efa's device answers for a dropped endpoint that cannot close, and its region has gone.
        let is_refused = self.endpoint.info().provider() == "efa"
            && Round::new(job.seed).fate == Fate::DropsEndpoint
            && matches!(job.kind, Kind::Read | Kind::Write)
            && error.kind() == ErrorKind::AccessDenied;
        let is_expected = error.kind() == ErrorKind::Unreachable || is_cancelled || is_refused;
        if is_lost(job.seed, job.other) && is_expected {
            Ok(())
        } else {
            Err(format!("{job:?}: {error:?}").into())
        }
    }

    fn check_source(&self, received: &Received<Vec<u8>>, seed: u64, from: usize, peer: Peer) {
        let is_reported =
            self.has(Caps::SOURCE) && self.endpoint.info().provider() != "udp;ofi_rxd";
        if received.source().is_some() || (is_reported && !is_lost(seed, from)) {
            assert_eq!(
                received.source(),
                Some(peer),
                "the sender of rank {from}'s message in round {seed}"
            );
        }
    }

    fn check_untagged(&mut self, received: &Received<Vec<u8>>) -> TestResult {
        let (header, body) = received.message().split_at(HEADER);
        let seed = u64::from_ne_bytes(header[..8].try_into()?);
        let from = usize::from(header[8]);
        let len = Round::new(seed).traffic(from, self.own).untagged_len;
        assert!(
            body == contents(seed, from, self.own, len),
            "rank {from}'s untagged message is wrong"
        );
        if seed == self.round.seed {
            self.check_source(received, seed, from, self.peers[&from].0);
            assert!(
                self.heard.insert(from),
                "rank {from}'s untagged message came twice"
            );
        } else {
            assert!(
                is_lost(seed, from),
                "rank {from}'s untagged message of round {seed} came again"
            );
        }
        Ok(())
    }

    /// Checks whatever has ended. False if nothing has.
    fn poll(&mut self) -> Result<bool, Box<dyn std::error::Error>> {
        let before = self.unfinished.len();
        self.endpoint.domain().progress()?;
        while let Some((job, result)) = self.receives.try_next() {
            if let Ok(received) = &result {
                let message = message(job, job.other, self.own);
                let expected = contents(job.seed, job.other, self.own, message.len);
                let first = received
                    .message()
                    .iter()
                    .zip(&expected)
                    .position(|(found, due)| found != due);
                assert_eq!(
                    (received.byte_len(), first),
                    (message.len, None),
                    "{job:?}, {message:?}"
                );
                assert_eq!(
                    (received.tag(), received.data()),
                    (message.tag, message.data),
                    "{job:?}"
                );
                self.check_source(received, job.seed, job.other, self.unfinished[&job]);
            }
            self.end(job, result.map(drop).map_err(Error::from))?;
        }
        while let Some((job, result)) = self.transfers.try_next() {
            if let (Kind::Read, Ok(bytes)) = (job.kind, &result) {
                let source = contents(job.seed, job.other, job.other, LONGEST_ACCESS);
                assert!(source.starts_with(bytes), "{job:?} is wrong");
            }
            self.end(job, result.map(drop).map_err(Error::from))?;
        }
        while let Some((job, result)) = self.atomics.try_next() {
            let count = Round::new(job.seed).traffic(self.own, job.other).atomics;
            assert!(
                result.iter().all(|values| values[0] <= count),
                "{job:?} fetched {result:?}"
            );
            self.end(job, result.map(drop).map_err(Error::from))?;
        }
        while let Some(((), result)) = self.untagged.try_next() {
            match result {
                Ok(received) => {
                    self.check_untagged(&received)?;
                    self.receive_untagged(received.into_buffer())?;
                }
                Err(failed) => assert_eq!(failed.kind(), ErrorKind::Unreachable, "{failed}"),
            }
        }
        Ok(self.unfinished.len() < before)
    }

    fn wait(&mut self, limit: Duration, mut is_done: impl FnMut(&Self) -> bool) -> TestResult {
        let start = Instant::now();
        let mut last_moved = start;
        while !is_done(self) {
            if start.elapsed() > limit {
                let left: Vec<_> = self.unfinished.keys().collect();
                return Err(format!(
                    "stuck with {left:?}, and untagged messages from {:?}",
                    self.heard
                )
                .into());
            }
            if self.poll()? {
                last_moved = Instant::now();
            }
            match last_moved.elapsed() {
                quiet if quiet > Duration::from_millis(1) => {
                    thread::sleep((quiet / 16).min(Duration::from_millis(1)))
                }
                _ => thread::yield_now(),
            }
        }
        Ok(())
    }
}

fn message(job: Job, from: usize, to: usize) -> Message {
    let (Kind::Send(number) | Kind::Receive(number)) = job.kind else {
        panic!("{job:?} is no tagged message")
    };
    Round::new(job.seed).traffic(from, to).messages[number]
}

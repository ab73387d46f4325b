//! The side that writes: the paths to one peer, and the transfers over them.

use super::frame::{Body, Frame, VERSION};
use efa::Rail;
use libfabric::{
    Address, Error, ErrorKind, Op, Peer, RegionSlice, RemoteRegion, Result, Threading,
};
use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    time::Duration,
};

type Write<M> = Op<RegionSlice<u8, M>, M>;

/// How many stripes one path has under way.
const STRIPES_PER_PATH: usize = 4;
/// How often a request is made again.
const RETRY: Duration = Duration::from_millis(100);

/// What a transfer moves, with a slice and a ticket for each rail.
pub(super) struct Job<M: Threading> {
    pub(super) local: Vec<RegionSlice<u8, M>>,
    pub(super) remote: Vec<RemoteRegion>,
    /// The length of a page, and the pairs of pages.
    pub(super) pages: Option<(usize, Vec<(usize, usize)>)>,
    pub(super) id: u64,
}

/// Some of a transfer's bytes, or of its pairs of pages.
type Stripe = (u64, Range<usize>);

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// For a path that has stripes under way to finish one.
    pub(super) stall: Duration,
    /// For a peer that has transfers under way to give any sign.
    pub(super) silence: Duration,
}

/// One of our rails, and one of the peer's.
struct Path<M: Threading> {
    ours: usize,
    theirs: usize,
    control: Peer,
    request: Option<Op<Vec<u8>, M>>,
    /// The peer's endpoint, while this path is in use.
    target: Option<Peer>,
    /// That of the endpoint which it last wrote to.
    epoch: u64,
    under_way: Vec<(Stripe, Write<M>)>,
    /// Stripes that may still land, until the peer has replaced that endpoint.
    in_doubt: Vec<Stripe>,
    stalled_for: Duration,
}

pub(super) struct Sender<M: Threading> {
    number: u32,
    nonce: u64,
    paths: Vec<Path<M>>,
    waiting: VecDeque<Stripe>,
    /// With the number of stripes that have not landed. At none, the peer is being told.
    jobs: BTreeMap<u64, (Job<M>, usize)>,
    next_transfer: u64,
    pub(super) results: BTreeMap<u64, Result<()>>,
    silent_for: Duration,
    since_retry: Duration,
    turn: usize,
}

impl<M: Threading> Sender<M> {
    /// Every rail of either side gets a path.
    pub(super) fn new(rails: &[Rail<M>], controls: &[&Address], number: u32) -> Result<Self> {
        let path = |index: usize| {
            let (ours, theirs) = (index % rails.len(), index % controls.len());
            let control = rails[ours].control().insert(controls[theirs])?;
            let (under_way, in_doubt, stalled_for) = Default::default();
            Ok(Path {
                ours,
                theirs,
                control,
                request: None,
                target: None,
                epoch: 0,
                under_way,
                in_doubt,
                stalled_for,
            })
        };
        Ok(Self {
            number,
            nonce: crate::nonce(),
            paths: (0..rails.len().max(controls.len()))
                .map(path)
                .collect::<Result<_>>()?,
            waiting: VecDeque::new(),
            jobs: BTreeMap::new(),
            next_transfer: 0,
            results: BTreeMap::new(),
            silent_for: Duration::ZERO,
            since_retry: RETRY,
            turn: 0,
        })
    }

    pub(super) fn their_rails(&self) -> usize {
        self.paths
            .iter()
            .map(|path| path.theirs + 1)
            .max()
            .unwrap_or(0)
    }

    pub(super) fn live_paths(&self) -> usize {
        self.paths
            .iter()
            .filter(|path| path.target.is_some())
            .count()
    }

    pub(super) fn knows(&self, transfer: u64) -> bool {
        self.jobs.contains_key(&transfer) || self.results.contains_key(&transfer)
    }

    /// Cuts `len` bytes or pairs into stripes of `step`.
    pub(super) fn add(&mut self, job: Job<M>, len: usize, step: usize) -> u64 {
        let transfer = self.next_transfer;
        self.next_transfer += 1;
        self.waiting.extend(
            (0..len)
                .step_by(step)
                .map(|start| (transfer, start..len.min(start + step))),
        );
        self.jobs.insert(transfer, (job, len.div_ceil(step)));
        if len == 0 {
            self.since_retry = RETRY;
        }
        transfer
    }

    /// Moves everything on. True if a stripe has landed.
    pub(super) fn poll(
        &mut self,
        rails: &[Rail<M>],
        elapsed: Duration,
        timeouts: Timeouts,
    ) -> bool {
        let mut has_moved = false;
        for index in 0..self.paths.len() {
            has_moved |= self.collect(rails, index, elapsed, timeouts.stall);
        }
        // One each in turn, so that a short transfer is spread too.
        for index in (0..self.paths.len() * STRIPES_PER_PATH)
            .map(|step| step % self.paths.len())
            .collect::<Vec<_>>()
        {
            self.start(rails, index);
        }
        self.since_retry += elapsed;
        if self.since_retry >= RETRY {
            self.since_retry = Duration::ZERO;
            self.retry(rails);
        }
        self.silent_for = if self.jobs.is_empty() || has_moved {
            Duration::ZERO
        } else {
            self.silent_for + elapsed
        };
        if self.silent_for >= timeouts.silence {
            let message = format!(
                "no rail has carried anything to the peer for {:?}",
                timeouts.silence
            );
            self.fail(&Error::new(ErrorKind::Unreachable, message));
        }
        has_moved
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.waiting.clear();
        let failed = std::mem::take(&mut self.jobs).into_keys();
        self.results
            .extend(failed.map(|transfer| (transfer, Err(error.clone()))));
    }

    fn collect(
        &mut self,
        rails: &[Rail<M>],
        index: usize,
        elapsed: Duration,
        stall: Duration,
    ) -> bool {
        let mut has_moved = false;
        let mut trouble = None;
        while let Some(place) = self.paths[index]
            .under_way
            .iter()
            .position(|(_, write)| write.is_done())
        {
            let (stripe, write) = self.paths[index].under_way.remove(place);
            match write.wait() {
                Ok(_) => {
                    has_moved = true;
                    self.land(rails, stripe.0, index);
                }
                Err(failed) => {
                    self.paths[index].in_doubt.push(stripe);
                    trouble = Some(failed.to_string());
                }
            }
        }
        let path = &mut self.paths[index];
        path.stalled_for = if has_moved || path.under_way.is_empty() {
            Duration::ZERO
        } else {
            path.stalled_for + elapsed
        };
        if let Some(trouble) = trouble.or_else(|| {
            (path.stalled_for >= stall).then(|| format!("it stood still for {stall:?}"))
        }) {
            log::warn!("rail {} is given up for now: {trouble}", path.ours);
            path.leave(rails);
            self.since_retry = RETRY;
        }
        has_moved
    }

    fn land(&mut self, rails: &[Rail<M>], transfer: u64, via: usize) {
        let Some((_, left)) = self.jobs.get_mut(&transfer) else {
            return;
        };
        *left -= 1;
        if *left == 0 {
            self.announce(rails, transfer, via);
        }
    }

    fn announce(&mut self, rails: &[Rail<M>], transfer: u64, via: usize) {
        let floor = self.jobs.keys().next().copied().unwrap_or(transfer);
        let id = self.jobs[&transfer].0.id;
        self.request(
            rails,
            via,
            Body::Landed {
                sender: self.nonce,
                transfer,
                floor,
                id,
            },
        );
    }

    fn start(&mut self, rails: &[Rail<M>], index: usize) {
        let path = &mut self.paths[index];
        let Some(target) = path
            .target
            .filter(|_| path.under_way.len() < STRIPES_PER_PATH)
        else {
            return;
        };
        let Some((transfer, share)) = self.waiting.pop_front() else {
            return;
        };
        let Some((job, _)) = self.jobs.get(&transfer) else {
            return;
        };
        let (endpoint, local, remote) = (
            rails[path.ours].data(),
            &job.local[path.ours],
            &job.remote[path.theirs],
        );
        let post = || {
            let write = match &job.pages {
                Some((len, pairs)) => endpoint.write_pages(
                    target,
                    local.clone(),
                    remote,
                    *len,
                    pairs[share.clone()].iter().copied(),
                ),
                None => endpoint.write(
                    target,
                    local.slice(share.clone())?,
                    &remote.slice(share.clone())?,
                ),
            };
            Ok::<_, Error>(write.delivered().post()?)
        };
        match post() {
            Ok(write) => path.under_way.push(((transfer, share), write)),
            // The transfer is at fault, and no other rail would do better.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::AccessDenied | ErrorKind::Unsupported
                ) =>
            {
                self.jobs.remove(&transfer);
                self.results.insert(transfer, Err(error));
            }
            Err(_) => {
                self.waiting.push_front((transfer, share));
                path.leave(rails);
            }
        }
    }

    /// Asks again for whatever is unanswered, each time by another path.
    fn retry(&mut self, rails: &[Rail<M>]) {
        self.turn += 1;
        let mut usable: Vec<_> = (0..self.paths.len())
            .filter(|&index| self.paths[index].target.is_some())
            .collect();
        if usable.is_empty() {
            usable.extend(0..self.paths.len());
        }
        let other = usable[self.turn % usable.len()];
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            let (via, least) = if path.in_doubt.is_empty() {
                (index, 0)
            } else {
                (other, path.epoch + 1)
            };
            if path.target.is_none() {
                self.request(
                    rails,
                    via,
                    Body::Where {
                        rail: path.theirs as u64,
                        least,
                        via: via as u64,
                    },
                );
            }
        }
        let whole = self.jobs.iter().filter(|(_, (_, left))| *left == 0);
        for transfer in whole.map(|(&transfer, _)| transfer).collect::<Vec<_>>() {
            self.announce(rails, transfer, other);
        }
    }

    /// A request that cannot be sent is like one that was lost.
    fn request(&mut self, rails: &[Rail<M>], via: usize, body: Body) {
        let path = &mut self.paths[via];
        let endpoint = rails[path.ours].control();
        // Requests must not pile up before a broken link.
        let is_stuck = path.target.is_none()
            && path
                .request
                .as_ref()
                .is_some_and(|request| !request.is_done());
        if let (false, Ok(address)) = (is_stuck, endpoint.address()) {
            let frame = Frame {
                version: VERSION,
                peer: self.number,
                body,
                address: &address.to_bytes(),
            };
            path.request = endpoint.send(path.control, frame.to_bytes()).post().ok();
        }
    }

    pub(super) fn hear(&mut self, rails: &[Rail<M>], answer: Frame<'_>) {
        match answer.body {
            Body::Noted { transfer }
                if self.jobs.get(&transfer).is_some_and(|(_, left)| *left == 0) =>
            {
                self.silent_for = Duration::ZERO;
                self.jobs.remove(&transfer);
                self.results.insert(transfer, Ok(()));
            }
            Body::Here { rail, epoch, via } => {
                let paths = self
                    .paths
                    .iter_mut()
                    .enumerate()
                    .filter(|(_, path)| path.theirs as u64 == rail);
                for (index, path) in paths {
                    if epoch > path.epoch {
                        path.leave(rails);
                        path.epoch = epoch;
                        path.in_doubt
                            .drain(..)
                            .rev()
                            .for_each(|stripe| self.waiting.push_front(stripe));
                    }
                    // An answer that came by a path shows that it works.
                    if (index as u64, epoch) == (via, path.epoch)
                        && path.target.is_none()
                        && path.in_doubt.is_empty()
                    {
                        let address = Address::from_bytes(answer.address);
                        path.target = address
                            .and_then(|address| rails[path.ours].data().insert(&address))
                            .ok();
                    }
                }
            }
            _ => {}
        }
    }
}

impl<M: Threading> Path<M> {
    fn leave(&mut self, rails: &[Rail<M>]) {
        for (stripe, write) in self.under_way.drain(..) {
            write.cancel();
            self.in_doubt.push(stripe);
        }
        if let Some(target) = self.target.take() {
            let _ = rails[self.ours].data().address_vector().remove(target);
        }
    }
}

//! Writes that survive the loss of a rail.

mod frame;
mod sender;
mod target;

use crate::{invalid, other_version};
use efa::{RailAddress, RailRegion, Rails, RemoteRailRegion};
use frame::{Body, Frame, LONGEST, VERSION};
use libfabric::{
    Address, Caps, Domain, Error, ErrorKind, MrMode, OpSet, Peer, Received, Result, Shared,
    Threading, bytemuck::Pod, wait_until,
};
use sender::{Job, Sender, Timeouts};
use std::{
    collections::HashMap,
    fmt,
    ops::RangeBounds,
    time::{Duration, Instant},
};
use target::Target;

const STRIPE_LEN: usize = 1 << 20;
const RECEIVES_PER_RAIL: usize = 16;
/// A longer gap between polls is this side's own doing, and no rail's.
const LONGEST_STEP: Duration = Duration::from_millis(50);

/// A peer of a [`Failover`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FailoverPeer(u32);

/// A write of a [`Failover`], to [`wait`](Failover::wait) for.
#[derive(Debug, PartialEq, Eq, Hash)]
#[must_use = "its result is kept until it is waited for"]
pub struct Transfer(FailoverPeer, u64);

/// [`Rails`] that survive: the stripes of a rail that fails are sent again on the others, and the
/// rail is used again once it works. Peers may have different numbers of rails.
///
/// Each write has an id, under which its target counts it exactly once, when all of it has landed.
/// Nothing of it lands after that. Both sides move only inside these methods, so a target waits in
/// [`wait_landed`](Self::wait_landed) or calls [`progress`](Self::progress).
///
/// ```
/// use efa::{RailRegion, Rails};
/// use libfabric::{Access, Caps, Hints, Memory};
/// use libfabric_protocols::Failover;
/// use std::time::Duration;
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::MSG | Caps::RMA).loopback().first()?;
/// let mut group = Failover::new(Rails::open(&[info.clone(), info])?)?;
/// let itself = group.insert(&group.rails().address()?)?;
/// let source = RailRegion::new(group.rails(), &Memory::from_vec(vec![7u8; 1 << 22]), Access::empty())?;
/// let target = RailRegion::new(group.rails(), &Memory::zeroed(1 << 22)?, Access::REMOTE_WRITE)?;
///
/// let transfer = group.write(itself, &source, .., &target.remote(), 5)?;
/// group.wait_landed(5, Duration::from_secs(30))?;
/// assert!(target.memory().to_vec(..)? == source.memory().to_vec(..)?);
/// group.wait(transfer)?;
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Failover<M: Threading = Shared> {
    /// By rail.
    receives: OpSet<Received<Vec<u8>>, usize, M>,
    senders: Vec<Sender<M>>,
    target: Target<M>,
    /// Those that have made requests, by the rail that they came on.
    requesters: HashMap<(usize, Address), Peer>,
    timeouts: Timeouts,
    last_poll: Instant,
    domains: Vec<Domain<M>>,
    rails: Rails<M>,
}

impl<M: Threading> Failover<M> {
    /// Takes over `rails`, which need [`Caps::MSG`] too. Their endpoints then serve nothing else.
    pub fn new(rails: Rails<M>) -> Result<Self> {
        let mut receives = OpSet::new();
        for (index, rail) in rails.rails().iter().enumerate() {
            let info = rail.domain().info();
            if !info.caps().contains(Caps::MSG) || info.mr_mode().contains(MrMode::ENDPOINT) {
                let message = format!(
                    "failover needs FI_MSG, and regions that outlive an endpoint, which {info} lacks"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            for _ in 0..RECEIVES_PER_RAIL {
                receives.insert(index, rail.control().recv(vec![0; LONGEST]).post()?);
            }
        }
        Ok(Self {
            receives,
            senders: Vec::new(),
            target: Target::new(rails.rails())?,
            requesters: HashMap::new(),
            timeouts: Timeouts {
                stall: Duration::from_secs(2),
                silence: Duration::from_secs(30),
            },
            last_poll: Instant::now(),
            domains: rails
                .rails()
                .iter()
                .map(|rail| rail.domain().clone())
                .collect(),
            rails,
        })
    }

    /// For the group's address, and to register regions on.
    pub fn rails(&self) -> &Rails<M> {
        &self.rails
    }

    /// A rail is given up once it has finished no stripe of 1 MiB for `rail`, and a peer's
    /// transfers fail once none has for `peer`. The defaults are 2 s and 30 s.
    pub fn set_timeouts(&mut self, rail: Duration, peer: Duration) {
        self.timeouts = Timeouts {
            stall: rail,
            silence: peer,
        };
    }

    /// Makes another `Failover` a peer to write to.
    pub fn insert(&mut self, address: &RailAddress) -> Result<FailoverPeer> {
        let number = self.senders.len() as u32;
        self.senders.push(Sender::new(
            self.rails.rails(),
            &address.controls().collect::<Vec<_>>(),
            number,
        )?);
        Ok(FailoverPeer(number))
    }

    /// How many pairs of rails lead to `peer` just now.
    pub fn live_rails(&self, peer: FailoverPeer) -> usize {
        self.senders
            .get(peer.0 as usize)
            .map_or(0, Sender::live_paths)
    }

    /// Starts to write `range` of `local` to the start of `remote`. Leave those elements as they
    /// are until it is over.
    pub fn write<T: Pod>(
        &mut self,
        peer: FailoverPeer,
        local: &RailRegion<T, M>,
        range: impl RangeBounds<usize>,
        remote: &RemoteRailRegion<T>,
        id: u64,
    ) -> Result<Transfer> {
        let job = self.job(peer, local, range, remote, id)?;
        let (len, room) = (job.local[0].len(), job.remote[0].len());
        if len > room {
            return Err(invalid(format!(
                "{len} bytes do not fit a remote region of {room}"
            )));
        }
        self.start(peer, job, len, STRIPE_LEN)
    }

    /// Like [`write`](Self::write), for pairs of a local and a remote page of `page_len` elements.
    pub fn write_pages<T: Pod>(
        &mut self,
        peer: FailoverPeer,
        local: &RailRegion<T, M>,
        remote: &RemoteRailRegion<T>,
        page_len: usize,
        pages: impl IntoIterator<Item = (usize, usize)>,
        id: u64,
    ) -> Result<Transfer> {
        let job = self.job(peer, local, .., remote, id)?;
        let (pairs, len): (Vec<_>, _) = (
            pages.into_iter().collect(),
            page_len.saturating_mul(size_of::<T>()),
        );
        let counts = job.local[0]
            .len()
            .checked_div(len)
            .zip(job.remote[0].len().checked_div(len));
        let (here, there) = counts.ok_or_else(|| invalid("a page cannot be empty"))?;
        if let Some(pair) = pairs.iter().find(|pair| pair.0 >= here || pair.1 >= there) {
            return Err(invalid(format!(
                "pages {pair:?} are not among the {here} local and {there} remote pages"
            )));
        }
        let count = pairs.len();
        self.start(
            peer,
            Job {
                pages: Some((len, pairs)),
                ..job
            },
            count,
            STRIPE_LEN.div_ceil(len),
        )
    }

    fn job<T: Pod>(
        &self,
        peer: FailoverPeer,
        local: &RailRegion<T, M>,
        range: impl RangeBounds<usize>,
        remote: &RemoteRailRegion<T>,
        id: u64,
    ) -> Result<Job<M>> {
        let sender = self
            .senders
            .get(peer.0 as usize)
            .ok_or_else(|| invalid("the peer is another group's"))?;
        if (local.regions().len(), remote.regions().len())
            != (self.domains.len(), sender.their_rails())
        {
            return Err(invalid("a region is registered on another group of rails"));
        }
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        Ok(Job {
            local: local
                .regions()
                .iter()
                .map(|region| region.slice(range)?.cast())
                .collect::<Result<_>>()?,
            remote: remote
                .regions()
                .iter()
                .map(|ticket| ticket.cast())
                .collect::<Result<_>>()?,
            pages: None,
            id,
        })
    }

    fn start(
        &mut self,
        peer: FailoverPeer,
        job: Job<M>,
        len: usize,
        step: usize,
    ) -> Result<Transfer> {
        let transfer = Transfer(peer, self.senders[peer.0 as usize].add(job, len, step));
        self.progress().map(|()| transfer)
    }

    /// Blocks until the target has counted the transfer.
    ///
    /// # Errors
    /// `Unreachable` once no rail has carried anything for the [timeout](Self::set_timeouts). Parts
    /// of the transfer may then still land.
    pub fn wait(&mut self, Transfer(peer, transfer): Transfer) -> Result<()> {
        let index = peer.0 as usize;
        if !self
            .senders
            .get(index)
            .is_some_and(|sender| sender.knows(transfer))
        {
            return Err(invalid("the transfer is another group's"));
        }
        self.wait_for(Duration::MAX, |group| {
            group.senders[index].results.remove(&transfer)
        })?
        .expect("there is no deadline")
    }

    /// Blocks until a transfer with this id has landed, and takes it. Others are kept for later.
    pub fn wait_landed(&mut self, id: u64, timeout: Duration) -> Result<()> {
        self.wait_for(timeout, |group| group.target.take(id).then_some(()))?
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::TimedOut,
                    format!("no transfer with id {id} landed within {timeout:?}"),
                )
            })
    }

    fn wait_for<R>(
        &mut self,
        timeout: Duration,
        mut look: impl FnMut(&mut Self) -> Option<R>,
    ) -> Result<Option<R>> {
        let domains = self.domains.clone();
        let start = Instant::now();
        loop {
            // Each step begins a new wait, which stays awake at first.
            let step = wait_until(
                &domains,
                Some(timeout.saturating_sub(start.elapsed())),
                || match self.poll() {
                    Ok(has_moved) => look(self).map(Some).or(has_moved.then_some(None)).map(Ok),
                    Err(error) => Some(Err(error)),
                },
            )?;
            match step.transpose()? {
                Some(None) if start.elapsed() < timeout => {}
                found => return Ok(found.flatten()),
            }
        }
    }

    /// Moves everything on, once.
    pub fn progress(&mut self) -> Result<()> {
        self.rails.progress()?;
        self.poll().map(drop)
    }

    fn poll(&mut self) -> Result<bool> {
        let now = Instant::now();
        let elapsed = (now - std::mem::replace(&mut self.last_poll, now)).min(LONGEST_STEP);
        for _ in 0..self.receives.len() {
            let Some((rail, received)) = self.receives.try_next() else {
                break;
            };
            if let Some(frame) = received
                .as_ref()
                .ok()
                .and_then(|received| Frame::parse(received.message()))
            {
                if let Err(error) = self.take(rail, frame) {
                    log::warn!("a request on rail {rail} is left unanswered: {error}");
                }
            }
            let buffer = received.map_or_else(|_| vec![0; LONGEST], Received::into_buffer);
            self.receives.insert(
                rail,
                self.rails.rails()[rail].control().recv(buffer).post()?,
            );
        }
        let rails = self.rails.rails();
        // The failures of what was given up. Nothing waits for them.
        for endpoint in rails.iter().flat_map(|rail| [rail.data(), rail.control()]) {
            drop(endpoint.transmit_queue().try_event());
        }
        Ok(self.senders.iter_mut().fold(false, |has_moved, sender| {
            sender.poll(rails, elapsed, self.timeouts) | has_moved
        }))
    }

    fn take(&mut self, rail: usize, frame: Frame<'_>) -> Result<()> {
        if matches!(frame.body, Body::Here { .. } | Body::Noted { .. }) {
            match self.senders.get_mut(frame.peer as usize) {
                Some(sender) if frame.version == VERSION => sender.hear(self.rails.rails(), frame),
                Some(sender) => sender.fail(&other_version("failover", frame.version, VERSION)),
                None => {}
            }
            return Ok(());
        }
        let answer = match frame.version {
            VERSION => self.target.answer(frame.body)?,
            _ => Some((Body::Noted { transfer: u64::MAX }, Vec::new())),
        };
        let Some((body, address)) = answer else {
            return Ok(());
        };
        let endpoint = self.rails.rails()[rail].control();
        let key = (rail, Address::from_bytes(frame.address)?);
        let requester = self
            .requesters
            .get(&key)
            .map_or_else(|| endpoint.insert(&key.1), |&peer| Ok(peer))?;
        self.requesters.insert(key, requester);
        let answer = Frame {
            version: VERSION,
            peer: frame.peer,
            body,
            address: &address,
        };
        Ok(endpoint
            .send(requester, answer.to_bytes())
            .post()
            .map(drop)?)
    }
}

impl<M: Threading> Drop for Failover<M> {
    /// The last answers may not have left yet.
    fn drop(&mut self) {
        for rail in self.rails.rails() {
            let _ = rail.control().flush(Duration::from_millis(100));
        }
    }
}

impl<M: Threading> fmt::Debug for Failover<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failover").field(&self.rails).finish()
    }
}

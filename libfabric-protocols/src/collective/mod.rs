//! Collectives made of tagged messages.

mod algorithms;
mod exchange;

use crate::{invalid, other_version};
use algorithms::Ranks;
use exchange::Exchanger;
use libfabric::{
    Caps, Endpoint, Error, ErrorKind, Order, Peer, Result, Shared, Threading,
    bytemuck::{Pod, cast_slice, cast_slice_mut},
};
use std::{fmt, time::Duration};

/// The first barrier carries it, and is the same in every version.
const VERSION: u8 = 1;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The ranks of a job, with collectives that run on any provider that has tags.
///
/// Every rank makes the same calls, in the same order, with the same lengths. If a rank dies, the
/// others' calls fail with `Unreachable` and its number. After any failure the endpoint is closed,
/// and later calls give the same error.
///
/// ```
/// use libfabric::{Caps, Domain, Endpoint, Hints};
/// use libfabric_protocols::Communicator;
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::TAGGED | Caps::DIRECTED_RECV).loopback().first()?;
/// let endpoint = Endpoint::open(&Domain::open(&info)?)?;
/// let peers = vec![endpoint.insert(&endpoint.address()?)?]; // in a job: `job.peers(&endpoint)?`
/// let mut ranks = Communicator::new(endpoint, peers, 0)?;
///
/// let mut gradients = [0.5f32; 1000];
/// ranks.all_reduce(&mut gradients, |a, b| a + b)?;
/// assert_eq!(gradients[0], 0.5 * ranks.size() as f32);
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Communicator<M: Threading = Shared> {
    exchanger: Result<Exchanger<M>>,
    rank: usize,
    size: usize,
    scratch: Vec<u128>,
    /// Still set if `combine` panicked, which leaves this rank out of step with the others.
    is_midway: bool,
}

impl<M: Threading> Communicator<M> {
    /// Takes over an endpoint with [`Caps::TAGGED`] and [`Caps::DIRECTED_RECV`], of which no other
    /// handle must be kept. `peers` are all ranks in order, this one included. It is collective.
    pub fn new(endpoint: Endpoint<M>, peers: Vec<Peer>, rank: usize) -> Result<Self> {
        let (info, size) = (endpoint.info(), peers.len());
        if !(info.caps().contains(Caps::TAGGED | Caps::DIRECTED_RECV)
            && info.transmit_order().contains(Order::SAS))
        {
            let message = format!(
                "collectives need FI_TAGGED, FI_DIRECTED_RECV and messages in order, which {info} lacks"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if rank >= size {
            return Err(invalid(format!("there is no rank {rank} among {size}")));
        }
        let exchanger = Ok(Exchanger::new(endpoint, peers, rank, DEFAULT_TIMEOUT)?);
        let mut communicator = Self {
            exchanger,
            rank,
            size,
            scratch: Vec::new(),
            is_midway: false,
        };
        match communicator.run(|mut ranks| ranks.barrier(VERSION))? {
            Some(theirs) => Err(other_version("collective", theirs, VERSION)),
            None => Ok(communicator),
        }
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How long a collective waits for a rank that lives and does not answer. The default is ten
    /// minutes.
    pub fn set_timeout(&mut self, timeout: Duration) {
        if let Ok(exchanger) = &mut self.exchanger {
            exchanger.timeout = timeout;
        }
    }

    /// Waits until every rank has called this.
    pub fn barrier(&mut self) -> Result<()> {
        self.run(|mut ranks| ranks.barrier(VERSION)).map(drop)
    }

    /// Gives every rank the `data` of `root`.
    pub fn broadcast<T: Pod>(&mut self, root: usize, data: &mut [T]) -> Result<()> {
        if root >= self.size {
            return Err(invalid(format!(
                "there is no rank {root} among {}",
                self.size
            )));
        }
        self.run(|mut ranks| ranks.broadcast(root, cast_slice_mut(data)))
    }

    /// Fills `all` with the `own` of each rank, in order.
    pub fn all_gather<T: Pod>(&mut self, own: &[T], all: &mut [T]) -> Result<()> {
        self.check_blocks(own.len(), all.len())?;
        self.run(|mut ranks| ranks.all_gather(cast_slice(own), cast_slice_mut(all)))
    }

    /// Replaces each element by the combination of every rank's, which has the same bits on all.
    /// `combine` must not care for order or grouping, beyond rounding.
    pub fn all_reduce<T: Pod>(
        &mut self,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        if align_of::<T>() > align_of::<u128>() {
            return Err(invalid("an element can be aligned to at most 16 bytes"));
        }
        self.run(|mut ranks| ranks.all_reduce(data, combine))
    }

    /// Cuts `sent` into a block for each rank, and fills `received` with the block from each.
    pub fn all_to_all<T: Pod>(&mut self, sent: &[T], received: &mut [T]) -> Result<()> {
        let block = sent.len().div_ceil(self.size);
        self.check_blocks(block, sent.len())?;
        self.check_blocks(block, received.len())?;
        self.run(|mut ranks| ranks.all_to_all(cast_slice(sent), cast_slice_mut(received)))
    }

    fn check_blocks(&self, block: usize, len: usize) -> Result<()> {
        match block.checked_mul(self.size) == Some(len) {
            true => Ok(()),
            false => Err(invalid(format!(
                "{len} elements are not {block} for each of {} ranks",
                self.size
            ))),
        }
    }

    #[inline]
    fn run<R>(&mut self, collective: impl FnOnce(Ranks<'_, M>) -> Result<R>) -> Result<R> {
        let exchanger = self.exchanger.as_mut().map_err(|error| error.clone())?;
        let result = if std::mem::replace(&mut self.is_midway, true) {
            let message = format!("rank {} panicked in an earlier collective", self.rank);
            Err(Error::new(ErrorKind::Other, message))
        } else {
            collective(Ranks {
                exchanger,
                rank: self.rank,
                size: self.size,
                scratch: &mut self.scratch,
            })
        };
        self.is_midway = false;
        let result = result.map_err(|error| exchanger.give_notice(error));
        result.inspect_err(|error| self.exchanger = Err(error.clone()))
    }
}

impl<M: Threading> fmt::Debug for Communicator<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish()
    }
}

//! Learning that every stripe of a write has landed.
//!
//! Each stripe carries the same 32 bits of immediate data, a *notice*: the tag in the high 24, and the write's number
//! of stripes in the low 8. The target counts them, so their order does not matter.

use super::Rails;
use crate::invalid;
use libfabric::{Error, ErrorKind, Event, Result, Threading, extension};
use std::{collections::HashMap, time::Duration};

const COUNT_BITS: u32 = 8;
const MOST_TAG: u32 = u32::MAX >> COUNT_BITS;
/// So that a busy rail does not keep a wait from the others.
const EVENTS_PER_TURN: usize = 256;

fn check_tag(tag: u32) -> Result<()> {
    if tag <= MOST_TAG { Ok(()) } else { Err(invalid(format!("a tag is at most {MOST_TAG:#x}, not {tag:#x}"))) }
}

pub(super) fn notice(tag: u32, stripes: usize) -> Result<u64> {
    check_tag(tag).map(|()| u64::from(tag) << COUNT_BITS | stripes as u64)
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// By notice, the stripes that do not yet add up to a write.
    stripes: HashMap<u64, u64>,
    /// By tag.
    writes: HashMap<u64, usize>,
}

impl Arrivals {
    fn record(&mut self, notice: u64) {
        let stripes = self.stripes.entry(notice).or_default();
        *stripes += 1;
        if *stripes >= notice % (1 << COUNT_BITS) {
            self.stripes.remove(&notice);
            *self.writes.entry(notice >> COUNT_BITS).or_default() += 1;
        }
    }

    fn landed(&self, tag: u32) -> usize {
        self.writes.get(&tag.into()).copied().unwrap_or(0)
    }

    fn take(&mut self, tag: u32, writes: usize) -> bool {
        match self.landed(tag).checked_sub(writes) {
            None => return false,
            Some(0) => self.writes.remove(&tag.into()),
            Some(left) => self.writes.insert(tag.into(), left),
        };
        true
    }
}

impl<M: Threading> Rails<M> {
    /// Blocks until so many `writes` that [`notify`](crate::RailWrite::notify) `tag` have landed in full, and takes
    /// them. Writes with other tags are kept for later, and so are these after an error.
    ///
    /// Stripes do not say which write they are of, so `writes` must be all that can be under way with this tag.
    ///
    /// # Errors
    /// Besides a timeout: a rail's own failure, or that of a [`RailOp`](crate::RailOp) that was dropped.
    pub fn wait_landed(&self, tag: u32, writes: usize, timeout: Duration) -> Result<()> {
        let look = || self.try_landed(tag, writes).map(|landed| landed.then_some(())).transpose();
        extension::wait_until(&self.domains, Some(timeout), look)?.unwrap_or_else(|| {
            let landed = self.arrivals.lock().landed(tag);
            let message = format!("only {landed} of {writes} writes with tag {tag} landed within {timeout:?}");
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }

    /// Like [`wait_landed`](Self::wait_landed), but polls once, and says whether it took the writes.
    pub fn try_landed(&self, tag: u32, writes: usize) -> Result<bool> {
        check_tag(tag)?;
        // In a child of `fork` this fails before the lock is taken, which a thread that is gone may hold.
        self.on_each(|_, rail| {
            let queue = rail.data().receive_queue();
            for event in std::iter::from_fn(|| queue.try_event()).take(EVENTS_PER_TURN) {
                match event {
                    Event::RemoteWrite { data, .. } => self.arrivals.lock().record(data),
                    Event::Error(error) => return Err(error),
                    _ => {}
                }
            }
            Ok(())
        })?;
        Ok(self.arrivals.lock().take(tag, writes))
    }
}

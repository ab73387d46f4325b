//! Learning that every stripe of a write has landed.
//!
//! Each stripe carries the same 32 bits of immediate data, a *notice*: the id in the high 24, and
//! the write's number of stripes in the low 8. The target counts them, so their order does not
//! matter.

use super::Rails;
use crate::invalid;
use libfabric::{Error, ErrorKind, Event, Result, Threading};
use std::{collections::HashMap, time::Duration};

const COUNT_BITS: u32 = 8;
const MOST_ID: u32 = u32::MAX >> COUNT_BITS;
/// So that a busy rail does not keep a wait from the others.
const EVENTS_PER_TURN: usize = 256;

fn check_id(id: u32) -> Result<()> {
    if id <= MOST_ID {
        Ok(())
    } else {
        Err(invalid(format!(
            "an id is at most {MOST_ID:#x}, not {id:#x}"
        )))
    }
}

pub(super) fn notice(id: u32, stripes: usize) -> Result<u64> {
    check_id(id).map(|()| u64::from(id) << COUNT_BITS | stripes as u64)
}

#[derive(Default)]
pub(super) struct Arrivals {
    /// By notice, the stripes that do not yet add up to a write.
    stripes: HashMap<u64, u64>,
    /// By id.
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

    fn landed(&self, id: u32) -> usize {
        self.writes.get(&id.into()).copied().unwrap_or(0)
    }

    fn take(&mut self, id: u32, writes: usize) -> bool {
        match self.landed(id).checked_sub(writes) {
            None => return false,
            Some(0) => self.writes.remove(&id.into()),
            Some(left) => self.writes.insert(id.into(), left),
        };
        true
    }
}

impl<M: Threading> Rails<M> {
    /// Blocks until so many `writes` that [`notify`](crate::RailWriteBuilder::notify) `id` have
    /// landed in full, and takes them. Writes with other ids are kept for later, and so are these
    /// after an error.
    ///
    /// Stripes do not say which write they are of, so `writes` must be all that can be under way
    /// with this id.
    ///
    /// # Errors
    /// Besides a timeout: a rail's own failure, or that of a [`RailOp`](crate::RailOp) that was
    /// dropped.
    pub fn wait_landed(&self, id: u32, writes: usize, timeout: Duration) -> Result<()> {
        let look = || {
            self.try_landed(id, writes)
                .map(|landed| landed.then_some(()))
                .transpose()
        };
        libfabric::wait_until(&self.domains, Some(timeout), look)?.unwrap_or_else(|| {
            let landed = self.arrivals.lock().landed(id);
            let message =
                format!("only {landed} of {writes} writes with id {id} landed within {timeout:?}");
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }

    /// Like [`wait_landed`](Self::wait_landed), but polls once, and says whether it took the
    /// writes.
    pub fn try_landed(&self, id: u32, writes: usize) -> Result<bool> {
        check_id(id)?;
        // In a child of `fork` this fails before the lock is taken, which a thread that is gone may
        // hold.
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
        Ok(self.arrivals.lock().take(id, writes))
    }
}

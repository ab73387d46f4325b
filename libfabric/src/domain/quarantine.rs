//! Memory that peers may still reach: closing a registration does not stop a transfer that is under
//! way.

use crate::{ffi::fid::Kept, os::pages::Mapping};
use parking_lot::Mutex;
use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

/// Holds a domain's formerly registered memory until the endpoints that were open at the time have
/// closed.
#[derive(Default)]
pub(crate) struct Quarantine(Mutex<State>);

#[derive(Default)]
struct State {
    keeps_keys: bool,
    /// Registrations that reach no memory any more, and only keep their keys known. The oldest is
    /// first.
    tombstones: VecDeque<Kept>,
    opened: u64,
    open: BTreeSet<u64>,
    batches: VecDeque<Batch>,
}

struct Batch {
    /// The newest endpoint that could reach this memory.
    newest: u64,
    held: Vec<Kept>,
    compact_at: usize,
}

/// An open endpoint's claim on the memory that enters quarantine during its life.
pub(crate) struct Reach {
    quarantine: Arc<Quarantine>,
    serial: u64,
}

const FIRST_COMPACTION: usize = 256;
/// Each takes one of the registrations that all the processes on a device share.
const MOST_TOMBSTONES: usize = 4096;

impl Quarantine {
    pub(crate) fn reach(self: &Arc<Self>) -> Reach {
        let mut state = self.0.lock();
        state.opened += 1;
        let serial = state.opened;
        state.open.insert(serial);
        Reach {
            quarantine: self.clone(),
            serial,
        }
    }

    /// From now on registrations stay open here too, for a provider that crashes on a key that it
    /// no longer knows.
    pub(crate) fn keep_keys(&self) {
        self.0.lock().keeps_keys = true;
    }

    pub(crate) fn keeps_keys(&self) -> bool {
        self.0.lock().keeps_keys
    }

    pub(crate) fn add_tombstone(&self, registration: Kept) {
        let mut state = self.0.lock();
        state.tombstones.push_back(registration);
        let is_over = state.tombstones.len() > MOST_TOMBSTONES;
        drop(state);
        if is_over {
            self.close_oldest_tombstone();
        }
    }

    /// False if there is none. Call it under no lock of the domain.
    pub(crate) fn close_oldest_tombstone(&self) -> bool {
        let oldest = self.0.lock().tombstones.pop_front();
        oldest.is_some()
    }

    pub(crate) fn hold(&self, memory: &Kept) {
        let mut state = self.0.lock();
        let Some(&newest) = state.open.last() else {
            return;
        };
        match state.batches.back_mut() {
            Some(batch) if batch.newest >= newest => batch.add(memory),
            _ => state.batches.push_back(Batch {
                newest,
                held: vec![memory.clone()],
                compact_at: FIRST_COMPACTION,
            }),
        }
    }
}

impl Batch {
    fn add(&mut self, memory: &Kept) {
        self.held.push(memory.clone());
        if self.held.len() >= self.compact_at {
            self.compact();
            self.compact_at = FIRST_COMPACTION.max(2 * self.held.len());
        }
    }

    /// Drops repeats and joins neighbouring mappings, so that the records do not outgrow the pages
    /// given back.
    fn compact(&mut self) {
        self.held
            .sort_unstable_by_key(|memory| Arc::as_ptr(memory).addr());
        self.held.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let mut mappings = Vec::new();
        for memory in std::mem::take(&mut self.held) {
            match memory.downcast::<Mapping>().map(Arc::try_unwrap) {
                Ok(Ok(mapping)) => mappings.push(mapping),
                Ok(Err(in_use)) => self.held.push(in_use),
                Err(foreign) => self.held.push(foreign),
            }
        }
        mappings.sort_unstable_by_key(Mapping::start);
        let mut joined: Vec<Mapping> = Vec::new();
        for mapping in mappings {
            let apart = match joined.last_mut() {
                Some(last) => last.absorb(mapping),
                None => Some(mapping),
            };
            joined.extend(apart);
        }
        for each in joined.iter() {
            Mapping::vacate(each);
        }
        self.held
            .extend(joined.into_iter().map(|mapping| Arc::new(mapping) as Kept));
    }
}

impl Drop for Reach {
    fn drop(&mut self) {
        let mut state = self.quarantine.0.lock();
        state.open.remove(&self.serial);
        let oldest = state.open.first().copied().unwrap_or(u64::MAX);
        let count = state
            .batches
            .iter()
            .take_while(|batch| batch.newest < oldest)
            .count();
        let released: Vec<_> = state.batches.drain(..count).collect();
        // An owner's `Drop` is users' code.
        drop(state);
        drop(released);
    }
}

//! Buffers between canaries. A released one is poisoned and kept, so that a late read or write of
//! it shows.

use libfabric::*;
use std::{
    ptr::{self, NonNull},
    slice,
    sync::{Arc, Mutex, MutexGuard},
};

const CANARY: [u8; 64] = [0xCA; 64];
const POISON: u8 = 0xDD;

/// A buffer's number in its ledger.
pub type Id = usize;

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Vec<Entry>>>);

struct Entry {
    /// Of the contents, between the canaries.
    start: *mut u8,
    len: usize,
    releases: usize,
    /// What it held when it was released.
    last: Vec<u8>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Entry {}

impl Entry {
    fn whole(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(
            self.start.wrapping_sub(CANARY.len()),
            self.len + 2 * CANARY.len(),
        )
    }

    /// A provider may be writing them, so each is either old or new.
    fn copy(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.min(self.len)];
        // SAFETY: only `audit` frees the memory, and it removes the entry.
        unsafe { self.start.copy_to(bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }
}

impl Ledger {
    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn next_id(&self) -> Id {
        self.entries().len()
    }

    pub fn lend(&self, contents: &[u8]) -> Guard {
        let whole = Box::into_raw([&CANARY, contents, &CANARY].concat().into_boxed_slice());
        let start = whole.cast::<u8>().wrapping_add(CANARY.len());
        let len = contents.len();
        let id = self.next_id();
        self.entries().push(Entry {
            start,
            len,
            releases: 0,
            last: Vec::new(),
        });
        Guard {
            id,
            start,
            len,
            ledger: self.clone(),
        }
    }

    /// Up to `len` of the first bytes, now or when the buffer was released.
    pub fn contents(&self, id: Id, len: usize) -> Vec<u8> {
        let entry = &self.entries()[id];
        if entry.releases == 0 {
            entry.copy(len)
        } else {
            entry.last[..len.min(entry.len)].to_vec()
        }
    }

    pub fn is_released(&self, id: Id) -> bool {
        self.entries()[id].releases > 0
    }

    /// Checks every buffer, frees the released ones, and gives the others. The ledger is of no use
    /// afterwards.
    pub fn audit(&self, describe: impl Fn(Id) -> String) -> Vec<Id> {
        let mut leaked = Vec::new();
        for (id, entry) in std::mem::take(&mut *self.entries()).into_iter().enumerate() {
            // SAFETY: the memory has not been freed, and nothing may write the canaries.
            let canaries = [
                entry.start.wrapping_sub(CANARY.len()),
                entry.start.wrapping_add(entry.len),
            ]
            .map(|canary| unsafe { canary.cast::<[u8; 64]>().read() });
            assert_eq!(canaries, [CANARY; 2], "a canary of buffer {id} changed");
            assert!(
                entry.releases <= 1,
                "buffer {id} was released {} times",
                entry.releases
            );
            if entry.releases == 0 {
                leaked.push(id);
                continue;
            }
            let bytes = entry.copy(entry.len);
            let written = (bytes != vec![POISON; entry.len])
                .then(|| bytes.iter().position(|&byte| byte != POISON));
            assert_eq!(
                written,
                None,
                "buffer {id}, {}, was written there after its release",
                describe(id)
            );
            // SAFETY: `lend` made it from a box, and its guard has gone.
            drop(unsafe { Box::from_raw(entry.whole()) });
        }
        leaked
    }
}

/// Owns a buffer. Dropping it is the buffer's release.
pub struct Guard {
    pub id: Id,
    start: *mut u8,
    len: usize,
    ledger: Ledger,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Guard {}

impl Guard {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the guard owns the contents.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    pub fn into_memory(self) -> Memory {
        // SAFETY: the contents are initialised, and valid until the guard is dropped.
        unsafe {
            Memory::from_raw_parts(
                NonNull::new(self.start).expect("it is allocated"),
                self.len,
                self,
            )
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // A buffer that lingered can be released after the audit.
        if let Some(entry) = self.ledger.entries().get_mut(self.id) {
            entry.last = entry.copy(entry.len);
            entry.releases += 1;
            // SAFETY: the guard owns the contents.
            unsafe { entry.start.write_bytes(POISON, entry.len) };
        }
    }
}

/// A guarded buffer, as an operation takes it.
pub enum Lent<M: Threading> {
    /// In this many pieces.
    Plain(Guard, usize),
    Registered(RegionSlice<u8, M>),
}

impl<M: Threading> Buffer for Lent<M> {
    type Item = u8;
    type Owned = Self;

    fn into_owned(self) -> Self {
        self
    }
}

// SAFETY: the contents stay where they are until the guard is dropped, which any thread may do.
unsafe impl<M: Threading> SendBuffer<M> for Lent<M> {
    fn segments(&self, out: &mut Segments<M>) {
        match self {
            Self::Registered(slice) => out.region(slice),
            Self::Plain(guard, pieces) => {
                for piece in 0..*pieces {
                    let [from, to] = [piece, piece + 1].map(|cut| guard.len * cut / pieces);
                    out.host(ptr::slice_from_raw_parts(
                        guard.start.wrapping_add(from),
                        to - from,
                    ));
                }
            }
        }
    }
}

// SAFETY: as for `SendBuffer`, and the contents are writable.
unsafe impl<M: Threading> RecvBuffer<M> for Lent<M> {
    fn segments_mut(&mut self, out: &mut Segments<M>) {
        self.segments(out);
    }
}

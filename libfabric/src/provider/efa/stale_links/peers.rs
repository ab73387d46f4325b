//! Frees what an endpoint of libfabric 2.2 has allocated for its peers.
//!
//! `efa_rdm_ep_close` destroys the pool of their records, but neither the reorder window of each,
//! which takes 128 KiB, nor the hash table of all. Test: `soak`.
#![allow(unsafe_code)]

use crate::provider::inspect::{self, WORD};
use std::ptr;

/// An `efa_rdm_ep_peer_map_entry`, and the indices of some of its words.
type Entry = [usize; 39];
const ENDPOINT: usize = 1;
const WINDOW: usize = 7;
const TABLE: usize = 32;
const NEXT: usize = 34;
const KEY: usize = 37;

/// The peers of a closing endpoint. It may meet more while it closes, and loses none.
pub(super) struct Peers {
    endpoint: usize,
    /// Where the address of the next entry is, once there is one.
    next: usize,
    table: Option<usize>,
    windows: Vec<usize>,
}

impl Peers {
    /// The map of peers and their pool come just before the endpoint's `list` of transfers.
    pub(super) fn new(endpoint: usize, list: usize) -> Self {
        Self {
            endpoint,
            next: list - 2 * WORD,
            table: None,
            windows: Vec::new(),
        }
    }

    /// Notes those that are new. With another layout, it finds none.
    pub(super) fn gather(&mut self) {
        while let Some((address, entry)) = self.next_entry() {
            self.windows.push(entry[WINDOW]);
            self.table = Some(entry[TABLE]);
            self.next = address + NEXT * WORD;
        }
    }

    fn next_entry(&self) -> Option<(usize, Entry)> {
        let address = inspect::word(self.next).filter(|&address| address != 0)?;
        let entry = Entry::try_from(inspect::words(address, size_of::<Entry>() / WORD)).ok()?;
        (entry[ENDPOINT] == self.endpoint && entry[KEY] == address).then_some((address, entry))
    }

    /// # Safety
    /// The endpoint has closed, and no peer has left its vector since the first `gather`.
    pub(super) unsafe fn free(self) {
        // The table moves its buckets as it grows, and begins with their address.
        let buckets = self.table.and_then(inspect::word);
        for address in self.windows.into_iter().chain(buckets).chain(self.table) {
            // SAFETY: the provider had each from `malloc`, and all that pointed to it has gone.
            unsafe { libc::free(ptr::with_exposed_provenance_mut(address)) };
        }
    }
}

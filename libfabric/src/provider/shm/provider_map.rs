//! The provider's table of peers, `smr_map`, with the choice of a slot taken away from it.
//!
//! It looks each name up in a tree, and does nothing more about one that it finds. So the tree is
//! given a single node, and a comparison that says that each name is that node's, after putting the
//! number of a slot there.
#![allow(unsafe_code)]

use super::{
    endpoint::Endpoint,
    layout::{Layout, Protocol, SLOTS},
    place::Place,
    region::Region,
};
use crate::{
    error::{Error, Result},
    provider::inspect,
};
use libc::{c_char, c_int, c_void};
use libfabric_sys as sys;
use std::{ffi::CStr, ptr};

// `ofi_rbmap`.
const SENTINEL: usize = 8;
const COMPARISON: usize = 56;
const TREE_SIZE: usize = 64;

// `smr_peer`.
const NAME_SIZE: usize = 256;
const ASSIGNMENT: usize = 256;
const SOURCE: usize = 264;
const MAPPING: usize = 272;

/// In `util_ep`.
const VECTOR_LINK: usize = 96;

/// Gives the slot of each name that the provider meets.
pub(super) trait Chooser {
    fn choose(&self, name: &CStr) -> usize;
}

/// An `ofi_rbnode`, with one more field.
#[repr(C)]
struct Node<C> {
    children: [*mut u8; 2],
    parent: *mut u8,
    colour: c_int,
    slot: usize,
    chooser: *const C,
}

type Comparison =
    unsafe extern "C" fn(tree: *mut c_void, name: *const c_char, slot: usize) -> c_int;

pub(super) struct ProviderMap {
    start: Place,
    /// The vector's count of insertions, and the head of its list of endpoints.
    insertions: Place,
    endpoints: Place,
    pub(super) layout: &'static Layout,
}

impl ProviderMap {
    /// `None` unless the vector has a known layout.
    ///
    /// # Safety
    /// `vector` is a new one of shm. It stays open while the value is used.
    pub(super) unsafe fn find(vector: *mut sys::fid_av) -> Option<Self> {
        let layout = Layout::current()?;
        let is_embedded = matches!(layout.protocol, Protocol::V8 | Protocol::V10);
        // What precedes the table depends on the platform.
        let fields = (128..384).step_by(8);
        let field = fields.clone().find(|offset| {
            let address = vector.addr() + offset;
            let start = if is_embedded {
                Some(address)
            } else {
                inspect::word(address)
            };
            start.is_some_and(|start| is_empty_map(start, layout))
        })?;
        let is_empty_list = |address| {
            [0, 8]
                .iter()
                .all(|link| inspect::word(address + link) == Some(address))
        };
        let list = fields
            .take_while(|&offset| offset < field)
            .find(|offset| is_empty_list(vector.addr() + offset))?;
        // SAFETY: the caller's contract, and the layout has just been checked.
        let vector = unsafe { Place::new(vector.cast()) };
        let (start, size) = match is_embedded {
            true => (
                vector.at(field),
                layout.tree + TREE_SIZE + SLOTS * layout.entry_size,
            ),
            false => (vector.follow(field)?, size_of::<usize>()),
        };
        Some(Self {
            start,
            insertions: vector.at(field + size),
            endpoints: vector.at(list),
            layout,
        })
    }

    /// Makes each slot's number its `fi_addr_t`, and has `chooser` asked from now on.
    ///
    /// # Safety
    /// `vector` is the one given to `find`, and nothing else has used it. `chooser` outlives it.
    pub(super) unsafe fn take_over<C: Chooser>(
        &self,
        vector: *mut sys::fid_av,
        chooser: *const C,
    ) -> Result<()> {
        let tree = self.start.at(self.layout.tree);
        // SAFETY: no preconditions. The provider frees it as the vector closes.
        let node = unsafe { libc::malloc(size_of::<Node<C>>()) }.cast::<Node<C>>();
        if node.is_null() {
            return Err(Error::from_code("malloc", libc::ENOMEM));
        }
        let children = [tree.at(SENTINEL).as_ptr(); 2];
        // SAFETY: it has just been allocated.
        unsafe {
            node.write(Node {
                children,
                parent: ptr::null_mut(),
                colour: 0,
                slot: usize::MAX,
                chooser,
            })
        };
        tree.set(0, node.expose_provenance());
        tree.set(COMPARISON, next_slot::<C> as Comparison as usize);
        self.set_count(1);
        let names = b"-\0".repeat(SLOTS);
        let mut numbers = [sys::FI_ADDR_NOTAVAIL; SLOTS];
        // SAFETY: the caller's contract; shm takes its names one after another.
        let count = unsafe {
            sys::fi_av_insert(
                vector,
                names.as_ptr().cast(),
                SLOTS,
                numbers.as_mut_ptr(),
                0,
                ptr::null_mut(),
            )
        };
        self.insertions.set(0, 0_usize);
        tree.set(COMPARISON, chosen_slot::<C> as Comparison as usize);
        match numbers.into_iter().eq(0..SLOTS as u64) {
            true => Ok(()),
            false => Err(Error::from_code(
                "fi_av_insert",
                if count < 0 { count } else { libc::ENOMEM },
            )),
        }
    }

    /// Those that are bound to the vector. Opening and closing one takes all of the domain's locks.
    pub(super) fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.endpoints
            .ring()
            .filter_map(|link| Endpoint::new(link.container(VECTOR_LINK), self.layout))
    }

    /// Whether the layout of each endpoint is known.
    pub(super) fn knows_endpoints(&self) -> bool {
        self.endpoints().count() == self.endpoints.ring().count()
    }

    fn entry(&self, slot: usize) -> Place {
        self.start
            .at(self.layout.tree + TREE_SIZE + slot * self.layout.entry_size)
    }

    pub(super) fn is_assigned(&self, slot: usize) -> bool {
        match self.layout.protocol {
            Protocol::V10 => self.entry(slot).get::<u8>(ASSIGNMENT) != 0,
            _ => self.entry(slot).get::<i64>(ASSIGNMENT) >= 0,
        }
    }

    /// The provider unmaps `region` as the vector closes, unless `name` is that of an endpoint of
    /// this process.
    pub(super) fn assign(&self, slot: usize, name: &[u8], region: Region, source: usize) {
        let entry = self.entry(slot);
        let padded = name
            .iter()
            .copied()
            .take(NAME_SIZE - 1)
            .chain(std::iter::repeat(0));
        for (offset, byte) in padded.take(NAME_SIZE).enumerate() {
            entry.set(offset, byte);
        }
        entry.set(SOURCE, source);
        self.set_region(slot, region);
        entry.set(
            ASSIGNMENT,
            if self.layout.protocol == Protocol::V10 {
                1
            } else {
                slot
            },
        );
    }

    pub(super) fn set_region(&self, slot: usize, region: Region) {
        self.entry(slot).set(MAPPING, region.start.address());
    }

    pub(super) fn unassign(&self, slot: usize) {
        self.entry(slot).set(
            ASSIGNMENT,
            if self.layout.protocol == Protocol::V10 {
                0_i64
            } else {
                -1
            },
        );
        self.entry(slot).set(MAPPING, 0_usize);
    }

    /// The provider divides by it.
    pub(super) fn set_count(&self, peers: usize) {
        self.start.set(self.layout.peer_count, peers.max(1) as i32);
    }

    /// Whether `name` is an entry's own, which the provider looks up only to delete it.
    fn is_entry(tree: *mut c_void, name: *const c_char) -> bool {
        let entries = Layout::current().map_or(0, |layout| SLOTS * layout.entry_size);
        name.addr().wrapping_sub(tree.addr() + TREE_SIZE) < entries
    }
}

fn is_empty_map(start: usize, layout: &Layout) -> bool {
    let tree = start.wrapping_add(layout.tree);
    let sources = [0, 1, SLOTS - 1]
        .map(|slot| tree.wrapping_add(TREE_SIZE + slot * layout.entry_size + SOURCE));
    inspect::word(tree) == Some(tree.wrapping_add(SENTINEL))
        && sources
            .into_iter()
            .all(|source| inspect::word(source) == Some(usize::MAX))
}

/// # Safety
/// `tree` has been through `take_over` with this `C`.
unsafe extern "C" fn next_slot<C>(tree: *mut c_void, _name: *const c_char, slot: usize) -> c_int {
    // SAFETY: the caller's contract; the tree begins with its root.
    unsafe { (**tree.cast::<*mut Node<C>>()).slot = slot.wrapping_add(1) };
    0
}

/// # Safety
/// As `next_slot`; `name` is terminated, and the caller holds the provider's lock of the table.
unsafe extern "C" fn chosen_slot<C: Chooser>(
    tree: *mut c_void,
    name: *const c_char,
    _slot: usize,
) -> c_int {
    if ProviderMap::is_entry(tree, name) {
        return 1;
    }
    // SAFETY: the caller's contract, and `take_over`'s.
    unsafe {
        let node = *tree.cast::<*mut Node<C>>();
        (*node).slot = (*(*node).chooser).choose(CStr::from_ptr(name));
    }
    0
}

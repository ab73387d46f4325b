//! Takes a dropped region's memory out of peers' reach, and leaves its key known to the provider.
//!
//! The registration has to stay, because `efa_rdm_rma_verified_copy_iov` follows an uninitialised
//! pointer when it does not know a key. But the record that it looks up, a `fi_mr_attr` in the
//! domain's map of keys, has an offset that is added to every address. So that record is pointed at
//! scratch pages. The device's own registration is exchanged for that of a decoy, and closes with
//! that.
#![allow(unsafe_code)]

use crate::{
    error::Result,
    ffi::fid::{Fid, Locking},
    os::pages::{Mapping, page_size},
    provider::inspect::{self, WORD},
};
use libc::iovec;
use libfabric_sys as sys;
use std::{
    cmp::Ordering,
    ffi::c_void,
    mem::offset_of,
    ptr,
    sync::{Arc, atomic::AtomicU8},
};

/// How many words into an `efa_domain` the pointer to its tree of keys may lie.
const FURTHEST: usize = 64;
/// More than the height of any red-black tree that fits in memory.
const TALLEST: usize = 128;
const TRIES: usize = 64;

/// The start of a `fi_mr_attr`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Record {
    range: usize,
    range_count: usize,
    access: u64,
    offset: u64,
    key: u64,
    context: usize,
}

// SAFETY: it is made of integers of one size, so any bytes are a value and there is no padding.
unsafe impl bytemuck::Zeroable for Record {}
// SAFETY: as for `Zeroable`.
unsafe impl bytemuck::Pod for Record {}

/// How an `efa_mr`, which is its own descriptor, begins.
#[repr(C)]
struct Region {
    public: sys::fid_mr,
    on_device: *mut c_void,
    domain: usize,
}

/// Makes `region` a tombstone: the device forgets its key, and what the provider emulates lands on
/// scratch pages. False if it is left as it was.
///
/// # Safety
/// `region` is a registration of host memory on `domain`, which is efa's, and nothing of this
/// process uses it.
pub(crate) unsafe fn entomb(domain: &Arc<Fid>, region: &Fid) -> bool {
    // It fails if the device gives it the key of a tombstone.
    let Some(decoy) = (0..TRIES).find_map(|_| open_decoy(domain).ok()) else {
        return false;
    };
    // SAFETY: both are open, and this runs exclusively. `find_record` has seen that they begin as a
    // `Region` does.
    let exchange = |_: &mut _| unsafe {
        let [own, other] = [region, &decoy].map(|fid| sys::fi_mr_desc(fid.raw()).cast::<Region>());
        let record = find_record(other, sys::fi_mr_key(decoy.raw()))
            .and(find_record(own, sys::fi_mr_key(region.raw())));
        Ok(record
            .and_then(|(address, record)| divert(address, record))
            .inspect(|_| {
                ptr::swap(&raw mut (*own).on_device, &raw mut (*other).on_device);
                // Without a descriptor, the provider registers what the device needs of the scratch
                // pages.
                (*own).public.mem_desc = ptr::null_mut();
            }))
    };
    let Ok(Some(scratch)) = region.exclusively(exchange) else {
        return false;
    };
    region.keep(Arc::new(scratch));
    true
}

fn open_decoy(domain: &Arc<Fid>) -> Result<Fid> {
    static SPARE: AtomicU8 = AtomicU8::new(0);
    let start = SPARE.as_ptr().cast();
    let none = ptr::null_mut();
    // SAFETY: the domain is open; the byte is never freed, and peers get no access to it.
    unsafe {
        let open = |out| sys::fi_mr_reg(domain.raw(), start, 1, sys::FI_RECV, 0, 0, 0, out, none);
        domain.open("fi_mr_reg", Locking::Control, open)
    }
}

/// The record of `region`, and its address. `None` unless the layouts are as expected.
fn find_record(region: *mut Region, key: u64) -> Option<(usize, Record)> {
    let domain = inspect::read::<usize>(region.addr() + offset_of!(Region, domain))?;
    let mut trees =
        (0..FURTHEST).filter_map(|index| inspect::read::<usize>(domain.wrapping_add(index * WORD)));
    let found = trees.find_map(|tree| find(tree, key));
    found.filter(|(_, record)| {
        record.context == region.addr() && record.range_count == 1 && record.offset == 0
    })
}

/// Leads later accesses to the pages returned, which must outlive the registration.
///
/// # Safety
/// `find_record` gave the arguments, and no other thread is inside their domain.
unsafe fn divert(address: usize, record: Record) -> Option<Mapping> {
    let [start, len] = inspect::read::<[usize; 2]>(record.range)?;
    // Atomics need the same alignment.
    let skew = start % page_size();
    let scratch = Mapping::unreserved(skew + len).ok()?;
    let new_start = scratch.start().wrapping_add(skew);
    // SAFETY: the record names this registration, so it is the provider's own copy, as is its
    // range; the caller keeps the provider from reading them.
    unsafe {
        (*ptr::with_exposed_provenance_mut::<iovec>(record.range)).iov_base = new_start.cast();
        (*ptr::with_exposed_provenance_mut::<Record>(address)).offset =
            new_start.addr().wrapping_sub(start) as u64;
    }
    Some(scratch)
}

/// The record of `key`, and its address, if `tree` is an `ofi_rbmap` that has one.
fn find(tree: usize, key: u64) -> Option<(usize, Record)> {
    // The root is followed by the sentinel, which is its own children.
    let [mut node, left, right] = inspect::read::<[usize; 3]>(tree)?;
    let sentinel = tree + WORD;
    if left != sentinel || right != sentinel {
        return None;
    }
    for _ in 0..TALLEST {
        let [left, right, _parent, _colour, address] = inspect::read::<[usize; 5]>(node)?;
        let record = inspect::read::<Record>(address)?;
        node = match key.cmp(&record.key) {
            Ordering::Less => left,
            Ordering::Greater => right,
            Ordering::Equal => return Some((address, record)),
        };
    }
    None
}

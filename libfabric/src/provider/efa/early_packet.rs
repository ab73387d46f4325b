//! Keeps efa from freeing the first packet of an early message twice.
//!
//! `efa_rdm_srx_start` frees that packet and leaves `efa_rdm_ope::unexp_pkt` pointing to it. If the
//! sender has gone by then, `efa_rdm_rxe_handle_error` frees it again, and two later messages share
//! it. So the pointer is cleared here, as libfabric 2.1 does itself.
#![allow(unsafe_code)]

use crate::{
    ffi::fid::Fid,
    provider::inspect::{self, WORD},
};
use libfabric_sys as sys;
use std::{ffi::c_int, ptr, sync::OnceLock};

/// How many words into an `efa_rdm_ep` its `peer_srx_ep` may lie.
const ENDPOINT_WORDS: usize = 1024;
/// Where `unexp_pkt` may lie in an `efa_rdm_ope`, in words. The structure is longer.
const RECORD_WORDS: std::ops::Range<usize> = 80..104;
/// `fi_peer_rx_entry::peer_context`, in words.
const PACKET: usize = 11;
/// `efa_rdm_pke::ope`, in words.
const RECORD: usize = 3;

type Start = unsafe extern "C" fn(entry: *mut *mut *mut usize) -> c_int;

/// `fi_ops_srx_peer`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Calls {
    size: usize,
    start: [Start; 2],
    discard: [usize; 2],
}

/// The provider's table, of which it has one, and the one that stands for it.
static TABLES: OnceLock<[Calls; 2]> = OnceLock::new();

/// Does nothing unless the endpoint's receive context is found.
///
/// # Safety
/// `ep` is a reliable endpoint of efa, from libfabric 1.19 to 2.0, that has just been enabled and
/// is serialized.
pub(crate) unsafe fn guard(ep: &Fid) {
    // It is its own context, unlike the copy that 2.0 has for shm.
    let is_context = |&address: &usize| {
        address != 0 && inspect::read(address) == Some([sys::FI_CLASS_SRX_CTX, address])
    };
    let start = inspect::beneath_hooks(ep.raw::<sys::fid_ep>()).addr();
    let Some(context) = inspect::words(start, ENDPOINT_WORDS)
        .into_iter()
        .find(is_context)
    else {
        return;
    };
    // A `fid_peer_srx` is a `fid_ep`, the owner's table, and the provider's.
    let field = context + size_of::<sys::fid_ep>() + WORD;
    if inspect::word(field).and_then(inspect::word) != Some(size_of::<Calls>()) {
        return;
    }
    let field = ptr::with_exposed_provenance_mut::<*const Calls>(field);
    // SAFETY: the field has been seen to point to such a table, and nothing else uses the endpoint
    // yet.
    unsafe {
        let original = **field;
        let [_, own] = TABLES.get_or_init(|| {
            [
                original,
                Calls {
                    start: [start_early::<0>, start_early::<1>],
                    ..original
                },
            ]
        });
        *field = own;
    }
}

/// # Safety
/// The provider calls it, as it would the function that it replaces.
unsafe extern "C" fn start_early<const KIND: usize>(entry: *mut *mut *mut usize) -> c_int {
    // SAFETY: libfabric calls this as it would the original, with an entry whose packet has a
    // record. `guard` has set the tables.
    unsafe {
        let packet = *entry.add(PACKET);
        // A debug build has a link there, to another packet, which has no such word.
        let record = *packet.add(RECORD);
        if let Some(word) = RECORD_WORDS
            .map(|index| record.add(index))
            .find(|&word| *word == packet.addr())
        {
            *word = 0;
        }
        (TABLES.get().unwrap_unchecked()[0].start[KIND])(entry)
    }
}

//! Keeps the failed packets of one transfer from corrupting the lists of all.
//!
//! For each packet that fails, `efa_rdm_txe_handle_error` and its like take the transfer out of
//! their lists and free its queued packets, and leave every link as it was. The second failure then
//! follows stale links: other transfers drop out and never end, or freed ones come back. The
//! provider stops polling the device after each failure, so the links are reset right there.
#![allow(unsafe_code)]

use super::{Layout, closing, is_linked};
use crate::{
    ffi::interposer::file_of,
    provider::{dlist::Link, ibverbs, inspect},
};

use std::{mem::offset_of, ptr, sync::OnceLock};

/// The device's code for a receiver that is not ready. That packet is queued, and sent again.
const NOT_READY: u32 = 10;

/// The kind of an `rxr_read_entry`, and where that has its transfer and its link.
const READ: u32 = 3;
const READS_TRANSFER: usize = 16;
const READS_LINK: usize = 304;

type EndPoll = unsafe extern "C" fn(*mut Queue);

/// The start of an `ibv_cq_ex`.
#[repr(C)]
struct Queue {
    earlier: [usize; 4],
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    between: [u32; 3],
    status: u32,
    packet: usize,
    start_and_next_poll: [usize; 2],
    end_poll: EndPoll,
    read_opcode: usize,
    read_vendor_err: unsafe extern "C" fn(*mut Queue) -> u32,
}

/// The driver has one such function for all of its queues.
static ORIGINAL: OnceLock<(EndPoll, &Layout)> = OnceLock::new();
/// A function may have several addresses, and this is one of them.
static OWN: EndPoll = end_poll;

/// False unless `candidate` is the address of one of the device's queues.
///
/// # Safety
/// Nothing polls such a queue meanwhile, and its provider has `layout`.
pub(super) unsafe fn guard(candidate: usize, layout: &'static Layout) -> bool {
    if !is_queue(candidate) {
        return false;
    }
    // SAFETY: the caller's contract, and it has been seen to be a queue.
    unsafe {
        let field = &raw mut (*ptr::with_exposed_provenance_mut::<Queue>(candidate)).end_poll;
        if ptr::fn_addr_eq(ORIGINAL.get_or_init(|| (*field, layout)).0, *field) {
            *field = OWN;
        }
        ptr::fn_addr_eq(*field, OWN)
    }
}

/// Whether its functions are the driver's, but for the one that may have been replaced.
fn is_queue(address: usize) -> bool {
    let first = address.wrapping_add(offset_of!(Queue, start_and_next_poll));
    inspect::read::<[usize; 5]>(first).is_some_and(|[start, next, _, opcode, code]| {
        let driver = file_of(ibverbs::symbol(c"efadv_query_device"));
        let is_drivers = |function| file_of(ptr::without_provenance(function)) == driver;
        driver.is_some() && [start, next, opcode, code].into_iter().all(is_drivers)
    })
}

/// # Safety
/// The provider calls it, as it would the function that it replaces.
unsafe extern "C" fn end_poll(queue: *mut Queue) {
    // SAFETY: `guard` has set the original. The queue still shows the last completion, which the
    // provider has dealt with, and the provider still holds the lock of its lists.
    unsafe {
        let &(original, layout) = ORIGINAL.get().unwrap_unchecked();
        if (*queue).status != 0 && ((*queue).read_vendor_err)(queue) != NOT_READY {
            reset_links((*queue).packet, layout);
        }
        closing::detach_transfers();
        original(queue);
    }
}

/// # Safety
/// The provider has just dealt with the failure of `packet`, and nothing else uses its lists.
#[cold]
unsafe fn reset_links(packet: usize, layout: &Layout) -> Option<()> {
    let link = ptr::with_exposed_provenance_mut::<Link>;
    let record = inspect::word(packet + layout.transfer)?;
    let is_read = inspect::read(record) == Some(READ);
    let transfer = if is_read {
        inspect::word(record + READS_TRANSFER)?
    } else {
        record
    };
    // That of a handshake has been freed, and the packet of a receive has none.
    if !layout.fits(transfer) {
        return None;
    }

    let queued = layout.queued.iter().map(|offset| transfer + offset);
    let links = queued
        .chain([transfer + layout.sending])
        .chain(is_read.then_some(record + READS_LINK));
    // SAFETY: the caller's contract, and the layout has just been checked. A link that points to
    // itself can be removed again and again.
    unsafe {
        links
            .filter(|&address| !is_linked(address))
            .for_each(|stale| Link::clear(link(stale)));
        Link::clear(link(transfer + layout.queued_packets));
    }
    Some(())
}

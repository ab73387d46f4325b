//! Keeps the failed packets of one transfer from corrupting the lists of all.
//!
//! For each packet that fails, `efa_rdm_txe_handle_error` and its like take the transfer out of
//! their lists and free its queued packets, and leave every link as it was. The second failure then
//! follows stale links: other transfers drop out and never end, or freed ones come back. The
//! provider stops polling the device after each failure, so the links are reset right there.
#![allow(unsafe_code)]

use crate::{
    ffi::{fid::Fid, interposer::file_of, version::version},
    provider::{dlist::Link, ibverbs, inspect},
};
use libfabric_sys as sys;
use std::{mem::offset_of, ptr, sync::OnceLock};

/// The device's code for a receiver that is not ready. That packet is queued, and sent again.
const NOT_READY: u32 = 10;
/// `TXE_SEND`, the state of a transfer that is in the list of those with data to send.
const SENDING: u32 = 2;
/// The kind of an `rxr_read_entry`, and where that has its transfer and its link.
const READ: u32 = 3;
const READS_TRANSFER: usize = 16;
const READS_LINK: usize = 304;

/// Offsets in bytes.
struct Layout {
    /// In a packet.
    transfer: usize,
    /// The rest are in a transfer, which is an `efa_rdm_ope` or an `rxr_op_entry`.
    state: usize,
    sending: usize,
    queued: &'static [usize],
    queued_packets: usize,
    /// Those that it keeps until it is freed, by which the layout is checked.
    lasting: [usize; 2],
}

const OF_1_17: Layout = Layout {
    transfer: 16,
    state: 232,
    sending: 560,
    queued: &[592, 608],
    queued_packets: 624,
    lasting: [576, 640],
};
const OF_1_22: Layout = Layout {
    transfer: 24,
    state: 280,
    sending: 624,
    queued: &[656],
    queued_packets: 672,
    lasting: [640, 688],
};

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

/// Does nothing unless the layout is known, and the device's queue is found.
///
/// # Safety
/// `ep` is a reliable endpoint of efa that has just been enabled, and no other thread is inside its
/// domain.
pub(crate) unsafe fn guard(ep: &Fid) {
    let layout = match (version().major(), version().minor()) {
        (1, 17) => &OF_1_17,
        (1, 22) => &OF_1_22,
        _ => return,
    };
    // The endpoint has the device's queue in 1.17, and later its completion queues do.
    let pointers = |start, count| {
        let words = inspect::words(start, count).into_iter();
        words.filter(|&word| word != 0 && word % inspect::WORD == 0)
    };
    let own: Vec<_> =
        pointers(inspect::beneath_hooks(ep.raw::<sys::fid_ep>()).addr(), 384).collect();
    let queues = own
        .iter()
        .filter(|&&word| inspect::word(word) == Some(sys::FI_CLASS_CQ));
    let candidates = queues
        .flat_map(|&queue| pointers(queue, 48))
        .chain(own.iter().copied());
    for queue in candidates.filter(|&word| is_untouched_queue(word)) {
        // SAFETY: it has been seen to be the driver's queue, which nothing polls meanwhile.
        unsafe {
            let field = &raw mut (*ptr::with_exposed_provenance_mut::<Queue>(queue)).end_poll;
            if ptr::fn_addr_eq(ORIGINAL.get_or_init(|| (*field, layout)).0, *field) {
                *field = end_poll;
            }
        }
    }
}

/// Whether each of its functions is the driver's.
fn is_untouched_queue(address: usize) -> bool {
    let functions = inspect::read::<[usize; 5]>(address + offset_of!(Queue, start_and_next_poll));
    let driver = file_of(ibverbs::symbol(c"efadv_query_device"));
    let is_drivers = |function| file_of(ptr::without_provenance(function)) == driver;
    driver.is_some()
        && functions.is_some_and(|all| all.into_iter().all(is_drivers))
        && inspect::word(address).is_some_and(|context| inspect::word(context).is_some())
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
    if !layout
        .lasting
        .iter()
        .all(|offset| is_linked(transfer + offset))
    {
        return None;
    }
    let sending = transfer + layout.sending;
    let queued = layout.queued.iter().map(|offset| transfer + offset);
    let links = queued
        .chain([sending])
        .chain(is_read.then_some(record + READS_LINK));
    // SAFETY: the caller's contract, and the layout has just been checked. A link that points to
    // itself can be removed again and again.
    unsafe {
        // The answer to a peer's read is left there, and would stay once it is freed.
        if inspect::read(transfer + layout.state) == Some(SENDING) && is_linked(sending) {
            Link::remove(link(sending));
        }
        links
            .filter(|&address| !is_linked(address))
            .for_each(|stale| Link::clear(link(stale)));
        Link::clear(link(transfer + layout.queued_packets));
    }
    Some(())
}

/// Whether both of a link's neighbours point back to it.
fn is_linked(link: usize) -> bool {
    inspect::read::<[usize; 2]>(link).is_some_and(|[next, previous]| {
        [next.wrapping_add(inspect::WORD), previous].map(inspect::word) == [Some(link); 2]
    })
}

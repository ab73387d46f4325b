//! Keeps the provider's lists of transfers whole, in 1.17 and 1.22. 2.6 does that itself, and the
//! structures of other versions have not been read.
#![allow(unsafe_code)]

mod closing;
mod failures;

use crate::{
    ffi::{fid::Fid, version::version},
    provider::inspect::{self, WORD},
};
use libfabric_sys as sys;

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
    /// Otherwise they go with the endpoint.
    has_lists_in_domain: bool,
}

const OF_1_17: Layout = Layout {
    transfer: 16,
    state: 232,
    sending: 560,
    queued: &[592, 608],
    queued_packets: 624,
    lasting: [576, 640],
    has_lists_in_domain: false,
};

const OF_1_22: Layout = Layout {
    transfer: 24,
    state: 280,
    sending: 624,
    queued: &[656],
    queued_packets: 672,
    lasting: [640, 688],
    has_lists_in_domain: true,
};

/// Does nothing unless the layout is known.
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
    let endpoint = inspect::beneath_hooks(ep.raw::<sys::fid_ep>());
    let own = pointers_in(endpoint.addr(), 384);
    let of_class = |class| {
        own.iter()
            .copied()
            .filter(move |&word| inspect::word(word) == Some(class))
    };
    // The endpoint has the device's queue in 1.17, and later its completion queues do.
    let of_queues = of_class(sys::FI_CLASS_CQ).flat_map(|queue| pointers_in(queue, 48));
    // SAFETY: the caller's contract.
    unsafe {
        for candidate in of_queues.chain(own.iter().copied()) {
            failures::guard(candidate, layout);
        }
        if let Some(domain) = of_class(sys::FI_CLASS_DOMAIN)
            .next()
            .filter(|_| layout.has_lists_in_domain)
        {
            closing::guard(ep, endpoint, domain);
        }
    }
}

/// Those of an object's first `count` words that could be pointers.
fn pointers_in(object: usize, count: usize) -> Vec<usize> {
    let mut words = inspect::words(object, count);
    words.retain(|&word| word != 0 && word % WORD == 0);
    words
}

/// Whether both of a link's neighbours point back to it.
fn is_linked(link: usize) -> bool {
    inspect::read::<[usize; 2]>(link).is_some_and(|[next, previous]| {
        [next.wrapping_add(WORD), previous].map(inspect::word) == [Some(link); 2]
    })
}

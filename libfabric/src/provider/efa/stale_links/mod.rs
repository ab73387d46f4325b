//! Keeps the provider's lists of transfers whole when packets fail, and as an endpoint closes.
//!
//! That takes its layout, which has been read for 1.17, and for 1.22 to 2.2. From 2.3.1 the
//! provider does this itself.
#![allow(unsafe_code)]

mod closing;
mod failures;
mod peers;

use crate::{
    ffi::{fid::Fid, version::version},
    provider::inspect::{self, WORD},
};
use libfabric_sys as sys;

/// Offsets in bytes.
struct Layout {
    /// In an endpoint: its list of incoming transfers, which that of the outgoing ones follows. It is
    /// a little further on where locks are larger.
    lists: usize,
    /// In a packet.
    transfer: usize,
    /// The rest are in a transfer, which is an `efa_rdm_ope` or an `rxr_op_entry`.
    state: usize,
    /// Its links in the list of those with data to send, and of those that wait to send a packet.
    sending: usize,
    queued: &'static [usize],
    queued_packets: usize,
    /// It keeps these two links until it is freed, so the layout is checked by them.
    in_endpoint: usize,
    in_peer: usize,
    /// `peer_rxe`, where closing frees that after its pool.
    receive: Option<usize>,
    /// See `peers`.
    leaks_peers: bool,
}

const OF_1_17: Layout = Layout {
    lists: 2992,
    transfer: 16,
    state: 232,
    sending: 560,
    queued: &[592, 608],
    queued_packets: 624,
    in_endpoint: 576,
    in_peer: 640,
    receive: None,
    leaks_peers: false,
};
const OF_1_22: Layout = Layout {
    lists: 2992,
    transfer: 24,
    state: 280,
    sending: 624,
    queued: &[656],
    queued_packets: 672,
    in_endpoint: 640,
    in_peer: 688,
    receive: Some(872),
    leaks_peers: false,
};
const OF_2_0: Layout = Layout {
    lists: 832,
    sending: 592,
    queued: &[624],
    queued_packets: 640,
    in_endpoint: 608,
    in_peer: 656,
    receive: Some(816),
    ..OF_1_22
};
const OF_2_1: Layout = Layout {
    receive: None,
    ..OF_2_0
};
const OF_2_2: Layout = Layout {
    leaks_peers: true,
    ..OF_2_1
};

impl Layout {
    fn fits(&self, transfer: usize) -> bool {
        [self.in_endpoint, self.in_peer]
            .into_iter()
            .all(|offset| is_linked(transfer.wrapping_add(offset)))
    }
}

/// True if the endpoint can now be closed whatever has failed, which needs a known layout.
///
/// # Safety
/// `ep` is a reliable endpoint of efa that has just been enabled, and no other thread is inside its
/// domain.
pub(crate) unsafe fn guard(ep: &Fid) -> bool {
    let layout = match (version().major(), version().minor()) {
        (1, 17) => &OF_1_17,
        (1, 22) => &OF_1_22,
        (2, 0) => &OF_2_0,
        (2, 1) => &OF_2_1,
        (2, 2) => &OF_2_2,
        _ => return false,
    };
    let endpoint = inspect::beneath_hooks(ep.raw::<sys::fid_ep>());
    let own = pointers_in(endpoint.addr(), layout.lists / WORD);
    // The endpoint has the device's queue in 1.17, and later its completion queues do.
    let queues = own
        .iter()
        .filter(|&&word| inspect::word(word) == Some(sys::FI_CLASS_CQ));
    let candidates = queues
        .flat_map(|&queue| pointers_in(queue, 42))
        .chain(own.iter().copied());
    // SAFETY: the caller's contract.
    unsafe {
        let guarded = candidates.filter(|&candidate| failures::guard(candidate, layout));
        guarded.count() > 0 && closing::guard(ep, endpoint, layout)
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

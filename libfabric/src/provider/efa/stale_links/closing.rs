//! Lets an endpoint close over transfers that will never end.
//!
//! `efa_rdm_ep_close` frees them while they are in its domain's list of those with data to send,
//! frees a receive's entry after its pool, and waits for ever for a peer that has no room for a
//! packet. It polls meanwhile, so a transfer may even begin during the close.
#![allow(unsafe_code)]

use super::{Layout, is_linked, peers::Peers};
use crate::{
    ffi::fid::Fid,
    provider::{
        dlist::{Link, are_empty_lists},
        inspect::{self, WORD},
    },
};
use libfabric_sys as sys;
use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

/// How many words from their usual place an endpoint's lists may end.
const LEEWAY: usize = 24;
/// `TXE_SEND`, the state of a transfer that has data to send.
const SENDING: u32 = 2;
/// How long packets that their peer has no room for are sent again.
const PATIENCE: Duration = Duration::from_millis(100);

thread_local! {
    /// The close that this thread is in, or null.
    static CLOSING: Cell<*const Closing> = const { Cell::new(ptr::null()) };
}

struct Closing {
    guard: *const Guard,
    start: Instant,
    peers: Option<RefCell<Peers>>,
}

/// Stands for the endpoint's table of functions.
#[repr(C)]
struct Guard {
    table: sys::fi_ops,
    close: unsafe extern "C" fn(*mut sys::fid) -> c_int,
    /// The addresses of its lists of incoming and of outgoing transfers.
    lists: [usize; 2],
    layout: &'static Layout,
}

/// False if the endpoint's lists are not found.
///
/// # Safety
/// `endpoint` is the provider's own behind `ep`, has `layout`, and has not been used.
pub(super) unsafe fn guard(ep: &Fid, endpoint: *mut sys::fid_ep, layout: &'static Layout) -> bool {
    let Some(lists) = find_lists(endpoint.addr() + layout.lists) else {
        return false;
    };
    // SAFETY: the caller's contract, and the endpoint keeps the guard until it has closed.
    unsafe {
        let table = *(*endpoint).fid.ops;
        let Some(own) = table.close else { return false };
        let guard = Arc::new(Guard {
            table: sys::fi_ops {
                close: Some(close),
                ..table
            },
            close: own,
            lists,
            layout,
        });
        (*endpoint).fid.ops = Arc::as_ptr(&guard).cast_mut().cast();
        ep.keep(guard);
    }
    true
}

/// They are the last two empty lists from `usual` on.
fn find_lists(usual: usize) -> Option<[usize; 2]> {
    let words = inspect::words(usual, LEEWAY);
    let address = |index| usual + index * WORD;
    let index = words
        .windows(4)
        .enumerate()
        .rposition(|(index, pair)| are_empty_lists(pair, address(index)))?;
    Some([index, index + 2].map(address))
}

/// Takes a closing endpoint's transfers out of what outlives them, or would hold up the close, and
/// notes its peers.
///
/// # Safety
/// The provider has just polled the device, or is about to close an endpoint.
pub(super) unsafe fn detach_transfers() {
    // SAFETY: `close` takes the pointer back before its `Closing` goes.
    let Some(closing) = (unsafe { CLOSING.get().as_ref() }) else {
        return;
    };
    if let Some(peers) = &closing.peers {
        peers.borrow_mut().gather();
    }
    // SAFETY: a close has all of the domain's locks and keeps its guard. Each member of the lists
    // is a live transfer, whose layout is checked.
    unsafe {
        let Guard { lists, layout, .. } = *closing.guard;
        let unlink = |address: usize| {
            let link = ptr::with_exposed_provenance_mut(address);
            if is_linked(address) {
                Link::remove(link);
                Link::clear(link);
            }
        };
        let members =
            |list| Link::members::<u8>(ptr::with_exposed_provenance_mut(list), layout.in_endpoint);
        for transfer in lists
            .into_iter()
            .flat_map(members)
            .filter(|transfer| layout.fits(transfer.addr()))
        {
            if *transfer.add(layout.state).cast::<u32>() == SENDING {
                unlink(transfer.addr() + layout.sending);
            }
            if closing.start.elapsed() > PATIENCE {
                layout
                    .queued
                    .iter()
                    .for_each(|offset| unlink(transfer.addr() + offset));
            }
            layout
                .receive
                .inspect(|&offset| transfer.add(offset).cast::<usize>().write(0));
        }
    }
}

/// # Safety
/// It is called as the function that it replaces would be.
unsafe extern "C" fn close(endpoint: *mut sys::fid) -> c_int {
    // SAFETY: the table that led here begins a `Guard`. The library removes no peer from a vector
    // of efa, which outlives its endpoints.
    unsafe {
        let guard = (*endpoint).ops.cast::<Guard>();
        let Guard { lists, layout, .. } = *guard;
        let peers = Peers::new(endpoint.addr(), lists[0]);
        let closing = Closing {
            guard,
            start: Instant::now(),
            peers: layout.leaks_peers.then(|| peers.into()),
        };
        CLOSING.set(&closing);
        detach_transfers();
        let code = ((*guard).close)(endpoint);
        CLOSING.set(ptr::null());
        if let (0, Some(peers)) = (code, closing.peers) {
            peers.into_inner().free();
        }
        code
    }
}

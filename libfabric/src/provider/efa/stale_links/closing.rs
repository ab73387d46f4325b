//! Takes a closing endpoint's transfers out of its domain's list of those with data to send.
//!
//! `efa_rdm_ep_destroy_buffer_pools` frees them and leaves them there, so the next poll of any queue
//! crashes. The answer to a peer's read is such a transfer, and one may even begin during the close.
#![allow(unsafe_code)]

use super::{OF_1_22, is_linked};
use crate::{
    ffi::fid::Fid,
    provider::{dlist::Link, inspect::WORD},
};
use libfabric_sys as sys;
use std::{cell::Cell, ffi::c_int, ops::Range, ptr, sync::Arc};

/// Where an `efa_domain` may have its four lists, of which `ope_longcts_send_list` is the second.
const LISTS: Range<usize> = 512..1024;
/// `efa_rdm_ope::ep`.
const ENDPOINT: usize = 8;

thread_local! {
    /// The endpoint that this thread is closing, and its domain's list.
    static CLOSING: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// Stands for the endpoint's table of functions.
#[repr(C)]
struct Guard {
    table: sys::fi_ops,
    close: unsafe extern "C" fn(*mut sys::fid) -> c_int,
    list: usize,
}

/// Does nothing if the list is not found.
///
/// # Safety
/// `endpoint` is the provider's own behind `ep`, in `domain`, inside which no other thread is.
pub(super) unsafe fn guard(ep: &Fid, endpoint: *mut sys::fid_ep, domain: usize) {
    let lists = |first: usize| [0, 1, 2, 3].map(|index| domain + first + index * size_of::<Link>());
    let Some([_, list, ..]) = LISTS
        .step_by(WORD)
        .map(lists)
        .find(|lists| lists.iter().copied().all(is_linked))
    else {
        return;
    };
    // SAFETY: the caller's contract, and the endpoint keeps the guard until it has closed.
    unsafe {
        let table = *(*endpoint).fid.ops;
        let Some(own) = table.close else { return };
        let guard = Arc::new(Guard {
            table: sys::fi_ops {
                close: Some(close),
                ..table
            },
            close: own,
            list,
        });
        (*endpoint).fid.ops = Arc::as_ptr(&guard).cast_mut().cast();
        ep.keep(guard);
    }
}

/// # Safety
/// The provider has just polled the device, or is about to close an endpoint.
pub(super) unsafe fn unlist() {
    let Some((endpoint, list)) = CLOSING.get() else {
        return;
    };
    let list = ptr::with_exposed_provenance_mut(list);
    // SAFETY: a close has all of the domain's locks, and each member is a live transfer.
    unsafe {
        let is_own = |transfer: &*mut usize| *transfer.byte_add(ENDPOINT) == endpoint;
        let own: Vec<_> = Link::members(list, OF_1_22.sending)
            .filter(is_own)
            .collect();
        for link in own
            .into_iter()
            .map(|transfer| transfer.byte_add(OF_1_22.sending).cast())
        {
            Link::remove(link);
            Link::clear(link);
        }
    }
}

/// # Safety
/// It is called as the function that it replaces would be.
unsafe extern "C" fn close(endpoint: *mut sys::fid) -> c_int {
    // SAFETY: the table that led here begins a `Guard`.
    unsafe {
        let guard = &*(*endpoint).ops.cast::<Guard>();
        CLOSING.set(Some((endpoint.addr(), guard.list)));
        unlist();
        let code = (guard.close)(endpoint);
        CLOSING.set(None);
        code
    }
}

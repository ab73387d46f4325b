//! Keeps 1.17 from reading an endpoint that it has just freed.
//!
//! `rxr_ep_close` closes the device's endpoint, `rxr_ep::rdm_ep`, and then frees a queue that it
//! finds through that. So the inner endpoint gets a `close` that leaves a copy of it in its place.
#![allow(unsafe_code)]

use crate::{
    ffi::fid::Fid,
    provider::inspect::{self, WORD},
};
use libfabric_sys as sys;
use std::{cell::UnsafeCell, ffi::c_int, ptr, sync::Arc};

/// How many words into an `rxr_ep` its `rdm_ep` may lie.
const FURTHEST: usize = 512;
/// More than an `efa_ep`.
type Image = [usize; 128];

/// Stands for the inner endpoint's table of functions.
#[repr(C)]
struct Guard {
    table: sys::fi_ops,
    close: unsafe extern "C" fn(*mut sys::fid) -> c_int,
    /// The address of `rxr_ep::rdm_ep`.
    field: usize,
    copy: UnsafeCell<Image>,
}

// SAFETY: only the endpoint's close, which runs once, writes the copy or reads it.
unsafe impl Sync for Guard {}

/// Does nothing if no inner endpoint is found.
///
/// # Safety
/// `ep` is a reliable endpoint of efa, and no other thread is inside its domain.
pub(crate) unsafe fn guard_close(ep: &Fid) {
    let Some((field, inner)) =
        find_inner(inspect::beneath_hooks(ep.raw::<sys::fid_ep>()).expose_provenance())
    else {
        return;
    };
    let inner = ptr::with_exposed_provenance_mut::<sys::fid>(inner);
    // SAFETY: `find_inner` has seen an endpoint there, which is open as long as `ep`, and that
    // keeps the guard.
    unsafe {
        let table = *(*inner).ops;
        let Some(own) = table.close else { return };
        let table = sys::fi_ops {
            close: Some(close),
            ..table
        };
        let guard = Arc::new(Guard {
            table,
            close: own,
            field,
            copy: UnsafeCell::new(std::array::from_fn(|_| 0)),
        });
        (*inner).ops = Arc::as_ptr(&guard).cast_mut().cast();
        ep.keep(guard);
    }
}

/// Looks in `outer` for the first pointer to an endpoint that has it as its context. shm's comes
/// later.
fn find_inner(outer: usize) -> Option<(usize, usize)> {
    let is_inner =
        |address| inspect::read::<[usize; 2]>(address) == Some([sys::FI_CLASS_EP, outer]);
    let mut words = (0..FURTHEST)
        .map(|index| outer + index * WORD)
        .map_while(|field| Some((field, inspect::read(field)?)));
    words.find(|&(_, word)| is_inner(word))
}

/// # Safety
/// The provider calls it, as it would the function that it replaces.
unsafe extern "C" fn close(inner: *mut sys::fid) -> c_int {
    // SAFETY: the table that led here begins a `Guard`, whose field is in the outer endpoint that
    // is closing.
    unsafe {
        let guard = &*(*inner).ops.cast::<Guard>();
        // The zeros that stay if it cannot be read cost only that queue.
        if let Some(copy) = inspect::read::<Image>(inner.addr()) {
            guard.copy.get().write(copy);
        }
        *ptr::with_exposed_provenance_mut::<*mut Image>(guard.field) = guard.copy.get();
        (guard.close)(inner)
    }
}

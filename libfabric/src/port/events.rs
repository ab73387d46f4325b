//! An endpoint's own event queue.
#![allow(unsafe_code)]

use crate::{
    domain::Domain,
    error::{Error, Result, check},
    ffi::fid::{Fid, Locking},
    sync::Threading,
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};
pub(super) fn open_event_queue<M: Threading>(domain: &Domain<M>) -> Result<Arc<Fid>> {
    let fabric = domain.fabric();
    let mut attributes = sys::fi_eq_attr::default();
    // SAFETY: the fabric is open, and `fi_eq_open` stores a new queue when it succeeds.
    let fid = unsafe {
        let open = |out| sys::fi_eq_open(fabric.as_raw(), &mut attributes, out, ptr::null_mut());
        fabric.fid.open("fi_eq_open", Locking::Control, open)
    }?;
    Ok(Arc::new(fid))
}

/// # Safety
/// `events` is an open event queue, and is serialized.
pub(crate) unsafe fn has_joined(events: &Fid) -> Result<bool> {
    let mut kind = 0;
    let mut entry = sys::fi_eq_err_entry::default();
    // SAFETY: the caller's contract; an error entry begins like any other.
    let len = unsafe {
        sys::fi_eq_read(
            events.raw(),
            &mut kind,
            (&raw mut entry).cast(),
            size_of_val(&entry),
            0,
        )
    };
    match -len as i32 {
        sys::FI_EAGAIN => return Ok(false),
        // SAFETY: the caller's contract.
        sys::FI_EAVAIL => _ = unsafe { sys::fi_eq_readerr(events.raw(), &mut entry, 0) },
        code @ 1.. => return Err(Error::from_code("fi_eq_read", code)),
        _ => {}
    }
    // udp reports a failure as an ordinary event that is as long as an error.
    check("fi_join", entry.err).map_err(|error| match error.code() {
        Some(libc::ENODEV) => error.with_note("the system has no route to the group"),
        _ => error,
    })?;
    Ok(kind == sys::FI_JOIN_COMPLETE)
}

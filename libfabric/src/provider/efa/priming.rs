//! Makes the EFA provider post an endpoint's own receive buffers.
#![allow(unsafe_code)]

use crate::error::{Result, check};
use libfabric_sys as sys;
use std::ptr;

/// It does that for the endpoints of a queue or a counter only when that is first read. The queues
/// may have been read already, so a new counter is. Bound for no event, it is unknown to the
/// endpoint, and can be closed at once.
///
/// # Safety
/// `ep` is an enabled endpoint of `domain`, whose provider has `primes_queues_once`, and no other
/// thread is inside that.
pub(crate) unsafe fn prime(domain: *mut sys::fid_domain, ep: *mut sys::fid_ep) -> Result<()> {
    let mut attributes = sys::fi_cntr_attr {
        wait_obj: sys::FI_WAIT_NONE,
        ..Default::default()
    };
    let mut counter = ptr::null_mut();
    // SAFETY: the caller's contract; the counter is used only between its opening and its closing.
    unsafe {
        check(
            "fi_cntr_open",
            sys::fi_cntr_open(domain, &mut attributes, &mut counter, ptr::null_mut()),
        )?;
        let bound = check("fi_ep_bind", sys::fi_ep_bind(ep, counter.cast(), 0));
        sys::fi_cntr_read(counter);
        bound.and(check("fi_close", sys::fi_close(counter.cast())))
    }
}

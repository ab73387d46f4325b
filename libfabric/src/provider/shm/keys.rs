//! Withdrawing a region's key, while a transfer that is under way still reads the region's record.
#![allow(unsafe_code)]

use crate::ffi::fid::Fid;
use libfabric_sys as sys;
use std::{ffi::c_void, ptr};

/// How `ofi_mr` begins.
#[repr(C)]
struct Record {
    public: sys::fid_mr,
    domain: *mut c_void,
    /// What closing it removes from the domain's keys.
    key: u64,
}

/// Leaves `region` open with no key that a peer knows, by closing `decoy` under that key. False if
/// it still has it.
pub(crate) fn revoke(region: &Fid, decoy: &Fid) -> bool {
    let exchange = |_: &mut _| {
        let records = [region, decoy].map(Fid::raw::<Record>);
        // SAFETY: both are open, and no other thread is in their domain. Every provider's record is
        // longer than this one, which is changed only if it holds what `Record` would.
        unsafe {
            let is_known = |record: *mut Record| {
                (*record).key == (*record).public.key && !(*record).domain.is_null()
            };
            let are_known =
                records.into_iter().all(is_known) && (*records[0]).domain == (*records[1]).domain;
            if are_known {
                ptr::swap(&raw mut (*records[0]).key, &raw mut (*records[1]).key);
            }
            Ok(are_known)
        }
    };
    region.exclusively(exchange).unwrap_or(false) && decoy.close().is_ok()
}

//! The first words of rxm's own record of a connection: the one private thing that the guard
//! changes.
//!
//! rxm frees this record when its connection ends, while the early messages from it still point to
//! it. It has no call that keeps the record, but it does have a state for one with no connection,
//! from which it connects and accepts anew.
#![allow(unsafe_code)]

use libfabric_sys as sys;
use std::ffi::c_void;

const IDLE: u32 = 0;
const CONNECTED: u32 = 3;

/// The start of `struct rxm_conn`. Each use checks it against what the guard knows.
#[repr(C)]
pub(super) struct Conn {
    state: u32,
    peer: *mut c_void,
    link: *mut sys::fid_ep,
    endpoint: *mut c_void,
}

impl Conn {
    /// The address of rxm's endpoint, if the layout is the known one.
    ///
    /// # Safety
    /// `conn` is the context that rxm has just given to `fi_endpoint`.
    pub(super) unsafe fn endpoint(conn: *mut Self) -> Option<usize> {
        // SAFETY: the caller's contract; the record is several times as long as these fields.
        unsafe { ((*conn).state == IDLE).then(|| (*conn).endpoint.addr()) }
    }

    /// Has rxm take the record for one that is not connected. False if rxm still takes it for a new
    /// connection.
    ///
    /// # Safety
    /// rxm has not closed `link`, whose context is `conn`, and this thread has the lock of rxm's
    /// endpoint.
    pub(super) unsafe fn make_idle(conn: *mut Self, link: *mut sys::fid_ep) -> bool {
        // SAFETY: the caller's contract.
        unsafe {
            let is_connected = (*conn).state == CONNECTED && (*conn).link == link;
            if is_connected {
                (*conn).state = IDLE;
            }
            is_connected
        }
    }
}

//! The numbers that an address vector has given, to peers and to senders that are no peers.
//!
//! sockets takes a sender without a number for one that matches every receive. So the gate gives
//! each sender a number before its first message, and a later `insert` of that address gets the
//! same.
#![allow(unsafe_code)]

use crate::ffi::fid::Fid;
use libfabric_sys as sys;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use parking_lot::Mutex;
use std::{collections::HashMap, net::SocketAddr, ptr, sync::Arc};

pub(crate) struct Roster {
    vector: Arc<Fid>,
    numbers: Mutex<HashMap<SocketAddr, sys::fi_addr_t>>,
}

impl Roster {
    /// A vector must be opened with this much room, which is untouched until it is used. Growing
    /// would free its table under a transmit, since the gate has none of the domain's locks.
    pub(crate) const CAPACITY: usize = 1 << 16;

    pub(crate) fn new(vector: &Arc<Fid>) -> Arc<Self> {
        Arc::new(Self {
            vector: vector.clone(),
            numbers: Mutex::default(),
        })
    }

    /// The number of `address`, from `insert` if it has none yet.
    pub(crate) fn number<E>(
        &self,
        address: SocketAddr,
        insert: impl FnOnce() -> Result<sys::fi_addr_t, E>,
    ) -> Result<sys::fi_addr_t, E> {
        // The provider compares nothing else.
        let key = SocketAddr::new(address.ip(), address.port());
        let mut numbers = self.numbers.lock();
        let number = numbers.get(&key).copied().map_or_else(insert, Ok)?;
        numbers.insert(key, number);
        Ok(number)
    }

    /// Gives a sender a number, while there is room.
    pub(super) fn enrol(&self, sender: SocketAddr) {
        if self.numbers.lock().len() >= Self::CAPACITY - 1 {
            return;
        }
        let _ = self.number(sender, || {
            let address = SockaddrStorage::from(sender);
            let mut number = sys::FI_ADDR_NOTAVAIL;
            // SAFETY: the vector is open, has room, and has a lock of its own; the storage is
            // longer than any address.
            let count = unsafe {
                sys::fi_av_insert(
                    self.vector.raw(),
                    address.as_ptr().cast(),
                    1,
                    &mut number,
                    0,
                    ptr::null_mut(),
                )
            };
            if count == 1 { Ok(number) } else { Err(()) }
        });
    }
}

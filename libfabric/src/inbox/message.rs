//! A message in a buffer of its inbox.
#![allow(unsafe_code)]

use super::state::{Delivery, Locked};
use crate::{
    address::{Address, Peer},
    engine::Queue,
    sync::{Handle, Shared, Threading},
};
use libfabric_sys as sys;
use std::{fmt, ops::Deref};

/// The bytes of one message, in a buffer of its [`Inbox`](crate::Inbox), with no particular
/// alignment. It may outlive the inbox and the endpoint.
pub struct Message<M: Threading = Shared> {
    pub(super) delivery: Delivery,
    pub(super) queue: Handle<Queue<M>, M>,
}

impl<M: Threading> Message<M> {
    /// The immediate data, if the sender gave any.
    pub fn data(&self) -> Option<u64> {
        (self.delivery.report.flags & sys::FI_REMOTE_CQ_DATA != 0)
            .then_some(self.delivery.report.data)
    }

    /// The sender, with [`Caps::SOURCE`](crate::Caps::SOURCE), if it is in the address vector.
    pub fn source(&self) -> Option<Peer> {
        self.delivery.report.source
    }

    /// The address of a sender that is not in the address vector, with
    /// [`Caps::SOURCE_ERR`](crate::Caps::SOURCE_ERR).
    pub fn unknown_source(&self) -> Option<&Address> {
        self.delivery.stranger.as_deref()
    }
}

impl<M: Threading> Deref for Message<M> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: until the delivery is given back, the queue keeps these bytes and does not post
        // them.
        unsafe { std::slice::from_raw_parts(self.delivery.start, self.delivery.report.len) }
    }
}

impl<M: Threading> AsRef<[u8]> for Message<M> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<M: Threading> Drop for Message<M> {
    fn drop(&mut self) {
        if self.queue.process.is_usable() {
            // SAFETY: the delivery is this queue's, and this runs once.
            self.queue.with(|state| unsafe {
                Locked::of(state, self.delivery.inbox).give_back(&self.delivery)
            });
        }
    }
}

impl<M: Threading> fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("len", &self.len())
            .field("data", &self.data())
            .field("source", &self.source())
            .finish()
    }
}

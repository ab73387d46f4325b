//! What a peek learns.

use crate::engine::slot::Report;
use libfabric_sys as sys;
use std::fmt;
/// What is known of a message that has not been received.
#[derive(Clone, Copy)]
pub struct Preview(pub(super) Report);

impl Preview {
    /// The length of the message, in bytes.
    pub fn byte_len(&self) -> usize {
        self.0.len
    }

    /// The sender's tag.
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// The immediate data, if the sender gave any and the provider shows it this early.
    pub fn data(&self) -> Option<u64> {
        (self.0.flags & sys::FI_REMOTE_CQ_DATA != 0).then_some(self.0.data)
    }
}

impl fmt::Debug for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Preview")
            .field("byte_len", &self.byte_len())
            .field("tag", &self.tag())
            .finish_non_exhaustive()
    }
}

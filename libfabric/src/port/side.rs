//! One direction of a port.

use crate::{
    engine::Queue,
    sync::{Handle, Threading},
};
/// One direction's queue, and the lane into it.
pub(crate) struct Side<M: Threading> {
    pub(crate) queue: Handle<Queue<M>, M>,
    pub(crate) lane: u32,
}

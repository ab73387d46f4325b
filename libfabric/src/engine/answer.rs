//! What becomes of an operation that is offered to the provider.

use crate::error::Error;
/// What to do if the provider has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Queue,
    Refuse,
}

pub(super) enum Answer {
    Taken,
    NoRoom,
    Failed(Error),
}

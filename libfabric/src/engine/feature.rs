//! How an operation that does more, or less, than fill or send one buffer takes part in its own
//! completion.

use super::{
    slot::{Phase, Report},
    state::State,
};
use crate::error::Error;

/// Each method runs under the queue's lock, and is given the index of the operation's slot.
pub(crate) trait Feature {
    /// The provider has completed a receive, whose bytes begin at `start`.
    fn completed(&self, state: &mut State, index: u32, report: Report, _start: *mut u8) {
        state.finish_receive(index, report);
    }

    /// The provider has reported an error. Gives it back if it is to end the operation.
    fn failed(&self, _state: &mut State, _index: u32, error: Error) -> Option<Error> {
        Some(error)
    }

    /// The operation has left `before` for a phase that is over. True if it has no `Op`, and the
    /// feature frees its slot.
    fn settled(
        &self,
        _state: &mut State,
        _index: u32,
        _before: Phase,
        _error: Option<&Error>,
    ) -> bool {
        false
    }
}

/// The feature of one operation, and the numbers by which that knows it.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) feature: &'static dyn Feature,
    pub(crate) key: [u32; 2],
}

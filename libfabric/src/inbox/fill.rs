//! How much of a multi-receive buffer has been filled.

use std::collections::BTreeMap;
/// The provider's release can overtake messages, so they are counted until they leave no hole.
#[derive(Default)]
pub(super) struct Fill {
    pub(super) bytes: usize,
    pub(super) end: usize,
    pub(super) is_released: bool,
    /// Every message before this offset has completed.
    front: usize,
    /// The start and end of each that has completed beyond it.
    ahead: BTreeMap<usize, usize>,
}

impl Fill {
    /// Records a message. False if its completion is a repeat, which for an empty message cannot be
    /// told.
    pub(super) fn admit(&mut self, start: usize, end: usize) -> bool {
        if start == end {
            return true;
        }
        if start != self.front {
            return start > self.front && self.ahead.insert(start, end).is_none();
        }
        self.front = end;
        while let Some(end) = self.ahead.remove(&self.front) {
            self.front = end;
        }
        true
    }
}

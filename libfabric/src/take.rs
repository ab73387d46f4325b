//! Conditional removal from collections, which std has only after the oldest supported Rust.

use std::collections::VecDeque;

pub(crate) trait TakeIf<T> {
    /// What `pop` or `pop_front` would give, if `select` accepts it.
    fn take_next_if(&mut self, select: impl FnOnce(&mut T) -> bool) -> Option<T>;
}

impl<T> TakeIf<T> for Vec<T> {
    fn take_next_if(&mut self, select: impl FnOnce(&mut T) -> bool) -> Option<T> {
        select(self.last_mut()?).then(|| self.pop())?
    }
}

impl<T> TakeIf<T> for VecDeque<T> {
    fn take_next_if(&mut self, select: impl FnOnce(&mut T) -> bool) -> Option<T> {
        select(self.front_mut()?).then(|| self.pop_front())?
    }
}

/// Removes the items that `select` accepts. Both parts keep their order.
pub(crate) fn take_all_if<T>(items: &mut Vec<T>, select: impl FnMut(&T) -> bool) -> Vec<T> {
    let taken;
    (taken, *items) = items.drain(..).partition(select);
    taken
}

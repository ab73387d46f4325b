//! The lists through which an `OpSet` learns which of its operations are over.

use super::{
    Deferred, State,
    slot::{Slot, Token, Waiter},
};
use std::task::Waker;

#[derive(Default)]
pub(super) struct Sets {
    lists: Vec<List>,
    free: Vec<u32>,
}

#[derive(Default)]
struct List {
    ready: Vec<u32>,
    task: Option<Waker>,
}

#[cold]
fn wake(list: &mut List, deferred: &mut Vec<Deferred>) {
    deferred.extend(list.task.take().map(Deferred::Wake));
}

impl Sets {
    pub(super) fn is_awaited(&self) -> bool {
        self.lists.iter().any(|list| list.task.is_some())
    }

    pub(super) fn wake_all(&mut self, deferred: &mut Vec<Deferred>) {
        deferred.extend(self.lists.iter_mut().filter_map(|list| list.task.take()).map(Deferred::Wake));
    }

    #[inline(always)]
    pub(super) fn announce(&mut self, set: u32, entry: u32, deferred: &mut Vec<Deferred>) {
        let list = &mut self.lists[set as usize];
        list.ready.push(entry);
        if list.task.is_some() {
            wake(list, deferred);
        }
    }
}

impl State {
    pub(crate) fn open_set(&mut self) -> u32 {
        self.sets.free.pop().unwrap_or_else(|| {
            self.sets.lists.push(List::default());
            self.sets.lists.len() as u32 - 1
        })
    }

    /// Call it once none of the set's operations is on this queue.
    pub(crate) fn close_set(&mut self, set: u32) {
        let list = std::mem::take(&mut self.sets.lists[set as usize]);
        self.deferred.extend(list.task.map(Deferred::Forget));
        self.sets.free.push(set);
    }

    /// Has `entry` listed when the operation is over. False if it is already.
    pub(crate) fn join_set(&mut self, token: Token, set: u32, entry: u32) -> bool {
        let is_pending = !self.is_over(token);
        if is_pending {
            self.set_waiter(token.index(), Waiter::Set { set, entry });
        }
        is_pending
    }

    /// The short way to `join_set`. False if it did nothing.
    #[inline(always)]
    pub(crate) fn join_set_plainly(&mut self, token: Token, set: u32, entry: u32) -> bool {
        let is_plain = |slot: &&mut Slot| !slot.phase.is_over() && matches!(slot.waiter, Waiter::Nobody);
        let slot = self.slots.get_mut(token.index() as usize).filter(is_plain);
        slot.map(|slot| slot.waiter = Waiter::Set { set, entry }).is_some()
    }

    /// Exchanges the set's list for `empty`. False if the list was empty too.
    #[inline]
    pub(crate) fn take_ready(&mut self, set: u32, empty: &mut Vec<u32>) -> bool {
        let ready = &mut self.sets.lists[set as usize].ready;
        let has_any = !ready.is_empty();
        if has_any {
            std::mem::swap(ready, empty);
        }
        has_any
    }

    /// True if the set had no waker.
    pub(crate) fn watch_set(&mut self, set: u32, waker: Waker) -> bool {
        let list = &mut self.sets.lists[set as usize];
        let work = if list.ready.is_empty() {
            list.task.replace(waker).map(Deferred::Forget)
        } else {
            Some(Deferred::Wake(waker))
        };
        let is_fresh = work.is_none();
        self.deferred.extend(work);
        is_fresh
    }
}

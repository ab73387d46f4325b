//! The lists through which an `OpSet` learns which of its operations are over.

use super::{
    Deferred, State,
    slot::{Token, Waiter},
};
use std::{collections::VecDeque, task::Waker};

#[derive(Default)]
pub(super) struct Sets {
    lists: Vec<List>,
    free: Vec<u32>,
}

#[derive(Default)]
struct List {
    ready: VecDeque<u32>,
    task: Option<Waker>,
}

impl Sets {
    #[inline]
    pub(super) fn announce(&mut self, set: u32, entry: u32, deferred: &mut Vec<Deferred>) {
        let list = &mut self.lists[set as usize];
        list.ready.push_back(entry);
        if let Some(task) = list.task.take() {
            deferred.push(Deferred::Wake(task));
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
    #[inline]
    pub(crate) fn join_set(&mut self, token: Token, set: u32, entry: u32) -> bool {
        let slot = self.slot(token.index());
        match slot.waiter {
            _ if slot.phase.is_over() => return false,
            Waiter::Task(_) => self.set_waiter(token.index(), Waiter::Set { set, entry }),
            _ => std::mem::forget(std::mem::replace(&mut slot.waiter, Waiter::Set { set, entry })),
        }
        true
    }

    /// Exchanges the set's list for `empty`. False if the list was empty too.
    #[inline]
    pub(crate) fn take_ready(&mut self, set: u32, empty: &mut VecDeque<u32>) -> bool {
        let ready = &mut self.sets.lists[set as usize].ready;
        let has_any = !ready.is_empty();
        if has_any {
            std::mem::swap(ready, empty);
        }
        has_any
    }

    pub(crate) fn watch_set(&mut self, set: u32, waker: Waker) {
        let list = &mut self.sets.lists[set as usize];
        let work = if list.ready.is_empty() {
            list.task.replace(waker).map(Deferred::Forget)
        } else {
            Some(Deferred::Wake(waker))
        };
        self.deferred.extend(work);
    }
}

//! The futures that wait on a queue: for events, and all of them together.

use super::{Deferred, State, events::Event, slot::Waiter};
use std::{collections::BTreeMap, task::Waker};

/// Names a future that waits for events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interest {
    /// The immediate data that it wants, and how many times; `None` for any event.
    pub(crate) immediates: Option<(u64, usize)>,
    pub(crate) id: u64,
}

#[derive(Default)]
pub(super) struct Watchers {
    waiting: BTreeMap<Interest, Waker>,
    /// Woken by the driving task, so that reading completions need not look here.
    due: Vec<Waker>,
}

impl Watchers {
    /// An event has come. `immediates` is its data, and how many with that there now are.
    pub(super) fn notice(&mut self, immediates: Option<(u64, usize)>) {
        if self.waiting.is_empty() {
            return;
        }
        for immediates in [None].into_iter().chain(immediates.map(Some)) {
            let satisfied = Interest { immediates, id: 0 }..=Interest { immediates, id: u64::MAX };
            self.due.extend(self.waiting.extract_if(satisfied, |_, _| true).map(|(_, waker)| waker));
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }
}

impl State {
    /// For an interest that the events in the queue do not satisfy. True if it had no waker.
    pub(crate) fn watch_events(&mut self, interest: Interest, waker: Waker) -> bool {
        let former = self.events.watchers.waiting.insert(interest, waker);
        let is_fresh = former.is_none();
        self.deferred.extend(former.map(Deferred::Forget));
        self.wake_due();
        is_fresh
    }

    pub(crate) fn forget_interest(&mut self, interest: Interest) {
        self.deferred.extend(self.events.watchers.waiting.remove(&interest).map(Deferred::Forget));
        self.wake_due();
    }

    pub(crate) fn signal(&mut self, value: u64) {
        self.events.push(Event::Signal(value));
        self.wake_due();
        self.wake_sleepers();
    }

    fn wake_due(&mut self) {
        self.deferred.extend(self.events.watchers.due.drain(..).map(Deferred::Wake));
    }

    /// Like `poll`, on behalf of others.
    pub(super) fn poll_for_watchers(&mut self) -> bool {
        let moved = self.poll();
        if self.events.watchers.waiting.first_key_value().is_some_and(|(first, _)| first.immediates.is_none()) {
            self.read_event_queues();
        }
        if self.events.watchers.has_due() {
            self.wake_due();
        }
        moved
    }

    pub(super) fn is_awaited(&self) -> bool {
        !self.events.watchers.waiting.is_empty()
            || self.sets.is_awaited()
            || self.mailboxes.iter().flatten().any(|mailbox| mailbox.task.is_some())
            || self.slots.iter().any(|slot| matches!(slot.waiter, Waiter::Task(_)))
    }

    pub(super) fn wake_futures(&mut self) {
        for index in 0..self.slots.len() as u32 {
            if matches!(self.slot(index).waiter, Waiter::Task(_)) {
                self.notify(index);
            }
        }
        self.wake_mailboxes();
        self.sets.wake_all(&mut self.deferred);
        self.deferred.extend(std::mem::take(&mut self.events.watchers.waiting).into_values().map(Deferred::Wake));
        self.wake_due();
        self.wake_sleepers();
    }
}

//! Waiting on a queue: for an operation, for one of a list, or for an event.

use super::{
    Deferred, State,
    events::{Event, Interest},
    slot::{Slot, Token, Waiter},
};
use std::task::Waker;

impl State {
    /// Has `waker` woken when the operation is over, which may be now. True if it had no waker.
    pub(crate) fn watch(&mut self, token: Token, waker: Waker) -> bool {
        if self.is_over(token) {
            self.waiters.defer(Deferred::Wake(waker));
            return true;
        }
        let is_fresh = matches!(self.slot(token.index()).waiter, Waiter::Nobody);
        self.set_waiter(token.index(), Waiter::Task(waker));
        is_fresh
    }

    /// Has `entry` listed when the operation is over. False if it is already.
    pub(crate) fn join_list(&mut self, token: Token, list: u32, entry: u32) -> bool {
        let is_pending = !self.is_over(token);
        if is_pending {
            self.set_waiter(token.index(), Waiter::List { list, entry });
        }
        is_pending
    }

    /// The fast path of `join_list`. False if it did nothing.
    #[inline(always)]
    pub(crate) fn join_list_fast(&mut self, token: Token, list: u32, entry: u32) -> bool {
        let is_plain =
            |slot: &&mut Slot| !slot.phase.is_over() && matches!(slot.waiter, Waiter::Nobody);
        let slot = self.slots.get_mut(token.index() as usize).filter(is_plain);
        slot.map(|slot| slot.waiter = Waiter::List { list, entry })
            .is_some()
    }

    /// For an interest that the events in the queue do not satisfy. True if it had no waker.
    pub(crate) fn watch_events(&mut self, interest: Interest, waker: Waker) -> bool {
        let former = self.events.watchers.waiting.insert(interest, waker);
        let is_fresh = former.is_none();
        self.waiters.deferred.extend(former.map(Deferred::Forget));
        self.wake_due();
        is_fresh
    }

    pub(crate) fn forget_interest(&mut self, interest: Interest) {
        self.waiters.deferred.extend(
            self.events
                .watchers
                .waiting
                .remove(&interest)
                .map(Deferred::Forget),
        );
        self.wake_due();
    }

    pub(crate) fn signal(&mut self, value: u64) {
        self.events.push(Event::Signal(value));
        self.wake_due();
        self.waiters.wake_sleepers();
    }

    fn wake_due(&mut self) {
        self.waiters
            .deferred
            .extend(self.events.watchers.due.drain(..).map(Deferred::Wake));
    }

    /// Like `poll`, on behalf of others.
    pub(super) fn poll_for_watchers(&mut self) -> bool {
        let moved = self.poll();
        if self
            .events
            .watchers
            .waiting
            .first_key_value()
            .is_some_and(|(first, _)| first.immediates.is_none())
        {
            self.read_event_queues();
        }
        if self.events.watchers.has_due() {
            self.wake_due();
        }
        moved
    }

    pub(super) fn is_awaited(&self) -> bool {
        !self.events.watchers.waiting.is_empty()
            || self.waiters.is_any_list_awaited()
            || self
                .slots
                .iter()
                .any(|slot| matches!(slot.waiter, Waiter::Task(_)))
    }

    pub(super) fn wake_futures(&mut self) {
        for slot in self
            .slots
            .iter_mut()
            .filter(|slot| matches!(slot.waiter, Waiter::Task(_)))
        {
            self.waiters.notify(&mut slot.waiter);
        }
        self.waiters.wake_lists();
        self.waiters.deferred.extend(
            std::mem::take(&mut self.events.watchers.waiting)
                .into_values()
                .map(Deferred::Wake),
        );
        self.wake_due();
        self.waiters.wake_sleepers();
    }
}

//! A lane's part in closing its endpoint: `shut`, perhaps `linger`, `seal`, then `bury`.

use super::{
    Deferred, State, early,
    slot::{Marks, Phase, Slot, Token},
};
use crate::{error::Error, ffi::request::Verb};
use std::any::Any;

/// Enough to empty a queue, without following a peer that keeps filling it.
const MOST_POLLS: usize = 1 << 16;

impl State {
    /// The lane's operations that `select` takes, except those that only stand for their parts.
    fn tokens(&self, lane: u32, select: impl Fn(&Slot) -> bool) -> Vec<Token> {
        let is_live = |slot: &Slot| !matches!(slot.phase, Phase::Free | Phase::Released);
        let of_lane = self
            .slots
            .iter()
            .filter(|slot| slot.lane == lane && is_live(slot));
        of_lane
            .filter(|slot| !slot.marks.contains(Marks::WHOLE) && select(slot))
            .map(|slot| slot.token)
            .collect()
    }

    /// The lane's operations that have no result yet.
    pub(crate) fn unfinished(&self, lane: u32) -> Vec<Token> {
        let is_unfinished = |slot: &&Slot| {
            slot.lane == lane && matches!(slot.phase, Phase::Queued | Phase::Submitted)
        };
        self.slots
            .iter()
            .filter(is_unfinished)
            .map(|slot| slot.token)
            .collect()
    }

    /// `select` is given each operation's verb and length.
    pub(crate) fn has_submitted(&self, lane: u32, select: impl Fn(Verb, usize) -> bool) -> bool {
        !self
            .tokens(lane, |slot| {
                slot.phase == Phase::Submitted && select(slot.verb, slot.report.len)
            })
            .is_empty()
    }

    /// A counter may point to the endpoint of such an operation, and nothing takes one back.
    pub(crate) fn has_triggers(&self, lane: u32) -> bool {
        !self
            .tokens(lane, |slot| {
                slot.phase == Phase::Submitted && slot.has_trigger()
            })
            .is_empty()
    }

    /// Whether the provider may be holding a greeting, for a transmit that it never took, that
    /// closing would wait for; or a claimed message or a failed receive that closing would crash
    /// on.
    pub(crate) fn must_leak(&mut self, lane: u32) -> bool {
        let lane = self.lane(lane);
        let quirks = lane.setup.info.quirks();
        let has_failed = (lane.has_given_up && quirks.closes_after_every_packet)
            || (lane.has_failed_receive && quirks.cannot_close_on_failed_receive);
        (has_failed && !lane.setup.closes_after_failures)
            || (lane.claimed > 0 && quirks.cannot_close_on_claim)
    }

    /// Whether an operation has failed whose buffer only a real close releases.
    pub(crate) fn has_ended(&self, lane: u32) -> bool {
        !self
            .tokens(lane, |slot| slot.phase == Phase::Ended)
            .is_empty()
    }

    pub(crate) fn drain(&mut self) {
        (0..MOST_POLLS).all(|_| self.poll());
    }

    /// Refuses all further operations with `reason`, and fails those that the provider has not
    /// seen.
    pub(crate) fn shut(&mut self, lane: u32, reason: &Error) {
        if self.lane(lane).refusal.is_some() {
            return;
        }
        self.release_held(lane, false);
        self.lane(lane).refusal = Some(reason.clone());
        self.detours += 1;
        early::count_detour(self, lane);
        self.detours -= self.backlog.forget(lane);
        self.waiters.wake_lists();
        self.waiters.wake_sleepers();
        for token in self.tokens(lane, |slot| slot.phase == Phase::Queued) {
            // A feature may end one with another.
            if self.phase(token) == Phase::Queued {
                self.settle(token.index(), Phase::Released, Some(reason.clone()));
            }
        }
    }

    pub(crate) fn cancel_receives(&mut self, lane: u32) {
        for token in self.tokens(lane, |slot| {
            slot.phase == Phase::Submitted && !slot.marks.contains(Marks::CANCELLED)
        }) {
            self.ask_to_cancel(token.index());
        }
    }

    /// Reports the submitted operations as closed, and keeps `remains` until the provider has
    /// completed them.
    pub(crate) fn linger(&mut self, lane: u32, remains: Box<dyn Any>) {
        let submitted = self.tokens(lane, |slot| slot.phase == Phase::Submitted);
        if submitted.is_empty() {
            return self.waiters.defer(Deferred::Drop(remains));
        }
        self.lane(lane).lingering = submitted.len();
        self.lane(lane).remains = Some(remains);
        for token in submitted {
            self.settle(token.index(), Phase::Lingering, Some(Error::closed()));
        }
    }

    pub(super) fn stop_lingering(&mut self, lane: u32) {
        let lane = self.lane(lane);
        lane.lingering -= 1;
        if let Some(remains) = lane.remains.take_if(|_| lane.lingering == 0) {
            self.waiters.defer(Deferred::Drop(remains));
        }
    }

    /// Stops all calls on the endpoint, which is about to be closed.
    pub(crate) fn seal(&mut self, lane: u32) {
        self.lane(lane).is_dead = true;
    }

    /// Ends what is left. Only if the provider is done with the endpoint, `is_closed`, are the
    /// buffers released.
    pub(crate) fn bury(&mut self, lane: u32, is_closed: bool) {
        self.drain();
        let phase = if is_closed {
            Phase::Released
        } else {
            Phase::Ended
        };
        for token in self.tokens(lane, |slot| slot.phase < phase) {
            let error = self.cancellation(token.index());
            self.settle(token.index(), phase, Some(error));
        }
        if is_closed {
            for id in std::mem::take(&mut self.lane(lane).retired) {
                self.contexts.give_back(id);
            }
            self.disown(lane);
        }
    }

    /// The port has gone, after `shut`, so nothing can try the fast path on this lane.
    pub(crate) fn detach(&mut self, lane: u32) {
        self.detours -= 1;
        self.disown(lane);
    }

    fn disown(&mut self, index: u32) {
        self.lane(index).owners -= 1;
        if let Some(lane) = self.lanes[index as usize].take_if(|lane| lane.owners == 0) {
            self.sweeper.lanes.retain(|&other| other != index);
            self.waiters.defer(Deferred::Drop(Box::new(lane)));
        }
    }
}

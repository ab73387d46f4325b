//! Putting operations into the backlog, and offering them to the provider again.

use super::{
    answer::Answer,
    backlog::{self, Line, LineKey},
    batch,
    slot::{Phase, Token},
    state::State,
    waiters::Deferred,
};
use crate::ffi::request::Request;
use crate::take::TakeIf;
use libfabric_sys as sys;
use std::time::{Duration, Instant};

/// So that a poll costs the same however many peers are stalled.
const LINES_PER_POLL: usize = 8;
/// A line that has stood still for this long may lead to a dead peer, where each try can cost a
/// connection attempt.
const SLOW_DOWN_AFTER: Duration = Duration::from_millis(20);
const SLOW_INTERVAL: Duration = Duration::from_millis(1);
const WARN_AFTER: Duration = Duration::from_secs(5);

impl State {
    pub(super) fn is_in_line(&mut self, lane: u32, request: &Request) -> bool {
        self.backlog.line(backlog::key(lane, request)).is_some()
    }

    pub(super) fn join_line(&mut self, lane: u32, token: Token, request: Request) {
        let key = backlog::key(lane, &request);
        if self.backlog.push(key, (token, request), |token| {
            self.slots.phase(token) == Phase::Queued
        }) {
            self.detours += 1;
            let lane = self.lanes[lane as usize]
                .as_ref()
                .expect("a queued operation has a lane");
            self.waiters.debug(|| {
                format!(
                    "the provider has no room: a backlog begins for {}",
                    lane.describe(key.1)
                )
            });
        }
        // A sleeper relies on a descriptor, which says nothing of room for a backlog.
        self.waiters.wake_sleepers();
    }

    /// Whether fewer than `most` of the operations given to `count_tried` are with the provider.
    pub(crate) fn may_try(&mut self, lane: u32, most: usize) -> bool {
        let mut tried = std::mem::take(&mut self.lane(lane).tried);
        let is_unfinished = |token: &Token| self.phase(*token) == Phase::Submitted;
        while tried.take_next_if(|token| !is_unfinished(token)).is_some() {}
        if tried.len() >= most {
            tried.retain(is_unfinished);
        }
        self.lane(lane).tried = tried;
        self.lane(lane).tried.len() < most
    }

    pub(crate) fn count_tried(&mut self, lane: u32, token: Token) {
        self.lane(lane).tried.push_back(token);
    }

    /// `FI_MORE` is a promise of another call, so it is given only once that call is in hand.
    pub(super) fn hold(&mut self, lane: u32, token: Token, request: Request) {
        self.backlog.hold(lane, (token, request));
        self.detours += 1;
        self.waiters.wake_sleepers();
    }

    /// Holds `request` behind the operation that is held, where the library keeps whole batches.
    /// False if it does not.
    pub(super) fn join_batch(&mut self, lane: u32, token: Token, request: Request) -> bool {
        let keeps_batches = self.lane(lane).setup.info.quirks().strands_batches;
        let Some(held) = keeps_batches
            .then(|| self.backlog.take_held(lane))
            .flatten()
        else {
            return false;
        };
        let joins = batch::can_follow(self, lane, &held.1, &request);
        if joins {
            self.lane(lane).batch.push(held);
        }
        self.backlog
            .hold(lane, if joins { (token, request) } else { held });
        joins
    }

    pub(super) fn release_held(&mut self, lane: u32, is_followed: bool) {
        let Some((token, request)) = self.backlog.take_held(lane) else {
            return;
        };
        self.detours -= 1;
        if self.lane(lane).setup.info.quirks().strands_batches {
            return batch::submit(self, lane, (token, request));
        }
        let flags = if is_followed {
            request.flags | sys::FI_MORE
        } else {
            request.flags
        };
        // A provider that refuses a call must start those that it was keeping back.
        match self.submit(token.index(), &Request { flags, ..request }, 0) {
            Answer::Taken => {}
            Answer::NoRoom => self.join_line(lane, token, request),
            Answer::Failed(error) => self.settle(token.index(), Phase::Released, Some(error)),
        }
    }

    /// Ends open batches, and gives some lines a turn. True if anything moved.
    #[inline(never)]
    pub(super) fn advance_backlog(&mut self) -> bool {
        let mut moved = false;
        while let Some(lane) = self.backlog.holding() {
            self.release_held(lane, false);
            moved = true;
        }
        let Some(now) = self.backlog.turn().map(|_| Instant::now()) else {
            return moved;
        };
        for _ in 0..self.backlog.line_count().min(LINES_PER_POLL) {
            let Some(key) = self.backlog.turn() else {
                break;
            };
            moved |= advance_line(self, key, now);
            if self.backlog.end_turn() {
                self.detours -= 1;
                let lane = self.lanes[key.0 as usize]
                    .as_ref()
                    .expect("a line has a lane");
                self.waiters
                    .debug(|| format!("the backlog for {} has ended", lane.describe(key.1)));
            }
        }
        moved
    }

    /// Cancels the transmits to `peer` that the provider has not taken.
    pub(crate) fn cancel_line(&mut self, lane: u32, peer: sys::fi_addr_t) {
        self.release_held(lane, false);
        let waiting = self
            .backlog
            .line((lane, peer))
            .map(|line| std::mem::take(&mut line.waiting));
        for (token, _) in waiting.unwrap_or_default() {
            self.cancel(token);
        }
    }
}

fn line(state: &mut State, key: LineKey) -> &mut Line {
    state
        .backlog
        .line(key)
        .expect("a line lasts until the end of its turn")
}

fn advance_line(state: &mut State, key: LineKey, now: Instant) -> bool {
    let own = line(state, key);
    let still_for = now.saturating_duration_since(own.last_moved);
    if still_for > SLOW_DOWN_AFTER && now - own.last_tried < SLOW_INTERVAL {
        return false;
    }
    own.last_tried = now;
    let mut moved = false;
    while let Some(&(token, request)) = line(state, key).waiting.front() {
        if state.phase(token) == Phase::Queued {
            match state.submit(token.index(), &request, 0) {
                Answer::Taken => {}
                Answer::NoRoom => break,
                Answer::Failed(error) => state.settle(token.index(), Phase::Released, Some(error)),
            }
            moved = true;
        }
        line(state, key).waiting.pop_front();
    }
    let own = line(state, key);
    // More receives than the provider takes is a way of working, not a fault.
    let has_transmits = own
        .waiting
        .front()
        .is_some_and(|(_, request)| !request.verb.is_receive());
    if moved {
        own.last_moved = now;
        own.has_warned = false;
    } else if has_transmits && still_for > WARN_AFTER && !own.has_warned {
        own.has_warned = true;
        let count = own.waiting.len();
        let peer = state.lane(key.0).describe(key.1);
        state.waiters.defer(Deferred::Warn(format!(
            "{count} operations have waited {still_for:.0?} for {peer}, which may be dead or not polling"
        )));
    }
    moved
}

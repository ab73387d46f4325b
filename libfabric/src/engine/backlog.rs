//! What the provider has not taken yet: lines of operations that it had no room for, and the end of a batch.

use super::{
    Deferred, State,
    slot::{Phase, Token},
    submit::Answer,
};
use crate::ffi::request::Request;
use libfabric_sys as sys;
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// So that a poll costs the same however many peers are stalled.
const LINES_PER_POLL: usize = 8;
/// A line that has stood still for this long may lead to a dead peer, where each try can cost a connection attempt.
const SLOW_DOWN_AFTER: Duration = Duration::from_millis(20);
const SLOW_INTERVAL: Duration = Duration::from_millis(1);
const WARN_AFTER: Duration = Duration::from_secs(5);
const FIRST_SWEEP: usize = 64;
const LONGEST_SPARE: usize = 4096;

/// The operations that wait for one peer, in order. Cancelled ones stay until they reach the front, or a sweep.
pub(super) struct Line {
    pub(super) waiting: VecDeque<(Token, Request)>,
    sweep_at: usize,
    last_moved: Instant,
    last_tried: Instant,
    has_warned: bool,
}

fn key(request: &Request) -> u64 {
    if request.verb.is_receive() { sys::FI_ADDR_UNSPEC } else { request.peer }
}

impl State {
    pub(super) fn is_in_line(&mut self, lane: u32, request: &Request) -> bool {
        self.lane(lane).lines.contains_key(&key(request))
    }

    pub(super) fn join_line(&mut self, lane: u32, token: Token, request: Request) {
        let key = key(&request);
        let mut line = self.lane(lane).lines.remove(&key).unwrap_or_else(|| {
            self.detours += 1;
            self.stalled.push_back((lane, key));
            let now = Instant::now();
            Line {
                waiting: std::mem::take(&mut self.lane(lane).spare_line),
                sweep_at: FIRST_SWEEP,
                last_moved: now,
                last_tried: now,
                has_warned: false,
            }
        });
        if line.waiting.len() >= line.sweep_at {
            line.waiting.retain(|&(token, _)| self.phase(token) == Phase::Queued);
            line.sweep_at = FIRST_SWEEP.max(2 * line.waiting.len());
        }
        line.waiting.push_back((token, request));
        self.lane(lane).lines.insert(key, line);
        // A sleeper relies on a descriptor, which says nothing of room for a backlog.
        self.wake_sleepers();
    }

    /// Whether fewer than `most` of the operations given to `count_tried` are with the provider.
    pub(crate) fn may_try(&mut self, lane: u32, most: usize) -> bool {
        let mut tried = std::mem::take(&mut self.lane(lane).tried);
        let is_unfinished = |token: &Token| self.phase(*token) == Phase::Submitted;
        while tried.pop_front_if(|token| !is_unfinished(token)).is_some() {}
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
        self.lane(lane).held = Some((token, request));
        self.detours += 1;
        if self.holding.last() != Some(&lane) && !self.holding.contains(&lane) {
            self.holding.push(lane);
        }
        self.wake_sleepers();
    }

    pub(super) fn release_held(&mut self, lane: u32, is_followed: bool) -> bool {
        let Some((token, request)) = self.lane(lane).held.take() else { return false };
        self.detours -= 1;
        let is_batched = is_followed && !self.lane(lane).setup.info.quirks().strands_batches;
        let flags = if is_batched { request.flags | sys::FI_MORE } else { request.flags };
        // A provider that refuses a call must start those that it was keeping back.
        match self.submit(token.index(), &Request { flags, ..request }, 0) {
            Answer::Taken => {}
            Answer::NoRoom => self.join_line(lane, token, request),
            Answer::Failed(error) => self.settle(token.index(), Phase::Released, Some(error)),
        }
        true
    }

    /// Ends open batches, and gives some lines a turn. True if anything moved.
    #[inline(never)]
    pub(super) fn advance_backlog(&mut self) -> bool {
        let mut moved = self.advance_teams();
        while let Some(lane) = self.holding.pop() {
            moved |= self.release_held(lane, false);
        }
        let Some(now) = (!self.stalled.is_empty()).then(Instant::now) else { return moved };
        for _ in 0..self.stalled.len().min(LINES_PER_POLL) {
            let Some((lane, key)) = self.stalled.pop_front() else { break };
            moved |= self.advance_line(lane, key, now);
            if self.line(lane, key).waiting.is_empty() {
                let lane = self.lane(lane);
                let ended = lane.lines.remove(&key).map(|line| line.waiting);
                lane.spare_line = ended.filter(|waiting| waiting.capacity() <= LONGEST_SPARE).unwrap_or_default();
                self.detours -= 1;
            } else {
                self.stalled.push_back((lane, key));
            }
        }
        moved
    }

    fn line(&mut self, lane: u32, key: u64) -> &mut Line {
        self.lane(lane).lines.get_mut(&key).expect("each stalled peer has a line")
    }

    fn advance_line(&mut self, lane: u32, key: u64, now: Instant) -> bool {
        let line = self.line(lane, key);
        let still_for = now.saturating_duration_since(line.last_moved);
        if still_for > SLOW_DOWN_AFTER && now - line.last_tried < SLOW_INTERVAL {
            return false;
        }
        line.last_tried = now;
        let mut moved = false;
        while let Some(&(token, request)) = self.line(lane, key).waiting.front() {
            if self.phase(token) == Phase::Queued {
                match self.submit(token.index(), &request, 0) {
                    Answer::Taken => {}
                    Answer::NoRoom => break,
                    Answer::Failed(error) => self.settle(token.index(), Phase::Released, Some(error)),
                }
                moved = true;
            }
            self.line(lane, key).waiting.pop_front();
        }
        let line = self.line(lane, key);
        if moved {
            (line.last_moved, line.has_warned) = (now, false);
        } else if let Some((_, request)) = line.waiting.front().filter(|_| still_for > WARN_AFTER && !line.has_warned) {
            line.has_warned = true;
            // More receives than the provider takes is a way of working, not a fault.
            if !request.verb.is_receive() {
                let (count, peer) = (line.waiting.len(), self.lane(lane).describe(key));
                self.defer(Deferred::Warn(format!(
                    "{count} operations have waited {still_for:.0?} for {peer}, which may be dead or not polling"
                )));
            }
        }
        moved
    }

    /// Cancels the transmits to `peer` that the provider has not taken.
    pub(crate) fn cancel_line(&mut self, lane: u32, peer: sys::fi_addr_t) {
        self.release_held(lane, false);
        let waiting = self.lane(lane).lines.get_mut(&peer).map(|line| std::mem::take(&mut line.waiting));
        waiting.into_iter().flatten().for_each(|(token, _)| self.cancel(token));
    }

    /// Forgets a lane's backlog; its slots stay queued.
    pub(super) fn drop_backlog(&mut self, lane: u32) {
        self.detours -= self.lane(lane).lines.len() + usize::from(self.lane(lane).held.take().is_some());
        self.lane(lane).lines.clear();
        self.stalled.retain(|&(other, _)| other != lane);
        self.holding.retain(|&other| other != lane);
    }
}

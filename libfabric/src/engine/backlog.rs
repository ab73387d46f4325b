//! What the provider has not taken yet: lines of operations that it had no room for, and the end of
//! each batch.

use super::slot::Token;
use crate::ffi::request::Request;
use libfabric_sys as sys;
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, time::Instant};

const FIRST_SWEEP: usize = 64;
const LONGEST_SPARE: usize = 4096;

/// A lane and a peer; a lane's receives have one line.
pub(super) type LineKey = (u32, sys::fi_addr_t);
type Entry = (Token, Request);

pub(super) fn key(lane: u32, request: &Request) -> LineKey {
    (
        lane,
        if request.verb.is_receive() {
            sys::FI_ADDR_UNSPEC
        } else {
            request.peer
        },
    )
}

#[derive(Default)]
pub(super) struct Backlog {
    lines: FxHashMap<LineKey, Line>,
    /// The lines, in the order of their next turn.
    turns: VecDeque<LineKey>,
    /// The memory of the last line that ended, for the next.
    spare: VecDeque<Entry>,
    /// For some lanes, an operation marked `more`, which is kept back until the next is in hand.
    held: Vec<(u32, Entry)>,
}

/// The operations that wait for one peer, in order. Cancelled ones stay until they reach the front,
/// or a sweep.
pub(super) struct Line {
    pub(super) waiting: VecDeque<Entry>,
    sweep_at: usize,
    pub(super) last_moved: Instant,
    pub(super) last_tried: Instant,
    pub(super) has_warned: bool,
}

impl Backlog {
    pub(super) fn line_count(&self) -> usize {
        self.turns.len()
    }

    pub(super) fn line(&mut self, key: LineKey) -> Option<&mut Line> {
        self.lines.get_mut(&key)
    }

    /// True if this starts a line. `is_wanted` says which of the earlier operations still wait.
    pub(super) fn push(
        &mut self,
        key: LineKey,
        entry: Entry,
        is_wanted: impl Fn(Token) -> bool,
    ) -> bool {
        let count = self.turns.len();
        let line = self.lines.entry(key).or_insert_with(|| {
            self.turns.push_back(key);
            let now = Instant::now();
            Line {
                waiting: std::mem::take(&mut self.spare),
                sweep_at: FIRST_SWEEP,
                last_moved: now,
                last_tried: now,
                has_warned: false,
            }
        });
        if line.waiting.len() >= line.sweep_at {
            line.waiting.retain(|&(token, _)| is_wanted(token));
            line.sweep_at = FIRST_SWEEP.max(2 * line.waiting.len());
        }
        line.waiting.push_back(entry);
        self.turns.len() > count
    }

    /// The line whose turn it is, until `end_turn`.
    pub(super) fn turn(&self) -> Option<LineKey> {
        self.turns.front().copied()
    }

    /// True if the line was empty, and has ended.
    pub(super) fn end_turn(&mut self) -> bool {
        let key = self.turns.pop_front().expect("a line has the turn");
        if !self.lines[&key].waiting.is_empty() {
            self.turns.push_back(key);
            return false;
        }
        let ended = self.lines.remove(&key).map(|line| line.waiting);
        self.spare = ended
            .filter(|waiting| waiting.capacity() <= LONGEST_SPARE)
            .unwrap_or_default();
        true
    }

    pub(super) fn hold(&mut self, lane: u32, entry: Entry) {
        debug_assert!(self.held(lane).is_none(), "a lane holds one operation back");
        self.held.push((lane, entry));
    }

    pub(super) fn held(&self, lane: u32) -> Option<Token> {
        self.held
            .iter()
            .find(|(own, _)| *own == lane)
            .map(|(_, (token, _))| *token)
    }

    pub(super) fn take_held(&mut self, lane: u32) -> Option<Entry> {
        let place = self.held.iter().position(|(own, _)| *own == lane)?;
        Some(self.held.swap_remove(place).1)
    }

    /// Some lane that holds an operation back.
    pub(super) fn holding(&self) -> Option<u32> {
        self.held.last().map(|(lane, _)| *lane)
    }

    /// Forgets a lane's lines and its held operation, and says how many of those there were.
    pub(super) fn forget(&mut self, lane: u32) -> usize {
        let count = self.turns.len();
        self.lines.retain(|key, _| key.0 != lane);
        self.turns.retain(|key| key.0 != lane);
        count - self.turns.len() + usize::from(self.take_held(lane).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::{BTreeMap, BTreeSet};

    #[test]
    fn lines_keep_their_order_and_take_turns() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut backlog = Backlog::default();
            let mut expected: BTreeMap<LineKey, VecDeque<u64>> = BTreeMap::new();
            for number in 0..300 {
                let key = (random.u32(..2), random.u64(..3));
                match random.u8(..40) {
                    0 => {
                        let before = expected.len();
                        expected.retain(|own, _| own.0 != key.0);
                        assert_eq!(backlog.forget(key.0), before - expected.len());
                    }
                    1..10 => {
                        let mut served = BTreeSet::new();
                        for _ in 0..backlog.line_count() {
                            let key = backlog.turn().unwrap();
                            assert!(
                                served.insert(key),
                                "seed {seed}: a line had two turns in a round"
                            );
                            let line = expected.get_mut(&key).unwrap();
                            let front = backlog.line(key).unwrap().waiting.pop_front();
                            assert_eq!(
                                front.map(|(token, _)| token.0),
                                line.pop_front(),
                                "seed {seed}"
                            );
                            assert_eq!(backlog.end_turn(), line.is_empty(), "seed {seed}");
                        }
                        expected.retain(|_, line| !line.is_empty());
                    }
                    _ => {
                        let is_new = backlog.push(key, (Token(number), Request::EMPTY), |_| true);
                        assert_eq!(is_new, !expected.contains_key(&key), "seed {seed}");
                        expected.entry(key).or_default().push_back(number);
                    }
                }
                assert_eq!(backlog.line_count(), expected.len(), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_line_of_cancelled_operations_stays_short() {
        let mut backlog = Backlog::default();
        for number in 0..10_000 {
            backlog.push((0, 0), (Token(number), Request::EMPTY), |token| {
                token.0 == 0
            });
        }
        let line = backlog.line((0, 0)).unwrap();
        assert_eq!(line.waiting[0].0, Token(0));
        assert!(line.waiting.len() <= FIRST_SWEEP);
    }
}

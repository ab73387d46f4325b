//! Early messages that the library keeps itself, for tcp's reliable endpoints; `provider::tcp` says why.
//!
//! The provider leaves a message that no receive awaits in its socket, where it blocks that connection. `sweep` moves
//! such messages into their endpoint's `stash`, and this file serves later receives, peeks and claims from there.
#![allow(unsafe_code)]

mod stash;
mod sweep;

use super::{
    Patience, State,
    role::Role,
    slot::{Phase, Token},
    submit::Answer,
};
use crate::{
    error::{Error, ErrorKind},
    ffi::{
        fid::Fid,
        request::{Request, Verb},
    },
    os::pages::copy_shared,
};
use libc::iovec;
use libfabric_sys as sys;
use stash::{Message, Pattern, Stash};
use std::{collections::VecDeque, sync::Arc};
use sweep::Drain;

/// The early messages of one endpoint.
pub(crate) struct Early {
    domain: *mut sys::fid_domain,
    /// The provider keeps no tagged message itself.
    takes_tagged: bool,
    is_directed: bool,
    /// Counts receives. It is not bound to the endpoint, where it would count a message as it enters the stash.
    counter: Option<Arc<Fid>>,
    tagged: Kind,
    untagged: Kind,
    /// By the context of their claim.
    claimed: Vec<(usize, Message)>,
    /// The place, among the peers, of the last one whose connection was blocked.
    last_sender: usize,
    is_detour: bool,
}

/// Tagged and untagged messages never match each other's receives.
#[derive(Default)]
struct Kind {
    stash: Stash,
    /// Messages on their way into the stash.
    drains: Vec<Drain>,
    /// Receives that were posted meanwhile. The provider would give one the message after the one that is its due.
    parked: VecDeque<(Token, Request)>,
}

/// What a queue needs for the early messages of its endpoints.
#[derive(Default)]
pub(super) struct Sweeper {
    pub(super) lanes: Vec<u32>,
    /// The completions of receives that a stash has served, with their sources.
    served: VecDeque<(sys::fi_cq_tagged_entry, sys::fi_addr_t)>,
    /// The idle polls between sweeps, and those until the next.
    interval: u32,
    countdown: u32,
    question: sweep::Question,
}

impl Early {
    pub(crate) fn new(
        domain: *mut sys::fid_domain,
        takes_tagged: bool,
        is_directed: bool,
        counter: Option<Arc<Fid>>,
    ) -> Self {
        let (tagged, untagged, claimed) = Default::default();
        Self { domain, takes_tagged, is_directed, counter, tagged, untagged, claimed, last_sender: 0, is_detour: false }
    }

    fn kind(&mut self, is_tagged: bool) -> &mut Kind {
        if is_tagged { &mut self.tagged } else { &mut self.untagged }
    }
}

impl Kind {
    fn is_empty(&self) -> bool {
        self.stash.is_empty() && self.drains.is_empty() && self.parked.is_empty()
    }
}

impl Sweeper {
    pub(super) fn has_served(&self) -> bool {
        !self.served.is_empty()
    }
}

impl State {
    pub(crate) fn keep_early_messages(&mut self, lane: u32, early: Early) {
        self.reports_sources |= early.is_directed;
        self.reads_closely = true;
        self.lane(lane).early = Some(Box::new(early));
        self.sweeper.lanes.push(lane);
    }

    fn early(&mut self, lane: u32) -> &mut Early {
        self.lane(lane).early.as_mut().expect("the lane keeps early messages")
    }

    /// Keeps receives off the fast path while the library has messages for them.
    pub(super) fn count_early_detour(&mut self, lane: u32) {
        let is_open = self.lane(lane).refusal.is_none();
        let Some(early) = &mut self.lane(lane).early else { return };
        let is_detour = is_open && !(early.tagged.is_empty() && early.untagged.is_empty());
        let was_detour = std::mem::replace(&mut early.is_detour, is_detour);
        self.detours = self.detours + usize::from(is_detour) - usize::from(was_detour);
    }

    /// Deals with a queued receive in the provider's place; `None` if the provider is to have it.
    pub(super) fn receive_early(&mut self, index: u32, request: &Request) -> Option<Answer> {
        let (lane, token) = (self.slot(index).lane, self.slot(index).token);
        let is_tagged = request.verb == Verb::TaggedReceive;
        self.lane(lane).early.as_ref().filter(|early| early.takes_tagged || !is_tagged)?;
        let context = self.context_of(index).addr();
        let early = self.early(lane);
        if request.flags & (sys::FI_CLAIM | sys::FI_PEEK) == sys::FI_CLAIM {
            let place = early.claimed.iter().position(|(claim, _)| *claim == context)?;
            let (_, message) = early.claimed.swap_remove(place);
            self.lane(lane).claimed = self.lane(lane).claimed.saturating_sub(1);
            return Some(self.serve(index, request, &message));
        }
        let pattern = Pattern::of(request);
        let lane_state = self.lanes[lane as usize].as_mut()?;
        let sender = lane_state.sender(pattern.peer);
        let early = lane_state.early.as_mut()?;
        let kind = early.kind(is_tagged);
        let Some(place) = kind.stash.find(&pattern, sender) else {
            if request.flags & sys::FI_PEEK != 0 {
                return Some(Answer::Failed(Error::would_block()));
            }
            if kind.drains.is_empty() && kind.parked.is_empty() {
                return None;
            }
            kind.parked.push_back((token, *request));
            return Some(Answer::Taken);
        };
        let answer = if request.flags & (sys::FI_CLAIM | sys::FI_PEEK) == sys::FI_PEEK {
            let header = kind.stash.header(place);
            self.report(index, request, header);
            Answer::Taken
        } else {
            let message = kind.stash.take(place);
            let answer = self.serve(index, request, &message);
            if request.flags & sys::FI_PEEK != 0 {
                self.early(lane).claimed.push((context, message));
            }
            answer
        };
        self.count_early_detour(lane);
        Some(answer)
    }

    /// Fills the buffer of a queued receive, if it has one.
    fn serve(&mut self, index: u32, request: &Request, message: &Message) -> Answer {
        let slot = self.slot(index);
        let whole = [iovec { iov_base: request.start.cast(), iov_len: request.len }];
        let pieces = slot.extra.as_ref().map(|extra| &extra.vectors.local[..]).filter(|pieces| !pieces.is_empty());
        let (mut from, kept) = message.bytes();
        // This also keeps the copy out of the sink, which ends the pieces.
        let mut left = message.header.len.min(slot.report.len);
        if left > kept {
            let text = "the message came early, and there were too few addresses left to keep all of it";
            return Answer::Failed(Error::new(ErrorKind::Exhausted, text));
        }
        for piece in pieces.unwrap_or(&whole) {
            let len = piece.iov_len.min(left);
            // SAFETY: the buffer is lent to the operation, tcp takes only host memory, and `left` bytes were kept.
            unsafe { copy_shared(from, piece.iov_base.cast(), len) };
            (from, left) = (from.wrapping_add(len), left - len);
        }
        self.report(index, request, message.header);
        Answer::Taken
    }

    /// Makes the completion that the provider would have, for the next poll: a receive is never over as it is posted.
    fn report(&mut self, index: u32, request: &Request, header: stash::Header) {
        let is_packed = matches!(self.role(index), Role::Packed(_));
        let entry = sys::fi_cq_tagged_entry {
            op_context: self.context_of(index),
            flags: header.flags,
            len: if is_packed { header.len.min(request.len) } else { header.len },
            buf: request.start.cast(),
            data: header.data,
            tag: header.tag,
        };
        let slot = self.slot(index);
        slot.phase = Phase::Submitted;
        let lane = slot.lane;
        let source = self.lane(lane).route(header.sender).unwrap_or(sys::FI_ADDR_NOTAVAIL);
        self.sweeper.served.push_back((entry, source));
        self.wake_sleepers();
    }

    /// Gives a message that has been drained to the first parked receive that wants it, or else to the stash.
    fn admit_early(&mut self, lane: u32, is_tagged: bool, message: Message) {
        let mut parked = std::mem::take(&mut self.early(lane).kind(is_tagged).parked);
        parked.retain(|&(token, _)| self.phase(token) == Phase::Queued);
        let place = parked.iter().position(|(_, request)| {
            let pattern = Pattern::of(request);
            message.header.matches(&pattern, self.lane(lane).sender(pattern.peer))
        });
        let taker = place.and_then(|place| parked.remove(place));
        let kind = self.early(lane).kind(is_tagged);
        kind.parked = parked;
        let Some((token, request)) = taker else { return kind.stash.push(message) };
        if let Answer::Failed(error) = self.serve(token.index(), &request, &message) {
            self.settle(token.index(), Phase::Released, Some(error));
        }
    }

    /// Records the receives that were served, and posts those that need be parked no longer. True if any was served.
    pub(super) fn finish_early(&mut self) -> bool {
        for place in 0..self.sweeper.lanes.len() {
            let lane = self.sweeper.lanes[place];
            if self.early(lane).is_detour {
                self.unpark(lane, true);
                self.unpark(lane, false);
                self.count_early_detour(lane);
            }
        }
        let count = self.sweeper.served.len();
        for _ in 0..count {
            let Some((entry, source)) = self.sweeper.served.pop_front() else { break };
            let Some(index) = self.find(entry.op_context.addr()) else { continue };
            let token = self.slot(index).token;
            self.count_receive(index, true);
            // SAFETY: a tagged entry begins with the fields of every other.
            unsafe { self.complete_slowly((&raw const entry).cast(), Some(source)) };
            // A multi-receive buffer is served one message, and the provider never has it.
            if matches!(self.phase(token), Phase::Submitted | Phase::Lingering) {
                self.settle(index, Phase::Released, None);
            }
        }
        count > 0
    }

    fn unpark(&mut self, lane: u32, is_tagged: bool) {
        let kind = self.early(lane).kind(is_tagged);
        if !kind.drains.is_empty() || kind.parked.is_empty() {
            return;
        }
        // That one was posted after all of these.
        self.release_held(lane, false);
        for (token, request) in std::mem::take(&mut self.early(lane).kind(is_tagged).parked) {
            if self.phase(token) == Phase::Queued
                && let Err(error) = self.launch(token.index(), request, Patience::Queue, 0)
            {
                self.settle(token.index(), Phase::Released, Some(error));
            }
        }
    }

    /// Counts a receive that has succeeded or failed, where the provider does not.
    pub(super) fn count_receive(&mut self, index: u32, is_success: bool) {
        let lane = self.slot(index).lane;
        let counter = self.lane(lane).early.as_ref().and_then(|early| early.counter.as_ref().map(|fid| fid.raw()));
        if let Some(counter) = counter.filter(|_| !matches!(self.role(index), Role::Peek | Role::Claim)) {
            let add = if is_success { sys::fi_cntr_add } else { sys::fi_cntr_adderr };
            // SAFETY: the lane keeps the counter open, and it shares the lock of the endpoint's queues.
            unsafe { add(counter, 1) };
        }
    }
}

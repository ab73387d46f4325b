//! Early messages that the library keeps itself, for tcp's reliable endpoints; `provider::tcp` says
//! why.
//!
//! The provider leaves a message that no receive awaits in its socket, where it blocks that
//! connection. `sweep` moves such messages into their endpoint's `stash`, and this file serves
//! later receives, peeks and claims from there.
#![allow(unsafe_code)]

use super::{
    State, WhenFull,
    answer::Answer,
    slot::{Phase, Traits},
    stash::{Header, Message, Pattern},
    stashes::Early,
};
use crate::{
    error::{Error, ErrorKind},
    ffi::request::{Request, Verb},
    os::pages::copy_shared,
};
use libc::iovec;
use libfabric_sys as sys;

pub(crate) fn keep(state: &mut State, lane: u32, early: Early) {
    state.reports_sources |= early.is_directed;
    state.sweeper.counts |= early.counter.is_some();
    state.reads_closely |= state.reports_sources || state.sweeper.counts;
    state.screens = true;

    state.lane(lane).early = Some(Box::new(early));
    state.sweeper.lanes.push(lane);
}

/// Keeps receives off the fast path while the library has messages for them.
pub(super) fn count_detour(state: &mut State, lane: u32) {
    let is_open = state.lane(lane).refusal.is_none();
    let Some(early) = &mut state.lane(lane).early else {
        return;
    };
    let is_detour = is_open && !(early.tagged.is_empty() && early.untagged.is_empty());
    let was_detour = std::mem::replace(&mut early.is_detour, is_detour);
    state.detours = state.detours + usize::from(is_detour) - usize::from(was_detour);
}

/// Deals with a queued receive in the provider's place; `None` if the provider is to have it.
pub(super) fn receive(state: &mut State, index: u32, request: &Request) -> Option<Answer> {
    let lane = state.slot(index).lane;
    let token = state.slot(index).token;
    let is_tagged = request.verb == Verb::TaggedReceive;
    state
        .lane(lane)
        .early
        .as_ref()
        .filter(|early| early.takes_tagged || !is_tagged)?;
    let context = state.context_of(index).addr();
    let early = state.early(lane);
    if request.flags & (sys::FI_CLAIM | sys::FI_PEEK) == sys::FI_CLAIM {
        let place = early
            .claimed
            .iter()
            .position(|(claim, _)| *claim == context)?;
        let (_, message) = early.claimed.swap_remove(place);
        state.lane(lane).claimed = state.lane(lane).claimed.saturating_sub(1);
        return Some(serve(state, index, request, &message));
    }
    let pattern = Pattern::of(request);
    let lane_state = state.lanes[lane as usize].as_mut()?;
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
        report(state, index, request, header);
        Answer::Taken
    } else {
        let message = kind.stash.take(place);
        let answer = serve(state, index, request, &message);
        if request.flags & sys::FI_PEEK != 0 {
            state.early(lane).claimed.push((context, message));
        }
        answer
    };
    count_detour(state, lane);
    Some(answer)
}

/// Fills the buffer of a queued receive, if it has one.
fn serve(state: &mut State, index: u32, request: &Request, message: &Message) -> Answer {
    let slot = state.slot(index);
    let whole = [iovec {
        iov_base: request.start.cast(),
        iov_len: request.len,
    }];
    let pieces = slot
        .extra
        .as_ref()
        .map(|extra| &extra.vectors.local[..])
        .filter(|pieces| !pieces.is_empty());
    let (mut from, kept) = message.bytes();
    // This also keeps the copy out of the sink, which ends the pieces.
    let mut left = message.header.len.min(slot.report.len);
    if left > kept {
        let text =
            "the message came early, and there were too few addresses left to keep all of it";
        return Answer::Failed(Error::new(ErrorKind::Exhausted, text));
    }
    for piece in pieces.unwrap_or(&whole) {
        let len = piece.iov_len.min(left);
        // SAFETY: the buffer is lent to the operation, tcp takes only host memory, and `left` bytes
        // were kept.
        unsafe { copy_shared(from, piece.iov_base.cast(), len) };
        from = from.wrapping_add(len);
        left -= len;
    }
    report(state, index, request, message.header);
    Answer::Taken
}

/// Makes the completion that the provider would have, for the next poll: a receive is never over as
/// it is posted.
fn report(state: &mut State, index: u32, request: &Request, header: Header) {
    let is_packed = request.flags & sys::FI_MULTI_RECV != 0;
    let entry = sys::fi_cq_tagged_entry {
        op_context: state.context_of(index),
        flags: header.flags,
        len: if is_packed {
            header.len.min(request.len)
        } else {
            header.len
        },
        buf: request.start.cast(),
        data: header.data,
        tag: header.tag,
    };
    let slot = state.slot(index);
    slot.phase = Phase::Submitted;
    let lane = slot.lane;
    let source = state
        .lane(lane)
        .route(header.sender)
        .unwrap_or(sys::FI_ADDR_NOTAVAIL);
    state.detours += usize::from(state.sweeper.served.is_empty());
    state.sweeper.served.push_back((entry, source));
    state.waiters.wake_sleepers();
}

/// Gives a message that has been drained to the first parked receive that wants it, or else to the
/// stash.
pub(super) fn admit(state: &mut State, lane: u32, is_tagged: bool, message: Message) {
    let mut parked = std::mem::take(&mut state.early(lane).kind(is_tagged).parked);
    parked.retain(|&(token, _)| state.phase(token) == Phase::Queued);
    let place = parked.iter().position(|(_, request)| {
        let pattern = Pattern::of(request);
        message
            .header
            .matches(&pattern, state.lane(lane).sender(pattern.peer))
    });
    let taker = place.and_then(|place| parked.remove(place));
    let kind = state.early(lane).kind(is_tagged);
    kind.parked = parked;
    let Some((token, request)) = taker else {
        return kind.stash.push(message);
    };
    if let Answer::Failed(error) = serve(state, token.index(), &request, &message) {
        state.settle(token.index(), Phase::Released, Some(error));
    }
}

/// Records the receives that were served, and posts those that need be parked no longer. True if
/// any was served.
#[inline]
pub(super) fn finish(state: &mut State) -> bool {
    !state.is_clear() && finish_detours(state)
}

fn finish_detours(state: &mut State) -> bool {
    for place in 0..state.sweeper.lanes.len() {
        let lane = state.sweeper.lanes[place];
        if state.early(lane).is_detour {
            unpark(state, lane, true);
            unpark(state, lane, false);
            count_detour(state, lane);
        }
    }
    let count = state.sweeper.served.len();
    for _ in 0..count {
        let Some((entry, source)) = state.sweeper.served.pop_front() else {
            break;
        };
        state.detours -= usize::from(state.sweeper.served.is_empty());
        let Some(index) = state.find(entry.op_context.addr()) else {
            continue;
        };
        let token = state.slot(index).token;
        count_receive(state, index, true);
        // SAFETY: a tagged entry begins with the fields of every other.
        unsafe { state.complete_slow((&raw const entry).cast(), Some(source)) };
        // A multi-receive buffer is served one message, and the provider never has it.
        if matches!(state.phase(token), Phase::Submitted | Phase::Lingering) {
            state.settle(index, Phase::Released, None);
        }
    }
    count > 0
}

fn unpark(state: &mut State, lane: u32, is_tagged: bool) {
    let kind = state.early(lane).kind(is_tagged);
    if !kind.drains.is_empty() || kind.parked.is_empty() {
        return;
    }
    // That one was posted after all of these.
    state.release_held(lane, false);
    for (token, request) in std::mem::take(&mut state.early(lane).kind(is_tagged).parked) {
        if state.phase(token) == Phase::Queued {
            if let Err(error) = state.launch(token.index(), request, WhenFull::Queue, 0) {
                state.settle(token.index(), Phase::Released, Some(error));
            }
        }
    }
}

/// Counts a receive that has succeeded or failed, where the provider does not.
pub(super) fn count_receive(state: &mut State, index: u32, is_success: bool) {
    let lane = state.slot(index).lane;
    let counter = state
        .lane(lane)
        .early
        .as_ref()
        .and_then(|early| early.counter.as_ref().map(|fid| fid.raw()));
    if let Some(counter) = counter.filter(|_| !state.slot(index).has(Traits::BUFFERLESS)) {
        let add = if is_success {
            sys::fi_cntr_add
        } else {
            sys::fi_cntr_adderr
        };
        // SAFETY: the lane keeps the counter open, and it shares the lock of the endpoint's queues.
        unsafe { add(counter, 1) };
    }
}

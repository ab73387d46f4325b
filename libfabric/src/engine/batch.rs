//! Batches, for a provider that strands one unless its last call reaches the device.
//!
//! The library keeps such a batch until it is whole, and then makes all its calls at once.

use super::{
    State,
    answer::Answer,
    slot::{Phase, Token},
};
use crate::{
    discovery::{EndpointType, Limit},
    ffi::request::{Request, Verb},
};
use libfabric_sys as sys;

/// A longer batch saves little more, and delays its first operation.
const LONGEST: usize = 16;

/// Whether `next` takes the same way through the provider as `request`, and so starts that too.
pub(super) fn can_follow(state: &mut State, lane: u32, request: &Request, next: &Request) -> bool {
    let lane = state.lane(lane);
    matches!(
        request.verb,
        Verb::Send | Verb::TaggedSend | Verb::Write | Verb::Read
    ) && (request.verb, request.peer) == (next.verb, next.peer)
        && !(request.ends_at_once() || next.ends_at_once())
        && (request.flags | next.flags) & (sys::FI_FENCE | sys::FI_TRIGGER) == 0
        && lane.batch.len() + 1 < LONGEST
        && lane.setup.info.endpoint_type() == EndpointType::Rdm
}

/// Submits the lane's batch, and then `last`.
pub(super) fn submit(state: &mut State, lane: u32, last: (Token, Request)) {
    let mut batch = std::mem::take(&mut state.lane(lane).batch);
    let own = state.lane(lane);
    let is_uncounted = own.has_injected && own.setup.info.quirks().loses_overlong_batches;
    // Half is left for the provider's own packets.
    let room = own.setup.info.limit(Limit::TransmitQueueSize) / 2;
    let fits = !is_uncounted && state.slots.in_use() <= room;
    let promise = if fits { sys::FI_MORE } else { 0 };
    let promised = batch.drain(..).map(|entry| (entry, promise));
    for ((token, request), promise) in promised.chain([(last, 0)]) {
        let flags = request.flags | promise;
        let answer = match state.is_in_line(lane, &request) {
            true => Answer::NoRoom,
            false => state.submit(token.index(), &Request { flags, ..request }, 0),
        };
        match answer {
            Answer::Taken => {}
            Answer::NoRoom => state.join_line(lane, token, request),
            Answer::Failed(error) => state.settle(token.index(), Phase::Released, Some(error)),
        }
    }
    state.lane(lane).batch = batch;
}

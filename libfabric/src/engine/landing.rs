//! Cancelling receives on a provider that cannot.
//!
//! The provider never gets such a receive's buffer. It gets a *landing*: a block of the lane's own,
//! in a slot that belongs to nobody. Each message that lands is copied to the oldest receive that
//! is still wanted, or kept for the next. The receive stays `Queued` meanwhile, so it can end at
//! any moment.
//!
//! A receive that is too long for a block goes to the provider. If its `Op` is dropped, it becomes
//! a landing itself.

#![allow(unsafe_code)]

use super::{
    State,
    answer::Answer,
    feature::{Feature, Owner},
    landings::Landed,
    slot::{Block, Marks, Phase, Report, Traits},
};
use crate::{
    error::{Error, ErrorKind},
    ffi::request::Request,
    os::pages::copy_shared,
    take::TakeIf,
};
use libfabric_sys as sys;

/// Takes a queued receive in the provider's place. `None` if it must go to the provider itself: no
/// landing is spare and it has no block for one, or it is on an accelerator.
pub(super) fn await_landing(state: &mut State, index: u32, request: &Request) -> Option<Answer> {
    let lane = state.slot(index).lane;
    let token = state.slot(index).token;

    if !state.slot(index).has(Traits::MAY_LAND) && !state.slot(index).has(Traits::OWN_MEMORY) {
        return None;
    }

    let landings = &mut state.lane(lane).landings;
    if let Some((landed, bytes)) = landings.kept.pop_front() {
        // SAFETY: the bytes are the message's.
        unsafe { pass_on(state, index, request, landed, bytes.as_ptr()) };
        return Some(Answer::Taken);
    }
    if landings.posted <= landings.waiting.len() {
        let extra = state.slot(index).extra();
        let Some(block) = extra.block else {
            if extra.traits.contains(Traits::MAY_LAND) {
                extra.copy_back.from = request.start;
                extra.owner = Some(Owner {
                    feature: &LongReceive,
                    key: [0; 2],
                });
            }
            return None;
        };

        match post_landing(state, index, request, block) {
            Answer::Taken => {
                state.lane(lane).landings.posted += 1;
                state.waiters.debug(|| {
                    "the provider cannot cancel, so a receive goes through a landing".into()
                });
            }
            refusal => return Some(refusal),
        }
    }
    state
        .lane(lane)
        .landings
        .waiting
        .push_back((token, *request));
    Some(Answer::Taken)
}

/// If the provider takes it, the landing takes `block` from the receive.
fn post_landing(state: &mut State, receive: u32, request: &Request, block: Block) -> Answer {
    let lane = state.slot(receive).lane;
    let prefix = state.slot(receive).extra().copy_back.prefix;
    let longest = state
        .lane(lane)
        .setup
        .info
        .max_message_size()
        .saturating_add(prefix);
    // The next call that `FI_MORE` promises may never come.
    let flags = request.flags & !sys::FI_MORE;
    let request = Request {
        len: Block::SIZES[block.class].min(longest),
        flags,
        ..*request
    };
    let mut extra = state.slots.spare_extra();
    extra.owner = Some(Owner {
        feature: &Landing,
        key: [0; 2],
    });
    extra.copy_back.from = block.start.wrapping_add(prefix);
    extra.copy_back.prefix = prefix;
    let index = match state.occupy(lane, &request, Some(extra)) {
        Ok(index) => index,
        Err(error) => return Answer::Failed(error),
    };
    let answer = state
        .give_context(index)
        .map_or_else(Answer::Failed, |()| state.submit(index, &request, 0));
    if matches!(answer, Answer::Taken) {
        state.slot(index).extra().block = state.slot(receive).extra().block.take();
    } else {
        state.slot(index).extra().owner = None;
        state.settle(index, Phase::Released, None);
        state.free_slot(index);
    }
    answer
}

/// # Safety
/// If `landed` is a message, its bytes are at `start`.
pub(crate) unsafe fn land(state: &mut State, lane: u32, landed: Landed, start: *const u8) {
    while let Some((token, request)) = state.lane(lane).landings.waiting.pop_front() {
        if state.phase(token) == Phase::Queued {
            // SAFETY: the caller's contract.
            return unsafe { pass_on(state, token.index(), &request, landed, start) };
        }
    }
    let bytes = match &landed.result {
        // SAFETY: the caller's contract.
        Ok(report) => unsafe { std::slice::from_raw_parts(start, report.len) },
        Err(error) if error.kind() == ErrorKind::Truncated => &[],
        Err(_) => return,
    };
    state
        .lane(lane)
        .landings
        .kept
        .push_back((landed, bytes.into()));
}

/// # Safety
/// As `land`; `request` is that of the queued receive at `index`.
unsafe fn pass_on(
    state: &mut State,
    index: u32,
    request: &Request,
    landed: Landed,
    start: *const u8,
) {
    let report = match landed.result {
        Ok(report) => report,
        Err(error) => return state.settle(index, Phase::Released, Some(error)),
    };
    let extra = state.slot(index).extra();
    let prefix = extra.copy_back.prefix;
    extra.stranger = landed.stranger;
    if extra.copy_back.to.is_empty() {
        // SAFETY: the caller's contract, and the buffer is lent to the receive.
        unsafe {
            copy_shared(
                start,
                request.start.add(prefix),
                report.len.min(request.len - prefix),
            )
        };
    } else {
        extra.copy_back.from = start;
    }
    state.slot(index).phase = Phase::Submitted;
    state.finish_receive(
        index,
        Report {
            len: prefix + report.len,
            ..report
        },
    );
}

struct Landing;

impl Feature for Landing {
    fn settled(&self, state: &mut State, index: u32, before: Phase, error: Option<&Error>) -> bool {
        let slot = state.slot(index);
        let lane = slot.lane;
        let report = slot.report;
        let start = slot.extra().copy_back.from;
        let landed = Landed {
            result: error.cloned().map_or(Ok(report), Err),
            stranger: slot.extra().stranger.take(),
        };
        let is_free = slot.phase == Phase::Released && !slot.marks.contains(Marks::SCOPED);
        if is_free {
            state.free_slot(index);
        }
        if !before.is_over() {
            state.lane(lane).landings.posted -= 1;
            // SAFETY: the memory has the message. While this lock is held, nothing takes a block
            // from the lane or drops a buffer.
            unsafe { land(state, lane, landed, start) };
        }
        state.waiters.wake_sleepers();

        true
    }
}

/// Makes a landing of a long receive whose `Op` has gone.
pub(super) fn adopt(state: &mut State, index: u32) {
    let slot = state.slot(index);
    if slot.has(Traits::MAY_LAND) && slot.phase == Phase::Submitted {
        slot.extra().owner = Some(Owner {
            feature: &Landing,
            key: [0; 2],
        });
        let lane = slot.lane;
        state.lane(lane).landings.posted += 1;
    }
}

/// A receive that the provider has, behind which messages may be kept.
struct LongReceive;

impl Feature for LongReceive {
    /// A message that is kept came first, so the two change places.
    fn completed(&self, state: &mut State, index: u32, report: Report, _start: *mut u8) {
        let slot = state.slot(index);
        let (lane, len) = (slot.lane, slot.report.len);
        let start = slot.extra().copy_back.from.cast_mut();
        let kept = &mut state.lane(lane).landings.kept;
        let Some((first, bytes)) = kept.take_next_if(|_| report.len <= len) else {
            return state.finish_receive(index, report);
        };
        let own = Landed {
            result: Ok(report),
            stranger: None,
        };
        let request = Request {
            start,
            len,
            ..Request::EMPTY
        };
        // SAFETY: the provider has filled the buffer, which is still lent to the receive.
        unsafe {
            kept.push_back((own, std::slice::from_raw_parts(start, report.len).into()));
            pass_on(state, index, &request, first, bytes.as_ptr());
        }
    }
}

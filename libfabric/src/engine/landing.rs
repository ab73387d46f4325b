//! Cancelling receives on a provider that cannot.
//!
//! The provider never gets such a receive's buffer. It gets a *landing*: a block of the lane's own, in a slot that
//! belongs to nobody. Each message that lands is copied to the oldest receive that is still wanted, or kept for the next.
//! The receive stays `Queued` meanwhile, so it can end at any moment.
#![allow(unsafe_code)]

use super::{
    State,
    role::Role,
    slot::{Block, Phase, Report, Token},
    submit::Answer,
};
use crate::{
    address::Address,
    discovery::{EndpointType, Info},
    error::{Error, ErrorKind},
    ffi::request::Request,
    os::pages::copy_shared,
};
use libfabric_sys as sys;
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Landings {
    /// How many the provider has. There is one for each receive that waits.
    posted: usize,
    waiting: VecDeque<(Token, Request)>,
    /// What has landed while no receive waited, with its bytes. There are never more than were posted.
    kept: VecDeque<(Landed, Box<[u8]>)>,
}

/// A message, or the failure to receive one. Its length is without the provider's prefix.
pub(super) struct Landed {
    pub(super) result: Result<Report, Error>,
    pub(super) stranger: Option<Box<Address>>,
}

impl Info {
    /// Whether the receives of such an endpoint need landings.
    pub(crate) fn cannot_cancel(&self) -> bool {
        let quirks = self.quirks();
        quirks.cannot_cancel || (quirks.cannot_cancel_datagrams && self.endpoint_type() == EndpointType::Dgram)
    }
}

impl Landings {
    pub(super) fn forget(&mut self, receive: Token) {
        if let Some(place) = self.waiting.iter().position(|&(token, _)| token == receive) {
            self.waiting.remove(place);
        }
    }
}

impl State {
    /// Takes a queued receive in the provider's place. `None` if it must go to the provider itself: no landing is
    /// spare, and it has no block for one, being an inbox's, too long, or on an accelerator.
    pub(super) fn await_landing(&mut self, index: u32, request: &Request) -> Option<Answer> {
        let (lane, token) = (self.slot(index).lane, self.slot(index).token);
        let role = self.role(index);
        let is_copied = self.slot(index).extra.as_ref().is_some_and(|extra| !extra.copy_back.to.is_empty());
        if role == Role::Landing || !(is_copied || matches!(role, Role::Ring(_))) {
            return None;
        }
        let landings = &mut self.lane(lane).landings;
        if let Some((landed, bytes)) = landings.kept.pop_front() {
            // SAFETY: the bytes are the message's.
            unsafe { self.pass_on(index, request, landed, bytes.as_ptr()) };
            return Some(Answer::Taken);
        }
        if landings.posted <= landings.waiting.len() {
            let block = self.slot(index).extra().block?;
            match self.post_landing(index, request, block) {
                Answer::Taken => self.lane(lane).landings.posted += 1,
                refusal => return Some(refusal),
            }
        }
        self.lane(lane).landings.waiting.push_back((token, *request));
        Some(Answer::Taken)
    }

    /// If the provider takes it, the landing takes `block` from the receive.
    fn post_landing(&mut self, receive: u32, request: &Request, block: Block) -> Answer {
        let (lane, prefix) = (self.slot(receive).lane, self.slot(receive).extra().copy_back.prefix);
        let longest = self.lane(lane).setup.info.max_message_size().saturating_add(prefix);
        // The next call that `FI_MORE` promises may never come.
        let flags = request.flags & !sys::FI_MORE;
        let request = Request { len: Block::SIZES[block.class].min(longest), flags, ..*request };
        let mut extra = self.spare_extra();
        extra.role = Role::Landing;
        extra.copy_back.from = block.start.wrapping_add(prefix);
        extra.copy_back.prefix = prefix;
        let index = match self.occupy(lane, &request, Some(extra)) {
            Ok(index) => index,
            Err(error) => return Answer::Failed(error),
        };
        let answer = self.give_context(index).map_or_else(Answer::Failed, |()| self.submit(index, &request, 0));
        if matches!(answer, Answer::Taken) {
            self.slot(index).extra().block = self.slot(receive).extra().block.take();
        } else {
            self.slot(index).extra().role = Role::Plain;
            self.settle(index, Phase::Released, None);
            self.free_slot(index);
        }
        answer
    }

    /// A landing's part of `settle`.
    pub(super) fn settle_landing(&mut self, index: u32, before: Phase, error: Option<Error>) {
        let slot = self.slot(index);
        let (lane, report, start) = (slot.lane, slot.report, slot.extra().copy_back.from);
        let landed = Landed { result: error.map_or(Ok(report), Err), stranger: slot.extra().stranger.take() };
        if slot.phase == Phase::Released {
            self.free_slot(index);
        }
        if !before.is_over() {
            self.lane(lane).landings.posted -= 1;
            // SAFETY: the block has the message, and nothing takes it from the lane while this lock is held.
            unsafe { self.land(lane, landed, start) };
        }
    }

    /// # Safety
    /// If `landed` is a message, its bytes are at `start`.
    pub(super) unsafe fn land(&mut self, lane: u32, landed: Landed, start: *const u8) {
        while let Some((token, request)) = self.lane(lane).landings.waiting.pop_front() {
            if self.phase(token) == Phase::Queued {
                // SAFETY: the caller's contract.
                return unsafe { self.pass_on(token.index(), &request, landed, start) };
            }
        }
        let bytes = match &landed.result {
            // SAFETY: the caller's contract.
            Ok(report) => unsafe { std::slice::from_raw_parts(start, report.len) },
            Err(error) if error.kind() == ErrorKind::Truncated => &[],
            Err(_) => return,
        };
        self.lane(lane).landings.kept.push_back((landed, bytes.into()));
    }

    /// # Safety
    /// As `land`; `request` is that of the queued receive at `index`.
    unsafe fn pass_on(&mut self, index: u32, request: &Request, landed: Landed, start: *const u8) {
        let report = match landed.result {
            Ok(report) => report,
            Err(error) => return self.settle(index, Phase::Released, Some(error)),
        };
        let extra = self.slot(index).extra();
        let prefix = extra.copy_back.prefix;
        extra.stranger = landed.stranger;
        if extra.copy_back.to.is_empty() {
            // SAFETY: the caller's contract, and the buffer is lent to the receive.
            unsafe { copy_shared(start, request.start.add(prefix), report.len.min(request.len - prefix)) };
        } else {
            extra.copy_back.from = start;
        }
        self.slot(index).phase = Phase::Submitted;
        self.finish_receive(index, Report { len: prefix + report.len, ..report });
    }
}

//! Giving operations to the provider.
#![allow(unsafe_code)]

use super::{
    State,
    answer::{Answer, WhenFull},
    early, landing,
    slot::{Extra, Marks, NONE, Phase, Token, Traits, Whole},
};
use crate::{
    discovery::Limit,
    error::{Error, ErrorKind, Result},
    ffi::request::Request,
};
use libc::iovec;
use libfabric_sys as sys;

impl State {
    /// Whether no backlog, open batch or closed lane stands in the way of a plain call.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.detours == 0
    }

    /// The fast path, for when `is_clear`. The error is the provider's answer, or 0 if it was not
    /// asked.
    ///
    /// # Safety
    /// As `Request::submit`; `ep` and `sink` are the lane's, which needs no real contexts.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn post_fast(
        &mut self,
        lane: u32,
        ep: *mut sys::fid_ep,
        sink: &iovec,
        request: &Request,
    ) -> Result<Token, isize> {
        debug_assert!(self.is_clear());
        self.slots.take_if(
            #[inline(always)]
            |slot| {
                // SAFETY: the caller's contract.
                match unsafe { request.submit(ep, sink, slot.token.as_context()) } {
                    0 => {
                        slot.phase = Phase::Submitted;
                        slot.verb = request.verb;
                        slot.lane = lane;
                        slot.report.len = request.len;
                        slot.set_peer(request.peer);
                        Ok(())
                    }
                    code => Err(code),
                }
            },
        )
    }

    /// Has `submit` post a receive from anyone in the slot of a former one, which simply succeeded.
    /// `None` if it was not asked, or has refused.
    #[inline(always)]
    pub(crate) fn renew(
        &mut self,
        former: Token,
        len: usize,
        submit: impl FnOnce(*mut std::ffi::c_void) -> isize,
    ) -> Option<Token> {
        let is_clear = self.is_clear();
        let slot = self
            .slots
            .get_mut(former.index() as usize)
            .filter(|_| is_clear)?;
        debug_assert!(
            slot.token == former && slot.phase == Phase::Released && slot.marks.is_empty()
        );
        let token = former.next();
        (submit(token.as_context()) == 0).then(|| {
            slot.token = token;
            slot.phase = Phase::Submitted;
            slot.report.len = len;
            token
        })
    }

    /// Starts an operation; `None` if it is already over. `answer`, unless 0, is what the provider
    /// just said to it.
    ///
    /// # Safety
    /// The request suits the lane's endpoint, and its memory stays valid until the slot is
    /// released.
    pub(crate) unsafe fn post(
        &mut self,
        lane: u32,
        request: Request,
        extra: Option<Box<Extra>>,
        when_full: WhenFull,
        answer: isize,
    ) -> Result<Option<Token>> {
        let index = self.occupy(lane, &request, extra)?;
        let launched = self
            .give_context(index)
            .and_then(|()| self.launch(index, request, when_full, answer));
        if launched.is_err() {
            self.settle(index, Phase::Released, launched.clone().err());
        }
        // A receive that has met a kept message has a report to give.
        if self.slot(index).phase == Phase::Released
            && (launched.is_err() || !request.verb.is_receive())
        {
            return self.conclude(index).into_result().map(|_| None);
        }
        Ok(Some(self.slot(index).token))
    }

    /// Starts a transfer in parts, which completes as one. `last` follows once all the others are
    /// over.
    ///
    /// # Safety
    /// As `post`, for each request; there is at least one part, and all are transmits to one peer.
    pub(crate) unsafe fn post_parts(
        &mut self,
        lane: u32,
        parts: &[Request],
        last: Option<Request>,
        extra: Option<Box<Extra>>,
        when_full: WhenFull,
    ) -> Result<Option<Token>> {
        if when_full == WhenFull::Refuse && self.is_in_line(lane, &parts[0]) {
            self.discard(lane, extra);
            return Err(Error::would_block());
        }
        let whole = self.occupy(lane, &parts[0], extra)?;
        let in_line = last.filter(|_| self.lane(lane).setup.info.relies_on_write_order());
        let slot = self.slot(whole);
        let holds_line = in_line.is_some();
        slot.report.len = parts.iter().chain(&last).map(|part| part.len).sum();
        let last = last.filter(|_| !holds_line);
        // One more than there are, so that it cannot end while parts are being added.
        slot.extra().whole = Some(Box::new(Whole {
            parts: Vec::new(),
            unreleased: 1,
            last,
            holds_line,
        }));
        slot.phase = Phase::Submitted;
        slot.marks |= Marks::WHOLE;
        let token = slot.token;
        for &part in parts.iter().chain(&in_line) {
            if self.slot(whole).extra().error.is_none() {
                self.add_part(whole, part);
            }
        }
        self.release_part_of(whole);
        Ok(Some(token))
    }

    pub(super) fn whole(&mut self, index: u32) -> &mut Whole {
        self.slot(index)
            .extra()
            .whole
            .as_mut()
            .expect("a slot marked whole has parts")
    }

    pub(super) fn add_part(&mut self, whole: u32, request: Request) {
        let lane = self.slot(whole).lane;
        let index = match self.occupy(lane, &request, None) {
            Ok(index) => index,
            Err(error) => {
                self.slot(whole).extra().error.get_or_insert(error);
                return;
            }
        };
        let slot = self.slot(index);
        slot.marks |= Marks::PART;
        slot.link = whole;
        let token = slot.token;
        self.whole(whole).parts.push(token);
        self.whole(whole).unreleased += 1;
        if let Err(error) = self
            .give_context(index)
            .and_then(|()| self.launch(index, request, WhenFull::Queue, 0))
        {
            self.settle(index, Phase::Released, Some(error));
        }
    }

    pub(crate) fn occupy(
        &mut self,
        lane: u32,
        request: &Request,
        extra: Option<Box<Extra>>,
    ) -> Result<u32> {
        let index = match self.slots.take() {
            Ok(index) => index,
            Err(error) => {
                self.discard(lane, extra);
                return Err(error);
            }
        };
        let may_be_used_up =
            request.verb.is_receive() && self.lane(lane).setup.immediates_use_receives;
        let slot = self.slot(index);
        slot.phase = Phase::Queued;
        slot.verb = request.verb;
        slot.lane = lane;
        slot.report.len = request.len;
        slot.set_peer(request.peer);
        slot.marks.set(Marks::DETAILED, extra.is_some());
        slot.extra = extra;
        if may_be_used_up {
            slot.extra().again = Some(Request {
                flags: request.flags & !sys::FI_MORE,
                ..*request
            });
        }
        Ok(index)
    }

    pub(super) fn give_context(&mut self, index: u32) -> Result<()> {
        let lane = self.slot(index).lane;
        let token = self.slot(index).token;
        let context = if let Some(former) = self.slot(index).inherits() {
            let context = std::mem::replace(&mut self.slot(former.index()).context, NONE);
            self.contexts.assign(context, token);
            context
        } else if let Some(trigger) = self.slots[index as usize]
            .extra
            .as_ref()
            .and_then(|own| own.trigger.as_ref())
        {
            let threshold = sys::fi_trigger_threshold {
                cntr: trigger.counter.raw(),
                threshold: trigger.threshold,
            };
            let mut value = sys::fi_triggered_context {
                event_type: sys::FI_TRIGGER_THRESHOLD,
                ..Default::default()
            };
            value.trigger.threshold = threshold;
            let context = self.contexts.take(token, &self.fid)?;
            // SAFETY: the context is this operation's alone, and has the room and the alignment for
            // a triggered one.
            unsafe {
                self.contexts
                    .address(context)
                    .cast::<sys::fi_triggered_context>()
                    .write(value)
            };
            context
        } else if self.lane(lane).setup.needs_real_contexts
            || self.slot(index).has(Traits::BUFFERLESS)
        {
            self.contexts.take(token, &self.fid)?
        } else {
            return Ok(());
        };
        let slot = self.slot(index);
        slot.context = context;
        slot.marks |= Marks::DETAILED;
        Ok(())
    }

    pub(super) fn context_of(&mut self, index: u32) -> *mut std::ffi::c_void {
        match self.slot(index).context {
            NONE => self.slot(index).token.as_context(),
            context => self.contexts.address(context),
        }
    }

    /// Submits a queued slot's request, or holds it back, or leaves it in the backlog.
    pub(super) fn launch(
        &mut self,
        index: u32,
        mut request: Request,
        when_full: WhenFull,
        answer: isize,
    ) -> Result<()> {
        let lane = self.slot(index).lane;
        let token = self.slot(index).token;
        self.lane(lane).usable_endpoint()?;
        let wants_more = request.flags & sys::FI_MORE != 0;
        request.flags &= !sys::FI_MORE;
        if !self.is_clear() {
            let is_next = answer == 0 && !self.is_in_line(lane, &request);
            if is_next && when_full == WhenFull::Queue && self.join_batch(lane, token, request) {
                if !wants_more {
                    self.release_held(lane, false);
                }
                return Ok(());
            }

            self.release_held(lane, is_next);
        }
        if self.is_clear() || !self.is_in_line(lane, &request) {
            if wants_more {
                self.hold(lane, token, request);
                return Ok(());
            }
            match self.submit(index, &request, answer) {
                Answer::Taken => return Ok(()),
                Answer::Failed(error) => return Err(error),
                Answer::NoRoom => {}
            }
        }
        if when_full == WhenFull::Refuse {
            return Err(Error::would_block());
        }
        self.join_line(lane, token, request);
        Ok(())
    }

    /// False if the provider would drop this transmit for lack of room.
    fn take_ration(&mut self, index: u32) -> bool {
        let lane = self.slot(index).lane;
        let token = self.slot(index).token;
        let info = &self.lane(lane).setup.info;
        let Some(most) = info
            .quirks()
            .drops_transmits_when_full
            .then(|| info.limit(Limit::TransmitQueueSize))
        else {
            return true;
        };
        let has_room = self.may_try(lane, most);
        if has_room && self.lane(lane).tried.back() != Some(&token) {
            self.count_tried(lane, token);
        }
        has_room
    }

    /// False if the transmit's peer has had its share of the provider's places. It keeps one
    /// through retries.
    fn take_place(&mut self, index: u32, request: &Request) -> bool {
        let lane = self.slots[index as usize].lane;
        let setup = &self.lane(lane).setup;
        let Some(places) = setup.places.clone().filter(|_| !request.ends_at_once()) else {
            return true;
        };
        let route = (setup.ep.addr(), request.peer);
        if self.slot(index).extra.is_none() {
            self.slot(index).extra = Some(self.slots.spare_extra());
        }
        let extra = self.slot(index).extra();
        // The provider keeps a triggered transmit apart until its time.
        if extra.trigger.is_some() {
            return true;
        }
        extra.place = extra.place.take().or_else(|| places.take(route));
        extra.place.is_some()
    }

    /// Why the part with the immediate data cannot go now, if this is one that waits in line.
    fn hindrance(&mut self, index: u32, request: &Request) -> Option<Answer> {
        let is_part = self.slot(index).marks.contains(Marks::PART);
        let whole = self.slot(index).link;
        if !(is_part && request.flags & sys::FI_REMOTE_CQ_DATA != 0 && self.whole(whole).holds_line)
        {
            return None;
        }
        let failure = self.slot(whole).extra().error.clone().map(Answer::Failed);
        failure.or((self.whole(whole).unreleased > 1).then_some(Answer::NoRoom))
    }

    /// Calls the provider for a queued slot, unless `answer` is what it has just said.
    pub(super) fn submit(&mut self, index: u32, request: &Request, answer: isize) -> Answer {
        if let Some(answer) = self.hindrance(index, request) {
            return answer;
        }
        if request.verb.is_receive() {
            if let Some(answer) = early::receive(self, index, request) {
                return answer;
            }
        }
        let lane = self.slot(index).lane;
        if request.verb.is_receive() && self.lane(lane).setup.info.cannot_cancel() {
            if let Some(answer) = landing::await_landing(self, index, request) {
                return answer;
            }
        }
        let has_room = request.verb.is_receive()
            || (self.take_place(index, request) && self.take_ration(index));
        if !has_room {
            return Answer::NoRoom;
        }
        // The slot will be gone by the time that such an operation fails.
        let context = if request.is_quiet {
            std::ptr::null_mut()
        } else {
            self.context_of(index)
        };
        let slot = &mut self.slots[index as usize];
        let lane = self.lanes[slot.lane as usize]
            .as_ref()
            .expect("a queued operation has a lane");
        let vectors = slot
            .extra
            .as_mut()
            .map(|extra| &mut extra.vectors)
            .filter(|vectors| !vectors.local.is_empty());
        let last_range = vectors.as_ref().and_then(|vectors| vectors.remote.last());
        let is_remote = request.verb.is_rma() || request.verb.is_atomic();
        let address =
            is_remote.then(|| last_range.map_or(request.tag_or_address, |range| range.addr));
        // SAFETY: `post`'s contract. The endpoint is open, since closing it first empties the
        // backlog under this lock.
        let call = || unsafe {
            match vectors {
                _ if answer != 0 => answer,
                Some(vectors) => request.submit_vectors(lane.setup.ep, vectors, context),
                None => request.submit(lane.setup.ep, &lane.sink, context),
            }
        };
        let code = match (&lane.setup.transfers, &lane.setup.repairs) {
            // SAFETY: the endpoint is open and serialized.
            (_, Some(repairs)) if request.verb.is_atomic() && request.verb.fills() => unsafe {
                repairs.around_fetch(lane.socket_address(request.peer), call)
            },
            // SAFETY: the endpoint is open and serialized.
            (_, Some(repairs)) if !request.verb.is_receive() => unsafe {
                repairs.around_transmit(lane.socket_address(request.peer), call)
            },
            // SAFETY: the endpoint is open and serialized.
            (_, Some(repairs)) if request.flags & sys::FI_PEEK == 0 => unsafe {
                repairs.around_receive(call)
            },
            (Some(transfers), _) => {
                if is_remote && transfers.misses_refusals() {
                    slot.marks |= Marks::DETAILED;
                }
                transfers.post(context, address, call)
            }
            _ => call(),
        };
        let is_full = lane.setup.info.quirks().full_is_out_of_memory && request.verb.is_receive();
        let may_lose_sender =
            lane.setup.info.quirks().lost_sender_is_other_error && request.verb.is_receive();
        match -code as i32 {
            0 if request.ends_at_once() => {
                let lane = slot.lane;
                self.lane(lane).has_injected = true;
                self.settle(index, Phase::Released, None);
            }
            0 => slot.phase = Phase::Submitted,
            sys::FI_EAGAIN => return Answer::NoRoom,
            sys::FI_ENOMEM if is_full => return Answer::NoRoom,
            sys::FI_ENOENT if lane.awaits_server(request.peer) => return Answer::NoRoom,
            sys::FI_EOTHER if may_lose_sender => {
                let error = Error::from_code(request.verb.call(), sys::FI_EOTHER)
                    .with_kind(ErrorKind::Unreachable);
                return Answer::Failed(
                    error.with_note("the sender of the message that it matched has gone"),
                );
            }
            code => {
                return Answer::Failed(
                    self.explain(index, Error::from_code(request.verb.call(), code)),
                );
            }
        }
        if request.flags & (sys::FI_CLAIM | sys::FI_PEEK) == sys::FI_CLAIM {
            let lane = self.slot(index).lane;
            self.lane(lane).claimed = self.lane(lane).claimed.saturating_sub(1);
        }
        Answer::Taken
    }
}

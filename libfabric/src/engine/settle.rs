//! How operations end, and who learns of it.
#![allow(unsafe_code)]

use super::{
    Deferred, State,
    events::Event,
    slot::{Marks, NONE, Orphan, Phase, Report, Token, Traits, Waiter},
};
use crate::{
    address::Address,
    error::{Error, ErrorKind, Result},
    os::pages::copy_shared,
};
use libfabric_sys as sys;
use std::sync::Arc;

/// What the owner of a slot is told. After `Done` and `Failed`, the slot is free and the buffer is
/// the owner's.
pub(crate) enum Verdict {
    Pending,
    Done(Report),
    /// As `Done`, for a message whose sender is no peer.
    FromStranger(Report, Box<Address>),
    Failed(Error),
    /// Failed, and the provider may still touch the buffer.
    Withheld(Error),
}

impl Verdict {
    pub(super) fn into_result(self) -> Result<()> {
        match self {
            Self::Pending | Self::Done(_) | Self::FromStranger(..) => Ok(()),
            Self::Failed(error) | Self::Withheld(error) => Err(error),
        }
    }
}

impl State {
    /// Moves a slot to a phase that is over.
    pub(crate) fn settle(&mut self, index: u32, phase: Phase, error: Option<Error>) {
        let slot = self.slot(index);
        let before = std::mem::replace(&mut slot.phase, phase);
        let marks = slot.marks;
        let lane = slot.lane;
        let is_given_up = before == Phase::Queued && error.is_some() && !slot.verb.is_receive();
        // An operation that completes while it lingers has its true result after all.
        if before != Phase::Ended && (error.is_some() || slot.extra.is_some()) {
            slot.extra().error.clone_from(&error);
        }
        for extra in slot.extra.iter_mut() {
            extra.place = None;
        }
        if is_given_up {
            self.lane(lane).has_given_up = true;
        }
        if before == Phase::Lingering && !marks.contains(Marks::WHOLE) {
            self.stop_lingering(lane);
        }
        if phase == Phase::Released {
            self.return_resources(index, before, error.as_ref());
        }
        if marks.contains(Marks::PART) {
            return self.settle_part(index, phase, error);
        }
        if let Some(owner) = self.slot(index).owner() {
            if owner.feature.settled(self, index, before, error.as_ref()) {
                return;
            }
        }
        self.waiters.notify(&mut self.slots[index as usize].waiter);
        self.waiters.wake_sleepers();
        if marks.contains(Marks::ORPHAN) {
            if !before.is_over() {
                self.report_unclaimed(error);
            }
            if phase == Phase::Released && !marks.contains(Marks::SCOPED) {
                self.free_slot(index);
            }
        }
    }

    fn return_resources(&mut self, index: u32, before: Phase, error: Option<&Error>) {
        let slot = self.slot(index);
        if slot.has(Traits::KEEPS_CONTEXT) && error.is_none() && !slot.marks.contains(Marks::ORPHAN)
        {
            return;
        }
        let lane = slot.lane;
        let context = std::mem::replace(&mut slot.context, NONE);
        let mut block = None;
        if let Some(extra) = &mut slot.extra {
            block = extra.block.take();
            let mut from = extra.copy_back.from;
            let mut left = if extra.error.is_none() {
                slot.report.len
            } else {
                0
            };
            for to in &extra.copy_back.to {
                let len = to.iov_len.min(left);
                // SAFETY: the buffer is still lent to the operation, and its bounce buffer is as
                // long.
                unsafe { copy_shared(from, to.iov_base.cast(), len) };
                from = from.wrapping_add(len);
                left -= len;
            }
        }
        self.lane(lane).take_back(block);
        if context != NONE {
            self.contexts.disown(context);
            match error.filter(|error| self.is_context_in_doubt(index, before, error)) {
                Some(_) => self.lane(lane).retired.push(context),
                None => self.contexts.give_back(context),
            }
        }
    }

    /// Whether the provider may still know the context of an operation that failed.
    fn is_context_in_doubt(&mut self, index: u32, before: Phase, error: &Error) -> bool {
        let is_forgotten = before == Phase::Queued
            || error.kind() == ErrorKind::Cancelled
            || error.code() == Some(libc::ENOMSG);
        !is_forgotten || self.slot(index).inherits().is_some()
    }

    fn settle_part(&mut self, index: u32, phase: Phase, error: Option<Error>) {
        let whole = self.slot(index).link;
        if let Some(error) = error {
            self.slot(whole).extra().error.get_or_insert(error);
        }
        if phase == Phase::Released {
            self.free_slot(index);
            self.release_part_of(whole);
        } else if !self.slot(whole).phase.is_over() {
            let error = self.slot(whole).extra().error.clone();
            self.settle(whole, Phase::Ended, error);
        }
    }

    pub(super) fn release_part_of(&mut self, whole: u32) {
        if self.whole(whole).unreleased == 1 && self.slot(whole).extra().error.is_none() {
            if let Some(last) = self.whole(whole).last.take() {
                self.add_part(whole, last);
            }
        }
        self.whole(whole).unreleased -= 1;
        if self.whole(whole).unreleased == 0 {
            let error = self.slot(whole).extra().error.clone();
            self.settle(whole, Phase::Released, error);
        }
    }

    fn report_unclaimed(&mut self, error: Option<Error>) {
        if let Some(error) =
            error.filter(|error| !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Closed))
        {
            self.events.push(Event::Error(
                error.context("an operation failed after its `Op` was dropped"),
            ));
            self.waiters.wake_sleepers();
        }
    }

    #[inline(always)]
    pub(crate) fn is_over(&self, token: Token) -> bool {
        self.slots[token.index() as usize].phase.is_over()
    }

    pub(crate) fn is_released(&self, token: Token) -> bool {
        self.phase(token) == Phase::Released
    }

    /// The fast path of `conclude`: for an operation that simply succeeded.
    #[inline(always)]
    pub(crate) fn take_success(
        &mut self,
        token: Token,
        keeps_slot: bool,
        take: impl FnOnce(&Report),
    ) -> bool {
        let entry = self.slots.entry(token.index());
        let Some(entry) = entry.filter(|entry| entry.slot.is_plainly(Phase::Released)) else {
            return false;
        };
        take(&entry.slot.report);
        if !keeps_slot {
            entry.free();
        }
        true
    }

    pub(crate) fn verdict(&mut self, token: Token) -> Verdict {
        self.conclude(token.index())
    }

    pub(super) fn conclude(&mut self, index: u32) -> Verdict {
        let slot = self.slot(index);
        let error = slot.error();
        match slot.phase {
            Phase::Released => {
                let report = slot.report;
                let stranger = slot.extra.as_mut().and_then(|extra| extra.stranger.take());
                self.free_slot(index);
                let done = stranger.map_or(Verdict::Done(report), |address| {
                    Verdict::FromStranger(report, address)
                });
                error.map_or(done, Verdict::Failed)
            }
            phase if phase.is_over() => Verdict::Withheld(error.unwrap_or_else(Error::closed)),
            _ => Verdict::Pending,
        }
    }

    /// A transmit that the provider has taken may arrive whatever becomes of it, so it never ends
    /// as cancelled.
    pub(super) fn is_withdrawn(&mut self, index: u32) -> bool {
        let slot = self.slot(index);
        slot.marks.contains(Marks::CANCELLED)
            && (slot.verb.is_receive() || slot.phase == Phase::Queued)
    }

    pub(super) fn cancellation(&mut self, index: u32) -> Error {
        let lane = self.slot(index).lane;
        let is_withdrawn = self.is_withdrawn(index);
        if !is_withdrawn && self.slot(index).marks.contains(Marks::LOST) {
            return self.loss(index);
        }
        let refusal = self.lane(lane).refusal.clone().filter(|_| !is_withdrawn);
        refusal.unwrap_or_else(|| Error::from_code(self.slot(index).verb.call(), sys::FI_ECANCELED))
    }

    /// Ends the operation if the provider has not seen it, and asks the provider to end a receive.
    pub(crate) fn cancel(&mut self, token: Token) {
        let index = token.index();
        // The message that its context stands for has no other way out of the provider.
        if self.slot(index).inherits().is_some() {
            return;
        }
        if matches!(self.phase(token), Phase::Queued) {
            let lane = self.slot(index).lane;
            // The operation before it was promised another call.
            let is_batched = self.lane(lane).batch.iter().any(|entry| entry.0 == token);
            if is_batched || self.backlog.held(lane) == Some(token) {
                self.release_held(lane, false);
            }
            self.lane(lane).landings.forget(token);
        }
        if !matches!(self.phase(token), Phase::Queued | Phase::Submitted) {
            return;
        }
        let slot = self.slot(index);
        if slot.marks.contains(Marks::CANCELLED) {
            return;
        }
        slot.marks |= Marks::CANCELLED;
        if slot.phase == Phase::Queued {
            let error = self.cancellation(index);
            self.settle(index, Phase::Released, Some(error));
        } else if slot.marks.contains(Marks::WHOLE) {
            if self.whole(index).last.take().is_some() {
                let error = self.cancellation(index);
                self.slot(index).extra().error.get_or_insert(error);
            }
            for part in std::mem::take(&mut self.whole(index).parts) {
                self.cancel(part);
            }
        } else {
            self.ask_to_cancel(index);
        }
    }

    /// For a receive whose first cancellation may have failed.
    pub(crate) fn cancel_again(&mut self, token: Token) {
        if self.phase(token) == Phase::Submitted {
            self.ask_to_cancel(token.index());
        }
    }

    pub(crate) fn ask_to_cancel(&mut self, index: u32) {
        let context = self.context_of(index);
        let lane = self.slot(index).lane;
        if self.slot(index).verb.is_receive() && !self.lane(lane).is_dead {
            // SAFETY: the endpoint is open and serialized. The outcome, if any, comes as a
            // completion.
            let code = unsafe { sys::fi_cancel(self.lane(lane).setup.ep.cast(), context) };
            self.lane(lane).cannot_cancel |= code == -sys::FI_ENOSYS as isize;
            let info = &self.lane(lane).setup.info;
            if code == 0
                && info.quirks().shared_receive_has_no_queue
                && info.receive_contexts().is_none()
            {
                let error = self.cancellation(index);
                self.settle(index, Phase::Released, Some(error));
            }
        }
    }

    /// Takes over from an `Op` that is being dropped, with its buffer.
    pub(crate) fn adopt(&mut self, token: Token, orphan: Option<Orphan>, is_reported: bool) {
        let index = token.index();
        self.set_waiter(index, Waiter::Nobody);
        let slot = self.slot(index);
        slot.marks |= Marks::ORPHAN;
        if orphan.is_some() {
            slot.extra().orphan = orphan;
        }
        if slot.phase.is_over() {
            let error = slot.error();
            self.report_unclaimed(error.filter(|_| !is_reported));
        } else if slot.verb.is_receive() {
            self.cancel(token);
            super::landing::adopt(self, index);
        }
        self.poll_now_and_then();
    }

    /// Frees the slot of a released operation whose result nobody will take.
    pub(crate) fn dismiss(&mut self, token: Token, is_reported: bool) {
        let result = self.verdict(token).into_result();
        self.report_unclaimed(result.err().filter(|_| !is_reported));
    }

    pub(crate) fn mark_scoped(&mut self, token: Token) {
        self.slot(token.index()).marks |= Marks::SCOPED;
    }

    /// For a scope: true once the operation is released. An orphaned buffer is then dropped as the
    /// lock is freed.
    pub(crate) fn leave_scope(&mut self, token: Token) -> bool {
        match self.phase(token) {
            Phase::Released if self.slot(token.index()).marks.contains(Marks::ORPHAN) => {
                self.free_slot(token.index())
            }
            // Its `Op` may have been forgotten, and registrations must not outlive the borrow.
            Phase::Released => {
                let kept = self
                    .slot(token.index())
                    .extra
                    .as_mut()
                    .map(|extra| std::mem::take(&mut extra.kept));
                self.waiters
                    .deferred
                    .extend(kept.into_iter().flatten().map(Deferred::Drop));
            }
            Phase::Free => {}
            _ => return false,
        }
        true
    }

    pub(crate) fn is_receive(&mut self, token: Token) -> bool {
        self.slot(token.index()).verb.is_receive()
    }

    pub(crate) fn is_cancelled(&mut self, token: Token) -> bool {
        self.slot(token.index()).marks.contains(Marks::CANCELLED)
    }

    /// What closes the endpoint of an operation that is not released.
    pub(crate) fn closer(&mut self, token: Token) -> Option<Arc<dyn Fn()>> {
        let is_unreleased = !matches!(self.phase(token), Phase::Free | Phase::Released);
        let lane = is_unreleased.then(|| self.slot(token.index()).lane)?;
        self.lane(lane).closer.clone()
    }
}

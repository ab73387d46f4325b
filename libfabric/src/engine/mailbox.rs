//! The buffers of an inbox, and the messages that have arrived in them.
//!
//! Each buffer is a *tray*. It is posted only while none of its messages is queued here or lent out.
#![allow(unsafe_code)]

use super::{
    Deferred, Patience, State,
    poll::truncation,
    role::{Place, Role},
    slot::{Marks, Phase, Report, Token},
};
use crate::{
    address::Address,
    error::{Error, ErrorKind},
    ffi::request::{Request, Verb},
    os::pages::Mapping,
};
use libfabric_sys as sys;
use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::Waker,
};

/// A message. Its bytes stay as they are until it is given back.
pub(crate) struct Delivery {
    place: Place,
    pub(crate) start: *const u8,
    pub(crate) report: Report,
    pub(crate) stranger: Option<Box<Address>>,
}

// SAFETY: it stands for a shared slice of bytes.
unsafe impl Send for Delivery {}
// SAFETY: as for `Send`.
unsafe impl Sync for Delivery {}

pub(crate) enum Arrival {
    Message(Delivery),
    Failure(Error),
    /// A multi-receive buffer has a hole, so it will never be known to be full. It needs a successor.
    Spoiled(Error),
    /// The endpoint has ended, and every message has been taken.
    End(Error),
}

/// What all the trays of a mailbox have in common; lengths are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) longest: usize,
    pub(crate) prefix: usize,
    /// A multi-receive buffer takes no more messages once this much of it is used.
    pub(crate) full_at: usize,
}

pub(super) struct Mailbox {
    lane: u32,
    layout: Layout,
    trays: Vec<Tray>,
    arrivals: VecDeque<Arrival>,
    /// Trays whose receive failed. They wait until that has been reported, so that a lasting fault cannot loop.
    idle: Vec<u32>,
    pub(super) task: Option<Waker>,
    /// Its inbox has gone.
    is_abandoned: bool,
    /// Posted trays, and messages.
    users: usize,
    _memory: Box<dyn Any>,
}

struct Tray {
    request: Request,
    /// For a multi-receive buffer.
    pages: Option<Arc<dyn AsRef<Mapping>>>,
    is_posted: bool,
    token: Option<Token>,
    messages: usize,
    fill: Fill,
    is_spoiled: bool,
}

/// The provider's release can overtake messages, so they are counted until they leave no hole.
#[derive(Default)]
struct Fill {
    bytes: usize,
    end: usize,
    is_released: bool,
    /// Every message before this offset has completed.
    front: usize,
    /// The start and end of each that has completed beyond it.
    ahead: BTreeMap<usize, usize>,
}

impl Fill {
    /// Records a message. False if its completion is a repeat, which for an empty message cannot be told.
    fn admit(&mut self, start: usize, end: usize) -> bool {
        if start == end {
            return true;
        }
        if start != self.front {
            return start > self.front && self.ahead.insert(start, end).is_none();
        }
        self.front = end;
        while let Some(end) = self.ahead.remove(&self.front) {
            self.front = end;
        }
        true
    }
}

impl Drop for Tray {
    fn drop(&mut self) {
        self.pages.iter().for_each(|pages| (**pages).as_ref().discard());
    }
}

impl State {
    pub(crate) fn open_mailbox(&mut self, lane: u32, layout: Layout, memory: Box<dyn Any>) -> u32 {
        let id = self.mailboxes.iter().position(Option::is_none).unwrap_or(self.mailboxes.len());
        self.mailboxes.resize_with(self.mailboxes.len().max(id + 1), || None);
        self.mailboxes[id] = Some(Mailbox {
            lane,
            layout,
            trays: Vec::new(),
            arrivals: VecDeque::new(),
            idle: Vec::new(),
            task: None,
            is_abandoned: false,
            users: 0,
            _memory: memory,
        });
        id as u32
    }

    fn mailbox(&mut self, id: u32) -> &mut Mailbox {
        self.mailboxes[id as usize].as_mut().expect("a mailbox outlives its inbox and its users")
    }

    fn tray(&mut self, place: Place) -> &mut Tray {
        &mut self.mailbox(place.mailbox).trays[place.tray as usize]
    }

    /// # Safety
    /// The request suits the mailbox's lane, and its memory is initialised and used by nothing else. That is the
    /// mailbox's own; or, for a multi-receive buffer, `pages`, which the endpoint keeps until it has closed.
    pub(crate) unsafe fn add_tray(&mut self, mailbox: u32, request: Request, pages: Option<Arc<dyn AsRef<Mapping>>>) {
        let (trays, fill) = (&mut self.mailbox(mailbox).trays, Fill::default());
        trays.push(Tray { request, pages, is_posted: false, token: None, messages: 0, fill, is_spoiled: false });
        let tray = trays.len() as u32 - 1;
        self.offer(Place { mailbox, tray });
    }

    /// Posts the tray, if it is free and wanted.
    fn offer(&mut self, place: Place) {
        let mailbox = self.mailbox(place.mailbox);
        let (lane, layout, tray) = (mailbox.lane, mailbox.layout, &mut mailbox.trays[place.tray as usize]);
        if mailbox.is_abandoned || tray.is_posted || tray.is_spoiled || tray.messages > 0 {
            return;
        }
        if let Some(pages) = tray.pages.as_ref().filter(|_| tray.fill.end > layout.full_at + layout.longest) {
            (**pages).as_ref().discard();
        }
        let (request, role) =
            (tray.request, if tray.pages.is_some() { Role::Packed(place) } else { Role::Ring(place) });
        (tray.is_posted, tray.fill) = (true, Fill::default());
        mailbox.users += 1;
        let mut extra = self.spare_extra();
        (extra.role, extra.copy_back.prefix) = (role, layout.prefix);
        // SAFETY: `add_tray`'s contract; no message of the tray is left, and the mailbox outlives the receive.
        match unsafe { self.post(lane, request, Some(extra), Patience::Queue, 0) } {
            Ok(token) => self.tray(place).token = token.filter(|_| self.tray(place).is_posted),
            Err(error) => {
                self.report_failure(place, Arrival::Failure(error));
                self.take_down(place, true);
            }
        }
    }

    fn arrive(&mut self, mailbox: u32, arrival: Option<Arrival>) {
        let mailbox = self.mailbox(mailbox);
        mailbox.arrivals.extend(arrival);
        if let Some(task) = mailbox.task.take() {
            self.defer(Deferred::Wake(task));
        }
        self.wake_sleepers();
    }

    fn deliver(&mut self, index: u32, place: Place, report: Report, start: *const u8) {
        let stranger = self.slot(index).extra().stranger.take();
        if !self.mailbox(place.mailbox).is_abandoned {
            self.mailbox(place.mailbox).users += 1;
            self.tray(place).messages += 1;
            self.arrive(place.mailbox, Some(Arrival::Message(Delivery { place, start, report, stranger })));
        } else {
            // The provider did not cancel its receive.
            let lane = self.mailbox(place.mailbox).lane;
            if self.lane(lane).setup.info.cannot_cancel() {
                // SAFETY: the tray has the message.
                unsafe { self.land(lane, super::landing::Landed { result: Ok(report), stranger }, start) };
            }
        }
    }

    /// The end of the endpoint is reported once, by `collect`, and not for each tray.
    fn report_failure(&mut self, place: Place, failure: Arrival) {
        let &mut Mailbox { lane, is_abandoned, .. } = self.mailbox(place.mailbox);
        if !is_abandoned {
            let is_open = self.lane(lane).refusal.is_none();
            self.arrive(place.mailbox, is_open.then_some(failure));
        }
    }

    fn take_down(&mut self, place: Place, has_failed: bool) {
        let tray = self.tray(place);
        (tray.is_posted, tray.token) = (false, None);
        if has_failed {
            self.mailbox(place.mailbox).idle.push(place.tray)
        } else {
            self.offer(place)
        }
        self.lose_user(place.mailbox);
    }

    fn lose_user(&mut self, id: u32) {
        self.mailbox(id).users -= 1;
        if let Some(gone) = self.mailboxes[id as usize].take_if(|mailbox| mailbox.is_abandoned && mailbox.users == 0) {
            self.defer(Deferred::Drop(Box::new(gone)));
        }
    }

    /// The last step of `settle`, for a tray.
    pub(super) fn settle_tray(&mut self, index: u32, place: Place, before: Phase, error: Option<Error>) {
        let (phase, report, has_failed) = (self.slot(index).phase, self.slot(index).report, error.is_some());
        match error {
            Some(error) if !before.is_over() => self.report_failure(place, Arrival::Failure(error)),
            None if self.role(index) == Role::Ring(place) => {
                let start = self.tray(place).request.start.wrapping_add(self.mailbox(place.mailbox).layout.prefix);
                self.deliver(index, place, report, start);
            }
            _ => {}
        }
        if phase == Phase::Released {
            self.free_slot(index);
            self.take_down(place, has_failed);
        }
    }

    /// One completion of a multi-receive buffer: a message, the buffer's release, or both.
    pub(super) fn unpack(&mut self, index: u32, place: Place, report: Report, start: *mut u8) {
        let Layout { longest, full_at, .. } = self.mailbox(place.mailbox).layout;
        let is_release = report.flags & sys::FI_MULTI_RECV != 0;
        let tray = self.tray(place);
        tray.fill.is_released |= is_release;
        if !is_release || report.len > 0 || report.flags & (sys::FI_MSG | sys::FI_RECV) != 0 {
            let base = tray.request.start;
            let offset = if report.len == 0 { 0 } else { start.addr().wrapping_sub(base.addr()) };
            let Some(end) = offset.checked_add(report.len).filter(|&end| end <= tray.request.len) else {
                let error = Error::new(ErrorKind::Other, "the provider reported a message outside its buffer");
                return self.spoil(index, place, error);
            };
            if !tray.fill.admit(offset, end) {
                return;
            }
            (tray.fill.bytes, tray.fill.end) = (tray.fill.bytes + report.len, tray.fill.end.max(end));
            if report.len > longest {
                self.report_failure(place, Arrival::Failure(truncation(Verb::Receive, longest, Some(report.len))));
            } else {
                self.deliver(index, place, report, base.wrapping_add(offset));
            }
        }
        let fill = &self.tray(place).fill;
        if fill.is_released && fill.end >= full_at && fill.bytes >= fill.end {
            self.settle(index, Phase::Released, None);
        } else if self.is_unwanted(index) {
            // Providers pass over a buffer that a message is arriving in.
            self.ask_to_cancel(index);
        }
    }

    fn is_unwanted(&mut self, index: u32) -> bool {
        let lane = self.slot(index).lane;
        self.slot(index).marks.contains(Marks::CANCELLED) || self.lane(lane).refusal.is_some()
    }

    /// An error of a multi-receive buffer. Unless it answers a cancellation, it concerns only one message.
    pub(super) fn spoil(&mut self, index: u32, place: Place, error: Error) {
        let is_first = !std::mem::replace(&mut self.tray(place).is_spoiled, true);
        let is_cancellation = error.kind() == ErrorKind::Cancelled;
        let error = self.explain(index, error);
        match self.is_unwanted(index) {
            true if is_cancellation => self.settle(index, Phase::Released, Some(error)),
            true => self.ask_to_cancel(index),
            false => {
                self.report_failure(place, if is_first { Arrival::Spoiled(error) } else { Arrival::Failure(error) })
            }
        }
    }

    /// The oldest arrival. Once the endpoint has ended and none is left, that is the reason why.
    pub(crate) fn collect(&mut self, id: u32) -> Option<Arrival> {
        if let Some(arrival) = self.mailbox(id).arrivals.pop_front() {
            return Some(arrival);
        }
        let lane = self.mailbox(id).lane;
        if let Some(reason) = self.lane(lane).refusal.clone() {
            return Some(Arrival::End(reason));
        }
        for tray in std::mem::take(&mut self.mailbox(id).idle) {
            self.offer(Place { mailbox: id, tray });
        }
        self.mailbox(id).arrivals.pop_front()
    }

    /// Whether nothing can arrive until a message is given back.
    pub(crate) fn is_starved(&mut self, id: u32) -> bool {
        self.mailbox(id).trays.iter().all(|tray| !tray.is_posted)
    }

    /// Has `waker` woken by the next arrival. True if there was no waker.
    pub(crate) fn watch_mailbox(&mut self, id: u32, waker: Waker) -> bool {
        let lane = self.mailbox(id).lane;
        let (is_open, mailbox) = (self.lane(lane).refusal.is_none(), self.mailbox(id));
        let is_fresh = mailbox.task.is_none();
        let work = match is_open && mailbox.arrivals.is_empty() {
            true => mailbox.task.replace(waker).map(Deferred::Forget),
            false => Some(Deferred::Wake(waker)),
        };
        self.deferred.extend(work);
        is_fresh
    }

    pub(super) fn wake_mailboxes(&mut self) {
        let tasks = self.mailboxes.iter_mut().flatten().filter_map(|mailbox| mailbox.task.take());
        self.deferred.extend(tasks.map(Deferred::Wake));
        self.wake_sleepers();
    }

    /// # Safety
    /// The delivery came from this queue, is given back once, and is not read again.
    pub(crate) unsafe fn give_back(&mut self, delivery: &Delivery) {
        self.tray(delivery.place).messages -= 1;
        self.offer(delivery.place);
        self.lose_user(delivery.place.mailbox);
    }

    /// Cancels the trays. The memory goes once they are released, and every message is back.
    pub(crate) fn abandon_mailbox(&mut self, id: u32) {
        // What has arrived must be recorded first, or a provider would be asked to cancel a buffer in use.
        self.poll();
        let mailbox = self.mailbox(id);
        (mailbox.is_abandoned, mailbox.users) = (true, mailbox.users + 1);
        let (task, arrivals) = (mailbox.task.take(), std::mem::take(&mut mailbox.arrivals));
        let tokens: Vec<_> = mailbox.trays.iter().filter_map(|tray| tray.token).collect();
        self.deferred.extend(task.map(Deferred::Forget));
        for arrival in arrivals {
            if let Arrival::Message(delivery) = arrival {
                // SAFETY: it was never lent.
                unsafe { self.give_back(&delivery) };
            }
        }
        tokens.into_iter().for_each(|token| self.cancel(token));
        self.lose_user(id);
    }
}

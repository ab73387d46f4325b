//! The buffers of an inbox, and the messages that have arrived in them.
//!
//! A buffer is posted only while none of its messages is queued here or lent out.
#![allow(unsafe_code)]

use super::fill::Fill;
use crate::{
    address::Address,
    engine::{
        Deferred, Feature, Owner, State, WhenFull, landing,
        landings::Landed,
        lane::Lane,
        poll::truncation,
        slot::{Phase, Report, Token, Traits},
    },
    error::{Error, ErrorKind},
    ffi::request::{Request, Verb},
    os::pages::Mapping,
};
use libfabric_sys as sys;
use slab::Slab;
use std::{any::Any, collections::VecDeque, sync::Arc, task::Waker};

/// A message. Its bytes stay as they are until it is given back.
pub(crate) struct Delivery {
    pub(super) inbox: u32,
    buffer: u32,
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
    /// A multi-receive buffer has a hole, so it will never be known to be full. It needs a
    /// successor.
    Spoiled(Error),
    /// The endpoint has ended, and every message has been taken.
    End(Error),
}

/// What all the buffers of an inbox have in common; lengths are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) longest: usize,
    pub(crate) prefix: usize,
    /// A multi-receive buffer takes no more messages once this much of it is used.
    pub(crate) full_at: usize,
}

pub(crate) struct InboxState {
    lane: u32,
    layout: Layout,
    buffers: Vec<InboxBuffer>,
    arrivals: VecDeque<Arrival>,
    /// Buffers whose receive failed. They wait until that has been reported, so that a lasting
    /// fault cannot loop.
    idle: Vec<u32>,
    /// Its task waits on this list of the queue.
    list: u32,
    /// Its `Inbox` has gone.
    is_abandoned: bool,
    /// Posted buffers, and messages.
    users: usize,
    _memory: Box<dyn Any>,
}

struct InboxBuffer {
    request: Request,
    /// For a multi-receive buffer.
    pages: Option<Arc<dyn AsRef<Mapping>>>,
    is_posted: bool,
    token: Option<Token>,
    messages: usize,
    fill: Fill,
    is_spoiled: bool,
}

impl Drop for InboxBuffer {
    fn drop(&mut self) {
        if let Some(pages) = &self.pages {
            (**pages).as_ref().discard();
        }
    }
}

/// The inboxes of one queue.
#[derive(Default)]
struct Inboxes(Slab<InboxState>);

impl Drop for Inboxes {
    fn drop(&mut self) {
        // What is left belongs to endpoints that never closed.
        for inbox in self.0.drain() {
            std::mem::forget(inbox);
        }
    }
}

/// One inbox, under its queue's lock.
pub(super) struct Locked<'a> {
    state: &'a mut State,
    id: u32,
}

impl<'a> Locked<'a> {
    pub(super) fn open(state: &mut State, lane: u32, layout: Layout, memory: Box<dyn Any>) -> u32 {
        let inbox = InboxState {
            lane,
            layout,
            buffers: Vec::new(),
            arrivals: VecDeque::new(),
            idle: Vec::new(),
            list: state.waiters.open_list(),
            is_abandoned: false,
            users: 0,
            _memory: memory,
        };
        state.extensions.get::<Inboxes>().0.insert(inbox) as u32
    }

    pub(super) fn of(state: &'a mut State, id: u32) -> Self {
        Self { state, id }
    }

    /// The inbox that a slot receives for, and which of its buffers.
    fn of_slot(state: &'a mut State, index: u32) -> (Self, u32) {
        let [id, buffer] = state.slot(index).key();
        (Self { state, id }, buffer)
    }

    fn inbox(&mut self) -> &mut InboxState {
        &mut self.state.extensions.get::<Inboxes>().0[self.id as usize]
    }

    fn buffer(&mut self, buffer: u32) -> &mut InboxBuffer {
        &mut self.inbox().buffers[buffer as usize]
    }

    fn lane(&mut self) -> &mut Lane {
        let lane = self.inbox().lane;
        self.state.lane(lane)
    }

    /// # Safety
    /// The request suits the inbox's lane, and its memory is initialised and used by nothing else.
    /// That is the inbox's own; or, for a multi-receive buffer, `pages`, which the endpoint keeps
    /// until it has closed.
    pub(super) unsafe fn add_buffer(
        &mut self,
        request: Request,
        pages: Option<Arc<dyn AsRef<Mapping>>>,
    ) {
        let buffers = &mut self.inbox().buffers;
        let buffer = buffers.len() as u32;
        buffers.push(InboxBuffer {
            request,
            pages,
            is_posted: false,
            token: None,
            messages: 0,
            fill: Fill::default(),
            is_spoiled: false,
        });
        self.offer(buffer);
    }

    /// Posts the buffer, if it is free and wanted.
    fn offer(&mut self, buffer: u32) {
        let inbox = self.inbox();
        let InboxState { lane, layout, .. } = *inbox;
        let own = &mut inbox.buffers[buffer as usize];
        if inbox.is_abandoned || own.is_posted || own.is_spoiled || own.messages > 0 {
            return;
        }
        if let Some(pages) = own
            .pages
            .as_ref()
            .filter(|_| own.fill.end > layout.full_at + layout.longest)
        {
            (**pages).as_ref().discard();
        }
        let request = own.request;
        let is_packed = own.pages.is_some();
        own.is_posted = true;
        own.fill = Fill::default();
        inbox.users += 1;
        let mut extra = self.state.slots.spare_extra();
        extra.owner = Some(Owner {
            feature: if is_packed { &Packed } else { &Ring },
            key: [self.id, buffer],
        });
        extra.traits.set(Traits::OWN_MEMORY, !is_packed);
        extra.copy_back.prefix = layout.prefix;
        // SAFETY: `add_buffer`'s contract; no message of the buffer is left, and the inbox outlives
        // the receive.
        match unsafe {
            self.state
                .post(lane, request, Some(extra), WhenFull::Queue, 0)
        } {
            Ok(token) => {
                let own = self.buffer(buffer);
                own.token = token.filter(|_| own.is_posted);
            }
            Err(error) => {
                self.report_failure(Arrival::Failure(error));
                self.take_down(buffer, true);
            }
        }
    }

    fn arrive(&mut self, arrival: Option<Arrival>) {
        let inbox = self.inbox();
        inbox.arrivals.extend(arrival);
        let list = inbox.list;
        self.state.waiters.wake_list(list);
        self.state.waiters.wake_sleepers();
    }

    fn deliver(&mut self, index: u32, buffer: u32, report: Report, start: *const u8) {
        let stranger = self.state.slot(index).extra().stranger.take();
        let inbox = self.inbox();
        let lane = inbox.lane;
        if !inbox.is_abandoned {
            inbox.users += 1;
            inbox.buffers[buffer as usize].messages += 1;
            self.arrive(Some(Arrival::Message(Delivery {
                inbox: self.id,
                buffer,
                start,
                report,
                stranger,
            })));
        } else if self.lane().setup.info.cannot_cancel() {
            // SAFETY: the buffer has the message.
            unsafe {
                landing::land(
                    self.state,
                    lane,
                    Landed {
                        result: Ok(report),
                        stranger,
                    },
                    start,
                )
            };
        }
    }

    /// The end of the endpoint is reported once, by `collect`, and not for each buffer.
    fn report_failure(&mut self, failure: Arrival) {
        if !self.inbox().is_abandoned {
            let is_open = self.lane().refusal.is_none();
            self.arrive(is_open.then_some(failure));
        }
    }

    fn take_down(&mut self, buffer: u32, has_failed: bool) {
        let own = self.buffer(buffer);
        own.is_posted = false;
        own.token = None;
        if has_failed {
            self.inbox().idle.push(buffer);
        } else {
            self.offer(buffer);
        }
        self.lose_user();
    }

    fn lose_user(&mut self) {
        let inbox = self.inbox();
        inbox.users -= 1;
        if inbox.is_abandoned && inbox.users == 0 {
            let gone = self
                .state
                .extensions
                .get::<Inboxes>()
                .0
                .remove(self.id as usize);
            self.state.waiters.defer(Deferred::Drop(Box::new(gone)));
        }
    }

    /// What both kinds of buffer do as their receive ends.
    fn settle(&mut self, index: u32, buffer: u32, before: Phase, error: Option<&Error>) {
        if let Some(error) = error.filter(|_| !before.is_over()) {
            self.report_failure(Arrival::Failure(error.clone()));
        }
        if self.state.slot(index).phase == Phase::Released {
            self.state.free_slot(index);
            self.take_down(buffer, error.is_some());
        }
    }

    /// One completion of a multi-receive buffer: a message, the buffer's release, or both.
    fn unpack(&mut self, index: u32, buffer: u32, report: Report, start: *mut u8) {
        let Layout {
            longest, full_at, ..
        } = self.inbox().layout;
        let is_release = report.flags & sys::FI_MULTI_RECV != 0;
        let own = self.buffer(buffer);
        own.fill.is_released |= is_release;
        if !is_release || report.len > 0 || report.flags & (sys::FI_MSG | sys::FI_RECV) != 0 {
            let base = own.request.start;
            let offset = if report.len == 0 {
                0
            } else {
                start.addr().wrapping_sub(base.addr())
            };
            let Some(end) = offset
                .checked_add(report.len)
                .filter(|&end| end <= own.request.len)
            else {
                let error = Error::new(
                    ErrorKind::Other,
                    "the provider reported a message outside its buffer",
                );
                return self.spoil(index, buffer, error);
            };
            if !own.fill.admit(offset, end) {
                return;
            }
            own.fill.bytes += report.len;
            own.fill.end = own.fill.end.max(end);
            if report.len > longest {
                self.report_failure(Arrival::Failure(truncation(
                    Verb::Receive,
                    longest,
                    Some(report.len),
                )));
            } else {
                self.deliver(index, buffer, report, base.wrapping_add(offset));
            }
        }
        let fill = &self.buffer(buffer).fill;
        if fill.is_released && fill.end >= full_at && fill.bytes >= fill.end {
            self.state.settle(index, Phase::Released, None);
        } else if self.is_unwanted(index) {
            // Providers pass over a buffer that a message is arriving in.
            self.state.ask_to_cancel(index);
        }
    }

    fn is_unwanted(&mut self, index: u32) -> bool {
        let token = self.state.slot(index).token;
        self.state.is_cancelled(token) || self.lane().refusal.is_some()
    }

    /// An error of a multi-receive buffer. Unless it answers a cancellation, it concerns only one
    /// message.
    fn spoil(&mut self, index: u32, buffer: u32, error: Error) {
        let is_first = !std::mem::replace(&mut self.buffer(buffer).is_spoiled, true);
        let is_cancellation = error.kind() == ErrorKind::Cancelled;
        let error = self.state.explain(index, error);
        match self.is_unwanted(index) {
            true if is_cancellation => self.state.settle(index, Phase::Released, Some(error)),
            true => self.state.ask_to_cancel(index),
            false if is_first => self.report_failure(Arrival::Spoiled(error)),
            false => self.report_failure(Arrival::Failure(error)),
        }
    }

    /// The oldest arrival. Once the endpoint has ended and none is left, that is the reason why.
    pub(super) fn collect(&mut self) -> Option<Arrival> {
        if let Some(arrival) = self.inbox().arrivals.pop_front() {
            return Some(arrival);
        }
        if let Some(reason) = self.lane().refusal.clone() {
            return Some(Arrival::End(reason));
        }
        for buffer in std::mem::take(&mut self.inbox().idle) {
            self.offer(buffer);
        }
        self.inbox().arrivals.pop_front()
    }

    /// Whether nothing can arrive until a message is given back.
    pub(super) fn is_starved(&mut self) -> bool {
        self.inbox().buffers.iter().all(|buffer| !buffer.is_posted)
    }

    /// Has `waker` woken by the next arrival. True if there was no waker.
    pub(super) fn watch(&mut self, waker: Waker) -> bool {
        let list = self.inbox().list;
        let is_fresh = self.state.waiters.watch_list(list, waker);
        if self.lane().refusal.is_some() || !self.inbox().arrivals.is_empty() {
            self.state.waiters.wake_list(list);
        }
        is_fresh
    }

    /// # Safety
    /// The delivery came from this inbox, is given back once, and is not read again.
    pub(super) unsafe fn give_back(&mut self, delivery: &Delivery) {
        self.buffer(delivery.buffer).messages -= 1;
        self.offer(delivery.buffer);
        self.lose_user();
    }

    /// Cancels the buffers. The memory goes once they are released, and every message is back.
    pub(super) fn abandon(&mut self) {
        // What has arrived must be recorded first, or a provider would be asked to cancel a buffer
        // in use.
        self.state.poll();
        let inbox = self.inbox();
        inbox.is_abandoned = true;
        inbox.users += 1;
        let list = inbox.list;
        let arrivals = std::mem::take(&mut inbox.arrivals);
        let tokens: Vec<_> = inbox
            .buffers
            .iter()
            .filter_map(|buffer| buffer.token)
            .collect();
        self.state.waiters.close_list(list);
        for arrival in arrivals {
            if let Arrival::Message(delivery) = arrival {
                // SAFETY: the message was never lent.
                unsafe { self.give_back(&delivery) };
            }
        }
        for token in tokens {
            self.state.cancel(token);
        }
        self.lose_user();
    }
}

/// A receive of one message.
struct Ring;

impl Feature for Ring {
    fn settled(&self, state: &mut State, index: u32, before: Phase, error: Option<&Error>) -> bool {
        let report = state.slot(index).report;
        let (mut locked, buffer) = Locked::of_slot(state, index);
        if error.is_none() {
            let inbox = locked.inbox();
            let start = inbox.buffers[buffer as usize]
                .request
                .start
                .wrapping_add(inbox.layout.prefix);
            locked.deliver(index, buffer, report, start);
        }
        locked.settle(index, buffer, before, error);
        true
    }
}

/// A multi-receive buffer.
struct Packed;

impl Feature for Packed {
    fn completed(&self, state: &mut State, index: u32, report: Report, start: *mut u8) {
        let (mut locked, buffer) = Locked::of_slot(state, index);
        locked.unpack(index, buffer, report, start);
    }

    fn failed(&self, state: &mut State, index: u32, error: Error) -> Option<Error> {
        let (mut locked, buffer) = Locked::of_slot(state, index);
        locked.spoil(index, buffer, error);
        None
    }

    fn settled(&self, state: &mut State, index: u32, before: Phase, error: Option<&Error>) -> bool {
        let (mut locked, buffer) = Locked::of_slot(state, index);
        locked.settle(index, buffer, before, error);
        true
    }
}

//! Reading completions. A context is never followed as a pointer: it may be null, repeated or late.
#![allow(unsafe_code)]

use super::{
    State, WhenFull, early,
    events::Event,
    slot::{Marks, Phase, Report, Token, Waiter},
    sweep,
};
use crate::{
    address::Peer,
    error::Error,
    ffi::request::Verb,
    provider::{efa, rxd},
    sync::cold,
};
use libfabric_sys as sys;
use std::mem::MaybeUninit;

const BATCH: usize = 32;

/// The part that every entry format in use begins with.
type Entry = sys::fi_cq_data_entry;
type Batch = MaybeUninit<[sys::fi_cq_tagged_entry; BATCH]>;

type Sources = Option<*mut sys::fi_addr_t>;

impl State {
    /// Gives the backlog a turn, and records a batch of completions. True if anything moved.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let advanced = match self.is_clear() {
            true => false,
            false if self.is_unbound() => return false,
            false => self.advance_backlog(),
        };
        if self.screens {
            self.read_closely() | advanced
        } else {
            self.read() | advanced
        }
    }

    /// For the operations that nobody waits for, so that their completions do not pile up.
    pub(crate) fn poll_now_and_then(&mut self) {
        self.unattended = (self.unattended + 1) % (BATCH as u8 / 2);
        if self.unattended == 0 {
            self.poll();
        }
    }

    #[inline(always)]
    fn read(&mut self) -> bool {
        let mut entries = Batch::uninit();
        let first = entries.as_mut_ptr().cast::<Entry>();
        // SAFETY: the queue is open and serialized; the array has room for a batch, which the
        // provider fills.
        unsafe {
            let count = (*(*self.cq).ops).read.unwrap_unchecked()(self.cq, first.cast(), BATCH);
            self.record(first, count, None)
        }
    }

    #[inline(never)]
    fn read_closely(&mut self) -> bool {
        if self.sweeper.lanes.is_empty() {
            return self.read_batch();
        }
        let served = early::finish(self);
        self.read_batch() || served || sweep::if_due(self)
    }

    pub(super) fn read_batch(&mut self) -> bool {
        let mut entries = Batch::uninit();
        let mut sources = MaybeUninit::<[sys::fi_addr_t; BATCH]>::uninit();
        if self.reports_sources {
            // Not every provider fills them in.
            sources.write([sys::FI_ADDR_NOTAVAIL; BATCH]);
        }
        let sources = sources.as_mut_ptr().cast();

        let first = entries.as_mut_ptr().cast::<Entry>();
        // SAFETY: the queue is open and serialized; both arrays have room for a batch, which the
        // provider fills.
        unsafe {
            let calls = &*(*self.cq).ops;
            let count = match self.reports_sources {
                true => calls.readfrom.unwrap_unchecked()(self.cq, first.cast(), BATCH, sources),
                false => calls.read.unwrap_unchecked()(self.cq, first.cast(), BATCH),
            };
            self.screen(first, count, self.reports_sources.then_some(sources))
        }
    }

    /// Looks at a batch, and records it.
    ///
    /// # Safety
    /// As `record`.
    unsafe fn screen(&mut self, first: *mut Entry, count: isize, sources: Sources) -> bool {
        // SAFETY: the provider wrote `count` entries, and as many sources if it was asked.
        unsafe {
            for place in 0..count.max(0) as usize {
                let entry = first.byte_add(place * self.entry_size);
                let source = sources.map_or(sys::FI_ADDR_NOTAVAIL, |all| *all.add(place));
                if self.restores_data_flags {
                    efa::flag_data(&mut *entry);
                }
                if self.notes_contacts {
                    self.note_sender((*entry).op_context.addr(), source);
                }
                if !self.sweeper.lanes.is_empty() {
                    sweep::screen(self, entry, source);
                }
            }
            self.record(first, count, sources)
        }
    }

    /// `poll`, unless the operation is over; then, if it has simply succeeded, gives `take` its
    /// report and frees its slot, unless that is to be kept. If its own completion is the only one,
    /// that goes straight to `take`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll_for_success(
        &mut self,
        token: Token,
        keeps_slot: bool,
        take: impl FnOnce(&Report),
    ) -> bool {
        let mut entries = Batch::uninit();
        let first = entries.as_mut_ptr().cast::<Entry>();
        let Some(own) = self.slots.entry(token.index()) else {
            return cold(false);
        };
        if own.slot.is_plainly(Phase::Released) {
            take(&own.slot.report);
            if !keeps_slot {
                own.free();
            }
            return true;
        }
        let is_plain =
            own.slot.is_plainly(Phase::Submitted) && matches!(own.slot.waiter, Waiter::Nobody);
        if is_plain && self.detours | usize::from(self.reads_closely) == 0 {
            // SAFETY: the queue is open and serialized; the array has room for a batch, which the
            // provider fills.
            unsafe {
                let count = (*(*self.cq).ops).read.unwrap_unchecked()(self.cq, first.cast(), BATCH);
                let slot = &*own.slot;
                if count == 1
                    && (*first).op_context == token.as_context()
                    && ((*first).len <= slot.report.len || cold(!slot.verb.is_receive()))
                {
                    let Entry {
                        len, data, flags, ..
                    } = *first;
                    take(&Report {
                        len,
                        tag: tag_of(first, slot.verb),
                        data,
                        flags,
                        source: None,
                    });
                    // A slot that is kept is that of a receive from anyone.
                    let contact = (!keeps_slot && self.notes_contacts)
                        .then(|| Some((slot.lane, slot.peer()?)))
                        .flatten();
                    if keeps_slot {
                        own.slot.phase = Phase::Released;
                    } else {
                        own.free();
                    }
                    if let Some((lane, peer)) = contact {
                        self.lane(lane).note_contact(peer);
                    }
                    self.waiters.wake_sleepers();
                    return true;
                }
                self.record_apart(first, count);
            }
        } else if !own.slot.phase.is_over() {
            cold(self.poll());
        }
        self.take_success(token, keeps_slot, take)
    }

    /// # Safety
    /// As `record`.
    #[cold]
    #[inline(never)]
    unsafe fn record_apart(&mut self, first: *mut Entry, count: isize) {
        // SAFETY: as `record`.
        let moved = unsafe {
            match self.screens {
                true => self.screen(first, count, None),
                false => self.record(first, count, None),
            }
        };
        if !moved && !self.sweeper.lanes.is_empty() {
            sweep::if_due(self);
        }
    }

    /// # Safety
    /// `count` is what a read of this queue into `entry` returned.
    #[inline(always)]
    unsafe fn record(&mut self, mut entry: *const Entry, count: isize, sources: Sources) -> bool {
        if count <= 0 {
            return count != -sys::FI_EAGAIN as isize && count != 0 && self.read_error(count);
        }
        for place in 0..count as usize {
            // SAFETY: the provider wrote `count` entries of `entry_size` bytes.
            unsafe { self.complete(entry, sources.map(|all| *all.add(place))) };
            entry = entry.wrapping_byte_add(self.entry_size);
        }
        self.waiters.wake_sleepers();
        true
    }

    /// # Safety
    /// `raw` is an entry in this queue's format, which has a tag if any endpoint has tagged
    /// receives.
    #[inline(always)]
    unsafe fn complete(&mut self, raw: *const Entry, source: Option<sys::fi_addr_t>) {
        // SAFETY: the caller's contract.
        let entry = unsafe { &*raw };
        let context = entry.op_context;
        let slot = self
            .slots
            .get_mut(Token::index_of(context) as usize)
            .filter(|slot| slot.token.as_context() == context && slot.is_plainly(Phase::Submitted));
        let Some(slot) = slot else {
            // SAFETY: the caller's contract.
            return unsafe { self.complete_slow(raw, source) };
        };
        if slot.verb.is_receive() {
            if entry.len > slot.report.len {
                // SAFETY: the caller's contract.
                return unsafe { self.complete_slow(raw, source) };
            }
            slot.report.len = entry.len;
            slot.report.data = entry.data;
            slot.report.flags = entry.flags;
            // SAFETY: the caller's contract.
            slot.report.tag = unsafe { tag_of(raw, slot.verb) };
            if let Some(source) = source {
                slot.report.source = self.lanes[slot.lane as usize]
                    .as_ref()
                    .and_then(|lane| lane.source(source));
            }
        }
        slot.phase = Phase::Released;
        match slot.waiter {
            Waiter::Nobody => {}
            Waiter::List { list, entry } => {
                slot.waiter = Waiter::Nobody;
                self.waiters.announce(list, entry);
            }
            _ => self.waiters.notify(&mut slot.waiter),
        }
    }

    /// # Safety
    /// As `complete`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn complete_slow(
        &mut self,
        raw: *const Entry,
        source: Option<sys::fi_addr_t>,
    ) {
        // SAFETY: the caller's contract.
        let entry = unsafe { &*raw };
        let found = self.find(entry.op_context.addr());
        let is_immediate = entry.flags & sys::FI_REMOTE_CQ_DATA != 0;
        let Some(index) = found else {
            let is_outgoing = entry.flags & (sys::FI_SEND | sys::FI_WRITE) != 0;
            if is_immediate
                && (entry.flags & sys::FI_REMOTE_WRITE != 0
                    || entry.op_context.is_null() && !is_outgoing)
            {
                let source = source.and_then(|source| self.source_without_lane(source));
                self.events.push(Event::RemoteWrite {
                    data: entry.data,
                    source,
                });
            }
            return;
        };
        let verb = self.slot(index).verb;
        let lane = self.slot(index).lane;
        if !verb.is_receive() {
            let is_refused = entry.flags & rxd::REFUSED != 0
                && self.lane(lane).setup.repairs.is_some()
                || self.is_refused(index);
            let error = is_refused.then(|| Error::from_code(verb.call(), libc::EACCES));
            return self.settle(index, Phase::Released, error);
        }
        let source = source.and_then(|source| self.lane(lane).source(source));
        if is_immediate
            && entry.flags & sys::FI_REMOTE_WRITE != 0
            && self.lane(lane).setup.immediates_use_receives
        {
            self.events.push(Event::RemoteWrite {
                data: entry.data,
                source,
            });
            return self.receive_again(index);
        }
        // SAFETY: the caller's contract.
        let tag = unsafe { tag_of(raw, verb) };
        let report = Report {
            len: entry.len,
            tag,
            data: entry.data,
            flags: entry.flags,
            source,
        };
        match self.slot(index).owner() {
            Some(owner) => owner
                .feature
                .completed(self, index, report, entry.buf.cast()),
            None => self.finish_receive(index, report),
        }
    }

    /// The report's length is the provider's, with its prefix.
    pub(super) fn finish_receive(&mut self, index: u32, report: Report) {
        let slot = self.slot(index);
        let verb = slot.verb;
        let lane = slot.lane;
        let prefix = slot
            .extra
            .as_ref()
            .map_or(0, |extra| extra.copy_back.prefix);
        let room = slot.report.len - prefix;
        let len = report.len.saturating_sub(prefix);
        slot.report = Report {
            len: len.min(room),
            ..report
        };
        let error = (len > room).then(|| {
            self.lane(lane).setup.sink.inspect(|sink| sink.discard());
            truncation(verb, room, Some(len))
        });
        self.settle(index, Phase::Released, error);
    }

    /// Whether a transmit that the provider has completed was in truth refused by its target.
    pub(crate) fn is_refused(&mut self, index: u32) -> bool {
        let context = self.context_of(index);
        let lane = self.slot(index).lane;
        let lane = self.lane(lane);
        !lane.is_dead
            && lane
                .setup
                .transfers
                .as_ref()
                .is_some_and(|transfers| transfers.is_refused(context))
    }

    /// Notes that the peer of a completion has been alive. `source` is the provider's account of
    /// it, if it gave one.
    fn note_sender(&mut self, context: usize, source: sys::fi_addr_t) {
        let Some(index) = self.find(context) else {
            return;
        };
        let slot = self.slot(index);
        let lane = slot.lane;
        if let Some(peer) = slot
            .peer()
            .or(Some(source).filter(|_| slot.verb.is_receive()))
        {
            self.lane(lane).note_contact(peer);
        }
    }

    /// The slot of an operation that the provider still owes a completion.
    pub(super) fn find(&mut self, context: usize) -> Option<u32> {
        let token = if context & 1 == 1 {
            Token::from_context(context)
        } else {
            self.contexts.owner(context)?
        };
        let is_owed = matches!(self.phase(token), Phase::Submitted | Phase::Lingering);
        (is_owed && !self.slot(token.index()).marks.contains(Marks::WHOLE)).then_some(token.index())
    }

    /// The entry does not name its endpoint, so all of them must agree.
    fn source_without_lane(&self, raw: sys::fi_addr_t) -> Option<Peer> {
        let mut sources = self.lanes.iter().flatten().map(|lane| lane.source(raw));
        let first = sources.next()??;
        sources.all(|other| other == Some(first)).then_some(first)
    }

    fn receive_again(&mut self, index: u32) {
        let slot = self.slot(index);
        let is_wanted = slot.phase == Phase::Submitted && !slot.marks.contains(Marks::CANCELLED);
        let launched = match slot.extra().again.filter(|_| is_wanted) {
            Some(request) => {
                slot.phase = Phase::Queued;
                self.launch(index, request, WhenFull::Queue, 0)
            }
            None => Err(self.cancellation(index)),
        };
        if let Err(error) = launched {
            self.settle(index, Phase::Released, Some(error));
        }
    }
}

/// # Safety
/// As `State::complete`.
#[inline(always)]
unsafe fn tag_of(raw: *const Entry, verb: Verb) -> u64 {
    if verb != Verb::TaggedReceive {
        return cold(0);
    }
    // SAFETY: a queue with tagged receives has the tagged format.
    unsafe { (*raw.cast::<sys::fi_cq_tagged_entry>()).tag }
}

pub(crate) fn truncation(verb: Verb, room: usize, len: Option<usize>) -> Error {
    let error = Error::from_code(verb.call(), sys::FI_ETRUNC)
        .with_note(format_args!("the buffer has {room} bytes"));
    len.into_iter().fold(error, |error, len| {
        error.with_note(format_args!("the message had {len}"))
    })
}

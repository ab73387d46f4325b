//! Reading completions. A context is never followed as a pointer: it may be null, repeated or late.
#![allow(unsafe_code)]

use super::{
    Patience, State,
    events::Event,
    role::Role,
    slot::{Marks, Phase, Report, Token, Waiter},
};
use crate::{
    address::Peer,
    error::{Error, ErrorKind},
    ffi::{c_text, request::Verb},
    provider::{Quirks, efa, rxd, rxm},
};
use libfabric_sys as sys;
use std::{ffi::c_char, mem::MaybeUninit, ptr};

const BATCH: usize = 32;

/// The part that every entry format in use begins with.
type Entry = sys::fi_cq_data_entry;
type Batch = MaybeUninit<[sys::fi_cq_tagged_entry; BATCH]>;

impl State {
    /// Gives the backlog a turn, and records a batch of completions. True if anything moved.
    #[inline]
    pub(crate) fn poll(&mut self) -> bool {
        let advanced = match self.is_clear() {
            true => false,
            false if self.is_unbound() => return false,
            false => self.advance_backlog(),
        };
        if self.reads_closely { self.read_closely() | advanced } else { self.read() | advanced }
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
        // SAFETY: the queue is open and serialized; the array has room for a batch, which the provider fills.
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
        let served = self.finish_early();
        self.read_batch() || served || self.sweep_if_due()
    }

    pub(super) fn read_batch(&mut self) -> bool {
        let mut entries = Batch::uninit();
        let mut sources = [sys::FI_ADDR_NOTAVAIL; BATCH];
        let first = entries.as_mut_ptr().cast::<Entry>();
        // SAFETY: the queue is open and serialized; both arrays have room for a batch, which the provider fills.
        unsafe {
            let calls = &*(*self.cq).ops;
            let count = match self.reports_sources {
                true => calls.readfrom.unwrap_unchecked()(self.cq, first.cast(), BATCH, sources.as_mut_ptr()),
                false => calls.read.unwrap_unchecked()(self.cq, first.cast(), BATCH),
            };
            if self.restores_data_flags {
                (0..count.max(0) as usize)
                    .for_each(|place| efa::flag_data(&mut *first.byte_add(place * self.entry_size)));
            }
            if self.notes_contacts {
                for (place, &source) in sources.iter().enumerate().take(count.max(0) as usize) {
                    let entry = first.byte_add(place * self.entry_size);
                    self.note_sender((*entry).op_context.addr(), source);
                    if !self.sweeper.lanes.is_empty() {
                        self.screen_early(entry, source);
                    }
                }
            }
            self.record(first, count, self.reports_sources.then_some(&sources))
        }
    }

    /// `poll`, unless the operation is over, and then `take_success`. If its own completion is the only one, that goes
    /// straight to the caller.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll_for_success(&mut self, token: Token) -> Option<Report> {
        let (index, mut entries) = (token.index(), Batch::uninit());
        let (first, slot) = (entries.as_mut_ptr().cast::<Entry>(), self.slots.get(index as usize)?);
        let is_plain = slot.phase == Phase::Submitted && slot.marks.is_empty() && matches!(slot.waiter, Waiter::Nobody);
        if is_plain && self.is_clear() && !self.reads_closely {
            // SAFETY: the queue is open and serialized; the array has room for a batch, which the provider fills.
            unsafe {
                let count = (*(*self.cq).ops).read.unwrap_unchecked()(self.cq, first.cast(), BATCH);
                if count == 1
                    && let Entry { op_context, len, data, flags, .. } = *first
                    && op_context == token.as_context()
                    && (len <= slot.report.len || !slot.verb.is_receive())
                {
                    let report = Report { len, tag: tag_of(first, slot.verb), data, flags, source: None };
                    self.free_plain_slot(index);
                    self.wake_sleepers();
                    return Some(report);
                }
                self.record_apart(first, count);
            }
        } else if !slot.phase.is_over() {
            self.poll();
        }
        self.take_success(token).copied()
    }

    #[inline(never)]
    unsafe fn record_apart(&mut self, first: *const Entry, count: isize) {
        // SAFETY: as `record`.
        unsafe { self.record(first, count, None) };
    }

    /// # Safety
    /// `count` is what a read of this queue into `entry` returned.
    #[inline(always)]
    unsafe fn record(&mut self, mut entry: *const Entry, count: isize, sources: Option<&[u64; BATCH]>) -> bool {
        if count <= 0 {
            return count != -sys::FI_EAGAIN as isize && count != 0 && self.read_error(count);
        }
        for place in 0..count as usize {
            // SAFETY: the provider wrote `count` entries of `entry_size` bytes.
            unsafe { self.complete(entry, sources.map(|sources| sources[place])) };
            entry = entry.wrapping_byte_add(self.entry_size);
        }
        self.wake_sleepers();
        true
    }

    /// # Safety
    /// `raw` is an entry in this queue's format, which has a tag if any endpoint has tagged receives.
    #[inline(always)]
    unsafe fn complete(&mut self, raw: *const Entry, source: Option<sys::fi_addr_t>) {
        // SAFETY: the caller's contract.
        let entry = unsafe { &*raw };
        let token = Token(entry.op_context.addr() as u64);
        let slot = self
            .slots
            .get_mut(token.index() as usize)
            .filter(|slot| slot.token == token && slot.phase == Phase::Submitted && slot.marks.is_empty());
        let Some(slot) = slot else {
            // SAFETY: the caller's contract.
            return unsafe { self.complete_slowly(raw, source) };
        };
        if slot.verb.is_receive() {
            if entry.len > slot.report.len {
                // SAFETY: the caller's contract.
                return unsafe { self.complete_slowly(raw, source) };
            }
            (slot.report.len, slot.report.data, slot.report.flags) = (entry.len, entry.data, entry.flags);
            // SAFETY: the caller's contract.
            slot.report.tag = unsafe { tag_of(raw, slot.verb) };
            if let Some(source) = source {
                slot.report.source = self.lanes[slot.lane as usize].as_ref().and_then(|lane| lane.source(source));
            }
        }
        slot.phase = Phase::Released;
        match slot.waiter {
            Waiter::Nobody => {}
            Waiter::Set { set, entry } => {
                slot.waiter = Waiter::Nobody;
                self.sets.announce(set, entry, &mut self.deferred);
            }
            _ => self.notify(token.index()),
        }
    }

    /// # Safety
    /// As `complete`.
    #[inline(never)]
    pub(super) unsafe fn complete_slowly(&mut self, raw: *const Entry, source: Option<sys::fi_addr_t>) {
        // SAFETY: the caller's contract.
        let entry = unsafe { &*raw };
        let found = self.find(entry.op_context.addr());
        let is_immediate = entry.flags & sys::FI_REMOTE_CQ_DATA != 0;
        let Some(index) = found else {
            let is_outgoing = entry.flags & (sys::FI_SEND | sys::FI_WRITE) != 0;
            if is_immediate && (entry.flags & sys::FI_REMOTE_WRITE != 0 || entry.op_context.is_null() && !is_outgoing) {
                let source = source.and_then(|source| self.source_without_lane(source));
                self.events.push(Event::RemoteWrite { data: entry.data, source });
            }
            return;
        };
        let (verb, lane) = (self.slot(index).verb, self.slot(index).lane);
        if !verb.is_receive() {
            let is_refused =
                entry.flags & rxd::REFUSED != 0 && self.lane(lane).setup.repairs.is_some() || self.is_refused(index);
            let error = is_refused.then(|| Error::from_code(verb.call(), libc::EACCES));
            return self.settle(index, Phase::Released, error);
        }
        let source = source.and_then(|source| self.lane(lane).source(source));
        if is_immediate && entry.flags & sys::FI_REMOTE_WRITE != 0 && self.lane(lane).setup.immediates_use_receives {
            self.events.push(Event::RemoteWrite { data: entry.data, source });
            return self.receive_again(index);
        }
        // SAFETY: the caller's contract.
        let tag = unsafe { tag_of(raw, verb) };
        let report = Report { len: entry.len, tag, data: entry.data, flags: entry.flags, source };
        if !self.complete_in_role(index, report, entry.buf.cast()) {
            self.finish_receive(index, report);
        }
    }

    /// The report's length is the provider's, with its prefix.
    pub(super) fn finish_receive(&mut self, index: u32, report: Report) {
        let slot = self.slot(index);
        let (verb, lane) = (slot.verb, slot.lane);
        let prefix = slot.extra.as_ref().map_or(0, |extra| extra.copy_back.prefix);
        let (room, len) = (slot.report.len - prefix, report.len.saturating_sub(prefix));
        slot.report = Report { len: len.min(room), ..report };
        let error = (len > room).then(|| {
            self.lane(lane).setup.sink.inspect(|sink| sink.discard());
            truncation(verb, room, Some(len))
        });
        self.settle(index, Phase::Released, error);
    }

    /// Whether a transmit that the provider has completed was in truth refused by its target.
    fn is_refused(&mut self, index: u32) -> bool {
        let (context, lane) = (self.context_of(index), self.slot(index).lane);
        let lane = self.lane(lane);
        !lane.is_dead && lane.setup.transfers.as_ref().is_some_and(|transfers| transfers.is_refused(context))
    }

    /// Notes that the peer of a completion has been alive. `source` is the provider's account of it, if it gave one.
    fn note_sender(&mut self, context: usize, source: sys::fi_addr_t) {
        let Some(index) = self.find(context) else { return };
        let slot = self.slot(index);
        let lane = slot.lane;
        if let Some(peer) = slot.peer().or(Some(source).filter(|_| slot.verb.is_receive())) {
            self.note_contact(lane, peer);
        }
    }

    /// The slot of an operation that the provider still owes a completion.
    pub(super) fn find(&mut self, context: usize) -> Option<u32> {
        let token = if context & 1 == 1 { Token(context as u64) } else { self.contexts.owner(context)? };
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
                self.launch(index, request, Patience::Queue, 0)
            }
            None => Err(self.cancellation(index)),
        };
        if let Err(error) = launched {
            self.settle(index, Phase::Released, Some(error));
        }
    }

    #[cold]
    pub(super) fn read_error(&mut self, code: isize) -> bool {
        let mut details = [0_u64; 64];
        let mut entry = sys::fi_cq_err_entry {
            err_data: details.as_mut_ptr().cast(),
            // The last word stays zero, for providers that read the details as a string.
            err_data_size: size_of_val(&details) - 8,
            ..Default::default()
        };
        if code != -sys::FI_EAVAIL as isize {
            self.events.push_once(Error::from_code("fi_cq_read", code as i32));
            return false;
        }
        // SAFETY: the queue is open and serialized, and the entry is as long as the interface version asked for needs.
        if unsafe { sys::fi_cq_readerr(self.cq, &mut entry, 0) } <= 0 {
            return false;
        }
        if self.absorb_early_error(entry.op_context.addr()) {
            return true;
        }
        let found = self.find(entry.op_context.addr());
        // SAFETY: the entry has just been read.
        if unsafe { self.admit_stranger(found, &entry) } {
            self.wake_sleepers();
            return true;
        }
        if entry.flags & sys::FI_RECV != 0 && !matches!(entry.err, sys::FI_ECANCELED | sys::FI_ETRUNC) {
            // The entry may name no operation: one that has succeeded can fail to tell its sender so.
            self.lanes.iter_mut().flatten().for_each(|lane| lane.has_failed_receive = true);
        }
        let call = found.map_or("fi_cq_readerr", |index| self.slot(index).verb.call());
        let error = match entry.err {
            sys::FI_ETRUNC if rxm::means_lost_sender(entry.olen) => Error::new(
                ErrorKind::Unreachable,
                format!("{call}: the connection broke before the message had arrived"),
            ),
            code => self.with_provider_text(Error::from_code(call, code), &entry),
        };
        match found {
            Some(index) => self.fail(index, error, &entry),
            None if entry.op_context.is_null() => self.events.push(Event::Error(error)),
            // A repeat, or one whose endpoint has closed: its operation has had its result.
            None => {}
        }
        self.wake_sleepers();
        true
    }

    fn with_provider_text(&self, error: Error, entry: &sys::fi_cq_err_entry) -> Error {
        if entry.prov_errno == 0 {
            return error;
        }
        // Some providers get the text from one of the queue's endpoints, without looking whether it has any.
        if self.lanes.iter().flatten().all(|lane| lane.is_dead) {
            return error.with_provider_text(entry.prov_errno, "its endpoint has closed");
        }
        let details = if entry.err_data_size == 0 { ptr::null() } else { entry.err_data.cast_const() };
        let mut text = [0 as c_char; 512];
        // SAFETY: the queue is open and serialized, the arguments are its last error's, and the text stays terminated.
        let text = unsafe {
            c_text::copy(sys::fi_cq_strerror(self.cq, entry.prov_errno, details, text.as_mut_ptr(), text.len() - 1))
        };
        error.with_provider_text(entry.prov_errno, text.as_deref().unwrap_or("no text").trim())
    }

    fn fail(&mut self, index: u32, error: Error, entry: &sys::fi_cq_err_entry) {
        if !self.is_withdrawn(index) {
            self.count_receive(index, false);
        }
        if let Role::Packed(place) = self.role(index) {
            return self.spoil(index, place, error);
        }
        // It has a better reason, and is only struck off.
        self.is_refused(index);
        let slot = self.slot(index);
        let (verb, len, lane) = (slot.verb, slot.report.len, slot.lane);
        let info = &self.lane(lane).setup.info;
        let is_one_packet = len <= info.inject_size();
        // A device that receives straight into the buffer reports a bad length.
        let is_too_long = verb.is_receive() && error.code() == Some(libc::EMSGSIZE);
        let is_final = matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Truncated) && verb.is_receive();
        let is_trusted = !info.quirks().errors_precede_release || is_one_packet || is_final;
        let error = if is_too_long || (verb.is_receive() && error.kind() == ErrorKind::Truncated) {
            truncation(verb, len, (entry.olen > 0).then(|| len.saturating_add(entry.olen)))
        } else {
            self.explain(index, error)
        };
        self.settle(index, if is_trusted { Phase::Released } else { Phase::Ended }, Some(error));
    }

    /// Makes a provider's error for an operation read as it does on the others.
    pub(super) fn explain(&mut self, index: u32, error: Error) -> Error {
        let lane = self.slot(index).lane;
        let is_expected = self.is_withdrawn(index) || self.lane(lane).refusal.is_some();
        let is_receive = self.slot(index).verb.is_receive();
        let &Quirks { unreachable_codes, refusal_code, lost_peer_is_io_error, .. } =
            self.lane(lane).setup.info.quirks();
        let error = match error.code().unwrap_or(0) {
            sys::FI_ECANCELED if is_expected => return self.cancellation(index),
            sys::FI_ECANCELED if self.slot(index).marks.contains(Marks::LOST) => return self.loss(index),
            sys::FI_ECANCELED if is_receive => {
                error.with_kind(ErrorKind::Unreachable).with_note("the connection broke, or the peer closed it")
            }
            sys::FI_ECANCELED => error
                .with_kind(ErrorKind::Unreachable)
                .with_note("the connection broke, or the peer refused the key, the range or the kind of access"),
            sys::FI_ECONNREFUSED if self.lane(lane).setup.repairs.is_some() => {
                error.with_kind(ErrorKind::Unreachable).with_note("the peer has closed, or its process has ended")
            }
            sys::FI_ENOENT => error.with_kind(ErrorKind::Unreachable),
            _ if error.provider_code().is_some_and(|code| unreachable_codes.contains(&code)) => {
                error.with_kind(ErrorKind::Unreachable)
            }
            _ if refusal_code.is_some() && error.provider_code() == refusal_code => {
                error.with_kind(ErrorKind::AccessDenied)
            }
            sys::FI_EIO if lost_peer_is_io_error => error.with_kind(ErrorKind::Unreachable),
            _ => error,
        };
        match self.lane(lane).setup.info.quirks().unreachable_hint {
            Some(hint) if error.kind() == ErrorKind::Unreachable => error.with_note(hint),
            _ => error,
        }
    }
}

/// # Safety
/// As `State::complete`.
#[inline(always)]
unsafe fn tag_of(raw: *const Entry, verb: Verb) -> u64 {
    // SAFETY: a queue with tagged receives has the tagged format.
    if verb == Verb::TaggedReceive { unsafe { (*raw.cast::<sys::fi_cq_tagged_entry>()).tag } } else { 0 }
}

pub(super) fn truncation(verb: Verb, room: usize, len: Option<usize>) -> Error {
    let error = Error::from_code(verb.call(), sys::FI_ETRUNC).with_note(format_args!("the buffer has {room} bytes"));
    len.into_iter().fold(error, |error, len| error.with_note(format_args!("the message had {len}")))
}

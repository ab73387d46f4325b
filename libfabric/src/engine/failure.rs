//! Reading errors, and making them read alike on every provider.
#![allow(unsafe_code)]

use super::{
    early,
    events::Event,
    poll::truncation,
    slot::{Marks, Phase},
    state::State,
    sweep,
};
use crate::{
    address::Address,
    discovery::Caps,
    error::{Error, ErrorKind},
    ffi::c_text,
    provider::{Quirks, rxm},
};
use libfabric_sys as sys;
use std::{ffi::c_char, ptr};

impl State {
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
            self.events
                .push_once(Error::from_code("fi_cq_read", code as i32));
            return false;
        }
        // SAFETY: the queue is open and serialized, and the entry is as long as the interface
        // version asked for needs.
        if unsafe { sys::fi_cq_readerr(self.cq, &mut entry, 0) } <= 0 {
            return false;
        }
        if sweep::absorb_error(self, entry.op_context.addr()) {
            return true;
        }
        let found = self.find(entry.op_context.addr());
        // SAFETY: the entry has just been read.
        if unsafe { self.admit_stranger(found, &entry) } {
            self.waiters.wake_sleepers();
            return true;
        }
        if entry.flags & sys::FI_RECV != 0
            && !matches!(entry.err, sys::FI_ECANCELED | sys::FI_ETRUNC)
        {
            // The entry may name no operation: one that has succeeded can fail to tell its sender
            // so.
            for lane in self.lanes.iter_mut().flatten() {
                lane.has_failed_receive = true;
            }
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
        self.waiters.wake_sleepers();
        true
    }

    fn with_provider_text(&self, error: Error, entry: &sys::fi_cq_err_entry) -> Error {
        if entry.prov_errno == 0 {
            return error;
        }
        // Some providers get the text from one of the queue's endpoints, without looking whether it
        // has any.
        if self.lanes.iter().flatten().all(|lane| lane.is_dead) {
            return error.with_provider_text(entry.prov_errno, "its endpoint has closed");
        }
        let details = if entry.err_data_size == 0 {
            ptr::null()
        } else {
            entry.err_data.cast_const()
        };
        let mut text = [0 as c_char; 512];
        // SAFETY: the queue is open and serialized, the arguments are its last error's, and the
        // text stays terminated.
        let text = unsafe {
            c_text::copy(sys::fi_cq_strerror(
                self.cq,
                entry.prov_errno,
                details,
                text.as_mut_ptr(),
                text.len() - 1,
            ))
        };
        error.with_provider_text(
            entry.prov_errno,
            text.as_deref().unwrap_or("no text").trim(),
        )
    }

    fn fail(&mut self, index: u32, error: Error, entry: &sys::fi_cq_err_entry) {
        if !self.is_withdrawn(index) {
            early::count_receive(self, index, false);
        }
        let error = match self.slot(index).owner() {
            Some(owner) => owner.feature.failed(self, index, error),
            None => Some(error),
        };
        let Some(error) = error else { return };
        // It has a better reason, and is only struck off.
        self.is_refused(index);
        let slot = self.slot(index);
        let verb = slot.verb;
        let len = slot.report.len;
        let lane = slot.lane;
        let info = &self.lane(lane).setup.info;
        let is_one_packet = len <= info.inject_size();
        // A device that receives straight into the buffer reports a bad length.
        let is_too_long = verb.is_receive() && error.code() == Some(libc::EMSGSIZE);
        let is_final = matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Truncated)
            && verb.is_receive();
        let is_trusted = !info.quirks().errors_precede_release || is_one_packet || is_final;
        let error = if is_too_long || (verb.is_receive() && error.kind() == ErrorKind::Truncated) {
            truncation(
                verb,
                len,
                (entry.olen > 0).then(|| len.saturating_add(entry.olen)),
            )
        } else {
            self.explain(index, error)
        };
        self.settle(
            index,
            if is_trusted {
                Phase::Released
            } else {
                Phase::Ended
            },
            Some(error),
        );
    }

    /// Makes a provider's error for an operation read as it does on the others.
    pub(crate) fn explain(&mut self, index: u32, error: Error) -> Error {
        let lane = self.slot(index).lane;
        let is_expected = self.is_withdrawn(index) || self.lane(lane).refusal.is_some();
        let is_receive = self.slot(index).verb.is_receive();
        let &Quirks {
            unreachable_codes,
            refusal_code,
            lost_peer_is_io_error,
            ..
        } = self.lane(lane).setup.info.quirks();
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

    /// Under `FI_SOURCE_ERR`, a success from a sender that is no peer comes as an error, with the
    /// sender's address. Records such an entry as the success that it is. False for any other.
    ///
    /// # Safety
    /// The entry has just been read, with its details.
    pub(super) unsafe fn admit_stranger(
        &mut self,
        found: Option<u32>,
        entry: &sys::fi_cq_err_entry,
    ) -> bool {
        if entry.err.saturating_abs() != sys::FI_EADDRNOTAVAIL {
            return false;
        }
        if let Some(index) = found {
            let verb = self.slot(index).verb;
            let lane = self.slot(index).lane;
            let info = &self.lane(lane).setup.info;
            if !verb.is_receive() || !info.caps().contains(Caps::SOURCE_ERR) {
                return false;
            }
            let len = entry.err_data_size.min(Address::MAX_RAW_LEN);
            // SAFETY: the caller's contract.
            let raw = (!entry.err_data.is_null())
                .then(|| unsafe { std::slice::from_raw_parts(entry.err_data.cast(), len) });
            let address =
                raw.and_then(|raw| Address::from_raw_bytes(info.address_format(), raw).ok());
            self.slot(index).extra().stranger = address.map(Box::new);
        } else if entry.flags & sys::FI_REMOTE_WRITE == 0 {
            return false;
        }
        // SAFETY: an error entry begins with the fields of a tagged one.
        unsafe { self.complete_slow(std::ptr::from_ref(entry).cast(), None) };
        true
    }

    /// Collects the errors that a provider reports on its endpoints' own event queues.
    pub(crate) fn read_event_queues(&mut self) {
        const MOST: usize = 64;
        for queue in self
            .lanes
            .iter()
            .flatten()
            .filter_map(|lane| lane.setup.event_queue.as_ref())
        {
            for _ in 0..MOST {
                let mut entry = sys::fi_eq_err_entry::default();
                // SAFETY: the event queue is open, and only its one lane reads it, under this lock.
                if unsafe { sys::fi_eq_readerr(queue.raw(), &mut entry, 0) } <= 0 {
                    break;
                }
                let error = Error::from_code("fi_eq_readerr", entry.err);
                self.events.push(Event::Error(
                    error.with_provider_text(entry.prov_errno, "outside any operation"),
                ));
            }
        }
    }

    /// The error of an operation that is marked as lost.
    pub(super) fn loss(&mut self, index: u32) -> Error {
        let slot = self.slot(index);
        let lane = slot.lane;
        let peer = slot.peer().unwrap_or(sys::FI_ADDR_UNSPEC);
        self.lane(lane).loss_of(peer)
    }
}

//! Receives that do more, or less, than fill one buffer with one message.
#![allow(unsafe_code)]

use super::{
    State, Verdict,
    slot::{Marks, NONE, Phase, Report, Token},
};
use crate::{
    address::Address,
    discovery::Caps,
    error::{Error, ErrorKind},
};
use libfabric_sys as sys;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Plain,
    /// A peek or a discard: it reports a message, and takes no bytes.
    Peek,
    /// A peek whose context, if it succeeds, stands for the message until an operation takes that over.
    Claim,
    /// It takes a message for whichever receive is next; see `landing`.
    Landing,
    /// One message for an inbox.
    Ring(Place),
    /// A multi-receive buffer of an inbox.
    Packed(Place),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub(super) mailbox: u32,
    pub(super) tray: u32,
}

impl State {
    pub(super) fn role(&mut self, index: u32) -> Role {
        self.slot(index).extra.as_ref().map_or(Role::Plain, |extra| extra.role)
    }

    /// The slot of the claim that this operation receives or discards.
    pub(super) fn claim_of(&mut self, index: u32) -> Option<Token> {
        self.slot(index).extra.as_ref()?.claim
    }

    /// Whether a slot that is being released becomes a claim.
    pub(super) fn keeps_context(&mut self, index: u32, error: Option<&Error>) -> bool {
        self.role(index) == Role::Claim && error.is_none() && !self.slot(index).marks.contains(Marks::ORPHAN)
    }

    /// Whether the provider may still know the context of an operation that failed.
    pub(super) fn is_context_in_doubt(&mut self, index: u32, before: Phase, error: &Error) -> bool {
        let is_forgotten =
            before == Phase::Queued || error.kind() == ErrorKind::Cancelled || error.code() == Some(libc::ENOMSG);
        !is_forgotten || self.claim_of(index).is_some()
    }

    /// The result of a peek that is over. A claim that succeeded keeps its slot, until `end_claim`.
    pub(crate) fn peeked(&mut self, token: Token) -> Verdict {
        match self.slot(token.index()) {
            slot if slot.phase == Phase::Released && slot.context != NONE => Verdict::Done(slot.report),
            _ => self.verdict(token),
        }
    }

    /// Whether no operation has taken over the message of this claim.
    pub(crate) fn is_unspent(&mut self, claim: Token) -> bool {
        self.slot(claim.index()).context != NONE
    }

    pub(crate) fn end_claim(&mut self, claim: Token) {
        // A context that is left still stands for its message, so it is never used again.
        self.slot(claim.index()).context = NONE;
        self.free_slot(claim.index());
    }

    /// Records a completion for a slot whose role has rules of its own. False if it has none.
    pub(super) fn complete_in_role(&mut self, index: u32, report: Report, start: *mut u8) -> bool {
        match self.role(index) {
            Role::Plain | Role::Landing | Role::Ring(_) => return false,
            role @ (Role::Peek | Role::Claim) => {
                let lane = self.slot(index).lane;
                self.lane(lane).claimed += usize::from(role == Role::Claim);
                self.slot(index).report = report;
                self.settle(index, Phase::Released, None);
            }
            Role::Packed(place) => self.unpack(index, place, report, start),
        }
        true
    }

    /// Under `FI_SOURCE_ERR`, a success from a sender that is no peer comes as an error, with the sender's address.
    /// Records such an entry as the success that it is. False for any other.
    ///
    /// # Safety
    /// The entry has just been read, with its details.
    pub(super) unsafe fn admit_stranger(&mut self, found: Option<u32>, entry: &sys::fi_cq_err_entry) -> bool {
        if entry.err.saturating_abs() != sys::FI_EADDRNOTAVAIL {
            return false;
        }
        if let Some(index) = found {
            let (verb, lane) = (self.slot(index).verb, self.slot(index).lane);
            let info = &self.lane(lane).setup.info;
            if !verb.is_receive() || !info.caps().contains(Caps::SOURCE_ERR) {
                return false;
            }
            let len = entry.err_data_size.min(Address::MAX_RAW_LEN);
            // SAFETY: the caller's contract.
            let raw =
                (!entry.err_data.is_null()).then(|| unsafe { std::slice::from_raw_parts(entry.err_data.cast(), len) });
            let address = raw.and_then(|raw| Address::from_raw_bytes(info.address_format(), raw).ok());
            self.slot(index).extra().stranger = address.map(Box::new);
        } else if entry.flags & sys::FI_REMOTE_WRITE == 0 {
            return false;
        }
        // SAFETY: an error entry begins with the fields of a tagged one.
        unsafe { self.complete_slowly(std::ptr::from_ref(entry).cast(), None) };
        true
    }
}

//! An operation as its builder describes it, before any check.

use crate::{
    address::Peer,
    engine::slot::{Token, Trigger},
    error::Result,
    ffi::{
        fid::Kept,
        request::{Arithmetic, Verb},
    },
    memory::Window,
};
use libfabric_sys as sys;

pub(crate) const LEVELS: u64 = sys::FI_INJECT_COMPLETE
    | sys::FI_TRANSMIT_COMPLETE
    | sys::FI_DELIVERY_COMPLETE
    | sys::FI_MATCH_COMPLETE
    | sys::FI_COMMIT_COMPLETE;

#[derive(Clone, Copy, Default)]
pub(crate) struct Spec {
    pub(crate) verb: Verb,
    pub(crate) arithmetic: Arithmetic,
    /// libfabric's.
    pub(crate) flags: u64,
    /// `None` on a connection, and for a receive from anyone.
    pub(crate) peer: Option<Peer>,
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) data: u64,
    pub(crate) window: Window,
}

impl Spec {
    #[inline(always)]
    pub(crate) fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub(crate) fn is_remote(&self) -> bool {
        self.verb.is_rma() || self.verb.is_atomic()
    }
}

/// What an operation has beyond one buffer and one window.
pub(crate) enum Shape<'a> {
    /// These windows, one after another, instead of the spec's.
    Scattered(Vec<Window>),
    /// Pairs of a page of the buffer and a page of the window; `len` is in bytes.
    Pages {
        len: usize,
        pairs: Vec<(usize, usize)>,
    },
    /// The values that an atomic compares with.
    Compared(&'a [u8]),
    /// It takes over the context of this released slot of the same port, and the message that it
    /// stands for.
    Inherits(Token),
    /// It goes to this address of the provider's, which is valid and no peer's.
    Addressed(sys::fi_addr_t),
    /// It waits for a counter.
    Triggered(Box<Triggered<'a>>),
}

/// Given for an operation that is awaited by counter: it keeps the region that the operation reads.
pub(crate) struct Counting<'a> {
    pub(crate) pin: &'a dyn Fn() -> Kept,
    /// Set to the number of calls that the provider is to count.
    pub(crate) parts: std::cell::Cell<u64>,
}

/// A trigger, or why there can be none, and the shape that the operation has besides.
pub(crate) struct Triggered<'a>(pub(super) Result<Trigger>, pub(super) Option<Shape<'a>>);

//! The record of one operation.
#![allow(unsafe_code)]

use super::feature::Owner;
use crate::{
    address::{Address, Peer},
    error::Error,
    ffi::{
        fid::Fid,
        request::{Request, Vectors, Verb},
    },
    sync::unique_id,
};
use libc::iovec;
use libfabric_sys::{FI_ADDR_UNSPEC, fi_addr_t};
use std::{any::Any, ffi::c_void, mem::MaybeUninit, sync::Arc, task::Waker};

/// Stands for no slot, set or context.
pub(crate) const NONE: u32 = u32::MAX;

/// From the top: a generation, a set bit, a slot's index, and another set bit.
///
/// Providers leave addresses and small counts in the context of an entry that belongs to no
/// operation. Being odd and above 2³², a token is neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub(super) u64);

impl Token {
    /// Generations start far apart, so that one queue does not take another's completion for its
    /// own.
    fn first(index: u32) -> Self {
        Self::from_context(
            (unique_id().wrapping_mul(0x9e37_79b9) << 33 | 1 << 32 | u64::from(index) << 1)
                as usize,
        )
    }

    /// It is that token only if `context` is odd.
    #[inline(always)]
    pub(super) fn from_context(context: usize) -> Self {
        Self(context as u64 | 1)
    }

    /// The slot that `context` names, if it is a token.
    #[inline(always)]
    pub(super) fn index_of(context: *mut c_void) -> u32 {
        context.addr() as u32 >> 1
    }

    #[inline(always)]
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << 33))
    }

    #[inline(always)]
    pub(crate) fn index(self) -> u32 {
        Self::index_of(self.as_context())
    }

    #[inline(always)]
    pub(crate) fn as_context(self) -> *mut c_void {
        std::ptr::without_provenance_mut(self.0 as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Free,
    /// In a backlog: the provider has not seen it.
    Queued,
    Submitted,
    /// Reported as closed, but its endpoint stays open until it completes.
    Lingering,
    /// Failed, and the provider may touch the buffer until its endpoint has closed.
    Ended,
    Released,
}

impl Phase {
    /// Whether there is a result to report.
    #[inline(always)]
    pub(crate) fn is_over(self) -> bool {
        self >= Self::Lingering
    }
}

bitflags::bitflags! {
    /// A slot with none of these takes the fast path through completion.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Marks: u8 {
        /// It has an `Extra`, or a context of real memory.
        const DETAILED = 1;
        const CANCELLED = 1 << 1;
        /// Its `Op` has gone.
        const ORPHAN = 1 << 2;
        /// It borrows from a scope, which alone may drop its orphaned buffer.
        const SCOPED = 1 << 3;
        /// It stands for several parts, and is not itself given to the provider.
        const WHOLE = 1 << 4;
        /// `link` is the slot of its whole.
        const PART = 1 << 5;
        /// Its peer has gone.
        const LOST = 1 << 6;
    }
}

bitflags::bitflags! {
    /// What a feature asks of the engine for one operation.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct Traits: u8 {
        /// It reports a message and takes no bytes. The provider writes into its context, and no
        /// counter counts it.
        const BUFFERLESS = 1;
        /// If it succeeds, its context stands for the message until another operation inherits
        /// that.
        const KEEPS_CONTEXT = 1 << 1;
        /// Its buffer is the library's own host memory.
                const OWN_MEMORY = 1 << 2;
        /// It is a user's receive into one piece of host memory, which the provider cannot cancel;
        /// see `landing`.
        const MAY_LAND = 1 << 3;
    }
}

/// What a receive learns from its completion.
#[derive(Clone, Copy, Default)]
// In the order of a completion entry, so that pairs of fields are copied together.
#[repr(C)]
pub(crate) struct Report {
    pub(crate) flags: u64,
    /// Until the operation is over, the length of its buffer.
    pub(crate) len: usize,
    pub(crate) data: u64,
    pub(crate) tag: u64,
    pub(crate) source: Option<Peer>,
}

#[derive(Default)]
pub(super) enum Waiter {
    #[default]
    Nobody,
    List {
        list: u32,
        entry: u32,
    },
    Task(Waker),
}

/// In this order, one comparison tests the phase and the marks.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) token: Token,
    pub(crate) phase: Phase,
    pub(super) marks: Marks,
    pub(super) verb: Verb,
    pub(crate) lane: u32,
    /// The next free slot, or a part's whole.
    pub(super) link: u32,
    pub(crate) context: u32,
    pub(crate) report: Report,
    pub(super) waiter: Waiter,
    pub(super) extra: Option<Box<Extra>>,
    /// The provider's number for the peer of the operation that had this token, so that one with
    /// none writes nothing.
    addressee: (Token, fi_addr_t),
}

impl Slot {
    pub(super) fn new(index: u32) -> Self {
        Self {
            token: Token::first(index),
            phase: Phase::Free,
            marks: Marks::empty(),
            verb: Verb::default(),
            lane: 0,
            link: NONE,
            context: NONE,
            report: Report::default(),
            waiter: Waiter::Nobody,
            extra: None,
            addressee: (Token::from_context(0), FI_ADDR_UNSPEC),
        }
    }

    /// Whether it is in `phase`, and has no marks.
    #[inline(always)]
    pub(super) fn is_plainly(&self, phase: Phase) -> bool {
        u16::from_le_bytes([self.phase as u8, self.marks.bits()]) == phase as u16
    }

    #[inline(always)]
    pub(super) fn set_peer(&mut self, peer: fi_addr_t) {
        if peer != FI_ADDR_UNSPEC {
            self.addressee = (self.token, peer);
        }
    }

    /// The peer that the operation is for, or that a receive is from.
    pub(super) fn peer(&self) -> Option<fi_addr_t> {
        let (token, peer) = self.addressee;
        (token == self.token).then_some(peer)
    }

    pub(crate) fn owner(&self) -> Option<Owner> {
        self.extra.as_ref()?.owner
    }

    /// The numbers by which its feature knows it.
    pub(crate) fn key(&self) -> [u32; 2] {
        self.owner()
            .expect("a feature hears only of its own operations")
            .key
    }

    pub(crate) fn has(&self, traits: Traits) -> bool {
        self.extra
            .as_ref()
            .is_some_and(|extra| extra.traits.contains(traits))
    }

    pub(super) fn inherits(&self) -> Option<Token> {
        self.extra.as_ref()?.inherits
    }

    pub(super) fn has_trigger(&self) -> bool {
        self.extra
            .as_ref()
            .is_some_and(|extra| extra.trigger.is_some())
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.extra.as_ref()?.error.clone()
    }

    pub(crate) fn extra(&mut self) -> &mut Extra {
        self.marks |= Marks::DETAILED;
        self.extra.get_or_insert_default()
    }
}

/// What few operations need. The fields drop in order: registrations end before their buffer goes.
#[derive(Default)]
pub(crate) struct Extra {
    pub(crate) vectors: Vectors,
    /// Borrowed from the lane.
    pub(crate) block: Option<Block>,
    pub(crate) copy_back: CopyBack,
    /// Temporary registrations, then the bounce buffer.
    pub(crate) kept: Vec<Box<dyn Any>>,
    pub(crate) owner: Option<Owner>,
    pub(crate) traits: Traits,
    /// The released slot whose context it takes over.
    pub(crate) inherits: Option<Token>,
    /// The peers that it waits for, if they are several.
    pub(crate) peers: Option<Arc<[fi_addr_t]>>,
    pub(crate) trigger: Option<Trigger>,
    /// Held until the transmit is over.
    pub(super) place: Option<crate::provider::places::Place>,
    /// The sender, if that is no peer.
    pub(crate) stranger: Option<Box<Address>>,
    pub(super) error: Option<Error>,
    pub(super) whole: Option<Box<Whole>>,
    /// A receive, to post again if a write's immediate data uses it up.
    pub(super) again: Option<Request>,
    pub(super) orphan: Option<Orphan>,
}

/// What a transmit waits for.
pub(crate) struct Trigger {
    pub(crate) counter: Arc<Fid>,
    pub(crate) threshold: usize,
}

/// A piece of a lane's own memory, registered if the provider needs that.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) start: *mut u8,
    pub(crate) descriptor: *mut c_void,
    /// An index into `SIZES`.
    pub(crate) class: usize,
}

impl Block {
    pub(crate) const SIZES: [usize; 3] = [256, 16 << 10, 64 << 10];
}

/// How to fill the buffer from its bounce buffer.
pub(crate) struct CopyBack {
    pub(crate) from: *const u8,
    pub(crate) to: Vec<iovec>,
    /// The bytes of a received length that are the provider's prefix.
    pub(crate) prefix: usize,
}

impl Default for CopyBack {
    fn default() -> Self {
        Self {
            from: std::ptr::null(),
            to: Vec::new(),
            prefix: 0,
        }
    }
}

/// A transfer that goes in parts.
pub(super) struct Whole {
    pub(super) parts: Vec<Token>,
    pub(super) unreleased: usize,
    /// Sent once the other parts have been delivered.
    pub(super) last: Option<Request>,
    /// That part waits in its peer's line instead, so that later operations stay behind it.
    pub(super) holds_line: bool,
}

impl Extra {
    /// Empties it for another operation. False, and nothing done, if that would run code that needs
    /// the lock free.
    pub(super) fn clear(&mut self) -> bool {
        if !self.kept.is_empty() || self.orphan.is_some() || self.trigger.is_some() {
            return false;
        }
        self.vectors.local.clear();
        self.vectors.descriptors.clear();
        self.vectors.remote.clear();
        self.copy_back.to.clear();
        self.copy_back.prefix = 0;
        self.error = None;
        self.whole = None;
        self.again = None;
        self.owner = None;
        self.traits = Traits::empty();
        self.inherits = None;
        self.peers = None;
        self.stranger = None;
        true
    }
}

/// The buffer of an operation whose `Op` has gone.
pub(crate) struct Orphan {
    value: *mut (),
    drop: unsafe fn(*mut ()),
}

impl Orphan {
    /// # Safety
    /// `value` is initialised. The result is dropped only while `T` is valid, on a thread that may
    /// drop a `T`.
    pub(crate) unsafe fn new<T>(value: MaybeUninit<T>) -> Option<Self> {
        /// # Safety
        /// `value` is from `Orphan::new::<T>`, and is not used again.
        unsafe fn drop_box<T>(value: *mut ()) {
            // SAFETY: it is the box that was leaked below, and holds an initialised `T`.
            drop(unsafe { Box::from_raw(value.cast::<T>()) });
        }
        std::mem::needs_drop::<T>().then(|| Self {
            value: Box::into_raw(Box::new(value)).cast(),
            drop: drop_box::<T>,
        })
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        // SAFETY: `new`'s contract, and this runs once.
        unsafe { (self.drop)(self.value) };
    }
}

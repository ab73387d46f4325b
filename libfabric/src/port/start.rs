//! Starting an operation: the fast path for the common case, which is inlined.
#![allow(unsafe_code)]

use super::{
    bounce::Piece,
    inner::PortInner,
    limits::access_for,
    spec::{Counting, LEVELS, Shape, Spec},
};
use crate::{
    address::Peer,
    engine::{State, WhenFull, slot::Token},
    error::Result,
    ffi::request::{Request, Verb},
    memory::Segments,
    sync::{Threading, cold},
};
use libfabric_sys as sys;
use std::{mem::ManuallyDrop, ptr};

/// The flags that need no check beyond those of the fast path.
const FAST_FLAGS: u64 = sys::FI_REMOTE_CQ_DATA
    | sys::FI_INJECT
    | sys::FI_INJECT_COMPLETE
    | sys::FI_TRANSMIT_COMPLETE
    | sys::FI_DELIVERY_COMPLETE;

/// The operation's token, or `None` if it is already over.
pub(crate) type Started = Result<Option<Token>>;

/// How the slow path is to treat an operation.
#[derive(Clone, Copy)]
pub(crate) struct Manner<'a> {
    pub(crate) when_full: WhenFull,
    pub(crate) counted: Option<&'a Counting<'a>>,
    /// What the provider said on the fast path, or 0.
    pub(crate) answer: isize,
}

impl<M: Threading> PortInner<M> {
    /// # Safety
    /// The segments are those of a buffer that stays untouched until the operation is released, and
    /// are writable if the verb fills them.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn start(
        &self,
        spec: Spec,
        shape: Option<Shape<'_>>,
        segments: Segments<M>,
        when_full: WhenFull,
    ) -> Started {
        // Neither holds anything on the fast path, which is spared their drop.
        let shape = ManuallyDrop::new(shape);
        let segments = ManuallyDrop::new(segments);
        let mut answer = 0;
        if shape.is_none()
            && segments.rest.is_empty()
            && self.most_tried(spec.verb, when_full).is_none()
        {
            // SAFETY: the caller's contract.
            match unsafe { self.start_fast(&spec, &segments) } {
                Ok(token) => return Ok(token),
                Err(code) => answer = code,
            }
        }
        let shape = ManuallyDrop::into_inner(shape);
        let segments = ManuallyDrop::into_inner(segments);
        // Built here, so that the fast path keeps its arguments in registers.
        let Spec {
            verb,
            arithmetic,
            flags,
            peer,
            tag,
            ignore,
            data,
            window,
        } = spec;
        let spec = Spec {
            verb,
            arithmetic,
            flags,
            peer,
            tag,
            ignore,
            data,
            window,
        };
        // SAFETY: the caller's contract.
        unsafe {
            self.start_slow(
                &spec,
                shape,
                segments.rebuilt(),
                Manner {
                    when_full,
                    counted: None,
                    answer,
                },
            )
        }
    }

    /// Inlined, this is nothing but for `try_post`.
    #[inline(always)]
    pub(super) fn most_tried(&self, verb: Verb, when_full: WhenFull) -> Option<usize> {
        if when_full == WhenFull::Refuse && !verb.is_receive() {
            self.limits.most_tried
        } else {
            None
        }
    }

    /// The error is the provider's answer, or 0 if the slow path must decide.
    ///
    /// # Safety
    /// As `start`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn start_fast(
        &self,
        spec: &Spec,
        segments: &Segments<M>,
    ) -> Result<Option<Token>, isize> {
        let verb = spec.verb;
        let limits = self.limits.of_verb(verb);
        let below = [limits.fast_host_below, limits.fast_registered_below];
        // SAFETY: `start`'s contract.
        let piece =
            unsafe { self.fast_piece(segments, verb.is_receive(), below) }.ok_or(0_isize)?;
        if !(self.is_fast(spec, piece.len) && self.process.is_surely_usable()) {
            return cold(Err(0));
        }
        let request = self.request(spec, piece);
        let side = self.side(verb);
        side.queue.briefly(
            #[inline(always)]
            |state| {
                let may_inject = !verb.fills() && !spec.has(LEVELS);
                // SAFETY: the queue's lock is held, and the request is within every limit.
                unsafe {
                    let peer = self.fast_route(state, spec.peer).ok_or(0_isize)?;
                    let injects = spec.has(sys::FI_INJECT)
                        || (may_inject && piece.len < limits.inject_unasked_below);
                    self.post_fast(state, side.lane, Request { peer, ..request }, injects)
                }
            },
        )
    }

    /// The first segment, if it needs nothing done and is below the length for its kind: ordinary
    /// or registered.
    ///
    /// # Safety
    /// As `start`.
    #[inline(always)]
    pub(super) unsafe fn fast_piece(
        &self,
        segments: &Segments<M>,
        is_receive: bool,
        [host, registered]: [usize; 2],
    ) -> Option<Piece> {
        let (start, len) = (segments.first.start, segments.first.len);
        // SAFETY: `start`'s contract.
        let (below, descriptor) = match unsafe { segments.first.registration() } {
            None => (host, ptr::null_mut()),
            Some(_) if is_receive && len == 0 => return None,
            Some(own) if own.plain_scope == self.scope => (registered, own.descriptor),
            Some(_) => return None,
        };
        (len < below).then_some(Piece {
            start,
            len,
            descriptor,
        })
    }

    /// Whether `spec` is within every limit, with a buffer of `len` bytes.
    #[inline(always)]
    pub(super) fn is_fast(&self, spec: &Spec, len: usize) -> bool {
        let verb = spec.verb;
        let limits = self.limits.of_verb(verb);
        !verb.is_atomic()
            && !spec.has(!FAST_FLAGS)
            && (!spec.has(sys::FI_REMOTE_CQ_DATA) || self.limits.carries(spec.data))
            && (!spec.has(sys::FI_INJECT) || (len < limits.fast_inject_below && !spec.has(LEVELS)))
            && (!verb.is_receive() || spec.peer.is_none() || limits.is_directed)
            && (!verb.is_rma()
                || (len <= spec.window.len && spec.window.access.contains(access_for(spec))))
            && (spec.ignore == 0 || self.limits.takes_masks)
            && (spec.tag | spec.ignore) & self.limits.reserved_tags == 0
            && ((verb != Verb::Read && !spec.has(sys::FI_DELIVERY_COMPLETE))
                || len > limits.fast_answered_above)
    }

    /// The provider's number for `peer`, if that is valid and the queue is clear.
    ///
    /// # Safety
    /// `state` is that of one of this port's queues.
    #[inline(always)]
    pub(super) unsafe fn fast_route(
        &self,
        state: &State,
        peer: Option<Peer>,
    ) -> Option<sys::fi_addr_t> {
        match peer {
            _ if !state.is_clear() => cold(None),
            // SAFETY: the queue's lock is one of the table's domain.
            Some(peer) => unsafe { self.peers.read() }.route(peer),
            None => Some(sys::FI_ADDR_UNSPEC),
        }
    }

    /// The error is the provider's answer, or 0 if it was not asked.
    ///
    /// # Safety
    /// As `start`; `state` is clear, and has this port's `lane`; the request is within every limit.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn post_fast(
        &self,
        state: &mut State,
        lane: u32,
        request: Request,
        injects: bool,
    ) -> Result<Option<Token>, isize> {
        // SAFETY: a clear queue has no closed lane, so the endpoint is open, and the lock
        // serializes it.
        unsafe {
            if !injects {
                return state
                    .post_fast(lane, self.ep, &self.sink, &request)
                    .map(Some);
            }
            let flags = request.flags | sys::FI_INJECT;
            match (Request { flags, ..request }).submit(self.ep, &self.sink, ptr::null_mut()) {
                0 => Ok(None),
                code => cold(Err(code)),
            }
        }
    }

    /// With no peer yet.
    #[inline(always)]
    pub(crate) fn request(&self, spec: &Spec, piece: Piece) -> Request {
        Request {
            verb: spec.verb,
            arithmetic: spec.arithmetic,
            sinks: spec.verb.is_receive() && self.sink.iov_len > 0,
            is_quiet: false,
            flags: spec.flags,
            start: piece.start,
            len: piece.len,
            descriptor: piece.descriptor,
            peer: sys::FI_ADDR_UNSPEC,
            tag_or_address: if spec.is_remote() {
                spec.window.address
            } else {
                spec.tag
            },
            ignore_or_key: if spec.is_remote() {
                spec.window.key
            } else {
                spec.ignore
            },
            data: spec.data,
        }
    }
}

//! An operation that is checked once, and started many times.
#![allow(unsafe_code)]

use super::{bounce::Piece, inner::PortInner, spec::Spec, start::Started};
use crate::{
    engine::{State, WhenFull, slot::Token},
    ffi::{
        request::{Request, Verb},
        standing::StandingReceive,
    },
    memory::Segments,
    os::process::Process,
    sync::Threading,
};
use libc::iovec;
use libfabric_sys as sys;
use std::ptr;

/// What the fast path would find out about a spec, but for its buffer and its peer.
pub(crate) struct Prepared {
    spec: Spec,
    /// The lengths below which ordinary and registered memory are posted at once...
    below: [usize; 2],
    /// ...and those below which they are injected, with no immediate data.
    injected_below: [usize; 2],
    /// A copy of the port's, which saves a load.
    process: Process,
    /// For a receive from anyone.
    standing: Option<StandingReceive>,
}

impl<M: Threading> PortInner<M> {
    pub(crate) fn prepare(&self, spec: Spec) -> Prepared {
        let limits = self.limits.of_verb(spec.verb);
        let is_fast =
            !spec.has(!(sys::FI_REMOTE_CQ_DATA | sys::FI_INJECT)) && self.is_fast(&spec, 0);
        let room = if spec.verb.is_rma() {
            spec.window.len.saturating_add(1)
        } else {
            usize::MAX
        };
        let (below, injected_below) = match spec.has(sys::FI_INJECT) {
            _ if !is_fast => (0, 0),
            true => (0, limits.fast_inject_below),
            false => (usize::MAX, limits.inject_unasked_below),
        };
        let injected_below = if spec.has(sys::FI_REMOTE_CQ_DATA) {
            0
        } else {
            injected_below
        };
        let both = |most: usize| {
            [limits.fast_host_below, limits.fast_registered_below]
                .map(|own| own.min(most).min(room))
        };
        let nothing = Piece {
            start: ptr::null_mut(),
            len: 0,
            descriptor: ptr::null_mut(),
        };
        let stands = is_fast && spec.verb.is_receive() && spec.peer.is_none();
        let standing = self.receive.queue.briefly(|state| {
            // SAFETY: a clear queue has no closed lane, and the port has the verb.
            (stands && state.is_clear()).then(|| unsafe {
                StandingReceive::new(self.ep, &self.request(&spec, nothing), self.sink)
            })
        });
        Prepared {
            spec,
            below: both(below),
            injected_below: both(injected_below),
            process: self.process,
            standing,
        }
    }

    /// Posts a receive again, in the slot that it had. Gives its new token if that has worked.
    ///
    /// # Safety
    /// As `start`. `prepared` is this port's, and `former` the token of its last receive, which
    /// simply succeeded.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn receive_again(
        &self,
        prepared: &mut Prepared,
        segments: &Segments<M>,
        former: Token,
    ) -> Option<Token> {
        // SAFETY: the caller's contract.
        let piece = unsafe { self.prepared_piece(prepared, segments, true, prepared.below) }?;
        let standing = prepared.standing.as_mut()?;
        let buffer = iovec {
            iov_base: piece.start.cast(),
            iov_len: piece.len,
        };
        self.receive.queue.briefly(
            #[inline(always)]
            |state| {
                // SAFETY: `renew` calls this only if the queue is clear, so the endpoint is open;
                // the lock serializes it; and the buffer is within the limits.
                state.renew(
                    former,
                    piece.len,
                    #[inline(always)]
                    |context| unsafe { standing.submit(buffer, piece.descriptor, context) },
                )
            },
        )
    }

    /// True if the provider has taken a send or a write, which is then over.
    ///
    /// # Safety
    /// As `start`; `prepared` is this port's.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn inject_again(&self, prepared: &Prepared, segments: &Segments<M>) -> bool {
        // SAFETY: the caller's contract.
        let Some(piece) =
            (unsafe { self.prepared_piece(prepared, segments, false, prepared.injected_below) })
        else {
            return false;
        };
        // SAFETY: the caller's contract.
        self.transmit
            .queue
            .briefly(
                #[inline(always)]
                |state| unsafe { self.transmit_again(state, &prepared.spec, piece, 0, true) },
            )
            .is_some()
    }

    /// # Safety
    /// As `inject_again`.
    #[inline]
    pub(crate) unsafe fn restart(&self, prepared: &Prepared, segments: Segments<M>) -> Started {
        let spec = &prepared.spec;
        // SAFETY: the caller's contract.
        unsafe {
            let piece = self
                .prepared_piece(prepared, &segments, false, prepared.below)
                .filter(|_| !spec.verb.is_receive());
            let data = spec.flags & sys::FI_REMOTE_CQ_DATA;
            let injects =
                |piece: Piece| piece.len < self.limits.of_verb(spec.verb).inject_unasked_below;
            let posted = piece.and_then(|piece| {
                self.transmit
                    .queue
                    .briefly(|state| self.transmit_again(state, spec, piece, data, injects(piece)))
            });
            posted.map_or_else(|| self.start(*spec, None, segments, WhenFull::Queue), Ok)
        }
    }

    /// # Safety
    /// As `start`.
    #[inline(always)]
    unsafe fn prepared_piece(
        &self,
        prepared: &Prepared,
        segments: &Segments<M>,
        is_receive: bool,
        below: [usize; 2],
    ) -> Option<Piece> {
        // SAFETY: the caller's contract.
        let piece = unsafe { self.fast_piece(segments, is_receive, below) }?;
        (segments.rest.is_empty() && prepared.process.is_surely_usable()).then_some(piece)
    }

    /// # Safety
    /// As `post_fast`, but that the queue need not be clear.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn transmit_again(
        &self,
        state: &mut State,
        spec: &Spec,
        piece: Piece,
        flags: u64,
        injects: bool,
    ) -> Option<Option<Token>> {
        // SAFETY: the caller's contract.
        let peer = unsafe { self.fast_route(state, spec.peer) }?;
        // A constant verb leaves one call in each arm.
        macro_rules! post {
            ($verb:expr) => {{
                let request = Request {
                    peer,
                    ..self.request(
                        &Spec {
                            verb: $verb,
                            flags,
                            ..*spec
                        },
                        piece,
                    )
                };
                // SAFETY: the caller's contract, and the queue is clear.
                unsafe { self.post_fast(state, self.transmit.lane, request, injects) }.ok()
            }};
        }
        if spec.verb == Verb::TaggedSend {
            return post!(Verb::TaggedSend);
        }
        if spec.verb >= Verb::Write {
            post!(Verb::Write)
        } else {
            post!(Verb::Send)
        }
    }
}

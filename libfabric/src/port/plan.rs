//! Turning a checked operation into the calls that the provider takes.
#![allow(unsafe_code)]

use super::{
    bounce::Piece,
    inner::PortInner,
    parts,
    spec::{Shape, Spec},
};
use crate::{
    engine::{State, slot::Extra},
    error::Result,
    ffi::request::{Request, Verb},
    memory::Segments,
    sync::Threading,
    take::TakeIf,
};
use libc::iovec;
use libfabric_sys as sys;
use std::ptr;

/// The flags of `fi_writedata` and `fi_inject_writedata`.
const PLAIN_DATA: u64 = sys::FI_REMOTE_CQ_DATA | sys::FI_INJECT;

pub(super) enum Plan {
    Nothing,
    One(Request),
    /// A write whose stretches can each be injected; see `inject_stretches`.
    Injected(Request, Vec<parts::Stretch>),
    /// The last part, if it is apart, carries the immediate data.
    Parts(Vec<Request>, Option<Request>),
}

impl Plan {
    pub(super) fn calls(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::One(_) => 1,
            Self::Injected(_, stretches) => stretches.len(),
            Self::Parts(parts, last) => parts.len() + usize::from(last.is_some()),
        }
    }
}

impl<M: Threading> PortInner<M> {
    /// # Safety
    /// As `start`.
    pub(super) unsafe fn plan(
        &self,
        spec: &Spec,
        shape: Option<Shape<'_>>,
        segments: &Segments<M>,
        is_on_device: bool,
        extra: &mut Option<Box<Extra>>,
    ) -> Result<Plan> {
        let limits = self.limits.of_verb(spec.verb);
        // SAFETY: `start`'s contract.
        let (first, rest) =
            unsafe { self.pieces(spec, shape.as_ref(), segments, is_on_device, extra) }?;
        let mut request = self.request(spec, first);
        request.sinks &= !is_on_device && rest.len() + 1 < limits.pieces;
        if spec.verb.is_receive() {
            request.len = request
                .len
                .min(limits.longest.saturating_add(limits.prefix));
        }
        if !is_on_device && self.needs_spare_byte(spec.verb, segments.byte_len()) {
            let vectors = &mut extra.get_or_insert_default().vectors;
            vectors.local.push(iovec {
                iov_base: first.start.cast(),
                iov_len: first.len + 1,
            });
            vectors.descriptors.push(first.descriptor);
        }
        let has_windows = matches!(shape, Some(Shape::Scattered(_) | Shape::Pages { .. }));
        let is_whole = first.len <= limits.longest || !spec.verb.is_rma();
        let is_plain = !self.sends_data_apart(&request) || !spec.has(!PLAIN_DATA);
        if rest.is_empty() && !has_windows && is_whole && is_plain {
            return Ok(self.one(request));
        }

        let local: Vec<Piece> = [first].into_iter().chain(rest).collect();
        request.len = local.iter().map(|piece| piece.len).sum();
        let remote = match shape {
            Some(Shape::Pages { len, pairs }) => {
                let stretches = parts::pages(&local, &spec.window, len, &pairs)?;
                let may_inject = spec.verb == Verb::Write
                    && !spec.has(!sys::FI_REMOTE_CQ_DATA)
                    && extra.is_none()
                    && !is_on_device;
                return Ok(match may_inject && len < limits.inject_unasked_below {
                    true => Plan::Injected(request, stretches),
                    false => self.in_parts(request, stretches),
                });
            }
            Some(Shape::Scattered(windows)) => parts::covering(&windows, request.len),
            _ => parts::covering(&[spec.window], request.len),
        };
        let fits = local.len() <= limits.pieces
            && remote.len() <= self.limits.remote_pieces
            && request.len <= limits.longest
            && !self.sends_data_apart(&request);
        if spec.verb.is_rma() && !fits {
            return Ok(self.in_parts(request, parts::pair_up(&local, &remote)));
        }
        let sink = request.sinks.then_some((self.sink, ptr::null_mut()));
        let pieces = local.iter().map(|piece| {
            (
                iovec {
                    iov_base: piece.start.cast(),
                    iov_len: piece.len,
                },
                piece.descriptor,
            )
        });
        let vectors = &mut extra.get_or_insert_default().vectors;
        (vectors.local, vectors.descriptors) = pieces.chain(sink).unzip();
        vectors.remote = remote;
        Ok(self.one(request))
    }

    fn one(&self, request: Request) -> Plan {
        let is_lost = request.verb == Verb::Read && self.info.quirks().loses_empty_reads;
        if request.len == 0 && (is_lost || request.verb.is_atomic()) {
            Plan::Nothing
        } else {
            Plan::One(request)
        }
    }

    /// Injects what the provider takes at once, and plans the rest. The last stretch is among that,
    /// and has the immediate data: such a provider keeps the order of injected writes.
    ///
    /// # Safety
    /// As `start`; `state` is the transmit queue's, and `whole` has its peer.
    pub(super) unsafe fn inject_stretches(
        &self,
        state: &mut State,
        whole: Request,
        mut stretches: Vec<parts::Stretch>,
        may_begin: bool,
    ) -> Plan {
        let below = self.limits.of_verb(Verb::Write).inject_unasked_below;

        let most = if may_begin && state.is_clear() {
            stretches.len() - 1
        } else {
            0
        };
        let mut taken = 0;
        for stretch in &stretches[..most] {
            let request = stretch.write(whole.peer);
            if request.len >= below
                // SAFETY: the caller's contract, and the queue is clear.
                || unsafe { self.post_fast(state, self.transmit.lane, request, true) }.is_err()
            {
                break;
            }
            taken += 1;
        }

        stretches.drain(..taken);
        self.in_parts(whole, stretches)
    }

    /// Whether a write's immediate data must follow its bytes, unless it is a plain call.
    fn sends_data_apart(&self, request: &Request) -> bool {
        request.verb == Verb::Write
            && request.flags & sys::FI_REMOTE_CQ_DATA != 0
            && self.info.quirks().writes_data_only_plainly
    }

    fn in_parts(&self, whole: Request, mut stretches: Vec<parts::Stretch>) -> Plan {
        let is_apart = self.sends_data_apart(&whole);
        stretches.extend(
            stretches
                .last()
                .filter(|_| is_apart)
                .map(|last| last.emptied()),
        );

        let mut parts = parts::requests(whole, stretches, self.limits.of_verb(whole.verb).longest);
        if let Some(last) = parts.last_mut().filter(|_| is_apart) {
            last.flags &= PLAIN_DATA;
        }

        match parts[..] {
            [only] => self.one(only),
            _ => {
                let last = parts.take_next_if(|last| last.flags & sys::FI_REMOTE_CQ_DATA != 0);
                Plan::Parts(parts, last)
            }
        }
    }
}

//! Starting an operation: a fast path for the common case, inlined, and a slow path that checks and
//! explains.
#![allow(unsafe_code)]

use super::{
    bounce::Piece,
    inner::PortInner,
    limits::{access_for, check_access, check_fits},
    parts,
    spec::{Counting, LEVELS, Shape, Spec},
};
use crate::{
    discovery::MrMode,
    engine::{
        State, WhenFull,
        slot::{Extra, Token},
    },
    error::{Error, ErrorKind, Result},
    ffi::request::{Arithmetic, Request, Verb, atomic_limit},
    memory::Segments,
    sync::Threading,
};
use libc::iovec;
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
    fn most_tried(&self, verb: Verb, when_full: WhenFull) -> Option<usize> {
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
        let limits = self.limits.of_verb(spec.verb);
        let len = segments.first.len;
        // SAFETY: `start`'s contract.
        let (below, descriptor) = match unsafe { segments.first.registration() } {
            None => (limits.fast_host_below, ptr::null_mut()),
            Some(_) if verb.is_receive() && len == 0 => return Err(0),
            Some(own) if own.plain_scope == self.scope => {
                (limits.fast_registered_below, own.descriptor)
            }
            Some(_) => return Err(0),
        };
        let is_fast = len < below
            && !verb.is_atomic()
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
            && self.process.is_surely_usable();
        if !is_fast {
            return Err(0);
        }
        let mut request = self.request(
            spec,
            Piece {
                start: segments.first.start,
                len,
                descriptor,
            },
        );
        let side = self.side(verb);
        side.queue.briefly(
            #[inline(always)]
            |state| {
                if !state.is_clear() {
                    return Err(0);
                }
                if let Some(peer) = spec.peer {
                    // SAFETY: the queue's lock is one of the table's domain.
                    request.peer = unsafe { self.peers.read() }.route(peer).ok_or(0_isize)?;
                }
                let may_inject = !verb.fills() && !spec.has(LEVELS);
                // SAFETY: a clear queue has no closed lane, so the endpoint is open; the lock
                // serializes it; the request is within every limit; and `start`'s contract covers
                // the memory.
                unsafe {
                    if spec.has(sys::FI_INJECT) || (may_inject && len < limits.inject_unasked_below)
                    {
                        let request = Request {
                            flags: request.flags | sys::FI_INJECT,
                            ..request
                        };
                        return match request.submit(self.ep, &self.sink, ptr::null_mut()) {
                            0 => Ok(None),
                            code => Err(code),
                        };
                    }
                    state
                        .post_fast(side.lane, self.ep, &self.sink, &request)
                        .map(Some)
                }
            },
        )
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

    /// # Safety
    /// As `start`.
    #[inline(never)]
    pub(crate) unsafe fn start_slow(
        &self,
        spec: &Spec,
        shape: Option<Shape<'_>>,
        segments: Segments<M>,
        manner: Manner<'_>,
    ) -> Started {
        self.domain.0.check()?;
        let (mut spec, side, len) = (*spec, self.side(spec.verb), segments.byte_len());
        let (trigger, shape) = Shape::without_trigger(shape)?;
        self.limits
            .check(&self.info, &spec, len, segments.count())?;
        spec.ignore &= !self.limits.reserved_tags;
        // SAFETY: the caller's contract.
        let is_on_device = unsafe { self.check_registrations(&spec, &segments) }?;
        check_remote(&spec, shape.as_ref(), len)?;
        if manner.counted.is_some() && !self.is_selective {
            return Err(Error::invalid(
                "`post_counted` needs an endpoint that was opened with `selective_completion`",
            ));
        }
        // The inject calls take no other flag, and have no room for a prefix.
        let limits = self.limits.of_verb(spec.verb);
        let is_plain = !spec.has(LEVELS | sys::FI_FENCE | sys::FI_TRIGGER)
            && limits.prefix == 0
            && shape.is_none();
        // Nor do they say when their place in the provider's queue is free again.
        let is_plain = is_plain && !self.info.quirks().drops_transmits_when_full;
        let is_plain = is_plain && limits.really_injects;
        let is_plain = is_plain && !(spec.verb.is_atomic() && spec.has(sys::FI_REMOTE_CQ_DATA));
        spec.flags &= !if spec.has(sys::FI_INJECT) && is_plain {
            sys::FI_MORE
        } else {
            sys::FI_INJECT
        };

        let address = if let Some(Shape::Addressed(address)) = shape {
            Some(address)
        } else {
            None
        };
        let former = if let Some(Shape::Inherits(former)) = shape {
            Some(former)
        } else {
            None
        };
        if self.asks_for_completions && !spec.verb.is_receive() && !spec.has(sys::FI_INJECT) {
            spec.flags |= sys::FI_COMPLETION;
        }
        let fetches_unasked = self.confirm_by_fetching(&mut spec)?;

        let mut extra = None;
        // SAFETY: the caller's contract.
        let planned = unsafe { self.plan(&spec, shape, &segments, is_on_device, &mut extra) };
        let planned = planned.and_then(|plan| match plan {
            Plan::Parts(..) if trigger.is_some() => Err(Error::invalid(
                "a transfer in parts cannot wait for a counter",
            )),
            Plan::One(Request { len: 0, .. }) if self.loses_if_empty(&spec) => {
                Err(Error::unsupported(format!(
                    "before libfabric 1.22, {} cannot report the delivery of no bytes",
                    self.info.provider()
                )))
            }
            plan => Ok(plan),
        });
        if trigger.is_some() {
            extra.get_or_insert_default().trigger = trigger;
        }
        if former.is_some() {
            extra.get_or_insert_default().inherits = former;
        }
        if let Some(extra) = extra.as_mut().filter(|_| fetches_unasked) {
            // The buffer is only lent for reading.
            extra.copy_back.to.clear();
        }
        let started = side.queue.with(|state| {
            let most_tried = self.most_tried(spec.verb, manner.when_full);
            let routed = planned.and_then(|plan| match self.route(state, &spec, len)? {
                _ if most_tried.is_some_and(|most| !state.may_try(side.lane, most)) => {
                    Err(Error::would_block())
                }
                peer => Ok((peer, plan)),
            });
            let (peer, plan) = match routed {
                Ok(routed) => routed,
                Err(error) => {
                    state.discard(side.lane, extra);
                    return Err(error);
                }
            };
            // SAFETY: the plan is within every limit, and its memory is the caller's or is kept by
            // `extra`.
            let token = unsafe {
                self.post(
                    state,
                    plan,
                    address.unwrap_or(peer),
                    extra,
                    &segments,
                    manner,
                )
            }?;
            token
                .filter(|_| most_tried.is_some())
                .inspect(|&token| state.count_tried(side.lane, token));
            Ok(token)
        });
        if started
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            // Room comes only from progress, here or at a peer in this domain.
            self.domain.0.drivers.progress_all();
        }
        started
    }

    fn loses_if_empty(&self, spec: &Spec) -> bool {
        spec.has(sys::FI_DELIVERY_COMPLETE) && self.info.quirks().loses_empty_deliveries
    }

    /// The checks that need the lock.
    fn route(&self, state: &mut State, spec: &Spec, len: usize) -> Result<sys::fi_addr_t> {
        let lane = state.lane(self.side(spec.verb).lane);
        lane.usable_endpoint()?;
        let peer = lane.route(spec.peer)?;
        if spec.verb.is_atomic() {
            let count = len / usize::from(spec.arithmetic.size);
            let most = self.atomic_limit(state, spec.verb, spec.arithmetic)?;
            if count > most {
                return Err(Error::invalid(format!(
                    "{} takes at most {most} such elements, not {count}",
                    spec.verb.call()
                )));
            }
        }
        Ok(peer)
    }

    /// Call it under the transmit queue's lock, once the verb is known to be available.
    pub(crate) fn atomic_limit(
        &self,
        state: &mut State,
        verb: Verb,
        arithmetic: Arithmetic,
    ) -> Result<usize> {
        let ep = state.lane(self.transmit.lane).usable_endpoint()?;
        // SAFETY: a lane that refuses nothing has an open endpoint, which the lock serializes.
        let most = unsafe { atomic_limit(ep, verb, arithmetic) }.ok_or_else(|| {
            let provider = self.info.provider();
            let size = arithmetic.size;
            Error::unsupported(format!(
                "{provider} lacks this operation of {} on this type of {size} bytes",
                verb.call()
            ))
        })?;
        Ok(most.min(self.limits.of_verb(verb).longest / usize::from(arithmetic.size)))
    }

    /// Says whether any segment is on an accelerator.
    ///
    /// # Safety
    /// As `start`.
    unsafe fn check_registrations(&self, spec: &Spec, segments: &Segments<M>) -> Result<bool> {
        let mut is_on_device = false;
        for registration in segments
            .iter()
            // SAFETY: `start`'s contract.
            .filter_map(|segment| unsafe { segment.registration() })
        {
            if registration.domain_name != self.domain.0.name {
                let theirs = &registration.domain_name;
                let ours = &self.domain.0.name;
                return Err(Error::invalid(format!(
                    "the buffer is registered with {theirs}, not with {ours}"
                )));
            }
            if registration.scope != self.scope {
                return Err(Error::invalid(
                    "the buffer is registered on another endpoint, and this provider needs its own",
                ));
            }
            is_on_device |= registration.is_on_device;
        }
        if is_on_device && spec.has(sys::FI_INJECT) {
            return Err(Error::unsupported(
                "an accelerator's memory cannot be injected",
            ));
        }
        Ok(is_on_device)
    }

    /// # Safety
    /// As `start`.
    unsafe fn plan(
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
        if rest.is_empty() && !has_windows && (first.len <= limits.longest || !spec.verb.is_rma()) {
            return Ok(self.one(request));
        }

        let local: Vec<Piece> = [first].into_iter().chain(rest).collect();
        request.len = local.iter().map(|piece| piece.len).sum();
        let remote = match shape {
            Some(Shape::Pages { len, pairs }) => {
                return Ok(self.in_parts(request, parts::pages(&local, &spec.window, len, &pairs)?));
            }
            Some(Shape::Scattered(windows)) => parts::covering(&windows, request.len),
            _ => parts::covering(&[spec.window], request.len),
        };
        let fits = local.len() <= limits.pieces
            && remote.len() <= self.limits.remote_pieces
            && request.len <= limits.longest;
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

    fn in_parts(&self, whole: Request, stretches: Vec<parts::Stretch>) -> Plan {
        let mut parts = parts::requests(whole, stretches, self.limits.of_verb(whole.verb).longest);
        match parts[..] {
            [only] => self.one(only),
            _ => {
                let last = parts.pop_if(|last| last.flags & sys::FI_REMOTE_CQ_DATA != 0);
                Plan::Parts(parts, last)
            }
        }
    }

    /// # Safety
    /// As `start`; the plan is within every limit, and its memory is the caller's or is kept by
    /// `extra`.
    unsafe fn post(
        &self,
        state: &mut State,
        plan: Plan,
        peer: sys::fi_addr_t,
        extra: Option<Box<Extra>>,
        segments: &Segments<M>,
        manner: Manner<'_>,
    ) -> Started {
        manner
            .counted
            .inspect(|counted| counted.parts.set(plan.calls() as u64));
        let started = match plan {
            Plan::Nothing => {
                state.discard(self.transmit.lane, extra);
                Ok(None)
            }
            Plan::One(mut request) => {
                let lane = self.side(request.verb).lane;
                request.peer = peer;
                if let Some(counted) = manner
                    .counted
                    .filter(|_| extra.is_none() && self.may_go_unrecorded(&request))
                {
                    // SAFETY: `start`'s contract.
                    let key = unsafe { segments.first.registration() }
                        .map_or(0, |own| ptr::from_ref(own).addr());
                    state
                        .lane(lane)
                        .pinned
                        .entry(key as u64)
                        .or_insert_with(counted.pin);
                    request.flags &= !sys::FI_COMPLETION;
                    request.is_quiet = request.flags & sys::FI_INJECT == 0;
                }
                // SAFETY: the caller's contract.
                unsafe { state.post(lane, request, extra, manner.when_full, manner.answer) }
            }
            Plan::Parts(mut parts, mut last) => {
                for part in parts.iter_mut().chain(&mut last) {
                    part.peer = peer;
                }
                // SAFETY: the caller's contract.
                unsafe {
                    state.post_parts(self.transmit.lane, &parts, last, extra, manner.when_full)
                }
            }
        };
        if !state.is_clear() {
            state.poll_now_and_then();
        }
        started
    }

    /// An operation that the provider cannot close over needs a slot, unless it is over as soon as
    /// it is taken.
    fn may_go_unrecorded(&self, request: &Request) -> bool {
        let quirks = self.info.quirks();
        let is_copied = quirks.injects_at_once
            && request.len <= self.info.inject_size()
            && request.flags & LEVELS == 0;
        let is_request = quirks.cannot_close_on_request && request.verb.is_atomic();
        let has_regions_to_close = self.domain.0.has_mr_mode(MrMode::ENDPOINT);
        let is_in_the_way =
            (quirks.cannot_close_on_transmit && !is_copied) || is_request || has_regions_to_close;
        !is_in_the_way && !quirks.drops_transmits_when_full
    }
}

enum Plan {
    Nothing,
    One(Request),
    /// The last part, if it is apart, carries the immediate data.
    Parts(Vec<Request>, Option<Request>),
}

impl Plan {
    fn calls(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::One(_) => 1,
            Self::Parts(parts, last) => parts.len() + usize::from(last.is_some()),
        }
    }
}

fn check_remote(spec: &Spec, shape: Option<&Shape<'_>>, len: usize) -> Result<()> {
    if !spec.is_remote() {
        return Ok(());
    }
    match shape {
        Some(Shape::Scattered(windows)) if windows.is_empty() => {
            return Err(Error::invalid("no remote region is given"));
        }
        Some(Shape::Scattered(windows)) => {
            windows
                .iter()
                .try_for_each(|window| check_access(spec, window))?;
            return check_fits(
                len,
                windows
                    .iter()
                    .fold(0, |room, window| window.len.saturating_add(room)),
            );
        }
        Some(Shape::Pages { .. }) => return check_access(spec, &spec.window),
        Some(Shape::Compared(values)) if values.len() != len => {
            let compared = values.len();
            return Err(Error::invalid(format!(
                "the buffer has {len} bytes, and the values to compare with {compared}"
            )));
        }
        _ => {}
    }
    let size = usize::from(spec.arithmetic.size);
    if spec.verb.is_atomic()
        && !(spec.window.alignment_bits().is_multiple_of(size) && len.is_multiple_of(size))
    {
        return Err(Error::invalid(format!(
            "an atomic needs whole elements, aligned to their size of {size} bytes"
        )));
    }
    check_access(spec, &spec.window)?;
    check_fits(len, spec.window.len)
}

//! Starting an operation on the slow path, which checks and explains.
#![allow(unsafe_code)]

use super::{
    inner::PortInner,
    limits::{check_access, check_fits},
    plan::Plan,
    spec::{LEVELS, Shape, Spec},
    start::{Manner, Started},
};
use crate::{
    discovery::MrMode,
    engine::{
        State, WhenFull,
        slot::{Extra, Traits},
    },
    error::{Error, ErrorKind, Result},
    ffi::request::{Arithmetic, Request, Verb, atomic_limit},
    memory::Segments,
    sync::Threading,
};
use libfabric_sys as sys;
use std::ptr;
impl<M: Threading> PortInner<M> {
    /// # Safety
    /// As `start`.
    #[cold]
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
            Plan::Parts(..) | Plan::Injected(..) if trigger.is_some() => Err(Error::invalid(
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
        if spec.verb.is_receive() && self.info.cannot_cancel() && !is_on_device {
            extra.get_or_insert_default().traits |= Traits::MAY_LAND;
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
        let plan = match plan {
            // SAFETY: the caller's contract.
            Plan::Injected(whole, stretches) => unsafe {
                let may_begin = manner.counted.is_none() && manner.when_full == WhenFull::Queue;
                self.inject_stretches(state, Request { peer, ..whole }, stretches, may_begin)
            },
            plan => plan,
        };
        manner
            .counted
            .inspect(|counted| counted.parts.set(plan.calls() as u64));
        let started = match plan {
            Plan::Injected(..) => unreachable!("it has been planned again"),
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
        let needs_plain_call =
            quirks.writes_data_only_plainly && request.flags & sys::FI_REMOTE_CQ_DATA != 0;
        !is_in_the_way && !needs_plain_call && !quirks.drops_transmits_when_full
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
    if spec.verb.is_atomic() && !(spec.window.alignment_bits() % size == 0 && len % size == 0) {
        return Err(Error::invalid(format!(
            "an atomic needs whole elements, aligned to their size of {size} bytes"
        )));
    }
    check_access(spec, &spec.window)?;
    check_fits(len, spec.window.len)
}

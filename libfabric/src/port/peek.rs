//! Asking after a message that no receive has taken, and getting rid of one.
#![allow(unsafe_code)]

use super::{
    bounce::Piece,
    open::PortInner,
    spec::{Shape, Spec},
};
use crate::{
    discovery::Caps,
    engine::{
        Patience, State, Verdict,
        role::Role,
        slot::{Orphan, Report, Token},
    },
    error::{Error, ErrorKind, Result},
    ffi::request::{Request, Verb},
    memory::Segments,
    os::pages::Mapping,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{mem::MaybeUninit, ptr, time::Duration};

/// A peek involves no peer, so only a broken provider takes this long.
const PATIENCE: Duration = Duration::from_secs(10);

impl<M: Threading> PortInner<M> {
    /// Looks once. With `FI_CLAIM` in the spec, the token is a claim's, which must be ended.
    pub(crate) fn peek(&self, spec: &Spec) -> Result<Option<(Report, Token)>> {
        self.domain.0.check()?;
        self.limits.check(&self.info, spec, 0, 1)?;
        let spec = &Spec { ignore: spec.ignore & !self.limits.reserved_tags, ..*spec };
        let (quirks, provider) = (self.info.quirks(), self.info.provider());
        if let Some(fault) = quirks.peek_fault {
            return Err(Error::unsupported(format!("this {provider} endpoint cannot peek: {fault}")));
        }
        let is_spared =
            quirks.claims_on_plain_domains && !self.domain.info().caps().intersects(Caps::COLLECTIVE | Caps::HMEM);
        if let Some(fault) = quirks.claim_fault.filter(|_| spec.has(sys::FI_CLAIM) && !is_spared) {
            return Err(Error::unsupported(format!("this {provider} endpoint cannot claim a message: {fault}")));
        }
        let (queue, role) = (&self.receive.queue, if spec.has(sys::FI_CLAIM) { Role::Claim } else { Role::Peek });
        let posted = queue.with(|state| {
            state.poll();
            self.post_without_buffer(state, spec, role, None)
        });
        let token = match posted {
            // Receives that wait for room have the first right to a message.
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            posted => posted?.expect("a receive is not over when it is posted"),
        };
        let verdict = queue.wait_for(Some(PATIENCE), |state| state.is_over(token).then(|| state.peeked(token)))?;
        let error = match verdict {
            Some(Verdict::Done(report) | Verdict::FromStranger(report, _)) => return Ok(Some((report, token))),
            Some(Verdict::Failed(error)) if error.code() == Some(libc::ENOMSG) => return Ok(None),
            Some(Verdict::Failed(error)) => return Err(error),
            Some(Verdict::Withheld(error)) => error,
            Some(Verdict::Pending) | None => Error::timed_out("the provider did not answer a peek", PATIENCE),
        };
        queue.with(
            |state| if state.is_released(token) { state.end_claim(token) } else { state.adopt(token, None, true) },
        );
        Err(error)
    }

    fn post_without_buffer(
        &self,
        state: &mut State,
        spec: &Spec,
        role: Role,
        claim: Option<Token>,
    ) -> Result<Option<Token>> {
        let nothing =
            Piece { start: ptr::NonNull::<u128>::dangling().as_ptr().cast(), len: 0, descriptor: ptr::null_mut() };
        let peer = state.lane(self.receive.lane).route(spec.peer)?;
        let (request, mut extra) = (Request { sinks: false, peer, ..self.request(spec, nothing) }, state.spare_extra());
        (extra.role, extra.claim) = (role, claim);
        if claim.is_none() {
            state.sweep_for_peek(self.receive.lane, &request);
        }
        let patience = if claim.is_some() { Patience::Queue } else { Patience::Refuse };
        // SAFETY: `peek` checked the verb, there is no memory, and these roles get real contexts.
        unsafe { state.post(self.receive.lane, request, Some(extra), patience, 0) }
    }

    /// Starts to get rid of the message of an unspent claim of this port. The process must be usable.
    pub(crate) fn discard(&self, claim: Token, message: &Report) -> Result<()> {
        let (queue, spec) = (&self.receive.queue, Spec::claimed(message.tag));
        let can_discard = !self.info.quirks().discards_into_sender && !self.info.quirks().has_no_discard;
        if message.len <= self.info.inject_size() && can_discard {
            let spec = Spec { flags: spec.flags | sys::FI_DISCARD, ..spec };
            return queue.with(|state| {
                let token = self.post_without_buffer(state, &spec, Role::Peek, Some(claim))?;
                token.into_iter().for_each(|token| state.adopt(token, None, false));
                Ok(())
            });
        }
        // Providers that discard a longer message never tell its sender, whose send then never completes.
        let (scratch, mut segments) = (Mapping::unreserved(message.len.max(1))?, Segments::new());
        segments.host(ptr::slice_from_raw_parts(scratch.start(), message.len));
        // SAFETY: the operation gets the scratch pages as its orphan, and any thread may drop those.
        unsafe {
            if let Some(token) = self.start(spec, Some(Shape::Claimed(claim)), segments, Patience::Queue)? {
                queue.with(|state| match state.is_released(token) {
                    true => state.dismiss(token, false),
                    false => state.adopt(token, Orphan::new(MaybeUninit::new(scratch)), false),
                });
            }
        }
        Ok(())
    }
}

impl Spec {
    /// For receiving a claimed message, with `Shape::Claimed`.
    pub(crate) fn claimed(tag: u64) -> Self {
        Self { verb: Verb::TaggedReceive, flags: sys::FI_CLAIM, tag, ..Self::default() }
    }
}

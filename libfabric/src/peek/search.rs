//! Asking after a message that no receive has taken, and getting rid of one.
#![allow(unsafe_code)]

use crate::{
    discovery::Caps,
    engine::{
        Feature, Owner, State, Verdict, WhenFull,
        slot::{NONE, Orphan, Phase, Report, Token, Traits},
        sweep,
    },
    error::{Error, ErrorKind, Result},
    ffi::request::{Request, Verb},
    memory::Segments,
    os::pages::Mapping,
    port::{
        PortInner,
        bounce::Piece,
        spec::{Shape, Spec},
    },
    sync::Threading,
};
use libfabric_sys as sys;
use std::{mem::MaybeUninit, ptr, time::Duration};

/// A peek involves no peer, so only a broken provider takes this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// Looks once. With `FI_CLAIM` in the spec, the token is a claim's, which must be ended.
pub(super) fn peek<M: Threading>(
    port: &PortInner<M>,
    spec: &Spec,
) -> Result<Option<(Report, Token)>> {
    port.domain.0.check()?;
    port.limits.check(&port.info, spec, 0, 1)?;
    let spec = &Spec {
        ignore: spec.ignore & !port.limits.reserved_tags,
        ..*spec
    };
    let quirks = port.info.quirks();
    let provider = port.info.provider();
    if let Some(fault) = quirks.peek_fault {
        return Err(Error::unsupported(format!(
            "this {provider} endpoint cannot peek: {fault}"
        )));
    }
    let is_spared = quirks.claims_on_plain_domains
        && !port
            .domain
            .info()
            .caps()
            .intersects(Caps::COLLECTIVE | Caps::HMEM);
    if let Some(fault) = quirks
        .claim_fault
        .filter(|_| spec.has(sys::FI_CLAIM) && !is_spared)
    {
        return Err(Error::unsupported(format!(
            "this {provider} endpoint cannot claim a message: {fault}"
        )));
    }
    let queue = &port.receive.queue;
    let posted = queue.with(|state| {
        state.poll();
        post_without_buffer(port, state, spec, None)
    });
    let token = match posted {
        // Receives that wait for room have the first right to a message.
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
        posted => posted?.expect("a receive is not over when it is posted"),
    };
    let verdict = queue.wait_for(Some(PATIENCE), |state| {
        state.is_over(token).then(|| verdict(state, token))
    })?;
    let error = match verdict {
        Some(Verdict::Done(report) | Verdict::FromStranger(report, _)) => {
            return Ok(Some((report, token)));
        }
        Some(Verdict::Failed(error)) if error.code() == Some(libc::ENOMSG) => return Ok(None),
        Some(Verdict::Failed(error)) => return Err(error),
        Some(Verdict::Withheld(error)) => error,
        Some(Verdict::Pending) | None => {
            Error::timed_out("the provider did not answer a peek", PATIENCE)
        }
    };
    queue.with(|state| {
        if state.is_released(token) {
            end_claim(state, token)
        } else {
            state.adopt(token, None, true)
        }
    });
    Err(error)
}

fn post_without_buffer<M: Threading>(
    port: &PortInner<M>,
    state: &mut State,
    spec: &Spec,

    claim: Option<Token>,
) -> Result<Option<Token>> {
    let nothing = Piece {
        start: ptr::NonNull::<u128>::dangling().as_ptr().cast(),
        len: 0,
        descriptor: ptr::null_mut(),
    };
    let peer = state.lane(port.receive.lane).route(spec.peer)?;
    let request = Request {
        sinks: false,
        peer,
        ..port.request(spec, nothing)
    };
    let mut extra = state.slots.spare_extra();
    extra.owner = Some(Owner {
        feature: &Peek,
        key: [0; 2],
    });
    extra.traits = Traits::BUFFERLESS;
    extra.traits.set(
        Traits::KEEPS_CONTEXT,
        spec.has(sys::FI_CLAIM) && claim.is_none(),
    );
    extra.inherits = claim;
    if claim.is_none() {
        sweep::before_peek(state, port.receive.lane, &request);
    }
    let when_full = if claim.is_some() {
        WhenFull::Queue
    } else {
        WhenFull::Refuse
    };
    // SAFETY: `peek` checked the verb, there is no memory, and the operation gets a real context.
    unsafe { state.post(port.receive.lane, request, Some(extra), when_full, 0) }
}

/// Starts to get rid of the message of an unspent claim of this port. The process must be usable.
pub(super) fn discard<M: Threading>(
    port: &PortInner<M>,
    claim: Token,
    message: &Report,
) -> Result<()> {
    let queue = &port.receive.queue;
    let spec = Spec::claimed(message.tag);
    let can_discard =
        !port.info.quirks().discards_into_sender && !port.info.quirks().has_no_discard;
    if message.len <= port.info.inject_size() && can_discard {
        let spec = Spec {
            flags: spec.flags | sys::FI_DISCARD,
            ..spec
        };
        return queue.with(|state| {
            let token = post_without_buffer(port, state, &spec, Some(claim))?;
            if let Some(token) = token {
                state.adopt(token, None, false);
            }
            Ok(())
        });
    }
    // Providers that discard a longer message never tell its sender, whose send then never
    // completes.
    let scratch = Mapping::unreserved(message.len.max(1))?;
    let mut segments = Segments::new();
    segments.host(ptr::slice_from_raw_parts(scratch.start(), message.len));
    // SAFETY: the operation gets the scratch pages as its orphan, and any thread may drop those.
    unsafe {
        if let Some(token) = port.start(
            spec,
            Some(Shape::Inherits(claim)),
            segments,
            WhenFull::Queue,
        )? {
            queue.with(|state| match state.is_released(token) {
                true => state.dismiss(token, false),
                false => state.adopt(token, Orphan::new(MaybeUninit::new(scratch)), false),
            });
        }
    }
    Ok(())
}

impl Spec {
    /// For receiving a claimed message, with `Shape::Inherits`.
    pub(crate) fn claimed(tag: u64) -> Self {
        Self {
            verb: Verb::TaggedReceive,
            flags: sys::FI_CLAIM,
            tag,
            ..Self::default()
        }
    }
}

/// A peek, a claim or a discard.
struct Peek;

impl Feature for Peek {
    fn completed(&self, state: &mut State, index: u32, report: Report, _: *mut u8) {
        let slot = state.slot(index);
        slot.report = report;
        let lane = slot.lane;
        state.lane(lane).claimed += usize::from(state.slot(index).has(Traits::KEEPS_CONTEXT));
        state.settle(index, Phase::Released, None);
    }
}

/// The result of a peek that is over. A claim that succeeded keeps its slot, until `end_claim`.
fn verdict(state: &mut State, token: Token) -> Verdict {
    if state.is_released(token) && is_unspent(state, token) {
        return Verdict::Done(state.slot(token.index()).report);
    }
    state.verdict(token)
}

/// Whether no operation has taken over the message of this claim.
pub(super) fn is_unspent(state: &mut State, claim: Token) -> bool {
    state.slot(claim.index()).context != NONE
}

pub(super) fn end_claim(state: &mut State, claim: Token) {
    // A context that is left still stands for its message, so it is never used again.
    state.slot(claim.index()).context = NONE;
    state.free_slot(claim.index());
}

//! Receives the unread messages of an endpoint that is about to close, for a provider that `discards_into_sender`.
#![allow(unsafe_code)]

use super::{limits::Limits, open::PortInner, spec::Spec};
use crate::{
    engine::WhenFull,
    error::{Error, Result, check},
    ffi::{fid::Fid, request::Verb},
    memory::Segments,
    os::pages::Mapping,
    provider::shm::neighbours::FinalPoll,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};

/// So that a peer that keeps sending cannot hold up a close for ever.
const MOST: usize = 1 << 20;
/// Before a call that fails costs the endpoint.
const TRIES: usize = 8;

fn receive_verbs(limits: &Limits) -> impl Iterator<Item = Verb> {
    [Verb::Receive, Verb::TaggedReceive].into_iter().filter(|&verb| limits.of_verb(verb).is_available)
}

impl<M: Threading> PortInner<M> {
    /// The process must be usable.
    pub(super) fn swallow_unread(&self) {
        if self.info.quirks().discards_into_sender && self.sink.iov_len > 0 && !self.process.is_exiting() {
            receive_verbs(&self.limits).for_each(|verb| _ = (0..MOST).all(|_| self.swallow(verb)));
        }
    }

    /// False if no message was there.
    fn swallow(&self, verb: Verb) -> bool {
        let spec = Spec { verb, ignore: if verb == Verb::Receive { 0 } else { u64::MAX }, ..Spec::default() };
        // SAFETY: there is no buffer; the message goes to the sink.
        let Ok(Some(token)) = (unsafe { self.start(spec, None, Segments::new(), WhenFull::Refuse) }) else {
            return false;
        };
        self.receive.queue.with(|state| {
            state.drain();
            if !state.is_released(token) {
                state.cancel(token);
                state.drain();
                state.cancel_again(token);
            }
            let (is_over, was_there) = (state.is_released(token), !state.is_cancelled(token));
            if is_over {
                state.dismiss(token, true)
            } else {
                state.adopt(token, None, true)
            }
            was_there
        })
    }
}

/// The same, for an endpoint that was parked, and so has taken more messages. Nothing else reads `queue` by then.
pub(super) fn final_poll(
    ep: &Arc<Fid>,
    queue: &Arc<Fid>,
    limits: &Limits,
    sink: Option<&'static Mapping>,
) -> FinalPoll {
    let (ep, queue, verbs) = (ep.clone(), queue.clone(), receive_verbs(limits).collect::<Vec<_>>());
    let sink = sink.filter(|_| !limits.needs_real_contexts);
    Arc::new(move || {
        // SAFETY: `exclusively` finds the endpoint open and serializes it; it keeps its queue, and has these verbs.
        let swallow = |verb, sink| ep.exclusively(|_| unsafe { swallow(ep.raw(), queue.raw(), verb, sink) }).ok();
        let insist = |verb, sink| (0..TRIES).find_map(|_| swallow(verb, sink));
        let empties = |verb, sink| (0..MOST).map_while(|_| insist(verb, sink)).any(|was_there| !was_there);
        sink.is_some_and(|sink| verbs.iter().all(|&verb| empties(verb, sink)))
    })
}

/// False if no message was there.
///
/// # Safety
/// `ep` has `verb` and needs no real contexts, `queue` is that of its receives, and both are open and serialized.
unsafe fn swallow(ep: *mut sys::fid_ep, queue: *mut sys::fid_cq, verb: Verb, sink: &'static Mapping) -> Result<bool> {
    let (start, len, none) = (sink.start().cast(), sink.len(), ptr::null_mut());
    let (context, mut entry, mut was_there) = (ep.cast(), sys::fi_cq_tagged_entry::default(), false);
    // SAFETY: the caller's contract; the sink is never unmapped or read, and no format has a longer entry.
    unsafe {
        let code = match verb {
            Verb::Receive => sys::fi_recv(ep, start, len, none, sys::FI_ADDR_UNSPEC, context),
            _ => sys::fi_trecv(ep, start, len, none, sys::FI_ADDR_UNSPEC, 0, u64::MAX, context),
        };
        check(verb.call(), code as i32)?;
        for _ in 0..MOST {
            let mut error = sys::fi_cq_err_entry::default();
            was_there |= match -sys::fi_cq_read(queue, (&raw mut entry).cast(), 1) as i32 {
                -1 => entry.op_context == context,
                sys::FI_EAGAIN => break,
                sys::FI_EAVAIL if sys::fi_cq_readerr(queue, &mut error, 0) > 0 => error.op_context == context,
                code => return Err(Error::from_code("fi_cq_read", code)),
            };
        }
    }
    Ok(was_there)
}

//! Receives the unread messages of a parked endpoint, for a provider that `discards_into_sender`.
#![allow(unsafe_code)]

use super::neighbours::FinalPoll;
use crate::{
    error::{Error, Result, check},
    ffi::{fid::Fid, request::Verb},
    os::pages::Mapping,
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};
/// So that a peer that keeps sending cannot hold up a close for ever.
pub(crate) const MOST: usize = 1 << 20;

/// Before a call that fails costs the endpoint.
const TRIES: usize = 8;

/// Nothing else reads `queue` by the time that the result runs.
///
/// # Safety
/// `ep` has `verbs`, and needs no real contexts if there is a sink; `queue` is that of its
/// receives.
pub(crate) unsafe fn final_poll(
    ep: Arc<Fid>,
    queue: Arc<Fid>,
    verbs: Vec<Verb>,
    sink: Option<&'static Mapping>,
) -> FinalPoll {
    Arc::new(move || {
        let swallow = |verb, sink| {
            // SAFETY: `exclusively` finds the endpoint open and serializes it; it keeps its queue,
            // and has these verbs.
            ep.exclusively(|_| unsafe { swallow(ep.raw(), queue.raw(), verb, sink) })
                .ok()
        };
        let insist = |verb, sink| (0..TRIES).find_map(|_| swallow(verb, sink));
        let empties = |verb, sink| {
            (0..MOST)
                .map_while(|_| insist(verb, sink))
                .any(|was_there| !was_there)
        };
        sink.is_some_and(|sink| verbs.iter().all(|&verb| empties(verb, sink)))
    })
}

/// False if no message was there.
///
/// # Safety
/// `ep` has `verb` and needs no real contexts, `queue` is that of its receives, and both are open
/// and serialized.
unsafe fn swallow(
    ep: *mut sys::fid_ep,
    queue: *mut sys::fid_cq,
    verb: Verb,
    sink: &'static Mapping,
) -> Result<bool> {
    let start = sink.start().cast();
    let len = sink.len();
    let none = ptr::null_mut();
    let context = ep.cast();
    let mut entry = sys::fi_cq_tagged_entry::default();
    let mut was_there = false;
    // SAFETY: the caller's contract; the sink is never unmapped or read, and no format has a longer
    // entry.
    unsafe {
        let code = match verb {
            Verb::Receive => sys::fi_recv(ep, start, len, none, sys::FI_ADDR_UNSPEC, context),
            _ => sys::fi_trecv(
                ep,
                start,
                len,
                none,
                sys::FI_ADDR_UNSPEC,
                0,
                u64::MAX,
                context,
            ),
        };
        check(verb.call(), code as i32)?;
        for _ in 0..MOST {
            let mut error = sys::fi_cq_err_entry::default();
            was_there |= match -sys::fi_cq_read(queue, (&raw mut entry).cast(), 1) as i32 {
                -1 => entry.op_context == context,
                sys::FI_EAGAIN => break,
                sys::FI_EAVAIL if sys::fi_cq_readerr(queue, &mut error, 0) > 0 => {
                    error.op_context == context
                }
                code => return Err(Error::from_code("fi_cq_read", code)),
            };
        }
    }
    Ok(was_there)
}

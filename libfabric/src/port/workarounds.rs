//! The steps of opening at which providers' workarounds run.
#![allow(unsafe_code)]

use super::bindings::name_of;
use crate::{
    address::AddressVector,
    completion::CompletionQueue,
    discovery::{Caps, EndpointType, Info, Limit},
    domain::Domain,
    error::Result,
    ffi::fid::Fid,
    provider::{
        efa,
        shm::{Creation, Transfers},
        tcp::half_requests,
    },
    sync::{Threading, contain, lock::Width},
};
use libfabric_sys as sys;
use std::{
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

/// Call it before `fi_endpoint`.
pub(super) fn begin_file(info: &Info) -> Result<Option<Creation>> {
    if let Some(source) = info.source_bytes().filter(|_| info.quirks().names_files) {
        return Creation::begin(
            source,
            info.limit(Limit::TransmitQueueSize),
            info.limit(Limit::ReceiveQueueSize),
        )
        .map(Some);
    }
    let has_hidden_file = info.quirks().borrows_shm && info.endpoint_type() == EndpointType::Rdm;
    has_hidden_file.then(Creation::begin_hidden).transpose()
}

/// Runs `create` on `raw`, with the capabilities that the provider needs for its own sake.
///
/// # Safety
/// `raw` is a copy of `info`, which nothing else uses.
pub(super) unsafe fn create_endpoint(
    info: &Info,
    raw: *mut sys::fi_info,
    create: impl FnOnce(*mut sys::fi_info) -> i32,
) -> i32 {
    // SAFETY: the caller's contract; the provider takes a copy of its own.
    unsafe {
        let caps = (*raw).caps;
        if info.quirks().must_note_senders && info.caps().intersects(Caps::MSG | Caps::TAGGED) {
            (*raw).caps |= Caps::DIRECTED_RECV.bits();
        }
        let code = create(raw);
        (*raw).caps = caps;
        code
    }
}

/// Runs `enable`, in which the provider makes the file.
///
/// # Safety
/// `endpoint` is a new one, made from `info`, and is serialized.
pub(super) unsafe fn create_file<M: Threading>(
    creation: Option<Creation>,
    endpoint: &Fid,
    info: &Info,
    vector: Option<&AddressVector<M>>,
    enable: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let creation = match creation {
        Some(creation) if info.quirks().names_files => creation,
        _ => return enable(),
    };
    // SAFETY: the caller's contract.
    let name = || unsafe { name_of(endpoint, info) };
    // SAFETY: the caller's contract.
    unsafe { creation.avoid_namesakes(endpoint, name()?.as_raw_bytes()) }?;
    enable()?;
    let slots = vector.and_then(|vector| vector.0.slots.as_ref());

    // SAFETY: the caller's contract, and a vector has slots only without wrappers and accelerators.
    unsafe { creation.finish(endpoint, name()?.as_raw_bytes(), slots.is_some()) }?;
    slots.map_or(Ok(()), |slots| slots.check_endpoints())
}

/// `has_one_driver` says that the endpoint has one queue and no counter.
///
/// # Safety
/// As `create_file`, which has enabled it.
pub(super) unsafe fn attach_file<M: Threading>(
    endpoint: &Fid,
    info: &Info,
    vector: Option<&AddressVector<M>>,
    has_one_driver: bool,
) -> Result<Option<Arc<Transfers>>> {
    let Some(vector) = vector.and_then(|vector| Some((&vector.0.fid, vector.0.slots.as_ref()?)))
    else {
        return Ok(None);
    };
    let is_shared = endpoint.locks().width() == Width::Queue && !has_one_driver;
    let accesses_memory = info.caps().intersects(Caps::RMA | Caps::ATOMIC);
    // SAFETY: the caller's contract.
    unsafe {
        Transfers::attach(
            endpoint,
            name_of(endpoint, info)?.as_raw_bytes(),
            vector,
            is_shared,
            accesses_memory,
        )
    }
}

/// `queue` is that of the receives.
///
/// # Safety
/// `fid` has just been enabled, was made from `info` in the queue's domain, and no other thread is
/// inside that.
pub(super) unsafe fn after_enabling<M: Threading>(
    fid: &Fid,
    info: &Info,
    caps: Caps,
    queue: &CompletionQueue<M>,
) -> Result<()> {
    let domain = queue.domain();
    let quirks = info.quirks();
    let is_reliable = info.endpoint_type() == EndpointType::Rdm;
    // SAFETY: the caller's contract; each workaround is taken only for the provider that it knows.
    unsafe {
        // The first progress also uses what a query undoes, which a `Local` domain cannot keep out
        // later. This takes no entry.
        if quirks.receives_once_polled {
            sys::fi_cq_read(queue.0.fid.raw(), ptr::null_mut(), 0);
        }
        if quirks.reads_freed_endpoint && is_reliable {
            efa::inner_endpoint::guard_close(fid);
        }
        if quirks.frees_early_packets_twice && is_reliable {
            efa::early_packet::guard(fid);
        }

        if quirks.primes_queues_once && is_reliable {
            efa::priming::prime(domain.as_raw(), fid.raw())?;
        }
        if quirks.waits_for_half_requests && is_reliable {
            if let Some(address) = name_of(fid, info)?.socket_address() {
                half_requests::limit_wait(address);
            }
        }
        if quirks.cannot_close_reachable_regions
            && efa::emulation::emulates_remote_access(fid.raw(), caps.contains(Caps::ATOMIC))
        {
            domain.0.quarantine.keep_keys();
        }
    }
    Ok(())
}

pub(super) fn count_sharer<M: Threading>(domain: &Domain<M>, info: &Info) {
    let is_tagged = info.endpoint_type() == EndpointType::Rdm && info.caps().contains(Caps::TAGGED);
    if is_tagged
        && info.quirks().shares_early_messages
        && domain.0.sharers.fetch_add(1, Relaxed) == 1
    {
        contain(|| {
            log::warn!(
                "{domain:?} has several tagged endpoints, and a receive on one can take a message that reached another \
                 early; leave FI_TCP_MAX_SAVED unset, or set it to 0 if other code initialises libfabric first"
            );
        });
    }
}

/// See `LaneSetup::closes_after_failures`.
///
/// # Safety
/// As `after_enabling`.
pub(super) unsafe fn guard_links(fid: &Fid, info: &Info) -> bool {
    let is_needed = info.quirks().leaves_stale_links && info.endpoint_type() == EndpointType::Rdm;
    // SAFETY: the caller's contract, and only efa has that quirk.
    is_needed && unsafe { efa::stale_links::guard(fid) }
}

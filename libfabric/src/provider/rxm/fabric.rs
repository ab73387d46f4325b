//! Finding the fabric that rxm runs on, and watching what rxm opens there.
#![allow(unsafe_code)]

use super::{domain::CoreDomain, guard::Guard, wire::SHORTER_THAN_REQUESTS};
use crate::{
    error::Result,
    ffi::fid::{Fid, roots},
    provider::{
        inspect,
        table::{Table, Tables, call},
    },
    sync::contain,
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    ffi::{c_int, c_void},
    slice,
    sync::{Arc, Weak},
};

/// The core provider's fabric under one of rxm.
#[derive(Default)]
pub(super) struct CoreFabric {
    tables: Tables,
    pub(super) domains: Mutex<Vec<Arc<CoreDomain>>>,
    /// By the address of rxm's endpoint, which is the context of its queues.
    guards: Mutex<FxHashMap<u64, Weak<Guard>>>,
}

// SAFETY: its tables hold functions and its own address, and belong to no thread.
unsafe impl Send for CoreFabric {}
// SAFETY: all that changes is under a lock.
unsafe impl Sync for CoreFabric {}

/// Prepares a fabric of rxm for guarded endpoints.
///
/// # Safety
/// `fabric` is rxm's, has just opened, and has no domain yet.
pub(crate) unsafe fn watch(fabric: &Fid) -> Result<()> {
    // SAFETY: the caller's contract, and `roots` keeps other fabrics from closing.
    let Some(core) = roots().map(|_roots| unsafe { core_of(fabric.raw()) })? else {
        contain(|| {
            log::warn!("this version of rxm is unknown, so a connection that ends may crash it")
        });
        return Ok(());
    };
    contain(|| log::debug!("guarding rxm against connections that end"));
    let watched = Arc::new(CoreFabric::default());
    // SAFETY: the core fabric closes with rxm's, which keeps `watched` until then.
    unsafe {
        watched.tables.patch(&mut (*core).ops, &*watched, |calls| {
            calls.domain = Some(open_domain);
            calls.eq_open = Some(open_event_queue);
            calls.passive_ep = Some(open_listener);
            calls.trywait = Some(try_wait);
        });
    }
    fabric.keep(watched);
    Ok(())
}

/// rxm's fabric begins with libfabric's `util_fabric`, which ends in a list of domains. The core's
/// fabric is the next word. The list is still empty, and so is known by pointing to itself.
///
/// # Safety
/// As `watch`, and no fabric closes meanwhile.
unsafe fn core_of(fabric: *mut sys::fid_fabric) -> Option<*mut sys::fid_fabric> {
    const PUBLIC_WORDS: usize = size_of::<sys::fid_fabric>() / size_of::<usize>();
    let fabric = inspect::beneath_hooks(fabric);
    // SAFETY: the caller's contract. The word that is followed is one that libfabric has set to a
    // live object.
    unsafe {
        let as_fabric = |word: *mut c_void| {
            let fabric = word.cast::<sys::fid_fabric>();
            (!word.is_null() && (*fabric).fid.fclass == sys::FI_CLASS_FABRIC).then_some(fabric)
        };
        let words = fabric.cast::<*mut c_void>();
        let len = libc::malloc_usable_size(fabric.cast()) / size_of::<usize>();
        // The first list, right after the public part, is that of the fabrics.
        let is_empty_list =
            |&place: &usize| (0..2).all(|end| *words.add(place + end) == words.add(place).cast());
        let domains = (PUBLIC_WORDS + 2..len.saturating_sub(2)).find(is_empty_list)?;
        as_fabric(*words.add(domains + 2))
    }
}

impl CoreFabric {
    pub(super) fn guard(&self, endpoint: usize) -> Option<Arc<Guard>> {
        self.guards.lock().get(&(endpoint as u64))?.upgrade()
    }
}

type Calls = Table<sys::fi_ops_fabric, CoreFabric>;

/// # Safety
/// It is called on the object whose table it is in, as the function that it replaces would be.
unsafe extern "C" fn open_domain(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    domain: *mut *mut sys::fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = Calls::of((*fabric).ops);
        let code = call!(original, domain(fabric, info, domain, context));
        if code == 0 {
            watched
                .domains
                .lock()
                .push(CoreDomain::watch(*domain, watched));
        }
        code
    }
}

/// # Safety
/// It is called on the object whose table it is in, as the function that it replaces would be.
unsafe extern "C" fn open_event_queue(
    fabric: *mut sys::fid_fabric,
    attributes: *mut sys::fi_eq_attr,
    queue: *mut *mut sys::fid_eq,
    endpoint: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = Calls::of((*fabric).ops);
        let code = call!(original, eq_open(fabric, attributes, queue, endpoint));
        let mut guards = watched.guards.lock();
        guards.retain(|&address, guard| {
            address != endpoint.addr() as u64 && guard.strong_count() > 0
        });
        if let Some(guard) = Guard::opening().filter(|_| code == 0) {
            guard.watch_events(*queue);
            guards.insert(endpoint.addr() as u64, Arc::downgrade(&guard));
        }
        code
    }
}

/// # Safety
/// It is called on the object whose table it is in, as the function that it replaces would be.
unsafe extern "C" fn open_listener(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    listener: *mut *mut sys::fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original. It reads its
    // limits from `info` next.
    unsafe {
        if Guard::opening().is_some() {
            // A request that is injected has no context by which to fail it.
            let limit = &mut (*(*info).tx_attr).inject_size;
            *limit = SHORTER_THAN_REQUESTS.min(*limit);
        }
        call!(
            Calls::of((*fabric).ops).0,
            passive_ep(fabric, info, listener, context)
        )
    }
}

/// # Safety
/// It is called on the object whose table it is in, as the function that it replaces would be.
unsafe extern "C" fn try_wait(
    fabric: *mut sys::fid_fabric,
    queues: *mut *mut sys::fid,
    count: c_int,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, with so many open queues.
    unsafe {
        let (original, watched) = Calls::of((*fabric).ops);
        let code = call!(original, trywait(fabric, queues, count));
        let guard_of = |&queue: &*mut sys::fid| watched.guard((*queue).context.addr());
        let mut guards = slice::from_raw_parts(queues, count as usize)
            .iter()
            .filter_map(guard_of);
        if code == 0 && guards.any(|guard| guard.has_work()) {
            -sys::FI_EAGAIN
        } else {
            code
        }
    }
}

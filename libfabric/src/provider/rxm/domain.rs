//! Watching what rxm opens in the core provider's domain.
#![allow(unsafe_code)]

use super::{conn::Conn, fabric::CoreFabric, guard::Guard, placement};
use crate::provider::table::{Table, Tables, call};
use libfabric_sys as sys;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    ffi::{c_char, c_int, c_void},
    mem, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The core provider's domain under one of rxm.
pub(super) struct CoreDomain {
    fabric: *const CoreFabric,
    tables: Tables,
    /// rxm's registrations for long messages, by key. It forgets to close those of a message that
    /// fails.
    regions: Mutex<FxHashMap<u64, *mut sys::fid_mr>>,
    /// Whether the core asks the guard, and not rxm, where a message goes; see `placement`.
    places_messages: AtomicBool,
}

// SAFETY: libfabric's objects belong to no thread.
unsafe impl Send for CoreDomain {}
// SAFETY: all that changes is atomic or under a lock.
unsafe impl Sync for CoreDomain {}

impl CoreDomain {
    /// # Safety
    /// `domain` has just opened on `fabric`, which keeps the result until the domain closes.
    pub(super) unsafe fn watch(domain: *mut sys::fid_domain, fabric: &CoreFabric) -> Arc<Self> {
        // SAFETY: the caller's contract.
        unsafe {
            let places_messages = AtomicBool::new(placement::take_over(domain));
            let watched = Arc::new(Self {
                fabric,
                tables: Tables::default(),
                regions: Mutex::default(),
                places_messages,
            });
            watched
                .tables
                .patch(&mut (*domain).fid.ops, &*watched, |calls| {
                    calls.close = Some(close);
                    calls.ops_set = Some(set_operations);
                    calls.ops_open = Some(decline_operations);
                });
            watched
                .tables
                .patch(&mut (*domain).ops, &*watched, |calls| {
                    calls.srx_ctx = Some(open_shared_receive);
                    calls.cq_open = Some(open_queue);
                    calls.endpoint = Some(open_link);
                });
            watched.tables.patch(&mut (*domain).mr, &*watched, |calls| {
                calls.reg = Some(register);
                calls.regattr = Some(register_by_attributes);
            });
            watched
        }
    }

    pub(super) fn places_messages(&self) -> bool {
        self.places_messages.load(Relaxed)
    }

    /// Closes the registration of a long message that rxm will not finish, if rxm made one with
    /// this key.
    ///
    /// # Safety
    /// rxm will not use the registration again.
    pub(super) unsafe fn close_region(&self, key: u64) {
        let region = self.regions.lock().remove(&key);
        if let Some(region) = region {
            // SAFETY: a region is on record until it closes.
            unsafe { sys::fi_close(region.cast()) };
        }
    }

    fn guard(&self, endpoint: usize) -> Option<Arc<Guard>> {
        // SAFETY: a fabric outlives its domains.
        unsafe { &*self.fabric }.guard(endpoint)
    }

    /// # Safety
    /// `region` has just opened in this domain.
    unsafe fn record(&self, region: *mut sys::fid_mr, access: u64, key: u64) {
        const OWN_KEY: u64 = 1 << 31;
        if key & OWN_KEY != 0 && matches!(access, sys::FI_READ | sys::FI_REMOTE_READ) {
            // SAFETY: the caller's contract; a domain outlives its regions.
            unsafe {
                self.tables.patch(&mut (*region).fid.ops, self, |calls| {
                    calls.close = Some(close_region)
                });
                self.regions.lock().insert((*region).key, region);
            }
        }
    }
}

type ObjectCalls = Table<sys::fi_ops, CoreDomain>;
type DomainCalls = Table<sys::fi_ops_domain, CoreDomain>;
type RegionCalls = Table<sys::fi_ops_mr, CoreDomain>;

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn close(domain: *mut sys::fid) -> c_int {
    // SAFETY: rxm calls this through the patched table, once its endpoints have closed.
    unsafe {
        let (&original, watched) = ObjectCalls::of((*domain).ops);
        let forgotten = mem::take(&mut *watched.regions.lock());
        for region in forgotten.into_values() {
            sys::fi_close(region.cast());
        }
        let code = call!(original, close(domain));
        if code == 0 {
            let watched = ptr::from_ref(watched);
            (*(*watched).fabric)
                .domains
                .lock()
                .retain(|each| Arc::as_ptr(each) != watched);
        }
        code
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn set_operations(
    domain: *mut sys::fid,
    name: *const c_char,
    flags: u64,
    mut operations: *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = ObjectCalls::of((*domain).ops);
        if let Some(wrapped) =
            placement::wrap(name, operations).filter(|_| watched.places_messages())
        {
            watched.places_messages.store(false, Relaxed);
            operations = wrapped;
        }
        call!(original, ops_set(domain, name, flags, operations, context))
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn open_shared_receive(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_rx_attr,
    receiver: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = DomainCalls::of((*domain).ops);
        let code = call!(original, srx_ctx(domain, attributes, receiver, context));
        match Guard::opening() {
            _ if code != 0 => {}
            Some(guard) => guard.watch_shared_receive(*receiver, (*attributes).size, watched),
            None if watched.places_messages() => {
                watched
                    .tables
                    .patch(&mut (**receiver).msg, watched, |calls| {
                        calls.recv = Some(receive_unguarded)
                    });
            }
            None => {}
        }
        code
    }
}

/// For an endpoint that the user has opened through `as_raw`.
///
/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn receive_unguarded(
    receiver: *mut sys::fid_ep,
    packet: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    source: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, _) = Table::<_, CoreDomain>::of((*receiver).msg);
        call!(
            original,
            recv(
                receiver,
                packet,
                placement::header_only(len),
                descriptor,
                source,
                context
            )
        )
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn open_queue(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_cq_attr,
    queue: *mut *mut sys::fid_cq,
    endpoint: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it enables the endpoint that it gives
    // for a context.
    unsafe {
        let (original, watched) = DomainCalls::of((*domain).ops);
        let can_sleep = (*attributes).wait_obj != sys::FI_WAIT_NONE;
        let code = call!(original, cq_open(domain, attributes, queue, endpoint));
        if let Some(guard) = watched.guard(endpoint.addr()).filter(|_| code == 0) {
            guard.watch_completions(*queue, can_sleep, watched);
            guard.watch_endpoint(endpoint.cast());
        }
        code
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn open_link(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    link: *mut *mut sys::fid_ep,
    conn: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, with its record of the connection for a
    // context.
    unsafe {
        let (original, watched) = DomainCalls::of((*domain).ops);
        let code = call!(original, endpoint(domain, info, link, conn));
        let guard = Conn::endpoint(conn.cast()).and_then(|endpoint| watched.guard(endpoint));
        if let Some(guard) = guard.filter(|_| code == 0) {
            *link = guard.state().open_link(&guard, conn.cast(), *link);
        }
        code
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn register(
    domain: *mut sys::fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    region: *mut *mut sys::fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = RegionCalls::of((*domain.cast::<sys::fid_domain>()).mr);
        let code = call!(
            original,
            reg(
                domain, start, len, access, offset, key, flags, region, context
            )
        );
        if code == 0 {
            watched.record(*region, access, key);
        }
        code
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn register_by_attributes(
    domain: *mut sys::fid,
    attributes: *const sys::fi_mr_attr,
    flags: u64,
    region: *mut *mut sys::fid_mr,
) -> c_int {
    // SAFETY: rxm calls this through the patched table, as it would the original.
    unsafe {
        let (original, watched) = RegionCalls::of((*domain.cast::<sys::fid_domain>()).mr);
        let code = call!(original, regattr(domain, attributes, flags, region));
        if code == 0 {
            watched.record(*region, (*attributes).access, (*attributes).requested_key);
        }
        code
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn close_region(region: *mut sys::fid) -> c_int {
    // SAFETY: this is called through the patched table of an open region.
    unsafe {
        let (original, watched) = ObjectCalls::of((*region).ops);
        watched
            .regions
            .lock()
            .remove(&(*region.cast::<sys::fid_mr>()).key);
        call!(original, close(region))
    }
}

/// rxm asks only for verbs' flow control, which would take a proxy for an endpoint of its own.
/// Peers agree on that as they connect, and without it the device retries a send until there is a
/// receive.
extern "C" fn decline_operations(
    _: *mut sys::fid,
    _: *const c_char,
    _: u64,
    _: *mut *mut c_void,
    _: *mut c_void,
) -> c_int {
    -sys::FI_ENOSYS
}

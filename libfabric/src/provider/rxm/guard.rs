//! The guard of one endpoint, and the calls by which rxm reads the core provider's queues through
//! it.
#![allow(unsafe_code)]

use super::{
    domain::CoreDomain,
    state::{Completions, Events, SharedReceive, State},
};
use crate::{
    ffi::version::{Version, version},
    provider::table::{Table, Tables, call},
};
use libfabric_sys as sys;
use parking_lot::{Mutex, MutexGuard};
use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

thread_local! {
    /// The guard of the endpoint that this thread is opening.
    static OPENING: RefCell<Option<Arc<Guard>>> = const { RefCell::new(None) };
    /// Whether this thread is inside a send that is to complete on delivery. rxm does not pass that
    /// on.
    static WANTS_DELIVERY: Cell<bool> = const { Cell::new(false) };
}

/// Stands between one endpoint of rxm and the core provider. It must outlive the endpoint.
pub(crate) struct Guard {
    tables: Tables,
    state: Mutex<State>,
    /// The core's endpoints that have shut down. The core reports them from inside any call, so
    /// `state` may be locked.
    pub(super) shut_down: Mutex<Vec<*mut sys::fid>>,
    pub(super) has_shut_down: AtomicBool,
    delivers_by_default: bool,
}

// SAFETY: libfabric's objects, and rxm's buffers, belong to no thread.
unsafe impl Send for Guard {}
// SAFETY: all that changes is atomic or under a lock.
unsafe impl Sync for Guard {}

impl Guard {
    /// `transmit_flags` are the endpoint's default ones.
    pub(crate) fn new(transmit_flags: u64, has_device_memory: bool) -> Arc<Self> {
        Arc::new(Self {
            tables: Tables::default(),
            state: Mutex::new(State::new(!has_device_memory)),
            shut_down: Mutex::default(),
            has_shut_down: AtomicBool::new(false),
            delivers_by_default: transmit_flags & sys::FI_DELIVERY_COMPLETE != 0,
        })
    }

    /// Guards the endpoint that `open` opens, if its fabric is watched.
    ///
    /// # Safety
    /// `open` opens at most one endpoint, and the guard is kept until that has closed.
    pub(crate) unsafe fn attach<R>(guard: Option<&Arc<Self>>, open: impl FnOnce() -> R) -> R {
        _ = OPENING.try_with(|opening| opening.replace(guard.cloned()));
        let result = open();
        _ = OPENING.try_with(RefCell::take);
        result
    }

    /// Whether the endpoint is enabled, and guarded.
    pub(crate) fn is_attached(&self) -> bool {
        self.state().completions.is_some()
    }

    /// From 2.0, a late failure of `rxm_ep_ctrl` frees what closing frees again. So the endpoint is
    /// leaked.
    /// Test: `limits::too_little_address_space`.
    pub(crate) fn note_failure_to_enable(&self) {
        self.state().cannot_close = version() >= Version::new(2, 0);
    }

    pub(super) fn opening() -> Option<Arc<Self>> {
        OPENING
            .try_with(|opening| opening.borrow().clone())
            .ok()
            .flatten()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn wants_delivery(&self) -> bool {
        self.delivers_by_default || WANTS_DELIVERY.get()
    }

    /// Whether rxm must poll again before it sleeps.
    pub(super) fn has_work(&self) -> bool {
        self.has_shut_down.load(Relaxed) || self.state().has_work()
    }

    /// # Safety
    /// The object has just opened for the guarded endpoint.
    pub(super) unsafe fn watch_shared_receive(
        &self,
        receiver: *mut sys::fid_ep,
        size: usize,
        domain: &CoreDomain,
    ) {
        // SAFETY: the caller's contract.
        let calls = unsafe {
            self.tables.patch(&mut (*receiver).msg, self, |calls| {
                calls.recv = Some(receive)
            })
        };
        let mut state = self.state();
        state.domain = domain;
        state.shared_receive = Some(SharedReceive {
            receiver,
            calls,
            size,
            posted: 0,
        });
    }

    /// # Safety
    /// The object has just opened for the guarded endpoint.
    pub(super) unsafe fn watch_events(&self, queue: *mut sys::fid_eq) {
        // SAFETY: the caller's contract.
        let calls = unsafe {
            self.tables.patch(&mut (*queue).ops, self, |calls| {
                calls.read = Some(read_event);
                calls.readerr = Some(read_failed_event);
                calls.write = Some(write_event);
            })
        };
        self.state().events = Some(Events {
            queue,
            calls,
            failure: None,
        });
    }

    /// # Safety
    /// The object has just opened for the guarded endpoint.
    pub(super) unsafe fn watch_completions(
        &self,
        queue: *mut sys::fid_cq,
        can_sleep: bool,
        domain: &CoreDomain,
    ) {
        // SAFETY: the caller's contract.
        let calls = unsafe {
            self.tables.patch(&mut (*queue).ops, self, |calls| {
                calls.read = Some(read_completions);
                calls.readerr = Some(read_failed_completion);
            })
        };
        let mut state = self.state();
        state.domain = domain;
        state.completions = Some(Completions {
            queue,
            calls,
            can_sleep,
        });
    }

    /// # Safety
    /// The object has just opened for the guarded endpoint.
    pub(super) unsafe fn watch_endpoint(&self, endpoint: *mut sys::fid_ep) {
        // SAFETY: the caller's contract.
        unsafe {
            self.tables.patch(&mut (*endpoint).fid.ops, self, |calls| {
                calls.close = Some(close_endpoint)
            });
            self.tables.patch(&mut (*endpoint).msg, self, |calls| {
                calls.sendmsg = Some(send_message)
            });
            self.tables.patch(&mut (*endpoint).tagged, self, |calls| {
                calls.sendmsg = Some(send_tagged_message)
            });
        }
    }
}

/// # Safety
/// As `Table::of`.
unsafe fn patched<'a, T>(calls: *const T) -> (&'a T, &'a Guard) {
    // SAFETY: the caller's contract.
    unsafe { Table::of(calls) }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn close_endpoint(endpoint: *mut sys::fid) -> c_int {
    // SAFETY: this is called through the patched table, as the original would be.
    unsafe {
        let (original, guard) = patched((*endpoint).ops);
        // rxm handles completions while it closes its connections, and follows them to those that
        // it has freed.
        guard.state().is_closing = true;
        if guard.state().cannot_close {
            return -sys::FI_EBUSY;
        }
        call!(original, close(endpoint))
    }
}

fn with_flags(flags: u64, send: impl FnOnce() -> isize) -> isize {
    WANTS_DELIVERY.set(flags & sys::FI_DELIVERY_COMPLETE != 0);
    let code = send();
    WANTS_DELIVERY.set(false);
    code
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn send_message(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg,
    flags: u64,
) -> isize {
    // SAFETY: this is called through the patched table, as the original would be.
    with_flags(flags, || unsafe {
        call!(
            patched((*endpoint).msg).0,
            sendmsg(endpoint, message, flags)
        )
    })
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn send_tagged_message(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: this is called through the patched table, as the original would be.
    with_flags(flags, || unsafe {
        call!(
            patched((*endpoint).tagged).0,
            sendmsg(endpoint, message, flags)
        )
    })
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn receive(
    receiver: *mut sys::fid_ep,
    packet: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    _source: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: rxm calls this through the patched table, with one of its buffers.
    unsafe {
        patched((*receiver).msg).1.state().post_buffer(
            None,
            packet.cast(),
            len,
            descriptor,
            context,
        )
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn read_completions(
    queue: *mut sys::fid_cq,
    entries: *mut c_void,
    count: usize,
) -> isize {
    // SAFETY: with a count, rxm calls this through the patched table, under its lock, with room for
    // so many entries.
    unsafe {
        let (original, guard) = patched((*queue).ops);
        // The core calls itself for no entries before a sleep.
        if count == 0 {
            return call!(original, read(queue, entries, count));
        }
        guard.state().read_completions(guard, entries.cast(), count)
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn read_failed_completion(
    queue: *mut sys::fid_cq,
    entry: *mut sys::fi_cq_err_entry,
    _: u64,
) -> isize {
    // SAFETY: rxm calls this through the patched table, with room for an entry.
    unsafe {
        let Some(failure) = patched((*queue).ops).1.state().take_failure() else {
            return -sys::FI_EAGAIN as isize;
        };
        entry.write(failure);
    }
    1
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn read_event(
    queue: *mut sys::fid_eq,
    event: *mut u32,
    entry: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: with no flags, rxm calls this through the patched table, under its lock.
    unsafe {
        let (original, guard) = patched((*queue).ops);
        // The core calls itself with flags: to peek before a sleep, and to read an error.
        if flags != 0 {
            return call!(original, read(queue, event, entry, len, flags));
        }
        guard.state().read_event(guard, event, entry.cast(), len)
    }
}

/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn read_failed_event(
    queue: *mut sys::fid_eq,
    entry: *mut sys::fi_eq_err_entry,
    _: u64,
) -> isize {
    // SAFETY: rxm calls this through the patched table, with room for an entry.
    unsafe {
        let failure = patched((*queue).ops)
            .1
            .state()
            .events
            .as_mut()
            .and_then(|events| events.failure.take());
        let Some((failure, len)) = failure else {
            return -sys::FI_EAGAIN as isize;
        };
        entry.write(failure);
        len
    }
}

/// rxm reads events only every 10 ms. What it sent meanwhile on a connection that has shut down
/// would be lost.
///
/// # Safety
/// rxm calls it, on the object whose table it is in, as it would the function that it replaces.
unsafe extern "C" fn write_event(
    queue: *mut sys::fid_eq,
    event: u32,
    entry: *const c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: tcp calls this through the patched table, and each kind of entry begins with the
    // object that it is about.
    unsafe {
        let (original, guard) = patched((*queue).ops);
        if event == sys::FI_SHUTDOWN {
            let mut shut_down = guard.shut_down.lock();
            shut_down.push(*entry.cast::<*mut sys::fid>());
            guard.has_shut_down.store(true, Relaxed);
        }
        call!(original, write(queue, event, entry, len, flags))
    }
}

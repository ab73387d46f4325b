//! A completion queue that the test feeds, and sleeping on it.
#![allow(unsafe_code)]

use super::primitives::step;
use crate::{CompletionQueue, Op, progress::sleep::Sleep, sys};
use loom::sync::{Condvar, Mutex};
use std::{
    cell::RefCell, collections::VecDeque, ffi::c_void, os::fd::RawFd, sync::OnceLock,
    time::Duration,
};

thread_local!(static ENTRIES: RefCell<VecDeque<sys::fi_cq_data_entry>> = const { RefCell::new(VecDeque::new()) });

loom::lazy_static!(static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new()););

/// From now on, `queue` gives only what is fed.
pub(super) fn take_over(queue: &CompletionQueue) {
    static TABLES: OnceLock<(sys::fi_ops_cq, sys::fi_ops_fabric)> = OnceLock::new();
    ENTRIES.take();
    wake_sleepers();
    // SAFETY: both objects are open and used by no other thread yet, and nothing writes to their
    // tables.
    unsafe {
        let (queue, fabric) = (&mut *queue.as_raw(), &mut *queue.domain().fabric().as_raw());
        let (of_queue, of_fabric) = TABLES.get_or_init(|| {
            (
                sys::fi_ops_cq {
                    read: Some(read),
                    readfrom: Some(read_from),
                    ..*queue.ops
                },
                sys::fi_ops_fabric {
                    trywait: Some(try_wait),
                    ..*fabric.ops
                },
            )
        });
        queue.ops = std::ptr::from_ref(of_queue).cast_mut();
        fabric.ops = std::ptr::from_ref(of_fabric).cast_mut();
    }
}

/// What completes the receive `op` with a message of `len` bytes, when it is called.
pub(super) fn message_for<T>(op: &Op<T>, len: usize) -> impl FnOnce() + use<T> {
    let op_context = op.pending().expect("it is posted").1.as_context();
    move || {
        step();
        let entry = sys::fi_cq_data_entry {
            op_context,
            flags: sys::FI_RECV,
            len,
            ..Default::default()
        };
        ENTRIES.with_borrow_mut(|entries| entries.push_back(entry));
        wake_sleepers();
    }
}

pub(super) fn is_empty() -> bool {
    ENTRIES.with_borrow(VecDeque::is_empty)
}

/// # Safety
/// As the function of libfabric that it replaces.
unsafe extern "C" fn read(_: *mut sys::fid_cq, into: *mut c_void, _: usize) -> isize {
    let Some(entry) = ENTRIES.with_borrow_mut(VecDeque::pop_front) else {
        return -sys::FI_EAGAIN as isize;
    };
    // SAFETY: the caller has room for an entry.
    unsafe { into.cast::<sys::fi_cq_data_entry>().write(entry) };
    1
}

/// # Safety
/// As the function of libfabric that it replaces.
unsafe extern "C" fn read_from(
    queue: *mut sys::fid_cq,
    into: *mut c_void,
    room: usize,
    _: *mut u64,
) -> isize {
    // SAFETY: the caller's contract.
    unsafe { read(queue, into, room) }
}

/// # Safety
/// As the function of libfabric that it replaces.
unsafe extern "C" fn try_wait(_: *mut sys::fid_fabric, _: *mut *mut sys::fid, _: i32) -> i32 {
    if is_empty() { 0 } else { -sys::FI_EAGAIN }
}

pub(crate) fn wake_sleepers() {
    drop(KERNEL.0.lock());
    KERNEL.1.notify_all();
}

/// Blocks until the alarm has rung or the queue's descriptor is readable, and gives the time that
/// is left to sleep.
pub(crate) fn sleep(sleep: &Sleep, alarm: Option<RawFd>, _longest: Duration) -> Duration {
    if sleep.needs_timer {
        loom::thread::yield_now();
        return Duration::ZERO;
    }
    let mut alarm = libc::pollfd {
        fd: alarm.unwrap_or(-1),
        events: libc::POLLIN,
        revents: 0,
    };
    step();
    let mut kernel = KERNEL.0.lock();
    // SAFETY: there is one entry.
    while (is_empty() || sleep.descriptors.is_empty())
        && unsafe { libc::poll(&mut alarm, 1, 0) } <= 0
    {
        kernel = KERNEL.1.wait(kernel.expect("no thread has panicked"));
    }
    Duration::ZERO
}

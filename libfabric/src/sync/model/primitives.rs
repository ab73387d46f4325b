//! loom's primitives, in the shape of those that `sync::lock` uses.
#![allow(unsafe_code)]

use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicUsize, Ordering::*},
};
use std::cell::Cell;

loom::lazy_static!(static ref STEPS: AtomicUsize = AtomicUsize::new(0););

/// Has loom try every order of the callers, since what they share may be out of its sight. It
/// orders no memory.
pub(super) fn step() {
    STEPS.fetch_add(1, Relaxed);
}

pub(crate) struct RawMutex {
    held: Cell<Option<MutexGuard<'static, ()>>>,
    mutex: Mutex<()>,
}

// SAFETY: loom runs all the threads of a model on one.
unsafe impl Send for RawMutex {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawMutex {}

pub(crate) fn new_mutex() -> RawMutex {
    RawMutex {
        held: Cell::new(None),
        mutex: Mutex::new(()),
    }
}

impl RawMutex {
    fn mutex(&self) -> &'static Mutex<()> {
        step();
        // SAFETY: the guard is kept in `self`, which is in an `Arc`, and is dropped before the
        // mutex.
        unsafe { &*std::ptr::from_ref(&self.mutex) }
    }

    pub(crate) fn lock(&self) {
        self.held.set(self.mutex().lock().ok());
    }

    pub(crate) fn try_lock(&self) -> bool {
        self.mutex()
            .try_lock()
            .map(|guard| self.held.set(Some(guard)))
            .is_ok()
    }

    /// # Safety
    /// This thread holds the lock.
    pub(crate) unsafe fn unlock(&self) {
        step();
        drop(self.held.take().expect("only its holder frees a lock"));
    }
}

pub(crate) struct OnceLock<T> {
    is_set: AtomicBool,
    value: std::sync::OnceLock<T>,
}

impl<T> OnceLock<T> {
    pub(crate) fn new() -> Self {
        Self {
            is_set: AtomicBool::new(false),
            value: std::sync::OnceLock::new(),
        }
    }

    pub(crate) fn from(value: T) -> Self {
        Self {
            is_set: AtomicBool::new(true),
            value: value.into(),
        }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.is_set.load(Acquire).then(|| self.value.get())?
    }

    pub(crate) fn get_or_init(&self, init: impl FnOnce() -> T) {
        self.value.get_or_init(init);
        self.is_set.store(true, Release);
    }
}

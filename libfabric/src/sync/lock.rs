//! Locks that follow the threading model.
//!
//! A domain has one *control* lock and a lock for each *group* of objects that must be serialized
//! together. The data path holds one group lock and never waits for another. Only
//! `Locks::exclusive` holds several, control first.
#![allow(unsafe_code)]

use super::Threading;
#[cfg(loom)]
use crate::sync::model::primitives::{OnceLock, RawMutex, new_mutex};
use parking_lot::Mutex;
#[cfg(debug_assertions)]
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
};
#[cfg(not(loom))]
use {
    parking_lot::{RawMutex, lock_api::RawMutex as _},
    std::sync::OnceLock,
};

#[cfg(not(loom))]
fn new_mutex() -> RawMutex {
    RawMutex::INIT
}

/// How much one lock covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Width {
    Domain,
    /// The objects joined by a queue or a counter.
    Joined,
    /// One queue's bookkeeping.
    Queue,
}

pub(crate) struct Locks {
    width: Width,
    control: Arc<RawMutex>,
    groups: Mutex<Vec<Weak<RawMutex>>>,
}

/// The control lock, and perhaps every group's.
pub(crate) struct Held {
    control: Arc<RawMutex>,
    groups: Vec<Arc<RawMutex>>,
    same_thread: PhantomData<*const ()>,
}

/// Proof that no other thread is inside the domain.
pub(crate) struct Exclusive(#[expect(dead_code, reason = "held for its drop")] Held);

impl Locks {
    pub(crate) fn new(width: Width) -> Arc<Self> {
        Arc::new(Self {
            width,
            control: Arc::new(new_mutex()),
            groups: Mutex::default(),
        })
    }

    pub(crate) fn width(&self) -> Width {
        self.width
    }

    /// For control calls that the data path does not depend on, such as registration.
    pub(crate) fn control(&self) -> Held {
        self.control.lock();
        Held {
            control: self.control.clone(),
            groups: Vec::new(),
            same_thread: PhantomData,
        }
    }

    /// For control calls that change what the data path reads: providers' lists of bound objects,
    /// and address tables.
    pub(crate) fn exclusive(&self) -> Exclusive {
        let mut held = self.control();
        held.groups = self
            .groups
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        for group in &held.groups {
            group.lock();
        }
        Exclusive(held)
    }

    /// Holds several domains, in an order that every caller shares.
    pub(crate) fn exclusive_all(mut domains: Vec<Arc<Self>>) -> Vec<Exclusive> {
        domains.sort_by_key(Arc::as_ptr);
        domains.iter().map(|locks| locks.exclusive()).collect()
    }

    /// Fixes the groups of objects about to be bound to one endpoint. False if they are in
    /// different groups already.
    pub(crate) fn join(&self, members: &[&Group]) -> bool {
        let _held = self.control();
        if self.width == Width::Queue {
            for member in members {
                member.lock.get_or_init(|| self.new_group());
            }
            return true;
        }
        let mut fixed = members.iter().filter_map(|member| member.lock.get());
        let group = fixed.next().cloned().unwrap_or_else(|| self.new_group());
        if !fixed.all(|other| Arc::ptr_eq(other, &group)) {
            return false;
        }
        for member in members {
            member.lock.get_or_init(|| group.clone());
        }
        true
    }

    fn new_group(&self) -> Arc<RawMutex> {
        let group = Arc::new(new_mutex());
        let mut groups = self.groups.lock();
        groups.retain(|group| group.strong_count() > 0);
        groups.push(Arc::downgrade(&group));
        group
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        for lock in self.groups.iter().chain([&self.control]) {
            // SAFETY: this value took each of these locks, on this thread.
            unsafe { lock.unlock() };
        }
    }
}

/// An object's place in a group. Until its first bind, the control lock covers it.
pub(crate) struct Group {
    lock: OnceLock<Arc<RawMutex>>,
    control: Arc<RawMutex>,
}

impl Group {
    #[inline(always)]
    fn acquire(&self) -> &RawMutex {
        let Some(lock) = self.lock.get() else {
            return self.acquire_unbound();
        };
        lock.lock();
        lock
    }

    #[cold]
    fn acquire_unbound(&self) -> &RawMutex {
        self.control.lock();
        let Some(lock) = self.lock.get() else {
            return &self.control;
        };
        // SAFETY: taken just above.
        unsafe { self.control.unlock() };
        lock.lock();
        lock
    }
}

/// A value under its group's lock; under none in `Local` mode.
///
/// Holders of a [`Guard`] run no users' code and take no second guard, which is what keeps `Local`
/// from aliasing.
pub(crate) struct Guarded<T, M> {
    group: Group,
    value: UnsafeCell<T>,
    /// Checks that guards do not nest.
    #[cfg(debug_assertions)]
    is_held: AtomicBool,
    mode: PhantomData<M>,
}

pub(crate) struct Guard<'a, T, M: Threading> {
    guarded: &'a Guarded<T, M>,
    lock: Option<&'a RawMutex>,
    mode: PhantomData<*const M>,
}

impl<T, M: Threading> Guarded<T, M> {
    pub(crate) fn new(locks: &Locks, value: T) -> Self {
        let lock = if locks.width == Width::Domain {
            OnceLock::from(locks.control.clone())
        } else {
            OnceLock::new()
        };
        Self {
            group: Group {
                lock,
                control: locks.control.clone(),
            },
            value: UnsafeCell::new(value),
            #[cfg(debug_assertions)]
            is_held: AtomicBool::new(false),
            mode: PhantomData,
        }
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T, M> {
        self.guard(if M::SHARED {
            Some(self.group.acquire())
        } else {
            None
        })
    }

    /// `None` if the lock is taken, or the object is not bound yet.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T, M>> {
        let lock = if M::SHARED {
            Some(&**self.group.lock.get().filter(|lock| lock.try_lock())?)
        } else {
            None
        };
        Some(self.guard(lock))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, lock: Option<&'a RawMutex>) -> Guard<'a, T, M> {
        #[cfg(debug_assertions)]
        assert!(!self.is_held.swap(true, Relaxed), "a value has two guards");
        Guard {
            guarded: self,
            lock,
            mode: PhantomData,
        }
    }
}

impl<T, M: Threading> Deref for Guard<'_, T, M> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard: by the lock, or in `Local` mode because guards do not
        // nest.
        unsafe { &*self.guarded.value.get() }
    }
}

impl<T, M: Threading> DerefMut for Guard<'_, T, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.guarded.value.get() }
    }
}

impl<T, M: Threading> Drop for Guard<'_, T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(debug_assertions)]
        self.guarded.is_held.store(false, Relaxed);
        if M::SHARED {
            // SAFETY: in `Shared` mode a guard is made only with a lock that this thread took.
            unsafe { self.lock.unwrap_unchecked().unlock() };
        }
    }
}

/// A value that any one of the domain's locks may read, because writing it takes them all.
#[derive(Default)]
pub(crate) struct ReadMostly<T>(UnsafeCell<T>);

// SAFETY: `read` and `write` demand locks that exclude each other.
unsafe impl<T: Send + Sync> Sync for ReadMostly<T> {}

impl<T> ReadMostly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// The caller holds a lock or guard of the owning domain for as long as it uses the result.
    #[inline(always)]
    pub(crate) unsafe fn read(&self) -> &T {
        // SAFETY: a writer would hold the caller's lock too.
        unsafe { &*self.0.get() }
    }

    /// # Safety
    /// `exclusive` is of the owning domain.
    pub(crate) unsafe fn write<'a>(&'a self, _exclusive: &'a mut Exclusive) -> &'a mut T {
        // SAFETY: every reader needs one of the locks that `_exclusive` holds.
        unsafe { &mut *self.0.get() }
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "two guards")]
    fn local_guards_do_not_nest() {
        let guarded = Guarded::<_, crate::Local>::new(&Locks::new(Width::Domain), 0);
        let _first = guarded.lock();
        let _second = guarded.lock();
    }
}

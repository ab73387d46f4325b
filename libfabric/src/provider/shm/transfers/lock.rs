//! The spin lock in an endpoint's file, which does not say who holds it.
#![allow(unsafe_code)]

use crate::provider::shm::{place::Place, region::Region};
use std::sync::atomic::{
    AtomicI32,
    Ordering::{AcqRel, Acquire},
};

/// glibc on x86 counts down from 1, once for each thread that comes. Elsewhere the lock is 0, or
/// else a small number.
const FREE: i32 = cfg!(all(target_env = "gnu", target_arch = "x86_64")) as i32;
/// Means held to all of them, and only unlocking is sure to wipe it out.
const MARK: i32 = -(1 << 20);

#[derive(Clone, Copy)]
pub(super) struct Lock(Place);

pub(super) struct Guard(Lock);

impl Region {
    /// It covers the pools, and before 1.22 everything else too.
    pub(super) fn lock(self) -> Lock {
        static NEVER_HELD: AtomicI32 = AtomicI32::new(FREE);
        Lock(if self.layout.is_early_v10 {
            // SAFETY: it is a static, and is used as the one field that it is.
            unsafe { Place::new(NEVER_HELD.as_ptr().cast()) }
        } else {
            self.start.at(self.by_protocol([24, 56, 64]))
        })
    }
}

impl Lock {
    pub(super) fn try_lock(self) -> Option<Guard> {
        // SAFETY: the place is a `pthread_spinlock_t`.
        (unsafe { libc::pthread_spin_trylock(self.0.as_ptr().cast()) } == 0).then(|| Guard(self))
    }

    pub(super) fn is_held(self) -> bool {
        self.0.atomic_int(0).load(Acquire) != FREE
    }

    /// Whether it has been held without a break since the last call.
    pub(super) fn stands(self) -> bool {
        let word = self.0.atomic_int(0);
        let value = word.load(Acquire);
        if value != FREE && value > MARK {
            let _ = word.compare_exchange(value, MARK, AcqRel, Acquire);
        }
        value <= MARK
    }

    /// Takes over from a holder that has died.
    pub(super) fn inherit(self) -> Guard {
        Guard(self)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: the place is a `pthread_spinlock_t`, which no one else will unlock.
        unsafe { libc::pthread_spin_unlock(self.0.0.as_ptr().cast()) };
    }
}

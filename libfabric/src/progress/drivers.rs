//! The queues of a domain, as things to keep moving.
#![allow(unsafe_code)]

use super::{reactor::Reactor, sleep::Sleep};
use crate::{os::process::Process, sync::is_contained};
use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread::ThreadId,
    time::Duration,
};

/// Implemented by queues, in higher rows; the domain holds them weakly. A `try_` call waits for no
/// lock.
pub(crate) trait Progress {
    /// True if anything moved.
    fn try_progress(&self) -> bool;
    /// Says how to sleep until there may be more to do.
    fn try_arm(&self, sleep: &mut Sleep);
    /// Looks for peers that have gone.
    fn patrol(&self) {}
    /// Records every completion, and gives the numbers that unfinished operations have of the
    /// address vector whose table is at `table`.
    fn peers_in_use(&self, _table: usize) -> Vec<u64> {
        Vec::new()
    }

    /// Whether a parked future has left its waker here.
    fn is_awaited(&self) -> bool;
    /// Wakes every such future.
    fn wake_futures(&self);
}

/// How many threads are blocked on a queue, and so are polling it themselves.
#[derive(Default)]
pub(crate) struct Attendance(AtomicUsize);

pub(crate) struct Attending<'a>(&'a Attendance);

impl Attendance {
    pub(crate) fn attend(&self) -> Attending<'_> {
        self.0.fetch_add(1, Relaxed);
        Attending(self)
    }

    fn is_attended(&self) -> bool {
        self.0.load(Relaxed) > 0 && !is_contained()
    }
}

impl Drop for Attending<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

struct Driver {
    attendance: Arc<Attendance>,
    progress: Box<dyn Progress>,
}

pub(crate) struct Drivers {
    /// Copied on write, so that no lock is held while a queue is polled.
    list: Mutex<Arc<Vec<Arc<Driver>>>>,
    count: AtomicUsize,
    spins: AtomicBool,
    /// Peers have been given access to memory of this domain.
    is_target: AtomicBool,
    /// In milliseconds of the coarse clock.
    next_patrol: AtomicU64,
    pub(super) is_shared: bool,
    pub(super) process: Process,
    pub(super) reactor: Arc<Reactor>,
}

/// A weak handle that can go to any thread, but leads to a `Local` domain's queues only on their
/// own.
pub(super) struct Reach {
    drivers: Weak<Drivers>,
    home: Option<ThreadId>,
}

// SAFETY: a `Shared` domain's queues may be used from any thread, and `upgrade` checks the thread
// for a `Local` one's. Dropping a `Weak` touches only its atomic counts.
unsafe impl Send for Reach {}

impl Reach {
    pub(super) fn upgrade(&self) -> Option<Arc<Drivers>> {
        self.home
            .is_none_or(|home| home == std::thread::current().id())
            .then(|| self.drivers.upgrade())?
    }

    pub(super) fn is_gone(&self) -> bool {
        self.drivers.strong_count() == 0
    }
}

impl Drop for Drivers {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.reactor.rouse();
        }
    }
}

impl Drivers {
    #[expect(
        clippy::arc_with_non_send_sync,
        reason = "it crosses threads in the domain's handle, or in a `Reach`"
    )]
    pub(crate) fn new(process: Process, is_shared: bool) -> Arc<Self> {
        let (list, count, spins, is_target, next_patrol, reactor) = Default::default();
        Arc::new(Self {
            list,
            count,
            spins,
            is_target,
            next_patrol,
            is_shared,
            process,
            reactor,
        })
    }

    pub(super) fn reach(self: &Arc<Self>) -> Reach {
        Reach {
            drivers: Arc::downgrade(self),
            home: (!self.is_shared).then(|| std::thread::current().id()),
        }
    }

    pub(crate) fn spins(&self) -> bool {
        self.spins.load(Relaxed)
    }

    pub(crate) fn set_spins(&self, spins: bool) {
        self.spins.store(spins, Relaxed);
    }

    pub(super) fn is_target(&self) -> bool {
        self.is_target.load(Relaxed)
    }

    pub(crate) fn become_target(&self) {
        self.is_target.store(true, Relaxed);
    }

    #[expect(
        clippy::arc_with_non_send_sync,
        reason = "only the domain's handle crosses threads, in `Shared` mode"
    )]
    pub(crate) fn add(&self, attendance: &Arc<Attendance>, progress: impl Progress + 'static) {
        let driver = Arc::new(Driver {
            attendance: attendance.clone(),
            progress: Box::new(progress),
        });
        self.edit(|list| list.push(driver));
    }

    pub(crate) fn remove(&self, attendance: &Arc<Attendance>) {
        self.edit(|list| list.retain(|driver| !Arc::ptr_eq(&driver.attendance, attendance)));
    }

    fn edit(&self, change: impl FnOnce(&mut Vec<Arc<Driver>>)) {
        let mut list = self.list.lock();
        change(Arc::make_mut(&mut list));
        self.count.store(list.len(), Relaxed);
    }

    fn snapshot(&self) -> Arc<Vec<Arc<Driver>>> {
        self.list.lock().clone()
    }

    pub(crate) fn peers_in_use<T>(&self, table: &Arc<T>) -> Vec<u64> {
        self.snapshot()
            .iter()
            .flat_map(|driver| driver.progress.peers_in_use(Arc::as_ptr(table).addr()))
            .collect()
    }

    pub(crate) fn progress_all(&self) -> bool {
        let moved = self.snapshot().iter().fold(false, |moved, driver| {
            driver.progress.try_progress() | moved
        });
        if !moved {
            self.patrol_if_due();
        }
        moved
    }

    /// For a caller that has polled, and is still waiting.
    #[inline(never)]
    fn patrol_if_due(&self) {
        const INTERVAL_MS: u64 = 200;
        // A model check cannot depend on the clock.
        let Some(now) = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)
            .ok()
            .filter(|_| !cfg!(loom))
        else {
            return;
        };
        let now = Duration::from(now).as_millis() as u64;
        let due = self.next_patrol.load(Relaxed);
        if now >= due
            && self
                .next_patrol
                .compare_exchange(due, now + INTERVAL_MS, Relaxed, Relaxed)
                .is_ok()
        {
            for driver in self.snapshot().iter() {
                driver.progress.patrol();
            }
        }
    }

    #[inline]
    pub(crate) fn has_one(&self) -> bool {
        self.count.load(Relaxed) == 1
    }

    /// Polls the queues that nobody is polling; `own` is one that the caller polls.
    #[inline]
    pub(crate) fn progress_others(&self, own: Option<&Attendance>) -> bool {
        self.patrol_if_due();
        self.count.load(Relaxed) > usize::from(own.is_some()) && self.progress_unattended(own)
    }

    fn progress_unattended(&self, own: Option<&Attendance>) -> bool {
        let list = self.snapshot();
        let others = list
            .iter()
            .filter(|driver| !driver.is(own) && !driver.attendance.is_attended());
        others.fold(false, |moved, driver| {
            driver.progress.try_progress() | moved
        })
    }

    /// Arms `own`, and the queues that nobody is polling.
    pub(crate) fn arm(&self, own: Option<&Attendance>, sleep: &mut Sleep) {
        for driver in self.snapshot().iter() {
            if driver.is(own) || !driver.attendance.is_attended() {
                driver.progress.try_arm(sleep);
            }
        }
    }

    /// Includes the queues that a thread is polling, since it gives no notice when it stops.
    pub(super) fn arm_all(&self, sleep: &mut Sleep) {
        for driver in self.snapshot().iter() {
            driver.progress.try_arm(sleep);
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.snapshot()
            .iter()
            .any(|driver| driver.progress.is_awaited())
    }

    pub(super) fn wake_futures(&self) {
        for driver in self.snapshot().iter() {
            driver.progress.wake_futures();
        }
    }
}

impl Driver {
    fn is(&self, attendance: Option<&Attendance>) -> bool {
        attendance.is_some_and(|attendance| std::ptr::eq(attendance, &*self.attendance))
    }
}

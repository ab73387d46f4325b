//! A completion queue: its lock, and waiting on it.
#![allow(unsafe_code)]

use super::{Deferred, State, patrol, sweep};
use crate::{
    discovery::{Caps, Limit},
    domain::Domain,
    error::{Error, Result},
    ffi::fid::{Fid, Locking},
    os::process::Process,
    progress::{
        drivers::{Attendance, Progress},
        sleep::Sleep,
        wait::Wait,
    },
    provider::{shm::neighbours::Tether, sockets},
    sync::{
        Handle, Shareable, Threading, WeakHandle, contain,
        lock::{Group, Guard, Guarded},
    },
};
use libfabric_sys as sys;
use std::{
    mem::ManuallyDrop,
    os::fd::RawFd,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub(crate) struct Queue<M: Threading> {
    /// Leaked in a child of `fork`, where it may be half changed.
    state: ManuallyDrop<Guarded<State, M>>,
    pub(crate) process: Process,
    pub(crate) attendance: Arc<Attendance>,
    descriptor: Option<RawFd>,
    /// The queue's lock orders this: `arm` reads it under that, and the close that follows its
    /// setting takes that.
    is_descriptor_spoiled: AtomicBool,
    pub(crate) has_tags: bool,
    pub(crate) fid: Arc<Fid>,
    pub(crate) tether: Option<Arc<Tether>>,
    pub(crate) domain: Domain<M>,
}

// SAFETY: the state is guarded, and users' values in it are buffers and wakers.
unsafe impl<M: Threading> Shareable for Queue<M> {}

impl<M: Threading> Queue<M> {
    /// A `capacity` of 0 means enough for one endpoint.
    pub(crate) fn open(domain: &Domain<M>, capacity: usize) -> Result<Handle<Self, M>> {
        const MOST: usize = 1 << 24;
        domain.0.check()?;
        if capacity > MOST {
            return Err(Error::invalid(format!(
                "a queue holds at most {MOST} completions, not {capacity}"
            )));
        }
        let info = domain.info();
        let quirks = domain.0.quirks();
        let size = match capacity {
            0 if quirks.survives_full_queue => 0,
            0 => info
                .limit(Limit::TransmitQueueSize)
                .saturating_add(info.limit(Limit::ReceiveQueueSize))
                .min(1 << 16),
            _ => capacity,
        };
        let has_tags = info.caps().contains(Caps::TAGGED);
        let (format, entry_size) = match has_tags {
            true => (
                sys::FI_CQ_FORMAT_TAGGED,
                size_of::<sys::fi_cq_tagged_entry>(),
            ),
            false => (sys::FI_CQ_FORMAT_DATA, size_of::<sys::fi_cq_data_entry>()),
        };
        let open = |wait_obj| {
            let mut attributes = sys::fi_cq_attr {
                size,
                format,
                wait_obj,
                ..Default::default()
            };
            // SAFETY: the domain is open, and `fi_cq_open` stores a new queue when it succeeds.
            unsafe {
                let open =
                    |out| sys::fi_cq_open(domain.as_raw(), &mut attributes, out, ptr::null_mut());
                domain.0.fid.open("fi_cq_open", Locking::Exclusive, open)
            }
        };
        let may_sleep = !quirks.has_no_descriptor && !domain.0.spins();
        let (fid, descriptor) = match may_sleep.then(|| open(sys::FI_WAIT_FD).ok()).flatten() {
            Some(fid) => {
                let descriptor = descriptor_of(&fid)?;
                (Arc::new(fid), descriptor)
            }
            None => (Arc::new(open(sys::FI_WAIT_NONE)?), None),
        };
        if quirks.misreports_early_messages
            // SAFETY: the queue is new, and was given no context.
            && !unsafe { sockets::complete_early_reports(fid.raw(), entry_size) }
        {
            contain(|| {
                log::warn!(
                    "early messages will lose their immediate data: this build of sockets is unknown"
                )
            });
        }
        let queue = Handle::new(Self {
            state: ManuallyDrop::new(Guarded::new(
                fid.locks(),
                State::new(fid.clone(), entry_size),
            )),
            process: domain.0.process,
            attendance: Arc::default(),
            descriptor,
            is_descriptor_spoiled: AtomicBool::new(false),
            has_tags,
            fid,
            tether: domain.0.new_tether(),
            domain: domain.clone(),
        });
        domain.0.drivers.add(&queue.attendance, queue.downgrade());
        Ok(queue)
    }

    pub(crate) fn group(&self) -> &Group {
        self.state.group()
    }

    /// Runs `work` under the lock, then what it deferred. The process must be usable.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        self.finish(self.state.lock(), work)
    }

    /// For `work` that defers nothing.
    #[inline(always)]
    pub(crate) fn briefly<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        work(&mut self.state.lock())
    }

    #[inline(always)]
    fn finish<R>(&self, mut state: Guard<'_, State, M>, work: impl FnOnce(&mut State) -> R) -> R {
        let result = work(&mut state);
        if !state.waiters.deferred.is_empty() {
            self.run_deferred(state);
        }
        result
    }

    #[cold]
    #[inline(never)]
    fn run_deferred(&self, mut state: Guard<'_, State, M>) {
        if state.waiters.deferred.len() == 1 {
            let only = state.waiters.deferred.pop();
            drop(state);
            return only.into_iter().for_each(Deferred::run);
        }
        let mut all = std::mem::take(&mut state.waiters.deferred);
        drop(state);
        for each in all.drain(..) {
            Deferred::run(each);
        }
        // Hands the allocation back.
        if let Some(mut state) = self
            .state
            .try_lock()
            .filter(|state| state.waiters.deferred.capacity() == 0)
        {
            state.waiters.deferred = all;
        }
    }

    /// Polls this queue once and, if `look` still finds nothing, the rest of the domain.
    pub(crate) fn try_for<R>(
        &self,
        mut look: impl FnMut(&mut State) -> Option<R>,
    ) -> Result<Option<R>> {
        self.domain.0.check()?;
        let (moved, found) = self.with(|state| state.poll_for(&mut look));
        if found.is_none() && !moved {
            self.domain
                .0
                .drivers
                .progress_others(Some(&self.attendance));
        }
        Ok(found)
    }

    /// Keeps the domain moving until `look` finds something; `None` at the deadline.
    pub(crate) fn wait_for<R>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut State) -> Option<R>,
    ) -> Result<Option<R>> {
        self.domain.0.check()?;
        let _attending = M::SHARED.then(|| self.attendance.attend());
        let mut wait = Wait::new(timeout);
        loop {
            let (moved, found) = self.with(|state| {
                let (moved, found) = state.poll_for(&mut look);
                if let Some(alarm) = wait.waker().filter(|_| found.is_none()) {
                    state.waiters.add_sleeper(alarm.clone());
                }
                (moved, found)
            });
            if found.is_some()
                || !wait.idle(moved, [(&*self.domain.0.drivers, Some(&*self.attendance))])
            {
                return Ok(found);
            }
        }
    }
}

impl State {
    /// Polls, unless `look` finds something without. Also says whether anything moved.
    #[inline(always)]
    fn poll_for<R>(&mut self, look: &mut impl FnMut(&mut Self) -> Option<R>) -> (bool, Option<R>) {
        match look(self) {
            Some(found) => (false, Some(found)),
            None if self.poll() => (true, look(self)),
            None => (false, None),
        }
    }
}

pub(crate) fn descriptor_of(fid: &Fid) -> Result<Option<RawFd>> {
    let mut descriptor: RawFd = -1;
    let code = fid.exclusively(|_| {
        // SAFETY: the queue is open, and was opened with `FI_WAIT_FD`, for which this stores an
        // `int`.
        Ok(unsafe { sys::fi_control(fid.raw(), sys::FI_GETWAIT, (&raw mut descriptor).cast()) })
    })?;
    Ok((code == 0 && descriptor >= 0).then_some(descriptor))
}

impl<M: Threading> Progress for WeakHandle<Queue<M>, M> {
    fn try_progress(&self) -> bool {
        let Some(queue) = self.upgrade() else {
            return false;
        };
        queue
            .state
            .try_lock()
            .is_some_and(|state| queue.finish(state, State::poll_for_watchers))
    }

    fn try_arm(&self, sleep: &mut Sleep) {
        let Some(queue) = self.upgrade() else { return };
        let waker = sleep.waker.clone();
        let Some(state) = queue.state.try_lock() else {
            return sleep.needs_timer = true;
        };
        queue.finish(state, |state| {
            if let Some(waker) = waker {
                state.waiters.add_sleeper(waker);
            }
            queue.arm(state, sleep);
        });
    }

    fn patrol(&self) {
        self.upgrade().inspect(|queue| queue.with(patrol::run));
    }

    fn peers_in_use(&self, table: usize) -> Vec<u64> {
        self.upgrade().map_or_else(Vec::new, |queue| {
            queue.with(|state| patrol::peers_in_use(state, table))
        })
    }

    fn is_awaited(&self) -> bool {
        self.upgrade()
            .is_some_and(|queue| queue.briefly(|state| state.is_awaited()))
    }

    fn wake_futures(&self) {
        self.upgrade()
            .inspect(|queue| queue.with(State::wake_futures));
    }
}

impl<M: Threading> Queue<M> {
    /// Call it before closing an endpoint that is bound to this queue.
    pub(crate) fn prepare_for_close(&self) {
        self.is_descriptor_spoiled
            .store(self.domain.0.quirks().stays_in_wait_sets, Relaxed);
    }

    fn arm(&self, state: &mut State, sleep: &mut Sleep) {
        sleep.is_busy |= state.events.watchers.has_due();
        if state.lanes.iter().all(Option::is_none) {
            return;
        }
        // A connection that an early message blocks does not show on the descriptor.
        sleep.is_busy |=
            !state.sweeper.lanes.is_empty() && (sweep::run(state) || state.sweeper.has_served());
        sleep.is_busy |= state.backlog.holding().is_some();
        sleep.needs_timer |= state.backlog.line_count() > 0 || state.unsignalled > 0;
        let descriptor = self
            .descriptor
            .filter(|_| !self.is_descriptor_spoiled.load(Relaxed));
        let Some(descriptor) = descriptor else {
            return sleep.needs_timer = true;
        };
        let mut fids = [self.fid.raw::<sys::fid>()];
        // SAFETY: the queue is open and serialized, belongs to this fabric, and has a descriptor.
        match -unsafe { sys::fi_trywait(self.domain.fabric().as_raw(), fids.as_mut_ptr(), 1) } {
            0 => sleep.descriptors.push(descriptor),
            sys::FI_EAGAIN => sleep.is_busy = true,
            _ => sleep.needs_timer = true,
        }
    }
}

impl<M: Threading> Drop for Queue<M> {
    fn drop(&mut self) {
        if self.process.is_usable() {
            self.domain.0.drivers.remove(&self.attendance);
            // It can hold wakers, and this can be in the middle of a wait that must not unwind.
            // SAFETY: it is not used again.
            contain(|| unsafe { ManuallyDrop::drop(&mut self.state) });
        }
    }
}

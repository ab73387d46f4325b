//! Sleeping on descriptors, and waking a sleeper from another thread.

use crate::os::{descriptors, process::Process};
use nix::{
    poll::{PollFlags, ppoll},
    sys::eventfd::{EfdFlags, EventFd},
};
use smallvec::SmallVec;
use std::{
    cell::RefCell,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

/// A sleep on up to this many queues allocates nothing.
const FEW: usize = 15;

/// What the queues of a domain allow a sleeper to do.
#[derive(Default)]
pub(crate) struct Sleep {
    /// These become readable when there is work.
    pub(crate) descriptors: SmallVec<[RawFd; FEW]>,
    /// Some work gives no sign, so the sleep must be short.
    pub(crate) needs_timer: bool,
    /// There is work now.
    pub(crate) is_busy: bool,
    /// A task's, to be woken by news that another caller of the provider finds.
    pub(crate) waker: Option<Waker>,
}

/// Ends its thread's sleep.
pub(crate) struct Alarm {
    descriptor: EventFd,
    process: Process,
}

thread_local!(static ALARM: RefCell<Option<Arc<Alarm>>> = const { RefCell::new(None) });

impl Alarm {
    /// `None` if descriptors have run out; the sleeper then relies on its timer.
    pub(crate) fn of_this_thread() -> Option<Arc<Self>> {
        // The threads of a model share one thread's storage.
        if cfg!(loom) {
            return Self::new();
        }
        let cached = ALARM.try_with(|cached| {
            let mut cached = cached.borrow_mut();
            if !cached
                .as_ref()
                .is_some_and(|alarm| alarm.process.is_current())
            {
                // A child of `fork` may have closed the old descriptor and reused its number.
                std::mem::forget(std::mem::replace(&mut *cached, Self::new()));
            }
            cached.clone()
        });
        cached.unwrap_or_else(|_| Self::new())
    }

    pub(super) fn new() -> Option<Arc<Self>> {
        let process = Process::current().ok()?;
        let descriptor =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok()?;
        Some(Arc::new(Self {
            descriptor,
            process,
        }))
    }

    pub(crate) fn waker(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // It fails only if the count is full, which also wakes the sleeper.
        let _ = self.descriptor.write(1);
        #[cfg(loom)]
        crate::sync::model::wire::wake_sleepers();
    }
}

impl Sleep {
    /// Returns early on a signal.
    pub(crate) fn sleep(&self, alarm: Option<&Alarm>, longest: Duration) {
        let own = alarm.map(|alarm| alarm.descriptor.as_raw_fd());
        #[cfg(loom)]
        let longest = crate::sync::model::wire::sleep(self, own, longest);
        let all = own.iter().chain(&self.descriptors);
        let mut watched: SmallVec<[_; FEW + 1]> = all
            .map(|&each| descriptors::watch(each, PollFlags::POLLIN))
            .collect();
        // A descriptor that has closed meanwhile only ends it early.
        let _ = ppoll(&mut watched, Some(longest.into()), None);
        if let Some(alarm) = alarm.filter(|_| watched[0].any() == Some(true)) {
            let _ = alarm.descriptor.read();
        }
    }
}

//! Sleeping on descriptors, and waking a sleeper from another thread.
#![allow(unsafe_code)]

use crate::os::process::Process;
use smallvec::SmallVec;
use std::{
    cell::RefCell,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    ptr,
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
    descriptor: OwnedFd,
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
            if !cached.as_ref().is_some_and(|alarm| alarm.process.is_current()) {
                // A child of `fork` may have closed the old descriptor and reused its number.
                std::mem::forget(std::mem::replace(&mut *cached, Self::new()));
            }
            cached.clone()
        });
        cached.unwrap_or_else(|_| Self::new())
    }

    pub(super) fn new() -> Option<Arc<Self>> {
        let process = Process::current().ok()?;
        // SAFETY: no preconditions.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        (descriptor >= 0).then(|| Arc::new(Self { descriptor: unsafe { OwnedFd::from_raw_fd(descriptor) }, process }))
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
        // SAFETY: the descriptor is open.
        unsafe { libc::eventfd_write(self.descriptor.as_raw_fd(), 1) };
        #[cfg(loom)]
        crate::sync::model::wire::wake_sleepers();
    }
}

impl Sleep {
    /// A descriptor that is readable when any of these is. A reactor can own it, while a queue may close its own.
    #[cfg(feature = "async-io")]
    pub(super) fn as_one(&self) -> std::io::Result<OwnedFd> {
        let checked = |code| if code < 0 { Err(std::io::Error::last_os_error()) } else { Ok(code) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let set = unsafe { OwnedFd::from_raw_fd(checked(libc::epoll_create1(libc::EPOLL_CLOEXEC))?) };
        for &descriptor in &self.descriptors {
            let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
            // SAFETY: the set is open, and the event outlives the call. A descriptor closed meanwhile is an error.
            checked(unsafe { libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, descriptor, &mut event) })?;
        }
        Ok(set)
    }

    /// Returns early on a signal.
    pub(crate) fn sleep(&self, alarm: Option<&Alarm>, longest: Duration) {
        let alarm = alarm.map(|alarm| alarm.descriptor.as_raw_fd());
        #[cfg(loom)]
        let longest = crate::sync::model::wire::sleep(self, alarm, longest);
        let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // `poll` skips a negative descriptor.
        let mut watched: SmallVec<[_; FEW + 1]> =
            [alarm.unwrap_or(-1)].iter().chain(&self.descriptors).copied().map(watch).collect();
        let timeout = libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos() as _ };
        // SAFETY: the array and the timeout outlive the call. A descriptor closed meanwhile only ends it early.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, ptr::null()) };
        if watched[0].revents != 0 {
            // SAFETY: the alarm's descriptor is open, and the count has room.
            unsafe { libc::eventfd_read(watched[0].fd, &mut 0) };
        }
    }
}

//! How a task sleeps on descriptors and a timer without blocking its executor.
//!
//! It uses the reactor of `async-io` where there is one, and otherwise a thread that does nothing
//! but sleep. tokio's own reactor and timers panic in a runtime that was built without them, and it
//! has no way to ask.

use super::sleep::{Alarm, Sleep};
use crate::sync::contain;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

#[derive(Default)]
pub(super) struct AsyncSleep {
    watcher: Option<Arc<Watcher>>,
    #[cfg(feature = "async-io")]
    registered: Option<registered::Registered>,
}

impl AsyncSleep {
    /// Has `waker` woken when a descriptor is readable, or after `longest`. False if it should not
    /// wait for that.
    pub(super) fn begin(&mut self, sleep: Sleep, longest: Duration, waker: &Waker) -> bool {
        #[cfg(feature = "async-io")]
        if super::host::Host::current(true).is_none() {
            if let Ok(registered) = registered::Registered::new(&sleep, longest) {
                return self.registered.insert(registered).is_pending(waker);
            }
        }
        self.watcher = self.watcher.take().or_else(Watcher::start);
        self.watcher
            .as_ref()
            .inspect(|watcher| watcher.give(Order::Watch(sleep, longest, waker.clone())))
            .is_some()
    }

    pub(super) fn end(&mut self) {
        #[cfg(feature = "async-io")]
        drop(self.registered.take());
    }
}

impl Drop for AsyncSleep {
    fn drop(&mut self) {
        self.watcher
            .take()
            .inspect(|watcher| watcher.give(Order::Stop));
    }
}

/// A thread that sleeps in a task's stead. It never calls libfabric.
struct Watcher {
    post: Mutex<Post>,
    ordered: Condvar,
    alarm: Arc<Alarm>,
}

#[derive(Default)]
struct Post {
    order: Option<Order>,
    is_watching: bool,
}

/// Each replaces the one before.
enum Order {
    Watch(Sleep, Duration, Waker),
    Stop,
}

impl Watcher {
    /// `None` if threads or descriptors have run out.
    fn start() -> Option<Arc<Self>> {
        let watcher = Arc::new(Self {
            post: Mutex::default(),
            ordered: Condvar::new(),
            alarm: Alarm::new()?,
        });
        let theirs = watcher.clone();
        std::thread::Builder::new()
            .name("ofi-watcher".into())
            .spawn(move || theirs.run())
            .ok()
            .map(|_| watcher)
    }

    fn give(&self, order: Order) {
        let mut post = self.post.lock();
        let superseded = post.order.replace(order);
        if post.is_watching {
            self.alarm.wake_by_ref();
        }
        drop(post);
        self.ordered.notify_one();
        drop(superseded);
    }

    fn run(&self) {
        let mut post = self.post.lock();
        loop {
            self.ordered
                .wait_while(&mut post, |post| post.order.is_none());
            let Some(Order::Watch(sleep, longest, waker)) = post.order.take() else {
                return;
            };
            post.is_watching = true;
            MutexGuard::unlocked(&mut post, move || sleep.sleep(Some(&self.alarm), longest));
            post.is_watching = false;
            let is_current = post.order.is_none();
            MutexGuard::unlocked(&mut post, || {
                contain(|| {
                    if is_current {
                        waker.wake()
                    } else {
                        drop(waker)
                    }
                })
            });
        }
    }
}

#[cfg(feature = "async-io")]
mod registered {
    use super::Sleep;
    use async_io::{Async, Timer};
    use std::{
        io,
        os::fd::OwnedFd,
        pin::Pin,
        task::{Context, Waker},
        time::Duration,
    };

    pub(super) struct Registered {
        /// The reactor can own this, while a queue may close its own.
        descriptor: Option<Async<OwnedFd>>,
        timer: Timer,
    }

    impl Registered {
        pub(super) fn new(sleep: &Sleep, longest: Duration) -> io::Result<Self> {
            let descriptor = (!sleep.descriptors.is_empty()).then(|| {
                Async::new_nonblocking(crate::os::descriptors::any_of(&sleep.descriptors)?)
            });
            Ok(Self {
                descriptor: descriptor.transpose()?,
                timer: Timer::after(longest),
            })
        }

        pub(super) fn is_pending(&mut self, waker: &Waker) -> bool {
            let context = &mut Context::from_waker(waker);
            self.descriptor
                .iter()
                .all(|descriptor| descriptor.poll_readable(context).is_pending())
                && Pin::new(&mut self.timer).poll(context).is_pending()
        }
    }
}

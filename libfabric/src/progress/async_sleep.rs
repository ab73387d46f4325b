//! How a task sleeps on descriptors and a timer without blocking its executor.
//!
//! It uses the reactor of `async-io` where there is one, and otherwise a thread that does nothing but sleep. tokio's
//! own reactor and timers panic in a runtime that was built without them, and it has no way to ask.

use super::sleep::{Alarm, Sleep};
use crate::sync::contain;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

#[derive(Default)]
pub(super) struct Doze {
    lookout: Option<Arc<Lookout>>,
    #[cfg(feature = "async-io")]
    registered: Option<registered::Registered>,
}

impl Doze {
    /// Has `waker` woken when a descriptor is readable, or after `longest`. False if it should not wait for that.
    pub(super) fn begin(&mut self, sleep: Sleep, longest: Duration, waker: &Waker) -> bool {
        #[cfg(feature = "async-io")]
        if super::host::Host::current(true).is_none()
            && let Ok(registered) = registered::Registered::new(&sleep, longest)
        {
            return self.registered.insert(registered).is_pending(waker);
        }
        self.lookout = self.lookout.take().or_else(Lookout::start);
        self.lookout.as_ref().inspect(|lookout| lookout.give(Order::Watch(sleep, longest, waker.clone()))).is_some()
    }

    pub(super) fn end(&mut self) {
        #[cfg(feature = "async-io")]
        drop(self.registered.take());
    }
}

impl Drop for Doze {
    fn drop(&mut self) {
        self.lookout.take().inspect(|lookout| lookout.give(Order::Stop));
    }
}

/// A thread that sleeps in a task's stead. It never calls libfabric.
struct Lookout {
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

impl Lookout {
    /// `None` if threads or descriptors have run out.
    fn start() -> Option<Arc<Self>> {
        let lookout = Arc::new(Self { post: Mutex::default(), ordered: Condvar::new(), alarm: Alarm::new()? });
        let theirs = lookout.clone();
        std::thread::Builder::new().name("ofi-lookout".into()).spawn(move || theirs.run()).ok().map(|_| lookout)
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
            self.ordered.wait_while(&mut post, |post| post.order.is_none());
            let Some(Order::Watch(sleep, longest, waker)) = post.order.take() else { return };
            post.is_watching = true;
            MutexGuard::unlocked(&mut post, move || sleep.sleep(Some(&self.alarm), longest));
            post.is_watching = false;
            let is_current = post.order.is_none();
            MutexGuard::unlocked(&mut post, || contain(|| if is_current { waker.wake() } else { drop(waker) }));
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
        descriptor: Option<Async<OwnedFd>>,
        timer: Timer,
    }

    impl Registered {
        pub(super) fn new(sleep: &Sleep, longest: Duration) -> io::Result<Self> {
            let descriptor = (!sleep.descriptors.is_empty()).then(|| Async::new_nonblocking(sleep.as_one()?));
            Ok(Self { descriptor: descriptor.transpose()?, timer: Timer::after(longest) })
        }

        pub(super) fn is_pending(&mut self, waker: &Waker) -> bool {
            let context = &mut Context::from_waker(waker);
            self.descriptor.iter().all(|descriptor| descriptor.poll_readable(context).is_pending())
                && Pin::new(&mut self.timer).poll(context).is_pending()
        }
    }
}

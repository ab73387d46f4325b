//! The threads and tasks that wait for something from an event queue.

use crate::{
    domain::DomainInner,
    error::Result,
    os::process::Process,
    progress::wait::Wait,
    sync::{contain, unique_id},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

#[derive(Default)]
pub(crate) struct Watchers(Mutex<FxHashMap<u64, Waker>>);

impl Watchers {
    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(super) fn wake(&self) {
        let wakers = std::mem::take(&mut *self.0.lock());
        for waker in wakers.into_values() {
            contain(|| waker.wake());
        }
    }
}

/// One waiter's place among the watchers.
pub(super) struct Watch {
    watchers: Arc<Watchers>,
    process: Process,
    key: u64,
}

impl Watch {
    pub(super) fn new(domain: &DomainInner, watchers: &Arc<Watchers>) -> Self {
        Self {
            watchers: watchers.clone(),
            process: domain.process,
            key: unique_id(),
        }
    }

    /// True if it replaces no other.
    fn leave(&self, waker: &Waker) -> bool {
        let waker = waker.clone();
        let former = self.watchers.0.lock().insert(self.key, waker);
        former.is_none()
    }

    /// Keeps the domain moving until `look` finds something; `None` at the deadline.
    pub(super) fn block<R>(
        &self,
        domain: &DomainInner,
        timeout: Option<Duration>,
        mut look: impl FnMut() -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        domain.check()?;
        let mut wait = Wait::new(timeout);
        loop {
            if let Some(alarm) = wait.waker() {
                self.leave(alarm);
            }
            let found = look()?;
            if found.is_some() || !wait.idle(false, [(&*domain.drivers, None)]) {
                return Ok(found);
            }
        }
    }

    pub(super) fn poll<R>(
        &self,
        domain: &DomainInner,
        context: &Context<'_>,
        look: impl FnOnce() -> Result<Option<R>>,
    ) -> Poll<Result<R>> {
        domain.check()?;
        let is_fresh = self.leave(context.waker());
        if let Some(found) = try_once(domain, look)? {
            return Poll::Ready(Ok(found));
        }
        domain.drivers.park(context, is_fresh);
        Poll::Pending
    }
}

/// Looks once and, if there is nothing, polls the rest of the domain.
pub(super) fn try_once<R>(
    domain: &DomainInner,
    look: impl FnOnce() -> Result<Option<R>>,
) -> Result<Option<R>> {
    domain.check()?;
    let found = look()?;
    if found.is_none() {
        domain.drivers.progress_others(None);
    }
    Ok(found)
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.process.is_usable() {
            let _waker = self.watchers.0.lock().remove(&self.key);
        }
    }
}

//! The threads and tasks that wait on a queue, and the work that waits for its lock to be free.

use super::slot::Waiter;
use crate::sync::contain;

use std::{any::Any, task::Waker};

/// Work that may run users' code, or take a lock.
pub(crate) enum Deferred {
    Wake(Waker),
    Forget(Waker),
    Drop(Box<dyn Any>),
    Warn(String),
    Debug(String),
}

impl Deferred {
    pub(super) fn run(self) {
        contain(|| match self {
            Self::Wake(waker) => waker.wake(),
            Self::Forget(waker) => drop(waker),
            Self::Drop(value) => drop(value),
            Self::Warn(message) => log::warn!("{message}"),
            Self::Debug(message) => log::debug!("{message}"),
        });
    }
}

#[derive(Default)]
pub(crate) struct Waiters {
    pub(super) deferred: Vec<Deferred>,
    /// Woken by any news.
    sleepers: Vec<Waker>,
    /// Not a `Slab`, whose check for a vacant entry costs each completion 3 instructions.
    lists: Vec<List>,
    free_lists: Vec<u32>,
}

/// One task's wait for many operations, with those that are over.
#[derive(Default)]
struct List {
    ready: Vec<u32>,
    task: Option<Waker>,
}

impl Waiters {
    pub(crate) fn defer(&mut self, work: Deferred) {
        self.deferred.push(work);
    }

    /// Logs `message` at `debug` level, once the lock is free.
    pub(crate) fn debug(&mut self, message: impl FnOnce() -> String) {
        if log::max_level() >= log::Level::Debug {
            self.defer(Deferred::Debug(message()));
        }
    }

    /// Has `waker` woken by the next completion or event.
    pub(crate) fn add_sleeper(&mut self, waker: Waker) {
        if self
            .sleepers
            .iter()
            .any(|sleeper| sleeper.will_wake(&waker))
        {
            self.defer(Deferred::Forget(waker));
        } else {
            self.sleepers.push(waker);
        }
    }

    #[inline(always)]
    pub(crate) fn wake_sleepers(&mut self) {
        #[cold]
        fn wake(waiters: &mut Waiters) {
            waiters
                .deferred
                .extend(waiters.sleepers.drain(..).map(Deferred::Wake));
        }
        if !self.sleepers.is_empty() {
            wake(self);
        }
    }

    /// Gives a slot another waiter.
    pub(super) fn replace(&mut self, waiter: &mut Waiter, new: Waiter) {
        if let Waiter::Task(waker) = std::mem::replace(waiter, new) {
            self.defer(Deferred::Forget(waker));
        }
    }

    /// Tells a slot's waiter that its operation is over.
    #[inline(never)]
    pub(super) fn notify(&mut self, waiter: &mut Waiter) {
        match std::mem::take(waiter) {
            Waiter::Nobody => {}
            Waiter::List { list, entry } => self.announce(list, entry),
            Waiter::Task(waker) => self.defer(Deferred::Wake(waker)),
        }
    }

    pub(crate) fn open_list(&mut self) -> u32 {
        self.free_lists.pop().unwrap_or_else(|| {
            self.lists.push(List::default());
            self.lists.len() as u32 - 1
        })
    }

    /// Call it once no slot has the list for its waiter.
    pub(crate) fn close_list(&mut self, list: u32) {
        let closed = std::mem::take(&mut self.lists[list as usize]);
        self.deferred.extend(closed.task.map(Deferred::Forget));
        self.free_lists.push(list);
    }

    #[inline(always)]
    pub(super) fn announce(&mut self, list: u32, entry: u32) {
        let own = &mut self.lists[list as usize];
        own.ready.push(entry);
        if own.task.is_some() {
            self.wake_list(list);
        }
    }

    #[cold]
    pub(crate) fn wake_list(&mut self, list: u32) {
        self.deferred
            .extend(self.lists[list as usize].task.take().map(Deferred::Wake));
    }

    pub(super) fn wake_lists(&mut self) {
        self.deferred.extend(
            self.lists
                .iter_mut()
                .filter_map(|list| list.task.take())
                .map(Deferred::Wake),
        );
    }

    pub(super) fn is_any_list_awaited(&self) -> bool {
        self.lists.iter().any(|list| list.task.is_some())
    }

    /// Exchanges the list's entries for `empty`. False if there were none.
    #[inline]
    pub(crate) fn take_ready(&mut self, list: u32, empty: &mut Vec<u32>) -> bool {
        let ready = &mut self.lists[list as usize].ready;
        let has_any = !ready.is_empty();
        if has_any {
            std::mem::swap(ready, empty);
        }
        has_any
    }

    /// Has `waker` woken once the list has an entry, which may be now. True if this begins a wait.
    pub(crate) fn watch_list(&mut self, list: u32, waker: Waker) -> bool {
        let list = &mut self.lists[list as usize];
        let work = if list.ready.is_empty() {
            list.task.replace(waker).map(Deferred::Forget)
        } else {
            Some(Deferred::Wake(waker))
        };
        let is_fresh = work.is_none();
        self.deferred.extend(work);
        is_fresh
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        sync::{
            Arc,
            atomic::{AtomicBool, Ordering::Relaxed},
        },
        task::Wake,
    };

    #[derive(Default)]
    struct Task(AtomicBool);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    #[test]
    fn a_task_is_woken_just_when_its_list_has_entries_and_never_under_the_lock() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut waiters = Waiters::default();
            let lists = [(); 3].map(|()| waiters.open_list());
            let mut expected: [Vec<u32>; 3] = Default::default();
            let mut tasks: [Option<Arc<Task>>; 3] = Default::default();
            for entry in 0..300 {
                let which = random.usize(..3);
                let list = lists[which];
                match random.u8(..3) {
                    0 => {
                        waiters.notify(&mut Waiter::List { list, entry });
                        expected[which].push(entry);
                    }
                    1 => {
                        _ = waiters
                            .watch_list(list, tasks[which].insert(Arc::default()).clone().into())
                    }
                    _ => {
                        let mut ready = Vec::new();
                        waiters.take_ready(list, &mut ready);
                        assert_eq!(ready, std::mem::take(&mut expected[which]), "seed {seed}");
                    }
                }
                assert!(
                    tasks.iter().flatten().all(|task| !task.0.load(Relaxed)),
                    "seed {seed}"
                );
                for work in waiters.deferred.drain(..) {
                    work.run();
                }
                for (task, expected) in tasks.iter_mut().zip(&expected) {
                    let is_due = task.is_some() && !expected.is_empty();
                    assert_eq!(
                        task.take_if(|task| task.0.load(Relaxed)).is_some(),
                        is_due,
                        "seed {seed}"
                    );
                }
            }
        }
    }
}

//! The locks of a domain exclude what they promise to, and never deadlock. loom's cells report any
//! race.
#![allow(unsafe_code)]

use super::{check, spawn};
use crate::{
    Shared,
    sync::lock::{Guarded, Locks, Width},
};
use loom::cell::UnsafeCell;
use std::sync::Arc;

/// State of the provider's.
#[derive(Default)]
struct Cell(UnsafeCell<()>);

impl Cell {
    fn read(&self) {
        self.0.with(drop);
    }

    fn write(&self) {
        self.0.with_mut(drop);
    }
}

struct Objects {
    locks: Arc<Locks>,
    queue: Guarded<Cell, Shared>,
    counter: Guarded<Cell, Shared>,
    other: Cell,
}

// SAFETY: loom checks this.
unsafe impl Sync for Objects {}

impl Objects {
    fn new(width: Width) -> Arc<Self> {
        let locks = Locks::new(width);
        let [queue, counter] = [(); 2].map(|()| Guarded::new(&locks, Cell::default()));
        Arc::new(Self {
            locks,
            queue,
            counter,
            other: Cell::default(),
        })
    }

    fn bind(&self) {
        assert!(self.locks.join(&[self.queue.group(), self.counter.group()]));
    }

    fn race(self: Arc<Self>, others: [fn(&Self); 2], own: fn(&Self)) {
        let threads = others
            .map(|work| (work, self.clone()))
            .map(|(work, this)| spawn(move || work(&this)));
        own(&self);
        for thread in threads {
            thread.join().unwrap();
        }
    }
}

const WIDTHS: [Width; 3] = [Width::Domain, Width::Joined, Width::Queue];

#[test]
fn an_object_stays_guarded_while_it_is_first_bound() {
    for width in WIDTHS {
        check(move || {
            let try_to_poll = |objects: &Objects| {
                objects
                    .queue
                    .try_lock()
                    .into_iter()
                    .for_each(|state| state.write())
            };
            Objects::new(width).race(
                [|objects| objects.queue.lock().write(), try_to_poll],
                |objects| {
                    objects.bind();
                    objects.queue.lock().write();
                },
            );
        });
    }
}

#[test]
fn an_exclusive_call_keeps_out_every_group_even_a_new_one() {
    for width in WIDTHS {
        check(move || {
            let bind_and_post = |objects: &Objects| {
                objects.bind();
                let _state = objects.queue.lock();
                objects.other.read();
            };
            let count = |objects: &Objects| {
                let _state = objects.counter.lock();
                objects.other.read();
            };
            Objects::new(width).race([bind_and_post, count], |objects| {
                let _exclusive = objects.locks.exclusive();
                objects.other.write();
            });
        });
    }
}

#[test]
fn objects_that_an_endpoint_joins_exclude_each_other() {
    for width in [Width::Domain, Width::Joined] {
        check(move || {
            let poll = |objects: &Objects| {
                let _state = objects.queue.lock();
                objects.other.write();
            };
            let count = |objects: &Objects| {
                let _state = objects.counter.lock();
                objects.other.write();
            };
            let objects = Objects::new(width);
            objects.bind();
            objects.race([poll, count], Objects::bind);
        });
    }
}

//! `PerThread` opens on first use, and lets go when it should.

use crate::{child::*, exchange};
use libfabric::*;
use std::{
    rc::Rc,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};
use support::*;

struct OnDrop(Box<dyn Fn()>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0();
    }
}

type Log = Arc<Mutex<Vec<&'static str>>>;

fn logging(log: &Log, name: &'static str) -> PerThread<OnDrop> {
    let log = log.clone();
    PerThread::new(move || {
        let log = log.clone();
        Ok(OnDrop(Box::new(move || log.lock().unwrap().push(name))))
    })
}

#[test]
fn each_thread_of_a_pool_has_one_domain_and_closes_it() {
    with_layer(|layer| {
        let domains = PerThread::domain(&info("shm", Caps::MSG));
        let mut workers = Vec::new();
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(3)
            .spawn_handler(|worker| {
                workers.push(thread::spawn(|| worker.run()));
                Ok(())
            })
            .build()?;
        assert_eq!(layer.get("open.domain"), 0);
        for _ in 0..2 {
            pool.broadcast(|_| {
                let domain = domains.get().unwrap();
                let line = line!() - 1;
                assert_contains(format!("{domain:?}"), &format!("{}:{line}:", file!()));
                exchange(
                    &Pair::of(
                        Endpoint::open(&domain).unwrap(),
                        Endpoint::open(&domain).unwrap(),
                    )
                    .unwrap(),
                )
                .unwrap();
            });
        }
        assert_eq!(
            (layer.get("calls.fi_domain"), layer.get("open.domain")),
            (3, 3)
        );
        pool.broadcast(|_| clear_thread_locals());
        assert_eq!(layer.get("open"), 0);
        pool.broadcast(|_| drop(domains.get().unwrap()));
        assert_eq!(layer.get("open.domain"), 3);
        drop(pool);
        // The pool does not wait for them, and a child forked during a close may open nothing.
        for worker in workers {
            worker.join().unwrap();
        }
        assert_eq!(layer.get("open"), 0);

        let inherited = domains.get()?;
        in_child(|| {
            assert_fails(inherited.progress(), ErrorKind::Forked, "forked");
            Ok(domains.get()?.progress()?)
        });
        Ok(())
    });
}

#[test]
fn values_go_newest_first_and_with_their_holder() -> TestResult {
    let log = Log::default();
    let [first, second, third] = ["first", "second", "third"].map(|name| logging(&log, name));
    assert!(Rc::ptr_eq(&first.get()?, &first.get()?));
    second.get()?;
    let held = third.get()?;
    clear_thread_locals();
    assert_eq!(*log.lock().unwrap(), ["second", "first"]);
    drop(held);
    first.get()?;
    drop(first);
    second.get()?;
    thread::spawn(move || drop(second)).join().unwrap();
    third.get()?;
    assert_eq!(log.lock().unwrap()[2..], ["third", "first", "second"]);
    Ok(())
}

#[test]
fn a_failure_to_open_is_tried_again_and_holders_nest() -> TestResult {
    let domains = PerThread::domain(&info("tcp", Caps::MSG));
    let has_failed = AtomicBool::new(false);
    let queues = PerThread::new(move || {
        CompletionQueue::with_capacity(
            &*domains.get()?,
            if has_failed.swap(true, SeqCst) {
                8
            } else {
                usize::MAX
            },
        )
    });
    assert_fails(queues.get(), ErrorKind::InvalidInput, "at most");
    assert!(queues.get()?.try_event().is_none());
    Ok(())
}

#[test]
fn a_value_may_use_a_holder_or_panic_as_its_thread_ends() {
    let numbers = Arc::new(PerThread::new(|| Ok(7)));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let holder = Arc::new(PerThread::new(move || {
        let numbers = numbers.clone();
        let record = record.clone();
        Ok(OnDrop(Box::new(move || {
            record.lock().unwrap().push(
                numbers
                    .get()
                    .map(|number| *number)
                    .map_err(|error| error.kind()),
            );
            std::panic::resume_unwind(Box::new(()));
        })))
    }));
    let theirs = holder.clone();
    let use_twice = move || {
        theirs.get().unwrap();
        clear_thread_locals();
        theirs.get().unwrap();
    };
    thread::spawn(use_twice).join().unwrap();
    assert_eq!(*seen.lock().unwrap(), [Ok(7), Err(ErrorKind::Closed)]);
}

//! Seen from the provider's side, the locks are as wide as the threading model needs, and no wider.

use crate::{CAPS, child::until, exchange};
use libfabric::*;
use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};
use support::*;

const MODELS: [ThreadingModel; 5] = {
    use ThreadingModel::*;
    [Safe, Fid, Domain, Completion, Endpoint]
};

/// Repeats each job on a thread of its own while `main` runs.
fn alongside(
    jobs: &[&(dyn Fn() -> TestResult + Sync)],
    main: impl FnOnce() -> TestResult,
) -> TestResult {
    let is_over = AtomicBool::new(false);
    let start = Instant::now();
    thread::scope(|s| {
        for job in jobs {
            s.spawn(|| {
                while !is_over.load(SeqCst) && start.elapsed() < LONG {
                    job().unwrap();
                }
            });
        }
        let result = main();
        is_over.store(true, SeqCst);
        result
    })
}

/// Makes every kind of call at once, on one domain.
fn race(info: &Info) -> TestResult {
    const ROUNDS: u64 = 6;
    let domain = Domain::open(info)?;
    let counter = Counter::open(&domain)?;
    let transmits = CompletionQueue::open(&domain)?;
    let receives = CompletionQueue::open(&domain)?;
    let bound = || {
        let builder = Endpoint::builder(&domain).counter(&counter, Counted::RECV);
        builder
            .transmit_queue(&transmits)
            .receive_queue(&receives)
            .open()
    };
    let pair = Pair::of(Endpoint::open(&domain)?, bound()?)?;
    let region = MemoryRegion::new(
        &pair.a,
        &Memory::from_vec(pattern(64, 1)),
        Access::REMOTE_READ,
    )?;
    let memory = Memory::<u8>::zeroed(64)?;
    let read = || {
        let read = pair
            .b
            .read(pair.to_a, vec![0u8; 64], &region.remote())
            .post()?
            .wait_timeout(LONG)?;
        assert_eq!(read, pattern(64, 1));
        Ok(())
    };
    let sleep = || {
        assert_fails(
            receives.wait_event(Duration::from_millis(5)),
            ErrorKind::TimedOut,
            "no event",
        );
        Ok(())
    };
    let count = || Ok(counter.read().and_then(|_| counter.errors()).map(drop)?);
    let register = || Ok(MemoryRegion::new(&pair.b, &memory, Access::REMOTE_WRITE).map(drop)?);
    let unbound = || {
        Ok(Counter::open(&domain)?
            .add(1)
            .and_then(|()| CompletionQueue::open(&domain)?.try_immediates(0, 1))
            .map(drop)?)
    };
    alongside(&[&read, &sleep, &count, &register, &unbound], || {
        (0..ROUNDS).try_for_each(|round| {
            if round % 3 == 0 {
                pair.b.insert(&bound()?.address()?)?;
            }
            exchange(&pair)
        })
    })?;
    assert_eq!(counter.wait_reached(ROUNDS, LONG)?, ROUNDS);
    Ok(())
}

#[test]
fn no_two_threads_are_ever_inside_one_group() {
    with_layer(|layer| {
        layer.set("linger_us", 20);
        for model in MODELS {
            layer.set("threading", model as i64);
            each(CAPS, |info| {
                assert_eq!(info.threading(), model);
                race(info)
            });
            assert_eq!(
                (layer.get("violations"), layer.get("open")),
                (0, 0),
                "under {model}"
            );
        }
        assert!(layer.get("calls.fi_cq_read") + layer.get("calls.fi_cq_readfrom") > 0);
        for call in [
            "post",
            "fi_cntr_read",
            "fi_av_insert",
            "fi_mr_regattr",
            "fi_close",
        ] {
            assert!(layer.get(&format!("calls.{call}")) > 0, "{call}");
        }
        Ok(())
    });
}

#[test]
fn a_thread_that_goes_to_sleep_is_serialized_too() {
    with_layer(|layer| {
        for model in MODELS {
            layer.set("threading", model as i64).set("linger_us", 100);
            let domain = Domain::open(&info("tcp", Caps::MSG))?;
            let counter = Counter::open(&domain)?;
            let endpoint = Endpoint::builder(&domain)
                .counter(&counter, Counted::RECV)
                .open()?;
            let sleep = || {
                assert_fails(
                    endpoint.receive_queue().wait_event(SHORT),
                    ErrorKind::TimedOut,
                    "no event",
                );
                Ok(())
            };
            let enough = layer.get("calls.fi_trywait") + 10;
            alongside(&[&sleep, &sleep], || {
                until(|| counter.errors().is_ok() && layer.get("calls.fi_trywait") > enough);
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_provider_without_locks_of_its_own_loses_nothing() {
    for provider in tested() {
        let info = hints(&provider)
            .caps(CAPS)
            .threading(ThreadingModel::Domain)
            .first()
            .unwrap();
        race(&info).unwrap_or_else(|error| panic!("on {info}: {error}"));
    }
}

/// Calls that touch only this endpoint and its queue.
fn post_and_cancel<M: Threading>(endpoint: &Endpoint<M>) -> TestResult {
    drop(endpoint.recv(vec![0u8; 8]).post()?);
    Ok(())
}

#[test]
fn threads_with_their_own_queues_are_inside_together_where_the_model_allows() {
    with_layer(|layer| {
        // Not tcp, which from 2.0 gets one lock for a whole domain unless that is thread-safe.
        let provider = tested()
            .into_iter()
            .rfind(|provider| provider != "tcp")
            .ok_or("another provider is needed")?;
        for model in MODELS {
            layer.set("reset", 1).set("threading", model as i64);
            let Pair { a, b, .. } = Pair::open(&info(&provider, Caps::MSG))?;
            layer.set("linger_us", 200);
            alongside(&[&|| post_and_cancel(&a), &|| post_and_cancel(&b)], || {
                until(|| layer.get("calls.post") > 20);
                until(|| {
                    (layer.get("overlaps.in_domain") > 0) == (model != ThreadingModel::Domain)
                });
                Ok(())
            })?;
            assert_eq!(layer.get("violations"), 0);
        }

        layer
            .set("reset", 1)
            .set("threading", ThreadingModel::Domain as i64);
        let info = info(&tested()[0], Caps::MSG);
        let endpoints = PerThread::new(move || Endpoint::open(&Domain::open_as::<Local>(&info)?));
        let post = || post_and_cancel(&*endpoints.get()?);
        alongside(&[&post, &post], || {
            until(|| layer.get("calls.fi_enable") == 2);
            layer.set("linger_us", 200);
            let before = layer.get("overlaps");
            until(|| layer.get("overlaps") > before + 20);
            Ok(())
        })
    });
}

#[test]
fn a_local_domain_asks_the_provider_to_drop_its_locks() -> TestResult {
    let granted = |hints: Hints| -> Result<_> {
        let info = hints.threading(ThreadingModel::Safe).first()?;
        Ok([
            Domain::open(&info)?.info().threading(),
            Domain::open_as::<Local>(&info)?.info().threading(),
        ])
    };
    assert_eq!(
        granted(hints("shm"))?,
        [ThreadingModel::Safe, ThreadingModel::Domain]
    );
    assert_eq!(
        granted(hints("tcp"))?,
        [ThreadingModel::Safe, ThreadingModel::Domain]
    );
    // The provider's own thread needs them.
    assert_eq!(
        granted(hints("sockets").data_progress(ProgressModel::Auto))?,
        [ThreadingModel::Safe; 2]
    );
    Ok(())
}

//! Operations can be awaited anywhere.

use crate::executor::*;
use libfabric::*;
use smol::future::{poll_once, zip};
use std::{rc::Rc, thread};
use support::*;

/// The large message needs both sides to be polled, and the pause lets the driving task fall
/// asleep.
async fn exchange<M: Threading>(Pair { a, b, to_b, .. }: &Pair<M>) -> TestResult {
    for len in [8, 1 << 20] {
        let sending = async {
            pause(SHORT / 10).await;
            a.send(*to_b, pattern(len, 1)).await
        };
        let (received, sent) = in_time(zip(b.recv(vec![0u8; len]).into_future(), sending)).await;
        assert!(received?.message() == sent?);
    }
    Ok(())
}

#[test]
fn messages_arrive_on_every_executor_in_both_modes() {
    each(Caps::MSG, |info| {
        let shared = Pair::open(info)?;
        let local = Pair::open_as::<Local>(info)?;
        ALL.iter().try_for_each(|executor| {
            executor.run(&shared.domain, async |_| exchange(&shared).await)?;
            executor.run(&local.domain, async |_| exchange(&local).await)
        })
    });
}

#[test]
fn local_tasks_sleep_on_a_local_set() {
    each(Caps::MSG, |info| {
        for (runtime, needs_driving) in [(one_thread(), false), (two_threads(), true)] {
            let pair = Rc::new(Pair::open_as::<Local>(info)?);
            let polls = Polls::default();
            tokio::task::LocalSet::new().block_on(
                &runtime,
                in_time(async {
                    needs_driving.then(|| tokio::task::spawn_local(pair.domain.drive()));
                    let receiving =
                        tokio::task::spawn_local(polls.of(pair.b.recv(vec![0u8; 8]).post()?));
                    polls.settled(1).await;
                    pair.a.send(pair.to_b, b"local").await?;
                    assert_eq!(receiving.await??.message(), b"local");
                    TestResult::Ok(())
                }),
            )?;
        }
        Ok(())
    });
}

#[test]
fn shared_futures_move_between_threads() {
    each(Caps::MSG, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let queue = b.receive_queue();
        let mut set = OpSet::new();
        let mut incoming = b.recv(vec![0u8; 8]).post()?;
        set.insert((), b.recv(vec![0u8; 8]).post()?);
        assert!(smol::block_on(poll_once(&mut incoming)).is_none());
        // That this compiles shows that each future is `Send`.
        let all = async {
            assert!(
                poll_once(domain.drive()).await.is_none()
                    && poll_once(queue.event()).await.is_none()
            );
            queue.immediates(1, 0).await?;
            a.send(to_b, b"one").await?;
            a.send(to_b, b"two").await?;
            a.flushed().await?;
            Ok::<_, Error>((incoming.await?, set.next().await.expect("there is one").1?))
        };
        let (first, second) =
            thread::scope(|scope| scope.spawn(|| smol::block_on(in_time(all))).join().unwrap())?;
        assert_eq!(
            (first.message(), second.message()),
            (&b"one"[..], &b"two"[..])
        );
        Ok(())
    });
}

#[test]
fn a_runtime_that_stands_still_holds_up_no_other() {
    each(Caps::MSG, |info| {
        let pair = Pair::open(info)?;
        let resting = one_thread();
        resting.block_on(exchange(&pair))?;
        one_thread().block_on(exchange(&pair))?;
        smol::block_on(exchange(&pair))?;
        let never_run = one_thread();
        let _entered = never_run.enter();
        smol::block_on(exchange(&pair))
    });
}

#[test]
fn a_runtime_that_has_shut_down_is_not_relied_on() {
    each(Caps::MSG, |info| {
        let pair = Pair::open(info)?;
        let handle = two_threads().handle().clone();
        let _entered = handle.enter();
        smol::block_on(exchange(&pair))
    });
}

#[test]
fn a_local_domain_is_left_alone_while_another_thread_runs_its_runtime() {
    each(Caps::MSG, |info| {
        let pair = Pair::open_as::<Local>(info)?;
        let runtime = one_thread();
        runtime.block_on(exchange(&pair))?;
        let remote = Endpoint::open(&pair.domain)?;
        let incoming = pair.b.recv(vec![0u8; 8]).post()?;
        thread::scope(|scope| {
            scope.spawn(|| runtime.block_on(pause(SHORT)));
            remote
                .send(remote.insert(&pair.b.address()?)?, b"home")
                .wait()
                .map_err(Error::from)
        })?;
        assert_eq!(runtime.block_on(in_time(incoming))?.message(), b"home");
        runtime.block_on(exchange(&pair))
    });
}

#[test]
fn driving_ends_with_the_domain_and_unasked_driving_with_the_last_wait() {
    let pair = Pair::open(&info("tcp", Caps::MSG)).unwrap();
    let runtime = one_thread();
    runtime.block_on(exchange(&pair)).unwrap();
    assert_eq!(runtime.metrics().num_alive_tasks(), 1);
    runtime.block_on(in_time(async {
        while runtime.metrics().num_alive_tasks() > 0 {
            pause(SHORT).await;
        }
        exchange(&pair).await.unwrap();
        let driving = tokio::spawn(pair.domain.drive());
        exchange(&pair).await.unwrap();
        assert_eq!(
            runtime.metrics().num_alive_tasks(),
            1,
            "the user's task replaces the other"
        );
        drop(pair);
        driving.await.unwrap();
    }));
}

#[test]
fn a_refused_operation_gives_its_error_and_its_buffer() {
    on_pairs(
        &[Executor::Tokio],
        Caps::MSG,
        async |Pair { a, to_b, .. }, _| {
            let len = a.info().inject_size() + 1;
            let mut op = a.send(*to_b, vec![0u8; len]).inject().into_future();
            assert_eq!(
                (&mut op)
                    .await
                    .unwrap_err()
                    .into_buffer()
                    .map(|buffer| buffer.len()),
                Some(len)
            );
            assert_fails(op.await, ErrorKind::InvalidInput, "taken already");
            Ok(())
        },
    );
}

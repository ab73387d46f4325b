//! Only the tasks that have a result are woken, and each of those is.

use crate::executor::*;
use libfabric::*;
use smol::future::poll_once;
use std::time::{Duration, Instant};
use support::*;

#[test]
fn completions_wake_only_their_own_tasks() {
    const WAITING: usize = 1000;
    const SENT: usize = 50;
    on_pairs(
        &DRIVEN,
        Caps::TAGGED,
        async |Pair { a, b, to_b, .. }, spawner| {
            let polls = Polls::default();
            let mut tasks = Vec::new();
            for tag in 0..WAITING as u64 {
                tasks.push(spawner.spawn(polls.of(b.recv(vec![0u8; 8]).tag(tag).post()?)));
            }
            let before = polls.settled(WAITING).await;
            for (tag, task) in (0u64..).zip(tasks.drain(..SENT)) {
                a.send(*to_b, tag.to_ne_bytes().to_vec()).tag(tag).await?;
                assert_eq!(task.await?.message(), tag.to_ne_bytes());
            }
            assert_eq!(polls.settled(0).await - before, SENT);
            Ok(())
        },
    );
}

#[test]
fn immediates_wake_only_the_tasks_that_they_satisfy() {
    const WAITING: usize = 100;
    on_pairs(
        &DRIVEN,
        Caps::RMA,
        async |Pair { a, b, to_b, .. }, spawner| {
            let region = MemoryRegion::new(b, &Memory::<u8>::zeroed(1)?, Access::REMOTE_WRITE)?;
            let polls = Polls::default();
            let wait = |data| {
                let queue = b.receive_queue();
                spawner.spawn(polls.of(async move { queue.immediates(data, 3).await }))
            };
            let mut tasks: Vec<_> = (0..WAITING as u64).map(wait).collect();
            let before = polls.settled(WAITING).await;
            for data in [7, 8, 7, 8, 7] {
                a.write(*to_b, b"x", &region.remote()).data(data).await?;
            }
            tasks.remove(7).await?;
            assert_eq!(polls.settled(0).await - before, 1);
            Ok(())
        },
    );
}

#[test]
fn a_future_that_is_left_unpolled_holds_up_no_other() {
    on_pairs(
        &DRIVEN,
        Caps::TAGGED,
        async |Pair { a, b, to_b, .. }, spawner| {
            let mut neglected = b.recv(vec![0u8; 8]).tag(1).post()?;
            let polls = Polls::default();
            assert!(poll_once(&mut neglected).await.is_none());
            let other = spawner.spawn(polls.of(b.recv(vec![0u8; 8]).tag(2).post()?));
            polls.settled(1).await;
            assert!(poll_once(&mut neglected).await.is_none());
            drop(a.send(*to_b, b"other").tag(2).post()?);
            assert_eq!(other.await?.message(), b"other");
            Ok(())
        },
    );
}

#[test]
fn waiting_tasks_outlive_the_driving_one() {
    on_pairs(
        &[Executor::Undriven, Executor::Tokio],
        Caps::MSG,
        async |Pair {
                   domain, a, b, to_b, ..
               },
               spawner| {
            let polls = Polls::default();
            let queue = b.receive_queue();
            let op = spawner.spawn(polls.of(b.recv(vec![0u8; 8]).post()?));
            let mut set = OpSet::from_iter([((), b.recv(vec![0u8; 8]).post()?)]);
            let next = spawner.spawn(polls.of(async move { set.next().await }));
            let event_polls = Polls::default();
            let _event = spawner.spawn(event_polls.of(async move { queue.event().await }));
            let settling = async {
                polls.settled(2).await;
                event_polls.settled(1).await
            };
            let driving = async {
                domain.drive().await;
                unreachable!("the domain is open")
            };
            let before = smol::future::or(settling, driving).await;
            drop((a.send(*to_b, b"one").post()?, a.send(*to_b, b"two").post()?));
            assert_eq!(op.await?.message(), b"one");
            assert_eq!(next.await.expect("there is one").1?.message(), b"two");
            while event_polls.count() == before {
                pause(SHORT).await;
            }
            Ok(())
        },
    );
}

#[test]
fn a_blocking_wait_and_a_closing_endpoint_wake_tasks() {
    on_pairs(
        &ALL,
        Caps::TAGGED,
        async |Pair {
                   domain, a, b, to_b, ..
               },
               spawner| {
            let closing = Endpoint::open(domain)?;
            let polls = Polls::default();
            let reaped = spawner.spawn(polls.of(b.recv(vec![0u8; 8]).tag(1).post()?));
            let failed = spawner.spawn(polls.of(closing.recv(vec![0u8; 8]).tag(1).post()?));
            pause(SHORT / 10).await;
            drop((
                a.send(*to_b, b"task").tag(1).post()?,
                a.send(*to_b, b"thread").tag(2).post()?,
            ));
            b.recv(vec![0u8; 8]).tag(2).post()?.wait_timeout(LONG)?;
            assert_eq!(reaped.await?.message(), b"task");
            drop(closing);
            assert_eq!(failed.await.unwrap_err().kind(), ErrorKind::Closed);
            Ok(())
        },
    );
}

/// After `QUIET`, the timer behind the descriptor is some 30 ms away.
#[test]
fn the_descriptor_ends_a_sleep() {
    const QUIET: Duration = Duration::from_millis(70);
    on(&["tcp"], Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::of(
            Endpoint::open(&Domain::open(info)?)?,
            Endpoint::open(&Domain::open(info)?)?,
        )?;
        for executor in [Executor::Tokio, Executor::Smol] {
            executor.run(b.domain(), async |_| {
                for _ in 0..30 {
                    let a = a.clone();
                    let sender = std::thread::spawn(move || {
                        std::thread::sleep(QUIET);
                        let sent = Instant::now();
                        a.send(to_b, b"wake").wait().map(|_| sent).unwrap()
                    });
                    in_time(b.recv(vec![0u8; 8])).await?;
                    if Instant::now() - sender.join().unwrap() < Duration::from_millis(10) {
                        return Ok(());
                    }
                }
                Err("no message was noticed before the timer".into())
            })?;
        }
        Ok(())
    });
}

#[test]
fn tasks_that_await_connections_sleep_and_outlive_the_driving_one() -> TestResult {
    let domain = Domain::open(&Hints::msg().provider("tcp").loopback().first()?)?;
    let test = async |spawner: &Spawner| {
        let listener = Listener::open(&domain)?;
        let polls = Polls::default();
        let address = listener.address()?;
        let serving = spawner.spawn(polls.of(async move {
            let connection = listener
                .request()
                .await?
                .accept(listener.domain(), b"")
                .await?;
            connection.closed().await
        }));
        let while_driven = async |least| {
            let driving = async {
                domain.drive().await;
                unreachable!("the domain is open")
            };
            smol::future::or(polls.settled(least), driving).await
        };
        let before = while_driven(1).await;
        let client = Connection::connect(&domain, &address, b"").await?;
        while_driven(before + 1).await;
        client.shutdown()?;
        Ok(serving.await?)
    };
    ALL.iter().try_for_each(|executor| {
        executor.run(&domain, async |spawner| in_time(test(spawner)).await)
    })
}

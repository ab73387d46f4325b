//! Sets, events, counters and flushes can be awaited.

use crate::executor::*;
use libfabric::*;
use smol::stream::StreamExt;
use support::*;

#[test]
fn a_set_is_a_stream_across_queues() {
    on_pairs(
        &ALL,
        Caps::TAGGED,
        async |Pair {
                   a, b, to_a, to_b, ..
               },
               spawner| {
            let mut set = OpSet::new();
            let sides = [(a, b, *to_b), (b, a, *to_a)];
            for (tag, (_, receiver, _)) in (0..20).zip(sides.iter().cycle()) {
                set.insert(tag, receiver.recv(vec![0u64]).tag(tag).post()?);
            }
            let collecting = spawner.spawn(
                set.map(|(key, result)| (key, result.unwrap().message()[0]))
                    .collect::<Vec<_>>(),
            );
            pause(SHORT / 10).await;
            for (tag, (sender, _, peer)) in (0..20).zip(sides.iter().cycle()) {
                sender.send(*peer, vec![tag * 2]).tag(tag).await?;
            }
            let mut results = collecting.await;
            results.sort();
            assert_eq!(results, Vec::from_iter((0..20).map(|tag| (tag, tag * 2))));
            Ok(())
        },
    );
}

#[test]
fn each_event_goes_to_one_of_the_tasks_that_wait() {
    on_pairs(&ALL, Caps::RMA, async |Pair { a, b, to_b, .. }, spawner| {
        let region = MemoryRegion::new(b, &Memory::<u8>::zeroed(1)?, Access::REMOTE_WRITE)?;
        let tasks = [(); 3]
            .map(|()| b.receive_queue())
            .map(|queue| spawner.spawn(async move { queue.event().await }));
        for data in 0..3 {
            pause(SHORT / 10).await;
            drop(a.write(*to_b, b"x", &region.remote()).data(data).post()?);
        }
        let mut seen = [false; 3];
        for task in tasks {
            let Event::RemoteWrite { data, .. } = task.await? else {
                panic!("only writes were made")
            };
            seen[data as usize] = true;
        }
        assert_eq!(seen, [true; 3]);
        Ok(())
    });
}

#[test]
fn a_counter_is_awaited_until_its_threshold_or_an_error() {
    on_pairs(&ALL, Caps::MSG, async |Pair { domain, a, .. }, spawner| {
        let counter = Counter::open(domain)?;
        let b = Endpoint::builder(domain)
            .counter(&counter, Counted::RECV)
            .open()?;
        let [reached, never] = [2, 9].map(|threshold| {
            let counter = counter.clone();
            spawner.spawn(async move { counter.reached(threshold).await })
        });
        let to_b = a.insert(&b.address()?)?;
        let _posted = [b.recv(vec![0u8; 8]).post()?, b.recv(vec![0u8; 8]).post()?];
        for _ in 0..2 {
            pause(SHORT / 10).await;
            drop(a.send(to_b, b"count").post()?);
        }
        assert_eq!(reached.await?, 2);
        counter.add_errors(1)?;
        assert_fails(never.await, ErrorKind::Other, "2 of 9 done");
        Ok(())
    });
}

#[test]
fn a_flush_ends_once_every_transmit_has() {
    on_pairs(&ALL, Caps::MSG, async |Pair { a, b, to_b, .. }, _| {
        const LEN: usize = 1 << 20;
        let bytes: std::sync::Arc<[u8]> = pattern(LEN, 6).into();
        let incoming = b.recv(vec![0u8; LEN]).post()?;
        let send = a.send(*to_b, bytes.clone()).post()?;
        a.flushed().await?;
        assert!(
            smol::future::poll_once(send)
                .await
                .is_some_and(|sent| sent.is_ok())
        );
        assert!(incoming.await?.message() == &*bytes);
        Ok(())
    });
}

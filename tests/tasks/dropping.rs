//! A future can be dropped at any point.

use crate::executor::*;
use libfabric::*;
use smol::future::{poll_once, yield_now};
use std::sync::Arc;
use support::*;

#[test]
fn an_operation_dropped_after_any_number_of_polls_frees_its_buffer_and_spoils_nothing() {
    on_pairs(
        &[Executor::TokioThreads, Executor::Undriven],
        Caps::TAGGED,
        async |Pair { a, b, to_b, .. }, _| {
            for (tag, (len, polls)) in (0..).zip(
                [8, 256 << 10]
                    .into_iter()
                    .flat_map(|len| (0..5).map(move |n| (len, n))),
            ) {
                let bytes: Arc<[u8]> = pattern(len, 4).into();
                let mut send = a.send(*to_b, bytes.clone()).tag(tag).post()?;
                let mut unmatched = b.recv(vec![0u8; len]).tag(tag + 100).post()?;
                for _ in 0..polls {
                    assert!(poll_once(&mut unmatched).await.is_none());
                    if poll_once(&mut send).await.is_some() {
                        break;
                    }
                    yield_now().await;
                }
                drop((send, unmatched));
                assert!(
                    b.recv(vec![0u8; len]).tag(tag).await?.message() == &*bytes,
                    "a dropped send goes on"
                );
                a.flushed().await?;
                while Arc::strong_count(&bytes) > 1 {
                    yield_now().await;
                }
            }
            Ok(())
        },
    );
}

#[test]
fn a_receive_dropped_during_its_transfer_spoils_nothing() {
    on_pairs(
        &[Executor::TokioThreads, Executor::Undriven],
        Caps::TAGGED,
        async |Pair { a, b, to_b, .. }, _| {
            const LEN: usize = 1 << 20;
            for polls in 0..6 {
                let mut incoming = b.recv(vec![0u8; LEN]).tag(polls).post()?;
                let send = a.send(*to_b, pattern(LEN, 5)).tag(polls).post()?;
                for _ in 0..polls {
                    if poll_once(&mut incoming).await.is_some() {
                        break;
                    }
                    yield_now().await;
                }
                drop(incoming);
                // It takes the message if the cancellation won, and would reuse the memory if that
                // were freed too soon.
                let spare = b.recv(vec![7u8; LEN]).tag(polls).post()?;
                send.await?;
                a.send(*to_b, b"after").tag(99).await?;
                assert_eq!(b.recv(vec![0u8; 8]).tag(99).await?.message(), b"after");
                spare.cancel();
                match spare.await {
                    Ok(received) => assert!(received.message() == pattern(LEN, 5)),
                    Err(failed) => assert!(failed.into_buffer() == Some(vec![7; LEN])),
                }
            }
            Ok(())
        },
    );
}

#[test]
fn select_on_a_borrowed_operation_loses_no_message() {
    const MESSAGES: u32 = 30;
    on_pairs(&ALL, Caps::MSG, async |Pair { a, b, to_b, .. }, _| {
        let mut sent = 0;
        let mut received = 0;
        let mut interruptions = 0;
        let mut incoming = b.recv(vec![0u32]).post()?;
        while received < MESSAGES {
            tokio::select! {
                message = &mut incoming => {
                    assert_eq!(message?.message(), [received]);
                    (incoming, received) = (b.recv(vec![0u32]).post()?, received + 1);
                }
                () = pause(SHORT / 300) => {
                    interruptions += 1;
                    if interruptions % 3 == 0 && sent < MESSAGES {
                        drop(a.send(*to_b, vec![sent]).post()?);
                        sent += 1;
                    }
                }
            }
        }
        Ok(())
    });
}

#[test]
fn dropped_waits_for_a_set_and_for_immediates_take_nothing() {
    on_pairs(
        &[Executor::Tokio, Executor::Undriven],
        Caps::MSG | Caps::RMA,
        async |Pair { a, b, to_b, .. }, _| {
            let region = MemoryRegion::new(b, &Memory::<u8>::zeroed(1)?, Access::REMOTE_WRITE)?;
            let queue = b.receive_queue();
            a.write(*to_b, b"x", &region.remote())
                .data(5)
                .delivered()
                .await?;
            assert!(poll_once(queue.immediates(5, 2)).await.is_none());
            a.write(*to_b, b"x", &region.remote()).data(5).await?;
            queue.immediates(5, 2).await?;

            let mut set = OpSet::from_iter([(1, b.recv(vec![0u8; 8]).post()?)]);
            assert!(poll_once(set.next()).await.is_none());
            a.send(*to_b, b"kept").await?;
            assert_eq!(
                set.next().await.expect("there is one").1?.message(),
                b"kept"
            );
            Ok(())
        },
    );
}

//! The data that announces a write.

use crate::*;

#[test]
fn immediates_are_events_at_the_target_alone() {
    each_pair(
        Caps::RMA,
        |Pair {
             domain, a, b, to_b, ..
         }| {
            let widest = u64::MAX >> (64 - 8 * a.info().limit(Limit::ImmediateDataSize));
            for (len, data) in [(1, 0), (100, widest), (1 << 20, 5)] {
                let region = exposed(b, vec![0_u8; len])?;
                let write = a
                    .write(*to_b, pattern(len, 1), &region.remote())
                    .data(data)
                    .post()?;
                let event = b.receive_queue().wait_event(LONG)?;
                assert!(
                    matches!(event, Event::RemoteWrite { data: found, .. } if found == data),
                    "{event:?}"
                );
                assert!(region.memory().to_vec(..)? == write.wait_timeout(LONG)?);

                a.write(*to_b, &[1], &region.remote())
                    .data(data)
                    .inject()
                    .wait()?;
                poll_until(domain, || {
                    Ok(matches!(
                        b.receive_queue().try_event(),
                        Some(Event::RemoteWrite { .. })
                    ))
                })?;
            }
            assert!(
                a.receive_queue().try_event().is_none() && b.receive_queue().try_event().is_none()
            );
            Ok(())
        },
    );
}

#[test]
fn waiting_for_one_immediate_loses_no_other() {
    each_pair(Caps::RMA, |Pair { a, b, to_b, .. }| {
        let region = exposed(b, vec![0_u8])?;
        let queue = b.receive_queue();
        for data in [1, 2, 1, 3, 1] {
            a.write(*to_b, &[0], &region.remote())
                .data(data)
                .delivered()
                .wait()?;
        }
        queue.wait_immediates(3, 1, LONG)?;
        assert_fails(
            queue.wait_immediates(1, 4, SHORT),
            ErrorKind::TimedOut,
            "only 3 of 4",
        );
        assert!(!queue.try_immediates(1, 4)? && queue.try_immediates(1, 2)?);
        let left: Vec<_> = std::iter::from_fn(|| queue.try_event()).collect();
        assert!(matches!(
            left[..],
            [
                Event::RemoteWrite { data: 2, .. },
                Event::RemoteWrite { data: 1, .. }
            ]
        ));
        Ok(())
    });
}

/// On shm, an immediate's context is what an earlier command left in the ring: a small count, once
/// that has wrapped.
#[test]
fn an_immediate_never_completes_an_operation() {
    const RING: usize = 1024;
    on(&["shm"], Caps::RMA | Caps::TAGGED, |info| {
        let Pair { a, b, to_b, .. } = &Pair::open(info)?;
        let region = exposed(b, vec![0_u8])?;
        let incoming = b.recv(vec![0_u8; 8]).tag(1).post()?;
        for _ in 0..3 {
            for _ in 0..RING / 2 {
                a.write(*to_b, &[1], &region.remote()).data(7).wait()?;
                b.domain().progress()?;
            }
            assert!(!incoming.is_done(), "the provider still has the buffer");
            b.receive_queue().wait_immediates(7, RING / 2, LONG)?;
            // A write takes two places, and this takes one.
            a.send(*to_b, b"shift").tag(2).wait()?;
        }
        Ok(())
    });
}

#[test]
fn narrow_immediates_that_use_up_receives_look_the_same() {
    with_layer(|layer| {
        layer
            .set("demand.cq_data_size", 4)
            .set("demand.rx_cq_data", 1);
        on(&["tcp", "sockets"], Caps::RMA | Caps::MSG, |info| {
            let Pair { a, b, to_b, .. } = &Pair::open(info)?;
            assert!(a.info().mode().contains(Mode::RX_CQ_DATA));
            let region = exposed(b, vec![0_u8])?;
            let write = |data| a.write(*to_b, &[1], &region.remote()).data(data).wait();
            let before = layer.get("calls.post");
            assert_fails(
                write(1 << 32),
                ErrorKind::InvalidInput,
                "wider than the 32 bits",
            );
            assert_eq!(layer.get("calls.post"), before);

            let incoming = b.recv(vec![0_u8; 8]).post()?;
            write(u32::MAX.into())?;
            b.receive_queue()
                .wait_immediates(u32::MAX.into(), 1, LONG)?;
            assert!(!incoming.is_done(), "the immediate ended a receive");
            a.send(*to_b, b"message").wait()?;
            assert_eq!(incoming.wait_timeout(LONG)?.message(), b"message");
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn a_later_write_does_not_overtake_the_last_page_where_writes_keep_their_order() {
    for provider in ["tcp", "shm", "sockets"] {
        let info = hints(provider)
            .caps(Caps::RMA)
            .order(Order::WAW)
            .first()
            .unwrap();
        let overtake = || -> TestResult {
            let Pair { a, b, to_b, .. } = Pair::open(&info)?;
            let region = exposed(&b, vec![0_u8; 8])?;
            let queue = b.receive_queue();
            let pages = a
                .write_pages(to_b, vec![1, 1], &region.remote(), 1, [(0, 0), (1, 4)])
                .data(1)
                .post()?;
            let later = a
                .write(to_b, vec![2], &region.remote().slice(4..)?)
                .data(2)
                .post()?;
            for wanted in [1, 2] {
                assert!(
                    matches!(queue.wait_event(LONG)?, Event::RemoteWrite { data, .. } if data == wanted)
                );
            }
            pages.wait_timeout(LONG).and(later.wait_timeout(LONG))?;
            assert_eq!(region.memory().to_vec(..)?, [1, 0, 0, 0, 2, 0, 0, 0]);
            Ok(())
        };
        overtake().unwrap_or_else(|error| panic!("on {info}: {error}"));
    }
}

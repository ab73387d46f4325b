//! One `Op`: waiting, deadlines, cancelling, dropping and forgetting.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use std::{
    io,
    time::{Duration, Instant},
};
use support::*;

in_both_modes! {
    #[caps(Caps::MSG | Caps::TAGGED)]
    fn a_receive_that_ends_early_takes_no_message<M>(info: &Info) -> TestResult {
        let (Pair { a, b, to_b, .. }, drops) = (Pair::open_as::<M>(info)?, Drops::default());
        for tag in [None, Some(1)] {
            let receive = || tag.into_iter().fold(b.recv(drops.watch(vec![0; 8])), RecvBuilder::tag).post();
            let (start, timeout) = (Instant::now(), SHORT / 10);
            returned(receive()?.wait_timeout(timeout), TimedOut, "within 3ms");
            assert!(start.elapsed() >= timeout);
            returned(receive()?.wait_timeout(Duration::ZERO), TimedOut, "");
            let cancelled = receive()?;
            cancelled.cancel();
            cancelled.cancel();
            returned(cancelled.wait_timeout(LONG), Cancelled, "recv: Operation canceled");
            drop(receive()?);
            let live = receive()?;
            tag.into_iter().fold(a.send(to_b, b"five!"), SendBuilder::tag).wait()?;
            assert_eq!(live.wait_timeout(Duration::MAX)?.byte_len(), 5);
        }
        assert_eq!(drops.count(), 10);
        assert!(b.receive_queue().try_event().is_none());
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_dropped_send_goes_on_and_then_frees_its_buffer<M>(info: &Info) -> TestResult {
        let (Pair { a, b, to_b, .. }, drops) = (Pair::open_as::<M>(info)?, Drops::default());
        drop(a.send(to_b, drops.watch(pattern(1 << 20, 1))).post()?);
        let incoming = b.recv(vec![0u8; 1 << 20]).post()?;
        a.flush(LONG)?;
        assert_eq!(drops.count(), 1);
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(1 << 20, 1));
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_buffer_that_is_dropped_late_may_use_the_endpoint_or_panic<M>(info: &Info) -> TestResult {
        let Pair { domain, a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let (drops, sender) = (Drops::default(), a.clone());
        let reenter = move || {
            sender.address().unwrap();
            sender.send(to_b, b"from drop").wait().unwrap();
        };
        // Held back by `more`, so that each is the library's to drop.
        let incoming: Vec<_> = (0..4).map(|_| b.recv(vec![0u8; 16]).post().unwrap()).collect();
        for buffer in [Hooked::new(vec![1], || unwind()), Hooked::new(vec![2], reenter), drops.watch(vec![3])] {
            drop(a.send(to_b, buffer).more().post()?);
        }
        let mut messages: Vec<_> = incoming.into_iter().map(|op| op.wait_timeout(LONG).unwrap().message().to_vec()).collect();
        messages.sort();
        assert_eq!(messages, [&[1][..], &[2], &[3], b"from drop"]);
        poll_until(&domain, || drops.count() == 1);
        assert_delivers(&a, to_b, &b);
        Ok(())
    }
}

#[test]
fn looking_at_an_operation_leaves_it_posted() {
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let incoming = b.recv(vec![0u8; 8]).post()?;
        assert!(!incoming.is_done() && !incoming.done_within(SHORT / 10));
        a.send(to_b, b"kept").wait()?;
        assert!(incoming.done_within(LONG) && incoming.is_done());
        incoming.cancel();
        assert_eq!(incoming.wait_timeout(Duration::ZERO)?.message(), b"kept");
        Ok(())
    });
}

#[test]
fn a_cancel_that_races_with_a_message_loses_nothing() {
    everywhere(Caps::TAGGED, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        for (round, len) in (0..12).zip([8, 70_000, 300_000].into_iter().cycle()) {
            let incoming = b.recv(vec![0u8; len]).tag(1).post()?;
            let sent = a.send(to_b, pattern(len, round)).tag(1).post()?;
            for _ in 0..round / 3 {
                _ = incoming.is_done();
            }
            incoming.cancel();
            let received = match incoming.wait_timeout(LONG) {
                Ok(received) => received,
                failed => b
                    .recv(returned(failed, Cancelled, ""))
                    .tag(1)
                    .post()?
                    .wait_timeout(LONG)?,
            };
            assert!(received.message() == pattern(len, round), "round {round}");
            sent.wait_timeout(LONG)?;
        }
        Ok(())
    });
}

#[test]
fn a_send_under_way_keeps_its_buffer_past_a_cancel_and_a_deadline() {
    on(&["tcp", "shm"], Caps::MSG, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = apart(info)?;
        let drops = Drops::default();
        let sent = a
            .send(to_b, drops.watch(pattern(LARGE, 1)))
            .delivered()
            .post()?;
        sent.cancel();
        let failed = sent.wait_timeout(SHORT).err().expect("nothing receives it");
        assert_eq!(
            (failed.kind(), failed.into_buffer().is_none(), drops.count()),
            (TimedOut, true, 0)
        );
        assert_fails(a.flush(SHORT), TimedOut, "1 transmits did not complete");
        let incoming = b.recv(vec![0u8; LARGE]).post()?;
        poll_until(&domain, || incoming.is_done() && drops.count() == 1);
        assert!(incoming.wait()?.message() == pattern(LARGE, 1));
        Ok(())
    });
}

#[test]
fn a_receive_that_the_provider_cannot_cancel_gives_its_buffer_back() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&udp()?)?;
    let failed = b
        .recv(vec![0u8; 8])
        .post()?
        .wait_timeout(SHORT)
        .unwrap_err();
    assert_eq!(
        (failed.kind(), failed.into_buffer()),
        (TimedOut, Some(vec![0; 8]))
    );
    assert_delivers(&a, to_b, &b);
    Ok(())
}

#[test]
fn a_forgotten_operation_leaks_its_buffer() {
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let drops = Drops::default();
        // Reachable, so that a leak checker stays quiet.
        static FORGOTTEN: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
        let op = Box::leak(Box::new(b.recv(drops.watch(vec![0; 8])).post()?));
        FORGOTTEN.lock()?.push(std::ptr::from_mut(op).addr());
        a.send(to_b, b"unseen").wait()?;
        assert_delivers(&a, to_b, &b);
        drop((a, b));
        assert_eq!(drops.count(), 0);
        Ok(())
    });
}

#[test]
fn the_failure_of_an_operation_that_nobody_awaits_is_an_event() {
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let short = b.recv(vec![0u8; 2]).post()?;
        let _sent = a.send(to_b, b"too long").post()?;
        assert!(short.done_within(LONG));
        drop(short);
        let Event::Error(error) = b.receive_queue().wait_event(LONG)? else {
            panic!("no error came")
        };
        assert_eq!(
            (error.call(), error.code()),
            (Some("fi_recv"), Some(sys::FI_ETRUNC))
        );
        assert_contains(&error, "after its `Op` was dropped");
        let converted = io::Error::from(error);
        assert_eq!(converted.kind(), io::ErrorKind::InvalidData);
        assert_eq!(converted.downcast::<Error>()?.kind(), Truncated);
        assert!(b.receive_queue().try_event().is_none());
        Ok(())
    });
}

#[test]
fn a_signal_ends_a_wait_for_an_event() {
    each(Caps::MSG, |info| {
        let queue = Endpoint::open(&Domain::open(info)?)?.receive_queue();
        let waiting = std::thread::spawn({
            let queue = queue.clone();
            move || queue.wait_event(LONG)
        });
        std::thread::sleep(SHORT);
        queue.signal(7)?;
        assert!(matches!(
            waiting.join().expect("no panic")?,
            Event::Signal(7)
        ));
        Ok(())
    });
}

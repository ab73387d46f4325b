//! What a provider has no room for, and peers that do not answer.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use std::sync::Mutex;
use support::*;

#[test]
fn a_long_stall_is_logged_once_with_its_peer() -> TestResult {
    struct Warnings(Mutex<Vec<String>>);
    impl log::Log for Warnings {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).expect("no other test sets one");
    log::set_max_level(log::LevelFilter::Warn);

    let info = info("shm", Caps::MSG);
    let endpoint = Endpoint::open(&Domain::open(&info)?)?;
    let nobody = Nobody::on(&info)?;
    let stalled = endpoint
        .send(endpoint.insert(&nobody.address)?, b"x")
        .post()?;
    let expected = format!("for {}, which may be dead", nobody.address);
    let count = || {
        WARNINGS
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|warning| warning.contains(&expected))
            .count()
    };
    poll_until(endpoint.domain(), || {
        stalled.done_within(SHORT) || count() > 0
    });
    assert!(!stalled.done_within(SHORT));
    assert_eq!(count(), 1);
    Ok(())
}

#[test]
fn more_than_the_provider_holds_arrives_in_order() {
    const COUNT: u32 = 4900;
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open_as::<Local>(info)?;
        let incoming: Vec<_> = (0..COUNT)
            .map(|_| b.recv(vec![0_u32]).post().unwrap())
            .collect();
        for number in 0..COUNT {
            let send = a.send(to_b, vec![number]);
            drop(if number % 3 == 0 { send.inject() } else { send }.post()?);
        }
        for (number, op) in (0..).zip(incoming) {
            assert_eq!(op.wait_timeout(LONG)?.message(), [number]);
        }
        a.flush(LONG)?;
        assert!(a.transmit_queue().try_event().is_none());
        Ok(())
    });
}

#[test]
fn a_peer_that_is_not_there_holds_up_nobody() {
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let nobody = Nobody::on(info)?;
        let stalled = a
            .send(a.insert(&nobody.address)?, vec![1u8])
            .delivered()
            .post();
        assert_delivers(&a, to_b, &b);
        let failed = stalled.and_then(|op| op.wait_timeout(SHORT)).unwrap_err();
        assert!(
            matches!(failed.kind(), TimedOut | Unreachable),
            "{failed:?}"
        );
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn what_waits_for_a_dead_peer_comes_back() {
    on(&["tcp", "shm", "tcp;ofi_rxm"], Caps::MSG, |info| {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        let nobody = Nobody::on(info)?;
        let peer = endpoint.insert(&nobody.address)?;
        let [cancelled, timed_out, closed] =
            [1u8, 2, 3].map(|byte| endpoint.send(peer, vec![byte]).post().unwrap());
        assert_eq!(
            returned(
                endpoint.send(peer, vec![4u8]).try_post(),
                WouldBlock,
                "no room"
            ),
            [4]
        );
        assert_fails(endpoint.flush(SHORT), TimedOut, "3 transmits");
        cancelled.cancel();
        assert_eq!(returned(cancelled.wait(), Cancelled, "fi_send"), [1]);
        assert_eq!(returned(timed_out.wait_timeout(SHORT), TimedOut, ""), [2]);
        drop(endpoint);
        assert_eq!(returned(closed.wait(), Closed, ""), [3]);
        Ok(())
    });
}

#[test]
fn try_post_pushes_back_on_a_flood_that_nobody_receives() {
    on(&polled(), Caps::MSG, |info| {
        let Pair {
            a, b: _idle, to_b, ..
        } = apart(info)?;
        let message: std::sync::Arc<[u8]> = pattern(64 << 10, 1).into();
        let send = || a.send(to_b, message.clone()).delivered().try_post();
        let most = info.limit(Limit::TransmitQueueSize);
        let mut taken = Vec::new();
        let refused = (0..=most).try_for_each(|_| send().map(|op| taken.push(op)));
        returned(refused, WouldBlock, "");
        assert!(!taken.is_empty());
        Ok(())
    });
}

#[test]
fn a_killed_peer_ends_no_wait_but_by_an_error_or_its_deadline() {
    two_processes(
        &reliable(),
        Caps::MSG,
        |info, link| {
            let Pair { a, b, to_b, .. } = Pair::open(info)?;
            let peer = link.introduce(&a)?;
            a.send(peer, b"hello").post()?.wait_timeout(LONG)?;
            link.meet_while_polling(a.domain())?;
            // A peer that still runs may take the message: in its last poll, or on a thread of its
            // provider.
            let child = link.child_id().expect("this is the first process") as libc::pid_t;
            // SAFETY: the child has not been reaped, and waiting for its stop does not reap it.
            unsafe {
                (
                    libc::kill(child, libc::SIGSTOP),
                    libc::waitpid(child, std::ptr::null_mut(), libc::WUNTRACED),
                )
            };
            let sent = a
                .send(peer, vec![0u8; LARGE.min(a.info().max_message_size())])
                .delivered()
                .post()?;
            assert!(!sent.done_within(SHORT));
            link.kill();
            let failed = sent
                .wait_timeout(SHORT)
                .map(drop)
                .expect_err("nobody received it");
            assert!(
                matches!(failed.kind(), TimedOut | Unreachable),
                "{failed:?}"
            );
            assert_delivers(&a, to_b, &b);
            Ok(())
        },
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            link.introduce(&endpoint)?;
            endpoint.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?;
            link.meet_while_polling(endpoint.domain())?;
            Ok(link.receive().map(drop)?)
        },
    );
}

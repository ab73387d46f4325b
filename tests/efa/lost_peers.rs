//! Peers whose process ends, or stands still.

use crate::{
    guards::EMULATED,
    others::{Other, ROOM},
    simulator::{case, info, simulated},
};
use libfabric::{Caps, Domain, Endpoint, ErrorKind, atomic};
use std::time::{Duration, Instant};
use support::{LONG, TestResult, assert_fails, pattern};

const PROMISED: Duration = Duration::from_secs(5);

#[test]
fn killed() {
    simulated(|| {
        case(&[], operations_with_a_killed_peer_fail);
        case(&[EMULATED], operations_with_a_killed_peer_fail);
        case(&[], a_peer_that_ends_before_first_contact_is_unreachable);
        case(&[], a_borrowed_send_ends_though_another_was_given_up);
        case(&[], a_borrowed_receive_ends_with_its_sender);
        case(&[], packets_that_fail_one_by_one_spoil_no_other_message);
        case(
            &[EMULATED],
            packets_that_fail_one_by_one_spoil_no_other_message,
        );
    });
}

#[test]
fn stopped() {
    simulated(|| {
        case(&[], a_peer_that_does_not_poll_is_not_failed);
        case(&[], a_stopped_peer_holds_up_nobody);
    });
}

fn open() -> libfabric::Result<Endpoint> {
    Endpoint::open(&Domain::open(&info(
        Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::DIRECTED_RECV,
    ))?)
}

/// The peer takes each of these, and answers none.
fn operations_with_a_killed_peer_fail() -> TestResult {
    let us = open()?;
    let healthy = Other::start(&us)?;
    let mut doomed = Other::start(&us)?;
    let peer = doomed.peer;
    let remote = doomed.region.clone().ok_or("it has RMA")?;
    doomed.call(&us, 8)?;
    let receive = us.recv(vec![0u8; 8]).tag(5).source(peer).post()?;
    let sends = [200_000, ROOM].map(|len| us.send(peer, vec![0u8; len]).tag(5).post());
    let delivered = us.send(peer, vec![0u8; 8]).tag(5).delivered().post()?;
    doomed.call(&us, 8)?;
    doomed.kill();

    let start = Instant::now();
    assert_fails(
        us.recv(&mut [0u8; 8]).tag(6).source(peer).wait(),
        ErrorKind::Unreachable,
        "has ended",
    );
    assert_fails(
        receive.wait_timeout(PROMISED),
        ErrorKind::Unreachable,
        "has ended",
    );
    for send in sends.into_iter().chain([Ok(delivered)]) {
        assert_fails(send?.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    }
    let write = us
        .write(peer, vec![0u8; 100_000], &remote)
        .delivered()
        .post()?;
    assert_fails(write.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    assert_fails(
        us.read(peer, vec![0u8; 100_000], &remote)
            .post()?
            .wait_timeout(PROMISED),
        ErrorKind::Unreachable,
        "",
    );
    assert_fails(
        us.fetch_atomic(peer, atomic::Sum, vec![1u8], &remote)
            .wait(),
        ErrorKind::Unreachable,
        "",
    );
    assert!(start.elapsed() < PROMISED, "it took {:?}", start.elapsed());
    healthy.call(&us, 100_000)
}

/// These wait for a handshake.
fn a_peer_that_ends_before_first_contact_is_unreachable() -> TestResult {
    let us = open()?;
    let mut doomed = Other::start(&us)?;
    let peer = doomed.peer;
    let remote = doomed.region.clone().ok_or("it has RMA")?;
    doomed.kill();
    let read = us.read(peer, vec![0u8; 8], &remote).post()?;
    let write = us.write(peer, vec![0u8; 8], &remote).delivered().post()?;
    assert_fails(write.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    assert_fails(read.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    Ok(())
}

fn a_peer_that_does_not_poll_is_not_failed() -> TestResult {
    let domain = Domain::open(&info(Caps::TAGGED | Caps::DIRECTED_RECV))?;
    let us = Endpoint::open(&domain)?;
    // Only a wait on its own domain polls it.
    let slow = Endpoint::open(&Domain::open(domain.info())?)?;
    let peer = us.insert(&slow.address()?)?;
    let back = slow.insert(&us.address()?)?;
    let answer = us.recv(vec![0u8; 8]).tag(2).source(peer).post()?;
    assert!(
        !answer.done_within(Duration::from_secs(2)),
        "the receive ended"
    );

    let anything = slow.recv(vec![0u8; 8]).tag(0).ignore(u64::MAX).post()?;
    slow.send(back, pattern(8, 1)).tag(2).wait()?;
    assert_eq!(answer.wait_timeout(LONG)?.message(), pattern(8, 1));
    assert!(
        !anything.done_within(support::SHORT),
        "it took a probe for a message"
    );
    assert!(slow.receive_queue().try_event().is_none());
    Ok(())
}

/// More is on its way to it than one of the simulator's sockets holds.
fn a_stopped_peer_holds_up_nobody() -> TestResult {
    let us = open()?;
    let (healthy, stopped) = (Other::start(&us)?, Other::start(&us)?);
    let remote = stopped.region.clone().ok_or("it has RMA")?;
    stopped.call(&us, 8)?;
    stopped.stop()?;
    let write = |_| us.write(stopped.peer, vec![0u8; 100_000], &remote).post();
    let _writes = (0..16).map(write).collect::<Result<Vec<_>, _>>()?;
    healthy.call(&us, 8)
}

/// Each peer dies once it has asked for the rest of a long message. The packets that had left fail
/// later than those that had not.
fn packets_that_fail_one_by_one_spoil_no_other_message() -> TestResult {
    let us = open()?;
    let healthy = Other::start(&us)?;
    for _ in 0..3 {
        let mut doomed = Other::start(&us)?;
        doomed.call(&us, 8)?;
        let lost = us.send(doomed.peer, vec![0u8; 900_000]).tag(1).post()?;
        std::thread::sleep(Duration::from_millis(100));
        doomed.stop()?;
        assert!(!lost.done_within(support::SHORT));
        doomed.kill();
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(300) {
            healthy.call(&us, 900_000)?;
        }
        assert_fails(lost.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    }
    Ok(())
}

/// Only closing the endpoint releases the buffer.
fn a_borrowed_send_ends_though_another_was_given_up() -> TestResult {
    let us = open()?;
    let mut doomed = Other::start(&us)?;
    doomed.call(&us, 8)?;
    let mut stranger = Other::start(&us)?;
    stranger.kill();
    let first = us
        .send(stranger.peer, vec![0u8; 8])
        .tag(1)
        .delivered()
        .post()?;
    assert_fails(first.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
    doomed.kill();
    assert_fails(
        us.send(doomed.peer, &pattern(900_000, 0)).tag(1).wait(),
        ErrorKind::Unreachable,
        "",
    );
    Ok(())
}

/// The first part of the peer's answer has come.
fn a_borrowed_receive_ends_with_its_sender() -> TestResult {
    let us = open()?;
    let mut doomed = Other::start(&us)?;
    us.send(doomed.peer, vec![0u8; 900_000]).tag(1).wait()?;
    us.peek(2).wait_timeout(LONG)?;
    doomed.kill();
    let mut buffer = vec![0u8; 900_000];
    assert_fails(
        us.recv(&mut buffer).tag(2).source(doomed.peer).wait(),
        ErrorKind::Unreachable,
        "",
    );
    Ok(())
}

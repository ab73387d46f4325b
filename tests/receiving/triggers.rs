//! Transmits that wait for a counter.

use crate::{manual_sockets, reliable};
use libfabric::*;
use std::sync::Arc;
use support::*;

const CAPS: Caps = Caps::MSG
    .union(Caps::TAGGED)
    .union(Caps::RMA)
    .union(Caps::ATOMIC)
    .union(Caps::TRIGGER);

fn with_either_progress(test: impl Fn(&Info) -> TestResult) -> TestResult {
    test(&info("sockets", CAPS))?;
    test(&manual_sockets(CAPS)?)
}

#[test]
fn every_kind_of_transmit_waits_for_its_threshold() -> TestResult {
    with_either_progress(|info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let counter = Counter::open(&domain)?;
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region = MemoryRegion::new(&b, &Memory::<u64>::zeroed(1)?, access)?;
        let remote = region.remote();
        let read = a.read(to_b, vec![0], &remote).when(&counter, 4).post()?;
        let swapped = a
            .compare_atomic(to_b, atomic::IfEqual, &[7], vec![9], &remote)
            .when(&counter, 3)
            .post()?;
        let added = a
            .atomic(to_b, atomic::Sum, vec![2], &remote)
            .delivered()
            .when(&counter, 2)
            .post()?;
        let written = a
            .write(to_b, vec![5], &remote)
            .when(&counter, 9)
            .delivered()
            .when(&counter, 1)
            .post()?;
        let sent = a
            .send(to_b, b"last")
            .when(&counter, 5)
            .tag(3)
            .inject()
            .post()?;
        let incoming = b.recv(vec![0u8; 8]).tag(3).post()?;
        assert_eq!(a.read(to_b, vec![1], &remote).wait()?, [0]);

        counter.add(1)?;
        written.wait_timeout(LONG)?;
        assert_eq!(a.read(to_b, vec![0], &remote).wait()?, [5]);
        counter.add(1)?;
        added.wait_timeout(LONG)?;
        counter.add(1)?;
        assert_eq!(swapped.wait_timeout(LONG)?, [7]);
        counter.add(1)?;
        assert_eq!(read.wait_timeout(LONG)?, [9]);
        assert!(!sent.is_done() && !incoming.is_done());
        counter.add(1)?;
        assert_eq!(incoming.wait_timeout(LONG)?.message(), b"last");
        a.send(to_b, b"at once")
            .when(&counter, 5)
            .post()?
            .wait_timeout(LONG)?;
        Ok(())
    })
}

#[test]
fn an_arrival_triggers_its_answer() -> TestResult {
    with_either_progress(|info| {
        let domain = Domain::open(info)?;
        let arrivals = Counter::open(&domain)?;
        let server = Endpoint::builder(&domain)
            .counter(&arrivals, Counted::RECV)
            .open()?;
        let Pair {
            a, b, to_a, to_b, ..
        } = Pair::of(Endpoint::open(&domain)?, server)?;
        let _question = b.recv(vec![0u8; 8]).post()?;
        drop(b.send(to_a, b"pong").when(&arrivals, 1).post()?);
        drop(arrivals);
        a.send(to_b, b"ping").wait()?;
        assert_eq!(
            a.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?.message(),
            b"pong"
        );
        Ok(())
    })
}

#[test]
fn a_pending_trigger_keeps_its_endpoint_and_its_buffer() -> TestResult {
    let domain = Domain::open(&manual_sockets(CAPS)?)?;
    let (receiver, message): (_, Arc<[u8]>) = (Endpoint::open(&domain)?, Arc::from(*b"late"));
    let fire = |counter: Counter, sent: Op<Arc<[u8]>>| {
        assert_fails(sent.wait_timeout(LONG), ErrorKind::Closed, "closed");
        assert_eq!(Arc::strong_count(&message), 2);
        counter.add(1)?;
        assert_eq!(
            receiver
                .recv(vec![0u8; 8])
                .post()?
                .wait_timeout(LONG)?
                .message(),
            b"late"
        );
        let start = std::time::Instant::now();
        while Arc::strong_count(&message) > 1 {
            assert!(start.elapsed() < LONG, "the buffer was never let go");
            domain.progress()?;
        }
        TestResult::Ok(())
    };

    let sender = Endpoint::open(&domain)?;
    let counter = Counter::open(&domain)?;
    let sent = sender
        .send(sender.insert(&receiver.address()?)?, message.clone())
        .when(&counter, 1)
        .post()?;
    drop(sender);
    fire(counter, sent)?;

    let scalable = hints("sockets")
        .caps(CAPS)
        .data_progress(ProgressModel::Manual)
        .transmit_contexts(2);
    let sender = Endpoint::builder(&domain)
        .info(&scalable.receive_contexts(1).first()?)
        .open_scalable()?;
    let peer = sender.insert(&receiver.address()?)?;
    let counter = Counter::open(&domain)?;
    let sent = sender.transmit_contexts()[1]
        .send(peer, message.clone())
        .when(&counter, 1)
        .post()?;
    drop(sender);
    fire(counter, sent)
}

#[test]
fn a_trigger_that_cannot_work_is_refused() -> TestResult {
    let domain = Domain::open(&info("sockets", CAPS))?;
    let counter = Counter::open(&domain)?;
    let sends = Counter::open(&domain)?;
    let endpoint = Endpoint::builder(&domain)
        .counter(&sends, Counted::SEND)
        .open()?;
    let itself = endpoint.insert(&endpoint.address()?)?;
    let send =
        |counter: &Counter, threshold| endpoint.send(itself, b"no").when(counter, threshold).post();
    assert_fails(
        send(&counter, 1 << 31),
        ErrorKind::InvalidInput,
        "at most 2147483647",
    );
    assert_fails(send(&sends, 1), ErrorKind::Unsupported, "its own sends");
    assert_fails(
        send(&Counter::open(&Domain::open(domain.info())?)?, 1),
        ErrorKind::InvalidInput,
        "belongs to",
    );
    let region = MemoryRegion::new(&endpoint, &Memory::<u8>::zeroed(64)?, Access::REMOTE_WRITE)?;
    let pages = endpoint.write_pages(
        itself,
        vec![0; 64],
        &region.remote(),
        1,
        (0..64).map(|page| (page, 63 - page)),
    );
    assert_fails(
        pages.when(&counter, 1).post(),
        ErrorKind::InvalidInput,
        "in parts",
    );

    let others: Vec<_> = reliable()
        .into_iter()
        .filter(|provider| provider != "sockets")
        .collect();
    on(&others, Caps::MSG, |info| {
        let Pair {
            domain, a, to_b, ..
        } = Pair::open(info)?;
        assert_fails(
            a.send(to_b, b"no").when(&Counter::open(&domain)?, 1).post(),
            ErrorKind::Unsupported,
            "FI_TRIGGER",
        );
        Ok(())
    });
    Ok(())
}

#[test]
fn a_counter_can_wait_for_two_others() -> TestResult {
    with_either_progress(|info| {
        let domain = Domain::open(info)?;
        let open = || Counter::open(&domain);
        let (first, second, both) = (open()?, open()?, open()?);
        both.add_when(1, &first, 2)?;
        both.add_when(10, &second, 1)?;
        assert_fails(
            first.add_when(1, &both, 1),
            ErrorKind::InvalidInput,
            "already waits",
        );
        first.add(1)?;
        second.add(1)?;
        assert_eq!(both.read()?, 10);
        both.add_when(100, &second, 1)?;
        first.add(1)?;
        assert_eq!(both.read()?, 111);
        // The trigger keeps a counter whose handles have gone.
        open()?.add_when(1, &first, 3)?;
        Ok(first.add(1)?)
    })?;
    let domain = Domain::open(&info("tcp", Caps::MSG))?;
    let refused = Counter::open(&domain)?.add_when(1, &Counter::open(&domain)?, 1);
    assert_fails(refused, ErrorKind::Unsupported, "FI_TRIGGER");
    Ok(())
}

//! The faults of the provider that the core absorbs.

use crate::{
    neighbours::receive,
    others::Other,
    simulator::{DEVICE_RDMA, case, fail, hooked_case, in_child, info, posted, simulated, since},
};
use libfabric::{
    Access, Caps, Counted, Counter, Domain, Endpoint, ErrorKind, Event, Info, Limit, Memory,
    MemoryRegion, Mode, Version,
};
use std::{os::unix::net::UnixDatagram, time::Instant};
use support::{LONG, Pair, SHORT, TestResult, assert_contains, assert_fails, pattern};

pub const EMULATED: (&str, &str) = ("EFA_SIM_RDMA", "none");
const SLOW: (&str, &str) = ("EFA_SIM_DELAY_US", "2000");
const LARGE: usize = 4 << 20;

/// Endpoints of two domains, so that a wait on one does not poll the other; on two devices, or on
/// one.
fn apart(infos: [&Info; 2]) -> libfabric::Result<Pair> {
    Pair::of(
        Endpoint::open(&Domain::open(infos[0])?)?,
        Endpoint::open(&Domain::open(infos[1])?)?,
    )
}

/// Sends one message, which also gets the handshake done.
pub fn greet(pair: &Pair) -> TestResult {
    let incoming = pair.b.recv(vec![0u8; 8]).post()?;
    let outgoing = pair.a.send(pair.to_b, b"hello").post()?;
    poll_until(pair, || incoming.is_done() && outgoing.is_done());
    outgoing.wait()?;
    assert_eq!(incoming.wait()?.message(), b"hello");
    Ok(())
}

#[track_caller]
pub fn poll_until(pair: &Pair, mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_over() {
        assert!(start.elapsed() < LONG, "it did not happen");
        for each in [&pair.a, &pair.b].iter() {
            each.domain().progress().unwrap();
        }
    }
}

pub fn poll_briefly(domain: &Domain) {
    let start = Instant::now();
    while start.elapsed() < SHORT {
        domain.progress().unwrap();
    }
}

#[test]
fn aborts() {
    simulated(|| {
        case(&[EMULATED, DEVICE_RDMA], || {
            assert_fails(
                efa::devices(),
                ErrorKind::InvalidInput,
                "the EFA device has no RDMA read, so unset it",
            );
            Ok(())
        });
        case(
            &[EMULATED, ("EFA_SIM_PART", "0xefa2")],
            a_newer_part_without_rdma_needs_newer_headers,
        );
        // Later versions pass over a handshake that fails.
        if !since(2, 0) {
            case(&[EMULATED], an_error_outside_any_operation_is_an_event);
        }
    });
}

fn a_newer_part_without_rdma_needs_newer_headers() -> TestResult {
    let opened = Domain::open(&info(Caps::MSG)).and_then(|domain| Endpoint::open(&domain));
    if since(1, 18) && Version::HEADERS < Version::new(1, 18) {
        assert_fails(opened, ErrorKind::Unsupported, "headers of 1.18");
        return Ok(());
    }
    Ok(opened.map(drop)?)
}

/// Without an event queue, the provider would abort.
fn an_error_outside_any_operation_is_an_event() -> TestResult {
    let devices = efa::devices()?;
    let [first, second] = [0, 1].map(|index| {
        devices[index]
            .hints()
            .caps(Caps::MSG | Caps::RMA)
            .first()
            .unwrap()
    });
    let pair = apart([&first, &second])?;
    poll_briefly(pair.b.domain());
    // Nothing but the handshake that answers this message is sent from the second device.
    pair.a.send(pair.to_b, b"hello").wait()?;
    fail(1, 0);
    let event = pair.b.receive_queue().wait_event(LONG)?;
    assert!(
        matches!(&event, Event::Error(error) if error.call() == Some("fi_eq_readerr")),
        "{event:?}"
    );
    Ok(())
}

#[test]
fn batches() {
    simulated(|| {
        case(&[], a_batch_that_ends_at_a_neighbour_reaches_the_other_host);
        case(&[DEVICE_RDMA], || {
            a_batch_can_be_longer_than_the_queue(&info(Caps::MSG | Caps::RMA))
        });
        if since(2, 1) {
            case(&[], || {
                a_batch_can_be_longer_than_the_queue(
                    &efa::direct_hints().caps(Caps::MSG | Caps::RMA).first()?,
                )
            });
        }
    });
}

fn a_batch_that_ends_at_a_neighbour_reaches_the_other_host() -> TestResult {
    let (ours, theirs) = UnixDatagram::pair()?;
    let other_host = std::thread::spawn(move || {
        in_child(&[("EFA_SIM_HOST", "1")], || {
            let endpoint = Endpoint::open(&Domain::open(&info(Caps::MSG))?)?;
            theirs.send(&endpoint.address()?.to_bytes())?;
            for expected in [b"hello", b"batch"] {
                assert_eq!(
                    endpoint
                        .recv(vec![0u8; 8])
                        .post()?
                        .wait_timeout(LONG)?
                        .message(),
                    expected
                );
            }
            Ok(())
        })
    });
    // The fork is over by the time that this arrives.
    let address = libfabric::Address::from_bytes(&receive(&ours)?)?;
    let pair = Pair::open(&info(Caps::MSG))?;
    greet(&pair)?;
    let far = pair.a.insert(&address)?;
    pair.a.send(far, b"hello").post()?.wait_timeout(LONG)?;
    // Until the handshake has come, nothing is held back.
    poll_briefly(&pair.domain);
    let held = pair.a.send(far, b"batch").more().post()?;
    greet(&pair)?;
    held.wait_timeout(LONG)?;
    assert!(other_host.join().expect("it does not panic").success());
    Ok(())
}

fn a_batch_can_be_longer_than_the_queue(info: &Info) -> TestResult {
    let pair = Pair::open(info)?;
    greet(&pair)?;
    let count = 2 * info.limit(Limit::TransmitQueueSize) + 1;
    let region = MemoryRegion::new(
        &pair.b,
        &Memory::<usize>::zeroed(count)?,
        Access::REMOTE_WRITE,
    )?;
    let source = MemoryRegion::new(
        &pair.a,
        &Memory::from_vec((0..count).collect()),
        Access::empty(),
    )?;
    let reversed = (0..count).map(|page| (page, count - 1 - page));
    pair.a
        .write_pages(pair.to_b, source.slice(..)?, &region.remote(), 1, reversed)
        .post()?
        .wait_timeout(LONG)?;
    poll_until(&pair, || {
        region
            .memory()
            .to_vec(..)
            .unwrap()
            .into_iter()
            .eq((0..count).rev())
    });
    Ok(())
}

#[test]
fn errors() {
    simulated(|| {
        case(
            &[],
            repeated_errors_reach_one_operation_and_its_buffer_is_withheld,
        );
        case(
            &[EMULATED, SLOW],
            a_region_can_be_dropped_under_a_peers_write,
        );
    });
}

fn repeated_errors_reach_one_operation_and_its_buffer_is_withheld() -> TestResult {
    let info = info(Caps::MSG);
    assert!(info.fabric_name() == "efa" && !info.mode().contains(Mode::MSG_PREFIX));
    let pair = Pair::open(&info)?;
    greet(&pair)?;
    let Pair {
        domain, a, b, to_b, ..
    } = pair;
    let itself = a.insert(&a.address()?)?;
    drop(b);

    // Seven packets, each of which fails.
    let failed = a
        .send(to_b, pattern(60_000, 1))
        .post()?
        .wait_timeout(LONG)
        .unwrap_err();
    let (error, buffer) = failed.into_parts();
    assert!(buffer.is_none(), "{error}");
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert_contains(error, "security group");
    let receives: Vec<_> = (0..8)
        .map(|_| a.recv(vec![0u8; 8]).post())
        .collect::<Result<_, _>>()?;
    poll_briefly(&domain);
    assert!(!receives.iter().any(|receive| receive.is_done()));
    for receive in receives {
        a.send(itself, b"alive").wait()?;
        assert_eq!(receive.wait_timeout(LONG)?.message(), b"alive");
    }

    // A borrowed buffer must come back, so the endpoint is closed for it.
    assert_fails(
        a.send(to_b, &pattern(60_000, 2)).wait(),
        ErrorKind::Unreachable,
        "fi_send",
    );
    assert_fails(a.send(itself, b"late").wait(), ErrorKind::Closed, "closed");
    Ok(())
}

fn a_region_can_be_dropped_under_a_peers_write() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG | Caps::RMA))?;
    greet(&pair)?;
    let memory = Memory::<u8>::zeroed(LARGE)?;
    let region = MemoryRegion::new(&pair.b, &memory, Access::REMOTE_WRITE)?;
    let write = pair
        .a
        .write(pair.to_b, vec![1u8; LARGE], &region.remote())
        .delivered()
        .post()?;
    poll_until(&pair, || memory.to_vec(..1).unwrap() == [1]);
    assert_eq!(memory.to_vec(LARGE - 1..)?, [0]);
    drop((region, memory));
    write.wait_timeout(LONG)?;
    greet(&pair)
}

#[test]
fn teardown() {
    simulated(|| {
        case(&[], closing_does_not_wait_for_a_peer_that_never_polls);
        case(&[DEVICE_RDMA], regions_and_peers_outlive_their_operations);
        case(&[EMULATED], regions_and_peers_outlive_their_operations);
        case(
            &[DEVICE_RDMA, SLOW],
            a_close_gives_back_only_what_is_out_of_reach,
        );
        case(&[], a_neighbour_can_close_under_a_message);
        case(&[], closing_does_not_wait_to_answer_a_peer_that_never_polls);
        case(&[], closing_does_not_wait_to_greet_a_full_peer);
        case(&[EMULATED], closing_leaves_no_answer_behind);
        hooked_case(&[EMULATED], closing_leaves_no_answer_behind);
        case(&[], closing_reads_no_freed_memory);
        hooked_case(&[], closing_reads_no_freed_memory);
    });
}

fn closing_does_not_wait_for_a_peer_that_never_polls() -> TestResult {
    let info = info(Caps::MSG | Caps::RMA);
    let silent = Endpoint::open(&Domain::open(&info)?)?;
    let region = MemoryRegion::new(&silent, &Memory::zeroed(8)?, Access::REMOTE_WRITE)?;
    for kind in ["send", "inject", "write"] {
        let domain = Domain::open(&info)?;
        let endpoint = Endpoint::open(&domain)?;
        let peer = endpoint.insert(&silent.address()?)?;
        let bytes = vec![1u8; 8];
        let receive = endpoint.recv(bytes.clone()).post()?;
        let transmit = match kind {
            "send" => endpoint.send(peer, bytes).post()?,
            "inject" => endpoint.send(peer, bytes).inject().post()?,
            _ => endpoint
                .write(peer, bytes, &region.remote())
                .delivered()
                .post()?,
        };
        poll_briefly(&domain);
        drop(endpoint);
        assert!(
            receive
                .wait_timeout(LONG)
                .unwrap_err()
                .into_buffer()
                .is_some(),
            "{kind}"
        );
        match transmit.wait_timeout(LONG) {
            // There an endpoint gets its packet buffers as it opens, so its device takes a message
            // unpolled.
            Ok(_) if kind == "send" => assert!(!since(2, 6)),
            Ok(_) => assert_eq!(kind, "inject"),
            failed => assert_fails(failed, ErrorKind::Closed, "closed"),
        }
    }
    Ok(())
}

/// The answer is the provider's handshake, which a refused `try_post` also asks for.
fn closing_does_not_wait_to_answer_a_peer_that_never_polls() -> TestResult {
    let info = info(Caps::MSG | Caps::RMA);
    let Pair {
        a: silent,
        b: closing,
        to_b,
        ..
    } = apart([&info, &info])?;
    let region = MemoryRegion::new(&silent, &Memory::zeroed(8)?, Access::REMOTE_WRITE)?;
    let incoming = closing.recv(vec![0u8; 8]).post()?;
    closing.domain().progress()?;
    let _outgoing = silent.send(to_b, b"hello").post()?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"hello");
    drop(closing);

    let trying = Endpoint::open(&Domain::open(&info)?)?;
    let peer = trying.insert(&silent.address()?)?;
    drop(
        trying
            .write(peer, vec![1u8; 8], &region.remote())
            .delivered()
            .try_post(),
    );
    drop(trying);
    Ok(())
}

fn closing_reads_no_freed_memory() -> TestResult {
    let endpoint = Endpoint::open(&Domain::open(&info(Caps::MSG))?)?;
    // glibc spoils a freed block only once its cache for that size is full.
    let blocks: Vec<Vec<u8>> = (8..1100)
        .step_by(16)
        .flat_map(|len| [len; 8])
        .map(|len| vec![1; len])
        .collect();
    drop(std::hint::black_box(blocks));
    // SAFETY: no preconditions.
    unsafe { libc::mallopt(libc::M_PERTURB, 0xa5) };
    assert_eq!(crate::neighbours::mapped_files()?.len(), 1);
    drop(endpoint);
    assert_eq!(crate::neighbours::mapped_files()?, [""; 0]);
    Ok(())
}

#[test]
fn completions() {
    simulated(|| {
        case(&[], an_early_message_keeps_its_immediate_data);
        case(&[], an_injected_write_is_counted);
    });
}

fn an_early_message_keeps_its_immediate_data() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG | Caps::TAGGED))?;
    greet(&pair)?;
    for len in [8, 60_000, 200_000, 2 << 20] {
        let send = || pair.a.send(pair.to_b, pattern(len, 1));
        let sent = [
            send().data(7).post()?,
            send().post()?,
            send().tag(1).data(9).post()?,
        ];
        (0..100).try_for_each(|_| pair.domain.progress().map(drop))?;
        let receive = || pair.b.recv(vec![0u8; len]);
        assert_eq!(receive().wait()?.data(), Some(7));
        assert_eq!(receive().wait()?.data(), None);
        assert_eq!(receive().tag(1).wait()?.data(), Some(9));
        sent.into_iter()
            .try_for_each(|op| op.wait_timeout(LONG).map(drop))?;
    }
    Ok(())
}

fn an_injected_write_is_counted() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG | Caps::RMA))?;
    let counter = Counter::open(&domain)?;
    let pair = Pair::of(
        Endpoint::builder(&domain)
            .counter(&counter, Counted::WRITE)
            .open()?,
        Endpoint::open(&domain)?,
    )?;
    greet(&pair)?;
    poll_briefly(&domain);
    let region = MemoryRegion::new(&pair.b, &Memory::<u8>::zeroed(1)?, Access::REMOTE_WRITE)?;
    pair.a
        .write(pair.to_b, b"x", &region.remote())
        .inject()
        .wait()?;
    poll_until(&pair, || counter.read().unwrap() == 1);
    Ok(())
}

fn regions_and_peers_outlive_their_operations() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG))?;
    let message = pattern(LARGE, 3);
    let source = Memory::from_vec(message.clone());
    let target = Memory::<u8>::zeroed(LARGE)?;
    let whole = |memory| MemoryRegion::new(&pair.domain, memory, Access::empty())?.slice(..);
    let incoming = pair.b.recv(whole(&target)?).post()?;
    drop(pair.a.send(pair.to_b, whole(&source)?).post()?);
    pair.a.address_vector().remove(pair.to_b)?;
    assert_eq!(incoming.wait_timeout(LONG)?.byte_len(), LARGE);
    pair.a.flush(LONG)?;
    assert!(target.to_vec(..)? == message);
    Ok(())
}

fn a_close_gives_back_only_what_is_out_of_reach() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG | Caps::RMA))?;
    greet(&pair)?;
    poll_briefly(&pair.domain);
    let Pair {
        domain, a, b, to_b, ..
    } = pair;
    let region = MemoryRegion::new(&b, &Memory::from_vec(vec![1u8; LARGE]), Access::REMOTE_READ)?;
    let read = a.read(to_b, vec![0u8; LARGE], &region.remote()).post()?;
    drop(a);
    assert!(posted(0, c"reads") > 0);
    if let Some(mut buffer) = read
        .wait_timeout(LONG)
        .map_or_else(|failed| failed.into_buffer(), Some)
    {
        buffer.fill(2);
        poll_briefly(&domain);
        assert!(buffer == vec![2; LARGE]);
    }
    Ok(())
}

fn a_neighbour_can_close_under_a_message() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG))?;
    greet(&pair)?;
    let Pair {
        domain,
        a,
        b,
        to_a,
        to_b,
    } = pair;
    // A message that is waiting when its sender closes, and then one to the endpoint that has
    // closed.
    let unanswered = a.send(to_b, pattern(100_000, 4)).post()?;
    drop(a);
    let late = b.recv(vec![0u8; 100_000]).post()?;
    let reply = b.send(to_a, vec![1u8; 8]).post()?;
    let kept = unanswered
        .wait_timeout(LONG)
        .map_or_else(|failed| failed.into_buffer(), Some)
        .map(|mut buffer| {
            buffer.fill(0xee);
            buffer
        });
    poll_briefly(&domain);
    if let Ok(received) = late.wait_timeout(SHORT) {
        assert!(received.message() == pattern(100_000, 4));
    }
    drop((kept, reply));
    Ok(())
}

#[test]
fn queries() {
    simulated(|| {
        case(&[], a_query_that_misses_does_not_disturb_another_thread);
        case(
            &[],
            a_local_domain_refuses_only_a_peer_with_which_a_query_would_disturb_it,
        );
    });
}

fn a_query_that_misses_does_not_disturb_another_thread() -> TestResult {
    let info = info(Caps::MSG | Caps::RMA);
    let write_often = || {
        let domain = Domain::open(&info)?;
        let pair = Pair::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)?;
        let region = MemoryRegion::new(&pair.b, &Memory::<u8>::zeroed(8)?, Access::REMOTE_WRITE)?;
        (0..2000).try_for_each(|_| {
            pair.a
                .write(pair.to_b, b"x", &region.remote())
                .wait()
                .map(drop)
        })?;
        Ok::<(), libfabric::Error>(())
    };
    std::thread::scope(|threads| {
        let writer = threads.spawn(write_often);
        while !writer.is_finished() {
            assert_fails(
                efa::hints().caps(Caps::MULTICAST).first(),
                ErrorKind::NoMatch,
                "FI_MULTICAST",
            );
        }
        Ok(writer.join().expect("the writer does not panic")?)
    })
}

fn a_local_domain_refuses_only_a_peer_with_which_a_query_would_disturb_it() -> TestResult {
    let pair = Pair::open_as::<libfabric::Local>(&info(Caps::TAGGED | Caps::RMA))?;
    let region = MemoryRegion::new(&pair.b, &Memory::<u8>::zeroed(8)?, Access::REMOTE_WRITE)?;
    assert_fails(
        efa::hints().caps(Caps::MULTICAST).first(),
        ErrorKind::NoMatch,
        "FI_MULTICAST",
    );
    pair.a
        .write(pair.to_b, b"x", &region.remote())
        .delivered()
        .wait()?;

    let shared = Endpoint::open(&Domain::open(&info(Caps::TAGGED))?)?;
    let foreign = Other::start_in_c(&shared)?;
    match pair
        .a
        .insert(&shared.address_vector().address(foreign.peer)?)
    {
        inserted if since(1, 18) => drop(inserted?),
        refused => assert_fails(
            refused,
            ErrorKind::Unsupported,
            "FI_EFA_ENABLE_SHM_TRANSFER=0",
        ),
    }
    Ok(())
}

/// The reader has had the first part of a long answer, and does not ask for the next.
fn closing_leaves_no_answer_behind() -> TestResult {
    let info = info(Caps::TAGGED | Caps::RMA);
    let Pair { a, b, to_b, .. } = Pair::open(&info)?;
    let reader = Endpoint::open(&Domain::open(&info)?)?;
    let target = Endpoint::open(a.domain())?;
    let region = MemoryRegion::new(
        &target,
        &Memory::<u8>::zeroed(4 << 20)?,
        Access::REMOTE_READ,
    )?;
    let to_target = reader.insert(&target.address()?)?;
    let read = |len| {
        reader
            .read(to_target, vec![0u8; len], &region.remote())
            .post()
    };
    let turn = || reader.domain().progress().and(a.domain().progress());
    let short = read(8)?;
    assert!((0..10_000).any(|_| turn().is_ok() && short.is_done()));
    let _long = read(4 << 20)?;
    (0..100).try_for_each(|_| a.domain().progress())?;
    drop((region, target));

    let incoming = b.recv(vec![0u8; 900_000]).tag(1).post()?;
    a.send(to_b, pattern(900_000, 1))
        .tag(1)
        .post()?
        .wait_timeout(LONG)?;
    assert!(incoming.wait_timeout(LONG)?.message() == pattern(900_000, 1));
    Ok(())
}

/// The send waits for a handshake, and the device finds no buffer for the greeting.
fn closing_does_not_wait_to_greet_a_full_peer() -> TestResult {
    let info = info(Caps::MSG);
    let open = || Endpoint::open(&Domain::open(&info)?);
    let (full, flooder, late) = (open()?, open()?, open()?);
    let peer = flooder.insert(&full.address()?)?;
    let stalls = |_| {
        flooder
            .send(peer, vec![0u8])
            .post()
            .is_ok_and(|send| !send.done_within(support::SHORT))
    };
    assert!((0..50_000).any(stalls), "it takes every message");
    let send = late
        .send(late.insert(&full.address()?)?, vec![0u8])
        .delivered()
        .post()?;
    poll_briefly(late.domain());
    drop(late);
    assert_fails(send.wait_timeout(LONG), ErrorKind::Closed, "closed");
    Ok(())
}

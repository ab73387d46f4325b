//! rxm, when a connection ends under what it carries.

use crate::fixtures::*;
use libfabric::*;
use std::{
    io::Write,
    net::{SocketAddr, TcpStream},
    time::Duration,
};
use support::*;

const RXM: &str = "tcp;ofi_rxm";
/// rxm sends these in one packet, in segments (from libfabric 1.18), and by a rendezvous.
const SHORT: usize = 1000;
const SEGMENTED: usize = 60_000;
const LONG_MESSAGE: usize = 1 << 20;
/// More than two sockets hold.
const HUGE: usize = 16 << 20;
const MOMENT: Duration = Duration::from_millis(20);

/// Polls until a message with `tag` waits for its receive.
fn await_early(us: &Endpoint, tag: u64) -> TestResult {
    for _ in 0..2000 {
        if us.peek(tag).try_wait()?.is_some() {
            return Ok(());
        }
        poll(us, Duration::from_millis(5))?;
    }
    Err("the message did not arrive".into())
}

/// Has `target` refuse a read, which breaks its connection with `reader`.
fn break_connection(reader: &Endpoint, peer: Peer, target: &Endpoint) -> TestResult {
    let gone = MemoryRegion::new(
        target,
        &Memory::from_vec(pattern(64, 0)),
        Access::REMOTE_READ,
    )?
    .remote();
    assert_fails(
        reader
            .read(peer, vec![0u8; 64], &gone)
            .post()?
            .wait_timeout(LONG),
        ErrorKind::Unreachable,
        "",
    );
    Ok(())
}

/// For an operation whose connection may or may not have broken in time to fail it.
#[track_caller]
fn unless_unreachable<T, B>(result: Result<T, Failed<B>>) -> Option<T> {
    result
        .inspect_err(|failed| assert_eq!(failed.kind(), ErrorKind::Unreachable, "{failed}"))
        .ok()
}

cases! {
    #[on(rxm)]
    fn a_receiver_can_be_dropped_at_any_moment(provider: &str) -> TestResult {
        let a = open(provider, Caps::empty())?;
        for polls in 0..4 {
            let b = Endpoint::open(a.domain())?;
            let to_b = a.insert(&b.address()?)?;
            exchange(&a, to_b, &b, 8, 0)?;
            let first = a.send(to_b, pattern(SEGMENTED, 1)).tag(1).post()?;
            let second = a.send(to_b, pattern(SEGMENTED, 2)).tag(2).post()?;
            let unwanted = a.send(to_b, pattern(LONG_MESSAGE, 3)).tag(3).post()?;
            for _ in 0..polls {
                a.domain().progress()?;
            }
            drop(b);
            unless_unreachable(first.wait_timeout(LONG));
            unless_unreachable(second.wait_timeout(LONG));
            assert_fails(unwanted.wait_timeout(LONG), ErrorKind::Unreachable, "");
        }
        Ok(())
    }

    /// The endpoint closes for real, so its peer hears of it, though neither domain is the other's.
    #[on(rxm)]
    fn an_endpoint_can_be_dropped_halfway_through_a_message(provider: &str) -> TestResult {
        for drops_sender in [false, true] {
            let Pair { a, b, to_b, .. } = Pair::of(open(provider, Caps::empty())?, open(provider, Caps::empty())?)?;
            let sent = a.send(to_b, vec![7u8; HUGE]).tag(1).post()?;
            while b.peek(1).try_wait()?.is_none() {
                poll(&a, Duration::from_millis(1))?;
            }
            let received = b.recv(vec![0u8; HUGE]).tag(1).post()?;
            a.domain().progress()?;
            b.domain().progress()?;
            let [closed, left] = if drops_sender {
                drop(a);
                [sent.wait_timeout(LONG).unwrap_err().kind(), received.wait_timeout(LONG).unwrap_err().kind()]
            } else {
                drop(b);
                [received.wait_timeout(LONG).unwrap_err().kind(), sent.wait_timeout(LONG).unwrap_err().kind()]
            };
            assert_eq!([closed, left], [ErrorKind::Closed, ErrorKind::Unreachable]);
        }
        Ok(())
    }

    /// What has arrived is received, from the right peer. The rest fails, and never takes a
    /// newcomer's bytes.
    #[on(rxm)]
    fn early_messages_outlive_a_killed_sender(provider: &str) -> TestResult {
        for caps in [Caps::empty(), Caps::SOURCE | Caps::DIRECTED_RECV] {
            let us = open(provider, caps)?;
            let mut doomed = Other::start(&us)?;
            let mut newcomer = Other::start(&us)?;
            let peer = us.insert(&doomed.address)?;
            let to_newcomer = us.insert(&newcomer.address)?;
            for (len, tag) in [(LONG_MESSAGE, 10), (SEGMENTED, 11), (SHORT, 12)] {
                doomed.send(len, tag)?;
            }
            await_early(&us, 12)?;
            doomed.kill();
            poll(&us, MOMENT)?;
            newcomer.send(LONG_MESSAGE, 20)?;
            await_early(&us, 20)?;

            let receive = |len, tag| us.recv(vec![0u8; len]).tag(tag).post()?.wait_timeout(LONG);
            assert_fails(receive(LONG_MESSAGE, 10), ErrorKind::Unreachable, "connection broke");
            match unless_unreachable(receive(SEGMENTED, 11)) {
                Some(received) => assert!(received.message() == pattern(SEGMENTED, 11)),
                None => assert!(version() < Version::new(1, 18), "all its segments had arrived"),
            }
            let short = receive(SHORT, 12)?;
            assert!(short.message() == pattern(SHORT, 12));
            assert_eq!(short.source(), caps.contains(Caps::SOURCE).then_some(peer));
            assert!(receive(LONG_MESSAGE, 20)?.message() == pattern(LONG_MESSAGE, 20));
            Other::call(&us, to_newcomer, SEGMENTED)?;
        }
        Ok(())
    }

    /// The sender's socket fills up, so its stream ends in the middle of some message.
    #[on(rxm)]
    fn a_sender_is_killed_between_segments(provider: &str) -> TestResult {
        const COUNT: usize = 100;
        const LEN: usize = 128 << 10;
        let us = open(provider, Caps::SOURCE)?;
        let mut doomed = Other::start(&us)?;
        let healthy = Other::start(&us)?;
        Other::call(&us, us.insert(&doomed.address)?, 8)?;
        let receives: Result<Vec<_>, _> = (0..COUNT).map(|_| us.recv(vec![0u8; LEN]).tag(10).post()).collect();
        for _ in 0..COUNT {
            doomed.send(LEN, 10)?;
        }
        std::thread::sleep(SOON);
        doomed.kill();
        poll(&us, SOON)?;
        Other::call(&us, us.insert(&healthy.address)?, LEN)?;
        let expected = pattern(LEN, 10);
        for receive in receives? {
            receive.cancel();
            match receive.wait_timeout(LONG) {
                Ok(received) => assert!(received.message() == expected),
                Err(failed) => assert!(matches!(failed.kind(), ErrorKind::Unreachable | ErrorKind::Cancelled), "{failed}"),
            }
        }
        Ok(())
    }

    /// No probe can tell: something listens at the address all the time that this process looks.
    #[on(rxm)]
    fn requests_end_although_a_new_process_has_the_port(provider: &str) -> TestResult {
        let us = open(provider, Caps::ATOMIC)?;
        let mut first = Other::start(&us)?;
        let peer = us.insert(&first.address)?;
        let remote = first.region.clone().expect("it has atomics");
        Other::call(&us, peer, 8)?;
        first.stop()?;
        let send = us.send(peer, pattern(LONG_MESSAGE, 1)).tag(9).post()?;
        let atomic = us.fetch_atomic(peer, atomic::Sum, vec![1u8], &remote).post()?;
        first.kill();
        let port = first.address.socket_address().as_ref().map(SocketAddr::port).expect("it is an IP address");
        let mut second = Other::start_at(&us, "127.0.0.1", &port.to_string())?;
        second.send(SHORT, 5)?;
        assert!(send.wait_timeout(LONG).is_err_and(|failed| {
            failed.kind() == ErrorKind::Unreachable && failed.into_buffer().is_some()
        }));
        assert_fails(atomic.wait_timeout(LONG), ErrorKind::Unreachable, "");
        us.recv(vec![0u8; SHORT]).tag(5).post()?.wait_timeout(LONG)?;
        Other::call(&us, peer, LONG_MESSAGE)
    }

    /// Both ends go on at once, and no later message is taken for one that was lost.
    #[on(rxm)]
    fn a_refusal_fails_only_what_was_under_way(provider: &str) -> TestResult {
        let Pair { a, b, to_a, to_b, .. } = Pair::open(&info(provider, Caps::TAGGED | Caps::RMA | Caps::ATOMIC))?;
        let counter = MemoryRegion::new(&b, &Memory::<u64>::zeroed(1)?, Access::all())?;
        for round in 0..20 {
            let lost = a.send(to_b, pattern(LONG_MESSAGE, 1)).tag(1).post()?;
            await_early(&b, 1)?;
            let atomic = a.fetch_atomic(to_b, atomic::Sum, vec![1], &counter.remote()).post()?;
            break_connection(&a, to_b, &b)?;
            b.send(to_a, pattern(8, round)).tag(3).inject().post()?.wait_timeout(LONG)?;
            let later = a.send(to_b, pattern(LONG_MESSAGE, 2)).tag(2).post()?;
            assert_fails(lost.wait_timeout(LONG), ErrorKind::Unreachable, "");
            unless_unreachable(atomic.wait_timeout(LONG));
            assert_eq!(a.recv(vec![0u8; 8]).tag(3).post()?.wait_timeout(LONG)?.message(), pattern(8, round));
            await_early(&b, 2)?;
            let stale = b.recv(vec![0u8; LONG_MESSAGE]).tag(1).post()?.wait_timeout(LONG);
            assert_fails(stale, ErrorKind::Unreachable, "");
            assert!(!later.done_within(Duration::from_millis(1)), "it ended without a receive");
            let received = b.recv(vec![0u8; LONG_MESSAGE]).tag(2).post()?.wait_timeout(LONG)?;
            assert!(received.message() == pattern(LONG_MESSAGE, 2));
            later.wait_timeout(LONG)?;
        }
        Ok(())
    }

    #[on(rxm)]
    fn a_refused_write_fails_if_it_is_delivered(provider: &str) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open(&info(provider, Caps::TAGGED | Caps::RMA))?;
        let gone = MemoryRegion::new(&b, &Memory::<u8>::zeroed(LONG_MESSAGE)?, Access::REMOTE_WRITE)?.remote();
        for len in [8, LONG_MESSAGE] {
            let write = a.write(to_b, pattern(len, 0), &gone).delivered().post()?;
            assert_fails(write.wait_timeout(LONG), ErrorKind::Unreachable, "");
            exchange(&a, to_b, &b, 8, 1)?;
        }
        Ok(())
    }

    #[on(rxm)]
    fn nothing_is_delivered_to_a_stopped_process(provider: &str) -> TestResult {
        let us = open(provider, Caps::MSG)?;
        let other = Other::start(&us)?;
        let peer = us.insert(&other.address)?;
        Other::call(&us, peer, 8)?;
        other.stop()?;
        let mut sends = Vec::new();
        for len in [0, 8, SHORT, SEGMENTED] {
            sends.push(us.send(peer, pattern(len, 1)).tag(1).delivered().post()?);
            sends.push(us.send(peer, pattern(len, 1)).tag(1).data(5).delivered().post()?);
        }
        sends.push(us.send(peer, pattern(SHORT, 1)).delivered().post()?);
        let undelivered = us.send(peer, pattern(SHORT, 1)).post()?;
        undelivered.wait_timeout(LONG)?;
        poll(&us, SOON)?;
        assert!(sends.iter().all(|send| !send.is_done()), "delivered to a stopped process");
        other.resume()?;
        for send in sends {
            send.wait_timeout(LONG)?;
        }
        Ok(())
    }

    /// The pestered endpoint is another process's, so that if it hangs, this test still ends.
    #[on(rxm, tcp)]
    fn stray_traffic_stops_nothing(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let server = Other::start(&us)?;
        let port = server.address.socket_address().expect("it is an IP address");
        // tcp's version, the kind of a request, and the length of what follows.
        let header = |len: u8| [&[3, 0, 0, len][..], &[0; 28]].concat();
        let kinds = [
            Vec::new(),
            b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n".to_vec(),
            pattern(5000, 1),
            header(24)[..5].to_vec(),
            header(24),
            [header(24), vec![1; 10]].concat(),
            [header(24), vec![1; 24]].concat(),
            header(0),
        ];
        let mut kept = Vec::new();
        let peer = us.insert(&server.address)?;
        for bytes in &kinds {
            TcpStream::connect(port)?.write_all(bytes)?;
            let mut stray = TcpStream::connect(port)?;
            stray.write_all(bytes)?;
            kept.push(stray);
        }
        // Its connection is accepted after all of those.
        Other::call(&us, peer, SHORT)?;
        TcpStream::connect(port)?.write_all(&header(0))?;
        poll(&us, SOON)?;
        Other::call(&us, peer, LONG_MESSAGE)?;
        server.finish()
    }

    #[on(rxm)]
    fn a_dropped_region_is_not_reached(provider: &str) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open(&info(provider, Caps::TAGGED | Caps::RMA | Caps::ATOMIC))?;
        let memory = Memory::<u8>::zeroed(SEGMENTED)?;
        let gone = MemoryRegion::new(&b, &memory, Access::all())?.remote();
        let atomic = a.fetch_atomic(to_b, atomic::Sum, vec![1u8], &gone).post()?.wait_timeout(LONG);
        assert_ne!(atomic.unwrap_err().kind(), ErrorKind::TimedOut);
        for len in [8, SEGMENTED] {
            // With no `delivered`, it is over when it has left.
            unless_unreachable(a.write(to_b, vec![7u8; len], &gone).post()?.wait_timeout(LONG));
            assert_fails(a.read(to_b, vec![0u8; len], &gone).post()?.wait_timeout(LONG), ErrorKind::Unreachable, "");
            exchange(&a, to_b, &b, len, 1)?;
        }
        assert!(memory.to_vec(..)?.iter().all(|&byte| byte == 0), "written after the region was dropped");
        Ok(())
    }

    #[on(rxm)]
    fn collectives_on_one_side_do_no_harm(provider: &str) -> TestResult {
        let caps = Caps::MSG | Caps::SOURCE;
        let Pair { a, b, to_a, to_b, .. } = Pair::of(open(provider, caps)?, open(provider, caps | Caps::COLLECTIVE)?)?;
        let _threads = [a.domain().progress_thread()?, b.domain().progress_thread()?];
        for (from, peer, to, source) in [(&a, to_b, &b, to_a), (&b, to_a, &a, to_b)] {
            // One tag for all, which must keep their order.
            let lens = [0, 8, SEGMENTED, SHORT, 16 << 10, LONG_MESSAGE, 8];
            let receives = lens.map(|_| to.recv(vec![0u8; LONG_MESSAGE]).tag(7).post());
            let sends = lens.map(|len| from.send(peer, pattern(len, 3)).tag(7).data(len as u64).post());
            for ((len, receive), send) in lens.into_iter().zip(receives).zip(sends) {
                let received = receive?.wait_timeout(LONG)?;
                assert!(received.message() == pattern(len, 3));
                assert_eq!((received.data(), received.source()), (Some(len as u64), Some(source)));
                send?.wait_timeout(LONG)?;
            }
        }
        Ok(())
    }
}

/// There is no sink then.
#[test]
fn a_long_message_is_truncated_where_buffers_must_be_registered() {
    isolated_under(&["with-test-layer"], &[], || {
        let layer = Layer::loaded();
        layer.set("demand.mr_local", 1);
        let Pair { a, b, to_b, .. } = Pair::open(&info(RXM, Caps::TAGGED))?;
        for len in [SHORT, SEGMENTED, LONG_MESSAGE] {
            for (room, is_early) in [0, 100, len - 1]
                .into_iter()
                .flat_map(|room| [(room, false), (room, true)])
            {
                let halves = (pattern(len / 2, 1), pattern(len / 2, 2));
                let receive = || b.recv(vec![0u8; room]).tag(1).post();
                let expected = (!is_early).then(receive);
                let send = a.send(to_b, halves).tag(1).post()?;
                if is_early {
                    await_early(&b, 1)?;
                }
                assert_fails(
                    expected.unwrap_or_else(receive)?.wait_timeout(LONG),
                    ErrorKind::Truncated,
                    "",
                );
                send.wait_timeout(LONG)?;
                exchange(&a, to_b, &b, len, 1)?;
            }
        }
        assert_eq!(layer.get("violations"), 0);
        Ok(())
    });
}

//! The faults of rxd.

use crate::{fixtures::*, lost_peers::free_port};
use libfabric::*;
use std::{
    net::UdpSocket,
    time::{Duration, Instant},
};
use support::*;

fn open_at(provider: &str, port: &str) -> Result<Endpoint> {
    let hints = hints(provider).caps(Caps::TAGGED).source("127.0.0.1", port);
    Endpoint::open(&Domain::open(&hints.first()?)?)
}

/// Leaves a message of 1 MiB halfway, and returns its sender.
fn begin_a_message(sender: Endpoint, to: &Endpoint, tag: u64) -> Result<Endpoint> {
    let peer = sender.insert(&to.address()?)?;
    drop(sender.send(peer, pattern(1 << 20, 0)).tag(tag).post()?);
    for turn in [to, &sender, to, &sender, to] {
        turn.domain().progress()?;
    }
    Ok(sender)
}

cases! {
    #[on(rxd)]
    fn stray_datagrams_do_no_harm(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::empty())?;
        let to_b = a.insert(&b.address()?)?;
        let stray = UdpSocket::bind("127.0.0.1:0")?;
        stray.connect(b.address()?.socket_address().expect("it is an IP address"))?;
        // More than the endpoint has buffers for. Some are what a peer of an earlier owner of the
        // port would send.
        for kind in 0..=255 {
            let mut stale = [0; 32];
            stale[..5].copy_from_slice(&[2, kind, 0, 0, 77]);
            for bytes in [&[][..], &[kind], &[kind; 100], &[kind; 2000], &stale] {
                stray.send(bytes)?;
                b.domain().progress()?;
            }
            exchange(&a, to_b, &b, 3000, kind.into())?;
        }
        Ok(())
    }

    /// The packet is what a peer of an earlier owner of the port would send, with the very number
    /// that comes next.
    #[on(rxd)]
    fn a_stale_message_is_not_taken_for_a_peers(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::empty())?;
        let to_b = a.insert(&b.address()?)?;
        exchange(&a, to_b, &b, 8, 1)?;
        let stale = [&[2, 1, 0x30, 0][..], &1_u32.to_ne_bytes(), &1_u64.to_ne_bytes(), &2_u64.to_ne_bytes(), b"too late"];
        let port = b.address()?.socket_address().expect("it is an IP address");
        UdpSocket::bind("127.0.0.1:0")?.send_to(&stale.concat(), port)?;
        exchange(&a, to_b, &b, 8, 2)
    }

    /// Nothing has waited for it in between, so no probe has found it absent.
    #[on(rxd, sockets)]
    fn a_restarted_peer_starts_afresh(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let port = free_port();
        let mut first = Other::start_at(&us, "127.0.0.1", &port)?;
        let peer = us.insert(&first.address)?;
        Other::call(&us, peer, 8)?;
        first.kill();

        let mut speaker = Other::start_at(&us, "127.0.0.1", &port)?;
        speaker.send(5000, 7)?;
        assert!(us.recv(vec![0u8; 5000]).tag(7).post()?.wait_timeout(LONG)?.message() == pattern(5000, 7));
        Other::call(&us, peer, 8)?;
        speaker.kill();

        let _listener = Other::start_at(&us, "127.0.0.1", &port)?;
        // It may have been sent to the one before.
        if let Err(failed) = us.send(peer, pattern(8, 9)).tag(9).post()?.wait_timeout(LONG) {
            assert_eq!(failed.kind(), ErrorKind::Unreachable, "{failed}");
        }
        Other::call(&us, peer, 100_000)
    }

    /// Whether it was posted before the message began or in the middle, and though it names no
    /// peer.
    #[on(rxd)]
    fn a_message_that_is_cut_short_fails_its_receive(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let receive = |tag| us.recv(vec![0u8; 1 << 20]).tag(tag).post();
        let begin = |tag| begin_a_message(open_at(provider, &free_port())?, &us, tag);
        let before = receive(1)?;
        let senders = [begin(1)?, begin(2)?, begin(3)?];
        let meanwhile = receive(2)?;
        drop(senders);
        for cut in [before, meanwhile] {
            assert_fails(cut.wait_timeout(Duration::from_secs(5)), ErrorKind::Unreachable, "");
        }
        // What nothing had asked for is as if it had never been sent, once its own sender is missed.
        let start = Instant::now();
        while us.peek(3).try_wait()?.is_some() {
            assert!(start.elapsed() < LONG, "the start of the message stays");
            poll(&us, SOON)?;
        }
        let other = open(provider, Caps::empty())?;
        let _moving = other.domain().progress_thread()?;
        exchange(&other, other.insert(&us.address()?)?, &us, 8, 3)
    }

    /// A probe finds the port open, and its new owner has nothing to say to us.
    #[on(rxd)]
    fn a_message_fails_if_its_sender_is_replaced_halfway(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let port = free_port();
        let cut = us.recv(vec![0u8; 1 << 20]).tag(1).post()?;
        drop(begin_a_message(open_at(provider, &port)?, &us, 1)?);
        // An acknowledgement that reached the successor would be answered.
        poll(&us, Duration::from_millis(50))?;
        let successor = open_at(provider, &port)?;
        let _moving = successor.domain().progress_thread()?;
        assert_fails(cut.wait_timeout(Duration::from_secs(10)), ErrorKind::Unreachable, "");
        exchange(&successor, successor.insert(&us.address()?)?, &us, 8, 2)
    }

    /// The receiver has asked meanwhile whether the sender still knows it.
    #[on(rxd)]
    fn a_message_may_pause_halfway(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let incoming = us.recv(vec![0u8; 1 << 20]).tag(1).post()?;
        let sender = begin_a_message(open(provider, Caps::empty())?, &us, 1)?;
        poll(&us, Duration::from_secs(1))?;
        let _moving = sender.domain().progress_thread()?;
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(1 << 20, 0), "the bytes are wrong");
        Ok(())
    }

    #[on(rxd, sockets)]
    fn a_refusal_is_an_error(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::RMA | Caps::ATOMIC)?;
        let to_b = a.insert(&b.address()?)?;
        let memory = Memory::<u8>::from_vec(pattern(300_000, 0));
        let gone = MemoryRegion::new(&b, &memory, Access::all())?.remote();
        let live = MemoryRegion::new(&b, &memory, Access::all())?;
        for len in [8, 5000, 300_000] {
            let before = a.read(to_b, vec![0u8; len], &live.remote()).post()?;
            let read = a.read(to_b, vec![0u8; len], &gone).post()?;
            let write = a.write(to_b, vec![1u8; len], &gone).delivered().post()?;
            let after = a.read(to_b, vec![0u8; len], &live.remote()).post()?;
            exchange(&a, to_b, &b, len, 1)?;
            assert_eq!(read.wait_timeout(LONG).unwrap_err().kind(), ErrorKind::AccessDenied);
            assert_eq!(write.wait_timeout(LONG).unwrap_err().kind(), ErrorKind::AccessDenied);
            for read in [before, after] {
                assert!(read.wait_timeout(LONG)? == pattern(300_000, 0)[..len], "the bytes are wrong");
            }
        }
        let gone = MemoryRegion::new(&b, &Memory::<u64>::zeroed(1)?, Access::all())?.remote();
        let sum = a.atomic(to_b, atomic::Sum, vec![1], &gone).post()?;
        assert_eq!(sum.wait_timeout(LONG).unwrap_err().kind(), ErrorKind::AccessDenied);
        if provider == "sockets" || version() >= Version::new(2, 6) {
            let fetch = a.fetch_atomic(to_b, atomic::Sum, vec![1], &gone).post()?;
            assert_eq!(fetch.wait_timeout(LONG).unwrap_err().kind(), ErrorKind::AccessDenied);
        }
        exchange(&a, to_b, &b, 8, 2)
    }

    #[on(rxd)]
    fn an_early_message_does_not_divert_a_long_one(provider: &str) -> TestResult {
        let (a, b) = (open(provider, Caps::empty())?, open(provider, Caps::empty())?);
        let to_b = a.insert(&b.address()?)?;
        let turn = || -> Result<()> { a.domain().progress().and(b.domain().progress()).map(drop) };
        let long = b.recv(vec![0u8; 1 << 20]).tag(2).post()?;
        let _early = a.send(to_b, pattern(3000, 1)).tag(1).post()?;
        let sent = a.send(to_b, pattern(1 << 20, 2)).tag(2).post()?;
        (0..3).try_for_each(|_| turn())?;
        assert!(!long.is_done(), "the long message should be half here");
        let early = b.recv(vec![0u8; 3000]).tag(1).post()?.wait_timeout(LONG)?;
        let _moving = a.domain().progress_thread()?;
        assert!(long.wait_timeout(LONG)?.message() == pattern(1 << 20, 2), "the long message is wrong");
        assert!(early.message() == pattern(3000, 1), "the early message is wrong");
        sent.wait_timeout(LONG)?;
        Ok(())
    }

    #[on(rxd)]
    fn messages_stay_in_order_around_reads(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::RMA)?;
        let to_b = a.insert(&b.address()?)?;
        let region = MemoryRegion::new(&b, &Memory::<u8>::zeroed(8)?, Access::REMOTE_READ)?;
        // These wait for the peer's welcome, after which the provider stops at each read.
        let reads: Result<Vec<_>> =
            (0..20).map(|_| Ok(a.read(to_b, vec![0u8; 8], &region.remote()).post()?)).collect();
        for number in 0..20_u8 {
            drop(a.send(to_b, vec![number]).tag(1).post()?);
            a.domain().progress()?;
        }
        for number in 0..20 {
            assert_eq!(b.recv(vec![0u8]).tag(1).post()?.wait_timeout(LONG)?.message(), [number]);
        }
        reads?.into_iter().try_for_each(|read| read.wait_timeout(LONG).map(drop))?;
        Ok(())
    }
}

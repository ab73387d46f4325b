//! The early messages of tcp's own reliable endpoints. The other providers show that the outcome is
//! the usual one.

use crate::fixtures::*;
use libfabric::*;
use std::time::{Duration, Instant};
use support::*;

/// More than the sockets between two processes hold.
const LARGE: usize = 48 << 20;

/// Leaves `sender` stopped, with part of a `LARGE` early message sent.
fn stop_halfway(us: &Endpoint, sender: &mut Other, tag: u64) -> TestResult {
    Other::call(us, us.insert(&sender.address)?, 8)?;
    sender.send(LARGE, tag)?;
    std::thread::sleep(Duration::from_millis(700));
    sender.stop()?;
    Ok(poll(us, SOON)?)
}

cases! {
    #[on(tcp, rxm, sockets, shm, rxd)]
    fn a_message_stays_with_its_endpoint(provider: &str) -> TestResult {
        let [a, b, c] = endpoints(provider, Caps::empty())?;
        b.insert(&a.address()?)?;
        let to_b = a.insert(&b.address()?)?;
        exchange(&a, to_b, &b, 8, 0)?;
        let _sent = a.send(to_b, pattern(8, 7)).tag(7).post()?;
        poll(&a, SOON)?;
        let thief = c.recv(vec![0u8; 8]).tag(7).post()?;
        assert!(!thief.done_within(SOON), "c received a message for b");
        assert_eq!(b.recv(vec![0u8; 8]).tag(7).post()?.wait_timeout(LONG)?.message(), pattern(8, 7));
        Ok(())
    }

    /// From a peer and from a stranger, whose message the provider would not hold for its claim.
    #[on(tcp, sockets)]
    fn a_claim_holds_and_sees_only_its_own_endpoint(provider: &str) -> TestResult {
        for (caps, is_known) in [Caps::empty(), Caps::DIRECTED_RECV].map(|caps| [(caps, true), (caps, false)]).concat() {
            let [a, b, c] = endpoints(provider, caps)?;
            is_known.then(|| b.insert(&a.address()?)).transpose()?;
            let to_b = a.insert(&b.address()?)?;
            let _sent = [a.send(to_b, pattern(100, 1)).tag(7).post()?, a.send(to_b, pattern(200, 2)).tag(7).post()?];
            poll(&a, Duration::from_millis(30))?;
            assert!(c.peek(7).try_wait()?.is_none(), "c saw a message for b");
            let claim = b.peek(7).claim().wait_timeout(LONG)?;
            assert_eq!(b.recv(vec![0u8; 200]).tag(7).post()?.wait_timeout(LONG)?.message(), pattern(200, 2));
            assert_eq!(claim.recv(vec![0u8; 200]).post()?.wait_timeout(LONG)?.message(), pattern(100, 1));
        }
        Ok(())
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn the_last_early_message_can_be_received_first(provider: &str) -> TestResult {
        for caps in [Caps::empty(), Caps::DIRECTED_RECV] {
            let us = open(provider, caps)?;
            let mut sender = Other::start(&us)?;
            let peer = us.insert(&sender.address)?;
            for tag in 100..200 {
                sender.send(8, tag)?;
            }
            for tag in (100..200).rev() {
                let receive = us.recv(vec![0u8; 8]).tag(tag);
                let receive = if caps.is_empty() { receive } else { receive.source(peer) };
                assert_eq!(receive.post()?.wait_timeout(LONG)?.message(), pattern(8, tag as u8));
            }
        }
        Ok(())
    }

    /// They add up to more than the library keeps unasked.
    #[on(tcp, rxm)]
    fn the_last_early_message_of_many_megabytes_comes_to_a_task(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::empty())?;
        let to_b = a.insert(&b.address()?)?;
        let len = |tag| if tag % 100 == 0 { 3 << 20 } else { 100_000 };
        let send = |tag| a.send(to_b, vec![tag as u8; len(tag)]).tag(tag).post();
        let _sent = (0..300).map(send).collect::<Result<Vec<_>, _>>()?;
        for tag in (0..300).rev() {
            let received = smol::block_on(b.recv(vec![0u8; len(tag)]).tag(tag).into_future())?;
            assert!(received.message() == vec![tag as u8; len(tag)], "message {tag} is wrong");
        }
        Ok(())
    }

    #[on(tcp, rxm, sockets)]
    fn the_last_early_message_may_follow_untagged_ones(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::MSG)?;
        let to_b = a.insert(&b.address()?)?;
        let _sent = (0..3).map(|seed| a.send(to_b, pattern(500, seed)).post()).collect::<Result<Vec<_>, _>>()?;
        exchange(&a, to_b, &b, 8, 1)?;
        assert_eq!(b.recv(vec![0u8; 500]).post()?.wait_timeout(LONG)?.message(), pattern(500, 0));
        let mut inbox = b.inbox(500).open()?;
        let _more = a.send(to_b, pattern(500, 3)).post()?;
        for seed in 1..4 {
            assert_eq!(*inbox.wait_message(LONG)?, pattern(500, seed));
        }
        Ok(())
    }

    #[on(tcp, rxm, sockets)]
    fn an_untagged_message_does_not_wait_for_another_endpoints(provider: &str) -> TestResult {
        let [a, b, c] = endpoints(provider, Caps::MSG)?;
        let peers = [a.insert(&b.address()?)?, a.insert(&c.address()?)?];
        exchange(&a, peers[0], &b, 8, 0)?;
        exchange(&a, peers[1], &c, 8, 0)?;
        let start = Instant::now();
        for seed in 0..20 {
            for peer in peers {
                a.send(peer, pattern(8, seed)).wait()?;
                poll(&a, Duration::from_millis(1))?;
            }
            for receiver in [&c, &b] {
                assert_eq!(receiver.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?.message(), pattern(8, seed));
            }
        }
        assert!(start.elapsed() < Duration::from_secs(3), "each waited for a patrol");
        Ok(())
    }

    #[on(tcp, rxm, shm)]
    fn an_early_message_is_counted_when_it_is_received(provider: &str) -> TestResult {
        let a = open(provider, Caps::empty())?;
        let counter = Counter::open(a.domain())?;
        let b = Endpoint::builder(a.domain()).counter(&counter, Counted::RECV).open()?;
        b.insert(&a.address()?)?;
        let to_b = a.insert(&b.address()?)?;
        let _sent = a.send(to_b, pattern(8, 1)).tag(1).post()?;
        exchange(&a, to_b, &b, 8, 2)?;
        assert_eq!(counter.read()?, 1);
        let receive = b.recv(vec![0u8; 8]).tag(1).post()?;
        assert_eq!(counter.wait_reached(2, LONG)?, 2);
        assert_eq!(receive.wait_timeout(LONG)?.message(), pattern(8, 1));
        assert_eq!((counter.read()?, counter.errors()?), (2, 0));
        Ok(())
    }

    #[on(tcp, rxm)]
    fn a_sender_killed_halfway_does_no_harm(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let (mut doomed, mut healthy) = (Other::start(&us)?, Other::start(&us)?);
        stop_halfway(&us, &mut doomed, 7)?;
        doomed.kill();
        poll(&us, SOON)?;
        healthy.send(100, 7)?;
        // A provider that has only heard of the first message fails the receive that takes it.
        let receive = || us.recv(vec![0u8; LARGE]).tag(7).post()?.wait_timeout(LONG);
        let received = receive().or_else(|failed| match failed.kind() {
            ErrorKind::Unreachable => receive(),
            _ => Err(failed),
        });
        assert_eq!(received?.message(), pattern(100, 7));
        Ok(())
    }

    #[on(tcp, rxm)]
    fn a_sender_stopped_halfway_holds_up_nobody_and_keeps_its_order(provider: &str) -> TestResult {
        let us = open(provider, Caps::MSG)?;
        let (mut slow, healthy) = (Other::start(&us)?, Other::start(&us)?);
        stop_halfway(&us, &mut slow, 7)?;
        let receives = [us.recv(vec![0u8; LARGE]).tag(7).post()?, us.recv(vec![0u8; LARGE]).tag(7).post()?];
        Other::call(&us, us.insert(&healthy.address)?, 100_000)?;
        slow.resume()?;
        slow.send(100, 7)?;
        for (receive, len) in receives.into_iter().zip([LARGE, 100]) {
            assert!(receive.wait_timeout(LONG)?.message() == pattern(len, 7), "the message of {len} bytes is wrong");
        }
        Ok(())
    }

    #[on(tcp)]
    fn a_program_that_we_start_inherits_no_parameter(provider: &str) -> TestResult {
        open(provider, Caps::empty())?;
        let output = std::process::Command::new("env").output()?;
        assert!(!String::from_utf8_lossy(&output.stdout).contains("FI_TCP_MAX_SAVED"));
        Ok(())
    }
}

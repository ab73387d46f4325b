//! shm's transfers, when a peer is slow, stops, dies or refuses.

use crate::fixtures::*;
use libfabric::*;
use std::time::{Duration, Instant};
use support::*;

cases! {
    #[on(tcp, rxm, sockets, shm, rxd)]
    fn a_dropped_region_is_out_of_reach(provider: &str) -> TestResult {
        for len in [8, 64 << 10, 4 << 20] {
            let [a, b] = endpoints(provider, Caps::RMA)?;
            let to_b = a.insert(&b.address()?)?;
            exchange(&a, to_b, &b, 8, 0)?;
            let memory = Memory::<u8>::zeroed(len)?;
            let remote = MemoryRegion::new(&b, &memory, Access::REMOTE_WRITE)?.remote();
            let _write = a.write(to_b, vec![7u8; len], &remote).post()?;
            poll(&a, SOON)?;
            assert!(memory.to_vec(..)?.iter().all(|&byte| byte == 0), "{len} bytes were written after the drop");
        }
        Ok(())
    }

    #[on(shm)]
    fn a_region_may_go_while_it_is_read_in_segments(provider: &str) -> TestResult {
        // As in a container that forbids cross-memory attach.
        isolated_under(&[], &[("FI_SHM_DISABLE_CMA", "1")], || {
            const LEN: usize = 16 << 20;
            let (a, b) = (open(provider, Caps::RMA)?, open(provider, Caps::RMA)?);
            let region = MemoryRegion::new(&b, &Memory::from_vec(pattern(LEN, 3)), Access::REMOTE_READ)?;
            let (to_b, remote) = (a.insert(&b.address()?)?, region.remote());
            drive(&b, a.read(to_b, vec![0u8; 8], &remote).post()?)?;
            let read = a.read(to_b, vec![0u8; LEN], &remote).post()?;
            b.domain().progress()?;
            drop(region);
            // These take the place of a record that was freed.
            let _litter: Vec<_> = (16..256).step_by(8).flat_map(|len| vec![vec![0x55u8; len]; 8]).collect();
            assert!(drive(&b, read)? == pattern(LEN, 3), "the bytes are wrong");
            Ok(())
        });
        Ok(())
    }

    #[on(shm)]
    fn a_refused_access_is_an_error(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::RMA | Caps::ATOMIC)?;
        refuse_each_access(&a, &b)
    }

    #[on(shm)]
    fn a_refused_access_is_an_error_in_segments(provider: &str) -> TestResult {
        isolated_under(&[], &[("FI_SHM_DISABLE_CMA", "1")], || {
            let [a, b] = endpoints(provider, Caps::RMA | Caps::ATOMIC)?;
            refuse_each_access(&a, &b)
        });
        Ok(())
    }

    #[on(shm)]
    fn refusals_are_told_from_successes_while_threads_poll(provider: &str) -> TestResult {
        let domain = Domain::open(&info(provider, Caps::TAGGED | Caps::RMA))?;
        let (transmits, receives) = (CompletionQueue::open(&domain)?, CompletionQueue::open(&domain)?);
        let a = Endpoint::builder(&domain).transmit_queue(&transmits).receive_queue(&receives).open()?;
        let b = Endpoint::open(&domain)?;
        let to_b = a.insert(&b.address()?)?;
        let memory = Memory::from_vec(pattern(5000, 1));
        let (kept, gone) = (MemoryRegion::new(&b, &memory, Access::all())?, dropped_region(&b, 5000)?);
        let remote = kept.remote();
        let last = a.recv(vec![0u8; 8]).tag(5).post()?;
        std::thread::scope(|threads| {
            let poller = threads.spawn(|| last.wait_timeout(LONG).is_ok());
            let read = |number| a.read(to_b, vec![0u8; 5000], if number % 10 == 0 { &gone } else { &remote }).post();
            for (number, read) in (0..1500).map(read).collect::<Result<Vec<_>, _>>()?.into_iter().enumerate() {
                match number % 10 {
                    0 => assert_fails(read.wait_timeout(LONG), ErrorKind::AccessDenied, "fi_read"),
                    _ => assert!(read.wait_timeout(LONG)? == pattern(5000, 1), "the bytes are wrong"),
                }
            }
            b.send(b.insert(&a.address()?)?, pattern(8, 0)).tag(5).post()?.wait_timeout(LONG)?;
            assert!(poller.join().unwrap());
            Ok(())
        })
    }

    #[on(shm)]
    fn refused_writes_do_not_use_up_the_target(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::RMA)?;
        let (to_b, gone) = (a.insert(&b.address()?)?, dropped_region(&b, 4000)?);
        for _ in 0..2500 {
            let write = a.write(to_b, pattern(4000, 0), &gone).post()?.wait_timeout(LONG);
            // Only there may a write that is not `delivered` hear of its refusal.
            if version() == Version::new(2, 5) && write.is_err() {
                assert_fails(write, ErrorKind::AccessDenied, "");
            } else {
                write?;
            }
        }
        (0..1500).try_for_each(|tag| exchange(&a, to_b, &b, 4000, tag))
    }

    #[on(shm)]
    fn a_slow_peer_holds_up_nobody_else(provider: &str) -> TestResult {
        let [us, slow, healthy] = endpoints(provider, Caps::empty())?;
        let (to_slow, to_healthy) = (us.insert(&slow.address()?)?, us.insert(&healthy.address()?)?);
        let mut unwanted = Vec::new();
        exchange(&us, to_slow, &slow, 8, 0)?;
        // More than twice round the ring of responses.
        for tag in 0..2500 {
            if tag % 100 == 0 {
                unwanted.push((tag, us.send(to_slow, pattern(5000, tag as u8)).tag(tag).post()?));
            }
            let incoming = healthy.recv(vec![0u8; 5000]).tag(tag).post()?;
            let outgoing = us.send(to_healthy, vec![tag as u8; 5000]).tag(tag).post()?;
            (0..4).try_for_each(|_| us.domain().progress().map(drop))?;
            assert!(outgoing.is_done() || tag == 0, "only the first may have to wait");
            outgoing.wait_timeout(LONG)?;
            assert!(incoming.wait_timeout(LONG)?.message() == [tag as u8; 5000], "the bytes are wrong");
        }
        for (tag, sent) in unwanted.into_iter().rev() {
            assert!(!sent.is_done());
            let received = slow.recv(vec![0u8; 5000]).tag(tag).post()?.wait_timeout(LONG)?;
            assert!(received.message() == pattern(5000, tag as u8), "the bytes are wrong");
            sent.wait_timeout(LONG)?;
        }
        Ok(())
    }

    #[on(shm)]
    fn a_stopped_peer_holds_up_nobody_else(provider: &str) -> TestResult {
        let us = open(provider, Caps::RMA)?;
        let (stopped, healthy) = (Other::start(&us)?, Other::start(&us)?);
        let (to_stopped, to_healthy) = (us.insert(&stopped.address)?, us.insert(&healthy.address)?);
        Other::call(&us, to_stopped, 8)?;
        poll(&us, SOON)?;
        stopped.stop()?;
        let read = |peer, other: &Other| us.read(peer, vec![0u8; 1 << 20], other.region.as_ref().unwrap()).post();
        let late = read(to_stopped, &stopped)?;
        Other::call(&us, to_healthy, 100_000)?;
        assert!(read(to_healthy, &healthy)?.wait_timeout(LONG)? == pattern(1 << 20, 0), "the bytes are wrong");
        stopped.resume()?;
        assert!(late.wait_timeout(LONG)? == pattern(1 << 20, 0), "the late bytes are wrong");
        Ok(())
    }

    #[on(shm)]
    fn transmits_to_the_dead_end_and_give_back_their_places(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let (mut victim, healthy) = (Other::start(&us)?, Other::start(&us)?);
        let (to_victim, to_healthy) = (us.insert(&victim.address)?, us.insert(&healthy.address)?);
        Other::call(&us, to_victim, 8)?;
        poll(&us, SOON)?;
        victim.stop()?;
        let sends = (0..1100).map(|_| us.send(to_victim, pattern(5000, 0)).tag(9).post());
        let sends = sends.collect::<Result<Vec<_>, _>>()?;
        victim.kill();
        for send in sends {
            assert_fails(send.wait_timeout(Duration::from_secs(5)), ErrorKind::Unreachable, "");
        }
        Other::call(&us, to_healthy, 100_000)
    }

    #[on(shm)]
    fn dead_senders_do_not_use_up_the_receiver(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let healthy = Other::start(&us)?;
        let to_healthy = us.insert(&healthy.address)?;
        for _ in 0..2 {
            let mut victim = Other::start(&us)?;
            Other::call(&us, us.insert(&victim.address)?, 8)?;
            (0..600).try_for_each(|_| victim.send(5000, 9))?;
            std::thread::sleep(2 * SOON);
            victim.kill();
            let receives = (0..600).map(|_| us.recv(vec![0u8; 5000]).tag(9).post());
            let _receives = receives.collect::<Result<Vec<_>, _>>()?;
            poll(&us, 3 * SOON)?;
        }
        Other::call(&us, to_healthy, 100_000)
    }

    #[on(shm)]
    fn a_sender_killed_in_full_flow_does_not_stop_the_receiver(provider: &str) -> TestResult {
        const VICTIMS: usize = 8;
        many_processes(VICTIMS + 1, |rank, links| {
            let us = open(provider, Caps::RMA)?;
            if rank > 0 {
                let (target, remote) = (links[0].introduce(&us)?, RemoteRegion::from_bytes(&links[0].receive()?)?);
                let (start, mut bytes) = (Instant::now(), vec![1u8; 4000]);
                while start.elapsed() < LONG {
                    bytes = us.write(target, bytes, &remote).post()?.wait_timeout(LONG)?;
                }
                return Err("it was not killed".into());
            }
            let healthy = Endpoint::open(us.domain())?;
            let to_us = healthy.insert(&us.address()?)?;
            for link in links {
                let memory = Memory::<u8>::zeroed(4000)?;
                let region = MemoryRegion::new(&us, &memory, Access::REMOTE_WRITE)?;
                link.introduce(&us)?;
                link.send(&region.remote().to_bytes())?;
                let start = Instant::now();
                while memory.to_vec(..1)? == [0] || start.elapsed() < SHORT {
                    assert!(start.elapsed() < LONG, "nothing was written");
                    us.domain().progress()?;
                }
                link.kill();
                exchange(&healthy, to_us, &us, 4000, 0)?;
            }
            Ok(())
        });
        Ok(())
    }
}

fn dropped_region(target: &Endpoint, len: usize) -> Result<RemoteRegion> {
    Ok(MemoryRegion::new(target, &Memory::<u8>::zeroed(len)?, Access::all())?.remote())
}

fn refuse_each_access(a: &Endpoint, b: &Endpoint) -> TestResult {
    const LONGEST: usize = 3 << 20;
    let to_b = a.insert(&b.address()?)?;
    let gone = dropped_region(b, LONGEST)?;
    let kept = MemoryRegion::new(b, &Memory::from_vec(pattern(LONGEST, 1)), Access::all())?;
    for len in [8, 1000, 100_000, LONGEST] {
        let read = a.read(to_b, vec![0u8; len], &gone).post()?;
        let write = a.write(to_b, pattern(len, 2), &gone).delivered().post()?;
        let sum = a.fetch_atomic(to_b, atomic::Sum, vec![1u8], &gone).post()?;
        let admitted = a.read(to_b, vec![0u8; len], &kept.remote()).post()?;
        assert!(
            admitted.wait_timeout(LONG)? == pattern(LONGEST, 1)[..len],
            "the bytes are wrong"
        );
        assert_fails(read.wait_timeout(LONG), ErrorKind::AccessDenied, "fi_read");
        assert_fails(
            write.wait_timeout(LONG),
            ErrorKind::AccessDenied,
            "fi_write",
        );
        assert_fails(
            sum.wait_timeout(LONG),
            ErrorKind::AccessDenied,
            "fi_fetch_atomic",
        );
        exchange(a, to_b, b, len, 0)?;
    }
    Ok(())
}

/// Waits for a transmit whose target has a domain of its own.
fn drive(target: &Endpoint, op: Op<Vec<u8>>) -> Result<Vec<u8>> {
    let start = Instant::now();
    while !op.is_done() && start.elapsed() < LONG {
        target.domain().progress()?;
    }
    Ok(op.wait_timeout(SHORT)?)
}

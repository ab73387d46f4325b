//! Counters, and operations that only a counter reports.

use crate::*;

/// `a` has selective completion, and the counter counts its writes.
fn counting(info: &Info) -> Result<(Pair, Counter)> {
    let domain = Domain::open(info)?;
    let counter = Counter::open(&domain)?;
    let a = Endpoint::builder(&domain)
        .selective_completion()
        .counter(&counter, Counted::WRITE)
        .open()?;
    Ok((Pair::of(a, Endpoint::open(&domain)?)?, counter))
}

#[test]
fn a_counter_is_read_changed_and_awaited() {
    on(&providers(), Caps::RMA, |info| {
        let counter = Counter::open(&Domain::open(info)?)?;
        assert_eq!((counter.read()?, counter.errors()?), (0, 0));
        counter.set(40)?;
        counter.add(2)?;
        assert_eq!((counter.read()?, counter.wait_reached(41, LONG)?), (42, 42));
        let start = std::time::Instant::now();
        assert_fails(
            counter.wait_reached(43, SHORT),
            ErrorKind::TimedOut,
            "only 42 of 43",
        );
        assert!(start.elapsed() >= SHORT);

        counter.add_errors(2)?;
        assert_eq!(
            (counter.errors()?, counter.wait_reached(42, LONG)?),
            (2, 42)
        );
        assert_fails(
            counter.wait_reached(43, LONG),
            ErrorKind::Other,
            "2 counted operations failed",
        );
        counter.set_errors(0)?;
        std::thread::scope(|threads| {
            threads.spawn(|| counter.add(1));
            assert_eq!(counter.wait_reached(43, LONG)?, 43);
            Ok(())
        })
    });
}

#[test]
fn each_kind_of_operation_has_its_count() {
    on(&providers(), Caps::RMA | Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let kinds = [Counted::WRITE, Counted::READ, Counted::SEND, Counted::RECV];
        let counters = kinds
            .iter()
            .map(|_| Counter::open(&domain))
            .collect::<Result<Vec<_>>>()?;
        let bound = counters
            .iter()
            .zip(kinds)
            .fold(Endpoint::builder(&domain), |a, (each, kind)| {
                a.counter(each, kind)
            });
        let Pair {
            a, b, to_a, to_b, ..
        } = Pair::of(bound.open()?, Endpoint::open(&domain)?)?;
        let region = exposed(&b, vec![0_u8; 100_000])?;
        for len in [1, 1000, 100_000] {
            a.write(to_b, vec![1; len], &region.remote()).wait()?;
            a.read(to_b, vec![0; len], &region.remote()).wait()?;
        }
        a.write(to_b, &[1], &region.remote()).inject().wait()?;
        for (from, to, peer) in [(&a, &b, to_b), (&a, &b, to_b), (&b, &a, to_a)] {
            let incoming = to.recv(vec![0_u8]).post()?;
            from.send(peer, b"!").wait()?;
            incoming.wait_timeout(LONG)?;
        }
        for ((counter, count), kind) in counters.iter().zip([4, 3, 2, 1]).zip(kinds) {
            assert_eq!(counter.wait_reached(count, LONG)?, count, "{kind:?}");
        }
        Ok(())
    });
}

#[test]
fn a_target_counts_its_peers_accesses() {
    on(&["sockets", "shm"], Caps::RMA | Caps::RMA_EVENT, |info| {
        let domain = Domain::open(info)?;
        let writes = Counter::open(&domain)?;
        let reads = Counter::open(&domain)?;
        let b = Endpoint::builder(&domain)
            .counter(&writes, Counted::REMOTE_WRITE)
            .counter(&reads, Counted::REMOTE_READ);
        let Pair { a, b, to_b, .. } = Pair::of(Endpoint::open(&domain)?, b.open()?)?;
        let region = exposed(&b, vec![0_u8; 100_000])?;
        for len in [1, 100_000] {
            a.write(to_b, vec![1; len], &region.remote()).wait()?;
        }
        a.read(to_b, vec![0], &region.remote()).wait()?;
        assert_eq!(
            (writes.wait_reached(2, LONG)?, reads.wait_reached(1, LONG)?),
            (2, 1)
        );
        Ok(())
    });
}

#[test]
fn a_region_counts_the_writes_to_it_alone() {
    on(&["sockets"], Caps::RMA | Caps::RMA_EVENT, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let counter = Counter::open(&domain)?;
        let other = exposed(&b, vec![0_u8])?;
        let counted = MemoryRegion::with_counter(&b, &Memory::<u8>::zeroed(1)?, BOTH, &counter)?;
        for region in [&other, &counted, &other, &counted] {
            a.write(to_b, &[1], &region.remote()).delivered().wait()?;
        }
        assert_eq!(counter.wait_reached(2, LONG)?, 2);
        drop(counter);
        a.write(to_b, &[2], &counted.remote()).delivered().wait()?;
        assert_eq!(counted.memory().to_vec(..)?, [2]);
        Ok(())
    });
}

#[test]
fn counts_that_would_be_wrong_are_refused() {
    on(&["tcp", "shm"], Caps::RMA, |info| {
        let domain = Domain::open(info)?;
        let other = Domain::open(info)?;
        let counter = Counter::open(&domain)?;
        let foreign = Counter::open(&other)?;
        let memory = Memory::<u8>::zeroed(1)?;
        let bound = |counter, events| Endpoint::builder(&domain).counter(counter, events);
        let on_region = |counter| MemoryRegion::with_counter(&domain, &memory, BOTH, counter);
        assert_fails(
            bound(&foreign, Counted::WRITE).open(),
            ErrorKind::InvalidInput,
            "belongs to",
        );
        assert_fails(on_region(&foreign), ErrorKind::InvalidInput, "belongs to");
        assert_fails(
            bound(&counter, Counted::empty()).open(),
            ErrorKind::InvalidInput,
            "cannot count",
        );
        let twice = bound(&counter, Counted::WRITE).counter(&counter, Counted::WRITE);
        assert_fails(twice.open(), ErrorKind::InvalidInput, "two counters");
        assert_fails(on_region(&counter), ErrorKind::Unsupported, "");
        Ok(())
    });
    on(&["shm"], Caps::RMA | Caps::RMA_EVENT, |info| {
        let domain = Domain::open(info)?;
        let region = MemoryRegion::with_counter(
            &domain,
            &Memory::<u8>::zeroed(1)?,
            BOTH,
            &Counter::open(&domain)?,
        );
        assert_fails(region, ErrorKind::Unsupported, "fi_mr_bind");
        Ok(())
    });
    on(&["tcp"], Caps::RMA, |info| {
        let domain = Domain::open(info)?;
        let endpoint = Endpoint::builder(&domain)
            .counter(&Counter::open(&domain)?, Counted::REMOTE_WRITE)
            .open();
        assert_fails(
            endpoint,
            ErrorKind::Unsupported,
            "only the remote writes that carry immediate data",
        );
        Ok(())
    });
}

#[test]
fn a_counted_write_says_how_often_it_is_counted() {
    on(&providers(), Caps::RMA, |info| {
        let (
            Pair {
                domain, a, b, to_b, ..
            },
            counter,
        ) = counting(info)?;
        let source = exposed(&a, vec![1_u8, 2, 3])?;
        let target = exposed(&b, vec![0_u8; 3])?;
        let source = source.slice(..)?;
        let remote = target.remote();
        assert_eq!(
            a.write(to_b, source.clone(), &remote)
                .delivered()
                .post_counted()?,
            1
        );
        counter.wait_reached(1, LONG)?;
        assert_eq!(
            a.write_pages(to_b, source, &remote, 1, [(0, 2), (1, 1), (2, 0)])
                .post_counted()?,
            3
        );
        a.flush(LONG)?;
        assert_eq!(counter.wait_reached(4, LONG)?, 4);
        await_contents(&domain, &target, &[3, 2, 1])
    });
}

#[test]
fn counted_writes_outlive_their_source_and_are_awaited_by_counter() {
    on(&providers(), Caps::RMA, |info| {
        let (
            Pair {
                domain,
                a,
                b,
                to_a,
                to_b,
            },
            counter,
        ) = counting(info)?;
        let data = pattern(1 << 20, 1);
        let source = exposed(&a, data.clone())?;
        let target = exposed(&b, vec![0_u8; 1 << 20])?;
        // More than a provider's queue holds.
        for start in (0..3000).map(|place| place * 8) {
            a.write(
                to_b,
                source.slice(start..start + 8)?,
                &target.remote().slice(start..)?,
            )
            .post_counted()?;
        }
        a.write(
            to_b,
            source.slice(24_000..)?,
            &target.remote().slice(24_000..)?,
        )
        .post_counted()?;
        let plain = b
            .write(to_a, target.slice(..1)?, &source.remote())
            .post_counted();
        assert_fails(plain, ErrorKind::InvalidInput, "selective_completion");
        drop(source);
        assert_eq!(counter.wait_reached(3001, LONG)?, 3001);
        await_contents(&domain, &target, &data)?;
        assert_eq!(
            a.read(to_b, vec![0; 4], &target.remote())
                .post()?
                .wait_timeout(LONG)?,
            data[..4]
        );
        assert!(a.transmit_queue().try_event().is_none());
        Ok(())
    });
}

#[test]
fn counted_operations_make_no_completion_entry() {
    with_layer(|layer| {
        for caps in [Caps::RMA, Caps::RMA | Caps::ATOMIC] {
            on(&providers(), caps, |info| {
                let (
                    Pair {
                        domain, a, b, to_b, ..
                    },
                    counter,
                ) = counting(info)?;
                let source = exposed(&a, vec![3_u64])?;
                let target = exposed(&b, vec![0_u64])?;
                // The next entry that any queue gives would spring this.
                let arm = || layer.set("cq.fail", libc::EIO.into());
                // As `post_counted` says.
                let needs_entries = info.provider() == "sockets"
                    || (info.provider().ends_with("ofi_rxm") && caps.contains(Caps::ATOMIC))
                    || (info.provider() == "efa" && version() < Version::new(2, 6));
                if !needs_entries {
                    arm();
                }
                for _ in 0..10 {
                    match caps.contains(Caps::ATOMIC) {
                        true => a
                            .atomic(to_b, atomic::Sum, source.slice(..)?, &target.remote())
                            .post_counted()?,
                        false => a
                            .write(to_b, source.slice(..)?, &target.remote())
                            .post_counted()?,
                    };
                }
                assert_eq!(counter.wait_reached(10, LONG)?, 10);
                await_contents(
                    &domain,
                    &target,
                    &[if caps.contains(Caps::ATOMIC) { 30 } else { 3 }],
                )?;
                assert!(a.transmit_queue().wait_event(SHORT).is_err());
                if needs_entries {
                    arm();
                }
                assert_ne!(layer.get("cq.fail"), 0, "a queue gave an entry");
                let usual = a
                    .write(to_b, vec![1], &target.remote())
                    .delivered()
                    .post()?
                    .wait_timeout(LONG);
                assert_eq!(usual.unwrap_err().error().code(), Some(libc::EIO));
                Ok(())
            });
        }
        Ok(())
    });
}

#[test]
fn a_counted_write_that_fails_is_an_event_and_no_success() {
    on(&["sockets", "tcp"], Caps::RMA, |info| {
        let (Pair { a, b, to_b, .. }, counter) = counting(info)?;
        let source = exposed(&a, vec![1_u8])?;
        let stale = exposed(&b, vec![0_u8])?.remote();
        a.write(to_b, source.slice(..)?, &stale)
            .delivered()
            .post_counted()?;
        let event = a.transmit_queue().wait_event(LONG)?;
        assert!(
            matches!(&event, Event::Error(error) if error.code() > Some(0)),
            "{event:?}"
        );
        // tcp does not count what fails with its connection.
        match info.provider() {
            "sockets" => assert_fails(
                counter.wait_reached(1, LONG),
                ErrorKind::Other,
                "counted operations failed",
            ),
            _ => assert_fails(
                counter.wait_reached(1, SHORT),
                ErrorKind::TimedOut,
                "only 0 of 1",
            ),
        }
        Ok(())
    });
}

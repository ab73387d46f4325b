//! What is refused before a provider sees it, and what the target's provider refuses.

use crate::*;
use ErrorKind::{AccessDenied, InvalidInput, Unsupported};

#[test]
fn bad_transfers_never_reach_the_provider_and_give_their_buffer_back() {
    with_layer(|layer| {
        // Opening an endpoint may post something.
        let each_pair = |caps, refusals: &dyn Fn(&Pair, &Endpoint) -> TestResult| {
            each_pair(caps, |pair| {
                let stranger = Endpoint::open(&Domain::open(pair.a.info())?)?;
                let before = layer.get("calls.post");
                refusals(pair, &stranger).map(|()| assert_eq!(layer.get("calls.post"), before))
            });
        };
        each_pair(Caps::RMA, &|Pair {
                                   a, b, to_a, to_b, ..
                               },
                               stranger| {
            let region = exposed(b, vec![0_u32; 4096])?;
            let to_b = *to_b;
            let remote = region.remote();
            let two = region.remote().slice(..2)?;
            let refused = |result: OpResult<Vec<u32>>, kind, part: &str| {
                let (error, buffer) = result.expect_err(part).into_parts();
                assert!(buffer.is_some_and(|buffer| buffer.iter().all(|&element| element == 1)));
                assert_fails(Err::<(), _>(error), kind, part);
            };
            refused(
                a.write(to_b, vec![1; 3], &two).wait(),
                InvalidInput,
                "12 bytes, and the remote region only 8",
            );
            refused(
                a.read(to_b, vec![1; 3], &two).wait(),
                InvalidInput,
                "only 8",
            );
            refused(
                a.write_scattered(to_b, vec![1; 5], &[two.clone(), two.clone()])
                    .wait(),
                InvalidInput,
                "only 16",
            );
            refused(
                a.read_gathered(to_b, vec![1], &[]).wait(),
                InvalidInput,
                "no remote region",
            );
            refused(
                a.write(to_b, vec![1; 4096], &remote).inject().wait(),
                InvalidInput,
                "to inject",
            );
            refused(
                a.write(*to_a, vec![1], &remote).wait(),
                InvalidInput,
                "address vector",
            );

            let pages = |len, pair| {
                a.write_pages(to_b, vec![1; 5], &two, len, [(0, 0), pair])
                    .wait()
            };
            refused(
                pages(2, (2, 0)),
                InvalidInput,
                "page 2 is not among the 2 pages of the buffer",
            );
            refused(
                pages(2, (0, 1)),
                InvalidInput,
                "page 1 is not among the 1 pages of the remote region",
            );
            refused(pages(2, (0, usize::MAX)), InvalidInput, "is not among");
            refused(pages(usize::MAX, (0, 0)), InvalidInput, "is not among");
            refused(pages(0, (0, 0)), InvalidInput, "cannot be empty");
            assert_fails(
                a.write_pages(to_b, (vec![1], vec![1]), &two, 1, [(0, 0)])
                    .wait(),
                InvalidInput,
                "one piece",
            );

            let ticket = |access| {
                MemoryRegion::new(b, region.memory(), access).map(|region| region.remote())
            };
            let readable = ticket(Access::REMOTE_READ)?;
            let writable = ticket(Access::REMOTE_WRITE)?;
            refused(
                a.write(to_b, vec![1], &readable).wait(),
                AccessDenied,
                "REMOTE_WRITE",
            );
            refused(
                a.read(to_b, vec![1], &writable).wait(),
                AccessDenied,
                "REMOTE_READ",
            );
            refused(
                a.read_pages(to_b, vec![1], &writable, 1, [(0, 0)]).wait(),
                AccessDenied,
                "REMOTE_READ",
            );
            refused(
                a.write_scattered(to_b, vec![1], &[two, readable]).wait(),
                AccessDenied,
                "REMOTE_WRITE",
            );

            refused(
                a.atomic(to_b, atomic::Sum, vec![1], &remote).wait(),
                Unsupported,
                "FI_ATOMIC",
            );
            if !a.info().caps().contains(Caps::FENCE) {
                refused(
                    a.write(to_b, vec![1], &remote).fence().wait(),
                    Unsupported,
                    "FI_FENCE",
                );
            }
            let foreign = exposed(stranger, vec![1_u32])?;
            assert_fails(
                a.write(to_b, foreign.slice(..)?, &remote).wait(),
                InvalidInput,
                "is registered with",
            );
            let foreign = Registered::new(stranger, vec![1_u32])?;
            assert_fails(
                a.read(to_b, foreign, &remote).wait(),
                InvalidInput,
                "is registered with",
            );
            Ok(())
        });
        each_pair(Caps::MSG, &|Pair { a, to_b, .. }, _| {
            let remote = RemoteRegion::<u8>::from_raw_parts(0, 1, 8, BOTH)?;
            assert_fails(a.write(*to_b, &[1], &remote).wait(), Unsupported, "FI_RMA");
            assert_fails(exposed(a, vec![0_u8]), Unsupported, "FI_RMA");
            let unknown =
                MemoryRegion::new(a, &Memory::<u8>::zeroed(1)?, Access::from_bits_retain(1));
            assert_fails(unknown, InvalidInput, "unknown bits");
            Ok(())
        });
        Ok(())
    });
}

/// Providers report these as failures, as successes, or never. None may reach the memory.
#[test]
fn a_wrong_ticket_reaches_no_memory() {
    // A made-up ticket crashes efa's target, which no guard can prevent.
    on(&software_providers(), Caps::RMA, |info| {
        for (fault, is_read) in ["key", "range", "access", "stale"]
            .into_iter()
            .flat_map(|f| [(f, false), (f, true)])
        {
            let Pair { a, b, to_b, .. } = Pair::open(info)?;
            let whole = exposed(&b, vec![7_u8; 16])?;
            let unrelated = exposed(&b, vec![2_u8])?;
            assert_eq!(
                a.read(to_b, vec![0], &unrelated.remote())
                    .post()?
                    .wait_timeout(LONG)?,
                [2]
            );
            let other_access = if is_read {
                Access::REMOTE_WRITE
            } else {
                Access::REMOTE_READ
            };
            let region = MemoryRegion::new(
                &b,
                whole.memory(),
                if fault == "access" {
                    other_access
                } else {
                    BOTH
                },
            )?;
            let address = region.remote().address();
            let key = region.remote().key();
            let address = address + 12 * u64::from(fault == "range");
            let key = key ^ u64::from(fault == "key") << 30;
            let _unless_stale = (fault != "stale").then_some(region);

            let wrong = RemoteRegion::<u8>::from_raw_parts(address, key, 8, BOTH)?;
            let op = match is_read {
                true => a.read(to_b, vec![1; 8], &wrong).post()?,
                false => a.write(to_b, vec![1; 8], &wrong).delivered().post()?,
            };
            let is_reported = info.provider() != "shm";
            let result = op.wait_timeout(if is_reported { LONG } else { SHORT });
            assert!(
                !is_reported
                    || result
                        .as_ref()
                        .is_err_and(|failed| failed.error().code() > Some(0)),
                "{result:?}"
            );
            let buffer = result.map_or_else(Failed::into_buffer, Some);
            assert!(
                buffer.is_none_or(|buffer| !buffer.contains(&7)),
                "a read with the wrong {fault} got data"
            );
            assert_eq!(
                whole.memory().to_vec(..)?,
                [7; 16],
                "a write with the wrong {fault} arrived"
            );
        }
        Ok(())
    });
}

#[test]
fn shm_is_never_put_in_the_mode_in_which_it_checks_nothing() {
    for hints in [
        hints("shm"),
        hints("shm").offer_mr_modes(MrMode::VIRT_ADDR),
        Hints::rdm().loopback(),
    ] {
        let found = hints.caps(Caps::RMA).query().expect("shm has RMA");
        let modes: Vec<_> = found
            .iter()
            .filter(|info| info.provider() == "shm")
            .map(Info::mr_mode)
            .collect();
        assert!(
            !modes.is_empty() && modes.iter().all(|mode| !mode.contains(MrMode::VIRT_ADDR)),
            "{modes:?}"
        );
    }
}

/// Providers add errors that have no context to such a failure.
#[test]
fn a_failed_atomic_fails_once_and_spoils_nothing() {
    on(&["tcp", "sockets"], Caps::ATOMIC, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let region = exposed(&b, vec![1_u64])?;
        let stale = exposed(&b, vec![1_u64])?.remote();
        let failed = a
            .fetch_atomic(to_b, atomic::Sum, vec![5], &stale)
            .post()?
            .wait_timeout(LONG)
            .unwrap_err();
        assert_ne!(failed.kind(), ErrorKind::TimedOut);
        assert_eq!(failed.into_buffer(), Some(vec![5]));
        assert_eq!(
            a.fetch_atomic(to_b, atomic::Sum, vec![5], &region.remote())
                .post()?
                .wait_timeout(LONG)?,
            [1]
        );
        assert!(
            std::iter::from_fn(|| a.transmit_queue().try_event())
                .all(|event| matches!(event, Event::Error(_)))
        );
        Ok(())
    });
}

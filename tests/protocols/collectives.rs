//! Collectives, against what one thread computes. `scripts/bench-collectives` checks them against
//! MPICH.

use libfabric::{ErrorKind::*, *};
use libfabric_protocols::Communicator;
use std::{
    sync::{Barrier, OnceLock},
    thread,
    time::Duration,
};
use support::*;

const CAPS: Caps = Caps::TAGGED.union(Caps::DIRECTED_RECV);

fn join(
    endpoint: Endpoint,
    addresses: &[Address],
    rank: usize,
    meet: impl FnOnce(),
) -> Result<Communicator> {
    let peers = addresses
        .iter()
        .map(|address| endpoint.insert(address))
        .collect::<Result<_>>()?;
    meet();
    Communicator::new(endpoint, peers, rank)
}

/// Runs `test` in a thread for each rank.
fn ranks(info: &Info, size: usize, test: impl Fn(&mut Communicator) -> Result<()> + Sync) {
    let (addresses, all) = (vec![OnceLock::new(); size], Barrier::new(size));
    let run = |rank: usize| {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        addresses[rank].set(endpoint.address()?).unwrap();
        all.wait();
        let addresses: Vec<_> = addresses
            .iter()
            .map(|address| address.get().unwrap().clone())
            .collect();
        test(&mut join(endpoint, &addresses, rank, || _ = all.wait())?)
    };
    thread::scope(|threads| {
        for rank in 0..size {
            threads.spawn(move || {
                run(rank).unwrap_or_else(|error| panic!("rank {rank} of {size}: {error}"))
            });
        }
    });
}

fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|place| (1000 * rank + place) as u32).collect()
}

#[test]
fn each_gives_the_serial_answer() {
    each(CAPS, |info| {
        // sockets spins in a thread for each rank.
        let sizes = if info.provider() == "sockets" {
            &[3][..]
        } else {
            &[1, 2, 3, 6]
        };
        for &size in sizes {
            ranks(info, size, |ranks| {
                let rank = ranks.rank();
                for len in [0, 2, 1001, 50_001] {
                    let root = len % size;
                    let mut data = values(rank, len);
                    ranks.broadcast(root, &mut data)?;
                    assert!(data == values(root, len));

                    let mut data = values(rank, len);
                    ranks.all_reduce(&mut data, |a, b| a + b)?;
                    let sum = |place: usize| (500 * size * (size - 1) + size * place) as u32;
                    assert!(data.into_iter().eq((0..len).map(sum)));

                    let mut all = vec![0; len * size];
                    ranks.all_gather(&values(rank, len), &mut all)?;
                    assert!(
                        all == (0..size)
                            .map(|rank| values(rank, len))
                            .collect::<Vec<_>>()
                            .concat()
                    );

                    ranks.all_to_all(&values(rank, len * size), &mut all)?;
                    assert!(all.iter().copied().eq((0..size).flat_map(|from| {
                        values(from, len * size)
                            .split_off(rank * len)
                            .into_iter()
                            .take(len)
                    })));
                }
                assert_fails(ranks.broadcast(size, &mut [0u8]), InvalidInput, "no rank");
                assert_fails(
                    ranks.all_gather(&[0u8], &mut [0; 7]),
                    InvalidInput,
                    "7 elements",
                );
                ranks.barrier()
            });
        }
        Ok(())
    });
}

#[test]
fn ranks_that_disagree_or_stay_away_are_named() {
    each(CAPS, |info| {
        for len in [1, 100_000] {
            ranks(info, 2, |ranks| {
                let result = ranks.all_reduce(&mut vec![0u8; len * (1 + ranks.rank())], |a, _| a);
                assert_fails(result, InvalidInput, "has another length");
                assert_fails(ranks.barrier(), InvalidInput, "has another length");
                Ok(())
            });
        }
        ranks(info, 2, |ranks| {
            ranks.set_timeout(SHORT);
            match ranks.rank() {
                0 => assert_fails(ranks.barrier(), TimedOut, "rank 1 did not answer"),
                _ => thread::sleep(Duration::from_secs(1)),
            }
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn a_rank_that_dies_fails_the_others_with_its_number() {
    const SIZE: usize = 4;
    const DOOMED: usize = 2;
    let cases: Vec<_> = tested()
        .into_iter()
        .flat_map(|name| [(name.clone(), 1), (name, 200_000)])
        .collect();
    many_processes(1 + SIZE * cases.len(), |process, links| {
        if process > 0 {
            let ((provider, len), rank) = (&cases[(process - 1) / SIZE], (process - 1) % SIZE);
            let parent = &mut links[0];
            parent.receive()?;
            let endpoint = Endpoint::open(&Domain::open(&info(provider, CAPS))?)?;
            parent.send(&endpoint.address()?.to_bytes())?;
            let addresses: Vec<_> = (0..SIZE)
                .map(|_| Address::from_bytes(&parent.receive().unwrap()).unwrap())
                .collect();
            let mut ranks = join(endpoint, &addresses, rank, || ())?;
            let mut data = vec![0u8; *len];
            ranks.all_reduce(&mut data, |a, b| a | b)?;
            parent.send(b"under way")?;
            let failure =
                (0..1_000_000).try_for_each(|_| ranks.all_reduce(&mut data, |a, b| a | b));
            assert_fails(failure, Unreachable, &format!("rank {DOOMED} has gone"));
            return Ok(parent.send(b"told")?);
        }
        for (case, ranks) in cases.iter().zip(links.chunks_mut(SIZE)) {
            println!("{case:?}");
            ranks.iter_mut().try_for_each(|rank| rank.send(b"begin"))?;
            let addresses: Vec<_> = ranks
                .iter_mut()
                .map(|rank| rank.receive())
                .collect::<std::io::Result<_>>()?;
            for rank in ranks.iter_mut() {
                addresses
                    .iter()
                    .try_for_each(|address| rank.send(address))?;
            }
            ranks
                .iter_mut()
                .try_for_each(|rank| rank.receive().map(drop))?;
            ranks[DOOMED].kill();
            for rank in (0..SIZE).filter(|&rank| rank != DOOMED) {
                assert_eq!(ranks[rank].receive()?, b"told");
            }
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_panicked_midway_does_not_go_on() {
    ranks(&info("tcp", CAPS), 2, |ranks| {
        let panicking = std::panic::AssertUnwindSafe(|| {
            ranks.all_reduce(&mut [1u8], |_, _| panic!("on purpose"))
        });
        assert!(std::panic::catch_unwind(panicking).is_err());
        assert_contains(
            ranks.barrier().unwrap_err().to_string(),
            "panicked in an earlier collective",
        );
        Ok(())
    });
}

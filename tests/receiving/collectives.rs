//! Collectives that work.

use crate::RXM;
use libfabric::{
    Address, Caps, Domain, Endpoint, Error, ErrorKind, Group, Local, Peer, Result, Threading,
    atomic::{Max, Sum, Xor},
    scope,
};
use std::thread;
use support::{LONG, Link, TestResult, assert_fails, info, many_processes, pattern};

pub const CAPS: Caps = Caps::COLLECTIVE
    .union(Caps::DIRECTED_RECV)
    .union(Caps::TAGGED);

pub fn endpoint() -> Result<Endpoint> {
    Endpoint::open(&Domain::open(&info(RXM, CAPS))?)
}

pub fn insert_all<M: Threading>(
    endpoint: &Endpoint<M>,
    addresses: &[Address],
) -> Result<Vec<Peer>> {
    addresses
        .iter()
        .map(|address| endpoint.insert(address))
        .collect()
}

/// Runs `work` on a thread for each item.
pub fn together<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|threads| {
        let running: Vec<_> = items
            .iter()
            .map(|item| threads.spawn(|| work(item)))
            .collect();
        running
            .into_iter()
            .map(|thread| thread.join().expect("it does not panic"))
            .collect()
    })
}

pub fn join_all(endpoints: &[Endpoint]) -> Result<Vec<Group>> {
    let addresses = endpoints
        .iter()
        .map(Endpoint::address)
        .collect::<Result<Vec<_>>>()?;
    together(endpoints, |endpoint| {
        endpoint.join_group(&insert_all(endpoint, &addresses)?, LONG)
    })
}

/// Endpoints of one domain, so that a wait on any keeps all moving.
pub fn neighbours(count: usize) -> Result<Vec<Endpoint>> {
    let domain = Domain::open(&info(RXM, CAPS))?;
    (0..count).map(|_| Endpoint::open(&domain)).collect()
}

/// Every process's address, by rank.
pub fn exchange(
    rank: usize,
    own: Address,
    count: usize,
    links: &mut [Link],
) -> Result<Vec<Address>, Box<dyn std::error::Error>> {
    if rank > 0 {
        links[0].send(&own.to_bytes())?;
        return (0..count)
            .map(|_| Ok(Address::from_bytes(&links[0].receive()?)?))
            .collect();
    }
    let mut all = vec![own];
    for link in links.iter_mut() {
        all.push(Address::from_bytes(&link.receive()?)?);
    }
    for link in links {
        all.iter()
            .try_for_each(|address| link.send(&address.to_bytes()))?;
    }
    Ok(all)
}

/// Does each kind once, with parts of `len` elements.
fn every_kind<M: Threading>(group: &Group<M>, root: usize, len: usize) -> TestResult {
    let rank = group.rank();
    let size = group.size();
    let part = |from: usize, to: usize| (0..len).map(move |at| (at << 8 | from << 4 | to) as u32);
    let parts_from = |from| (0..size).flat_map(|to| part(from, to)).collect::<Vec<_>>();
    let parts_to = |to| {
        (0..size)
            .flat_map(|from| part(from, to))
            .collect::<Vec<_>>()
    };
    let sums = |to| {
        (0..len)
            .map(|at| parts_to_sum(at, to, size))
            .collect::<Vec<_>>()
    };
    let own = part(rank, 0).collect::<Vec<_>>();
    let own_place = rank * len..(rank + 1) * len;
    let mut only_own = vec![u32::MAX; size * len];
    only_own[own_place.clone()].copy_from_slice(&own);
    macro_rules! check {
        ($builder:expr, $expected:expr) => {
            let result = $builder.post()?.wait_timeout(LONG)?;
            assert!(
                result == $expected,
                "{} of {len} from {root} in {group:?}",
                stringify!($builder)
            );
        };
    }

    group.barrier().post()?.wait_timeout(LONG)?;
    check!(
        group.broadcast(root, pattern(4 * len + 1, rank as u8)),
        pattern(4 * len + 1, root as u8)
    );
    check!(group.all_reduce(Sum, own.clone()), sums(0));
    check!(
        group.reduce(root, Sum, own.clone()),
        if rank == root { sums(0) } else { own.clone() }
    );
    let mut reduced = parts_from(rank);
    reduced[own_place].copy_from_slice(&sums(rank));
    check!(group.reduce_scatter(Sum, parts_from(rank)), reduced);
    check!(group.all_gather(only_own.clone()), parts_to(0));
    check!(group.all_to_all(parts_from(rank)), parts_to(rank));
    if rank == root {
        check!(group.gather(root, only_own), parts_to(0));
        check!(group.scatter(root, parts_from(root)), parts_from(root));
    } else {
        check!(group.gather(root, own.clone()), own);
        check!(
            group.scatter(root, own),
            part(root, rank).collect::<Vec<_>>()
        );
    }
    Ok(())
}

fn parts_to_sum(at: usize, to: usize, size: usize) -> u32 {
    (0..size)
        .map(|from| (at << 8 | from << 4 | to) as u32)
        .sum()
}

#[test]
fn four_processes_do_every_kind_in_groups_of_every_size() {
    many_processes(4, |rank, links| {
        let endpoint = Endpoint::open(&Domain::open_as::<Local>(&info(RXM, CAPS))?)?;
        let peers = insert_all(&endpoint, &exchange(rank, endpoint.address()?, 4, links)?)?;
        let mut groups = Vec::new();
        // Ranks are not places in the vector, and some processes are ahead of the others in
        // joining.
        for members in [&[3, 1][..], &[rank], &[1, 2, 0], &[2, 0, 3, 1]] {
            let Some(place) = members.iter().position(|&member| member == rank) else {
                continue;
            };
            let group = endpoint.join_group(
                &members
                    .iter()
                    .map(|&member| peers[member])
                    .collect::<Vec<_>>(),
                LONG,
            )?;
            assert_eq!((group.rank(), group.size()), (place, members.len()));
            groups.push(group);
        }
        for group in &groups {
            // Nothing, less than one for each member, and just over a packet.
            for (turn, len) in [0, 1, 5, 4096 + 3].into_iter().enumerate() {
                every_kind(group, turn % group.size(), len)?;
            }
        }
        links
            .iter_mut()
            .try_for_each(|link| link.meet_while_polling(endpoint.domain()))
    });
}

#[test]
fn steps_fit_a_packet_that_the_environment_has_shortened() {
    support::isolated_under(&[], &[("FI_OFI_RXM_BUFFER_SIZE", "1000")], || {
        let groups = join_all(&neighbours(5)?)?;
        together(&groups, |group| {
            every_kind(group, 3, 301)
                .map_err(|error| Error::new(ErrorKind::Other, error.to_string()))
        })?;
        Ok(())
    });
}

#[test]
fn a_barrier_waits_for_the_last_member() -> TestResult {
    let groups = join_all(&neighbours(3)?)?;
    let early = [groups[0].barrier().post()?, groups[1].barrier().post()?];
    assert!(!early.iter().any(|op| op.done_within(support::SHORT)));
    assert_fails(groups[0].barrier().try_post(), ErrorKind::WouldBlock, "");
    groups[2].barrier().wait()?;
    Ok(early.into_iter().try_for_each(|op| op.wait_timeout(LONG))?)
}

#[test]
fn collectives_queue_up_and_can_be_borrowed_awaited_or_dropped() -> TestResult {
    let groups = join_all(&neighbours(2)?)?;
    let a = &groups[0];
    let b = &groups[1];
    let queued = (0..20).map(|turn| a.all_reduce(Max, vec![f64::from(turn), 0.5]).post());
    for (turn, op) in queued
        .collect::<Result<Vec<_>, _>>()?
        .into_iter()
        .enumerate()
    {
        let expected = [(turn as f64).max(7.0), 0.5];
        assert_eq!(
            smol::block_on(b.all_reduce(Max, vec![7.0, -1.0]).into_future())?,
            expected
        );
        assert_eq!(op.wait_timeout(LONG)?, expected);
    }

    drop(a.broadcast(0, pattern(100_001, 1)).post()?);
    let mut head = [0u8; 3];
    let mut tail = vec![0u8; 100_000];
    b.broadcast(0, (&mut head, &mut tail[..99_998])).wait()?;
    assert!([&head[..], &tail].concat() == [pattern(100_001, 1), vec![0; 2]].concat());

    let mut left = [0b110u8];
    let mut right = [0b011u8];
    scope(|scope| {
        let _left = a.all_reduce(Xor, &mut left).post_in(scope)?;
        b.all_reduce(Xor, &mut right)
            .post_in(scope)?
            .wait_timeout(LONG)
            .map(drop)
    })?;
    assert_eq!((left, right), ([0b101], [0b101]));
    Ok(())
}

#[test]
fn a_sleeping_task_is_woken_for_each_step() -> TestResult {
    let groups = join_all(&[endpoint()?, endpoint()?])?;
    together(&groups, |group| {
        thread::sleep(support::SHORT * group.rank() as u32);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("it starts");
        let sums = runtime.block_on(async {
            tokio::time::timeout(LONG, group.all_reduce(Sum, vec![1u64; 10_000])).await
        });
        assert!(sums.expect("it is woken")? == [2; 10_000]);
        Ok(())
    })?;
    Ok(())
}

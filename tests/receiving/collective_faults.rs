//! Collectives that are misused, or that cannot finish.

use crate::{
    RXM,
    collectives::{CAPS, endpoint, exchange, insert_all, join_all, neighbours},
};
use libfabric::{
    Caps, CompletionQueue, Domain, Endpoint,
    ErrorKind::{Closed, Exhausted, InvalidInput, Other, TimedOut, Unsupported},
    Info, ProgressModel, ThreadingModel,
    atomic::{Sum, Write},
};
use std::slice;
use support::{LONG, SHORT, TestResult, assert_fails, each, hints, info, many_processes};

fn is_refused(info: &Info, reason: &str) -> TestResult {
    let endpoint = Endpoint::open(&Domain::open(info)?)?;
    assert_fails(join_all(&[endpoint]), Unsupported, reason);
    Ok(())
}

#[test]
fn endpoints_without_safe_collectives_refuse_to_join() -> TestResult {
    each(Caps::MSG, |info| is_refused(info, "has no collectives"));
    is_refused(&info(RXM, Caps::COLLECTIVE), "FI_DIRECTED_RECV")?;
    is_refused(
        &hints(RXM)
            .caps(CAPS)
            .data_progress(ProgressModel::Auto)
            .first()?,
        "take no locks",
    )?;
    let domain = Domain::open(
        &hints(RXM)
            .caps(CAPS)
            .threading(ThreadingModel::Safe)
            .first()?,
    )?;
    let transmits = CompletionQueue::open(&domain)?;
    let receives = CompletionQueue::open(&domain)?;
    let split = Endpoint::builder(&domain)
        .transmit_queue(&transmits)
        .receive_queue(&receives)
        .open()?;
    assert_fails(
        join_all(&[split]),
        Unsupported,
        "one queue for both directions",
    );
    Ok(())
}

#[test]
fn an_endpoint_with_collectives_needs_a_domain_with_them() -> TestResult {
    let domain = Domain::open(&info(RXM, Caps::TAGGED))?;
    assert_fails(
        Endpoint::builder(&domain).info(&info(RXM, CAPS)).open(),
        InvalidInput,
        "FI_COLLECTIVE",
    );
    Ok(())
}

#[test]
fn bad_members_are_refused_and_a_join_that_timed_out_is_the_last() -> TestResult {
    let a = endpoint()?;
    let b = endpoint()?;
    let addresses = [a.address()?, b.address()?];
    let members = insert_all(&a, &addresses)?;
    let theirs = insert_all(&b, &addresses)?;
    assert_fails(
        a.join_group(&[], LONG),
        InvalidInput,
        "not among the members",
    );
    assert_fails(
        a.join_group(&members[1..], LONG),
        InvalidInput,
        "not among the members",
    );
    assert_fails(
        a.join_group(&[members[0], members[1], members[1]], LONG),
        InvalidInput,
        "twice",
    );
    assert_fails(
        a.join_group(&theirs, LONG),
        InvalidInput,
        "another address vector",
    );
    let alone = a.join_group(&members[..1], LONG)?;

    assert_fails(a.join_group(&members, SHORT), TimedOut, "did not join");
    assert_fails(
        a.join_group(&members, LONG),
        InvalidInput,
        "an earlier join",
    );
    // The provider finishes the first join after all, in memory that must still be there.
    let _polling = a.domain().progress_thread()?;
    assert_fails(b.join_group(&theirs, 10 * SHORT), TimedOut, "join");
    assert_eq!(alone.all_reduce(Sum, vec![3]).wait()?, [3]);
    Ok(())
}

#[test]
fn group_numbers_run_out_for_a_member_of_few_groups_too() -> TestResult {
    let endpoints = neighbours(2)?;
    let itself = insert_all(&endpoints[0], &[endpoints[0].address()?])?;
    (0..254).try_for_each(|_| endpoints[0].join_group(&itself, LONG).map(drop))?;
    let last = join_all(&endpoints)?;
    for endpoint in &endpoints {
        assert_fails(join_all(slice::from_ref(endpoint)), Exhausted, "255 groups");
    }
    let first = last[0].all_reduce(Sum, vec![1]).post()?;
    assert_eq!(
        (last[1].all_reduce(Sum, vec![2]).wait()?, first.wait()?),
        (vec![3], vec![3])
    );
    Ok(())
}

#[test]
fn bad_arguments_are_refused_and_the_group_goes_on() -> TestResult {
    let groups = join_all(&neighbours(2)?)?;
    let a = &groups[0];
    assert_fails(
        a.broadcast(2, vec![0u8]).wait(),
        InvalidInput,
        "the root is rank 2",
    );
    assert_fails(
        a.reduce(usize::MAX, Sum, vec![0u8]).wait(),
        InvalidInput,
        "has 2 members",
    );
    assert_fails(
        a.all_gather(vec![0u32; 3]).wait(),
        InvalidInput,
        "3 elements does not have 2 equal parts",
    );
    assert_fails(
        a.scatter(0, vec![0u8]).wait(),
        InvalidInput,
        "2 equal parts",
    );
    assert_fails(
        a.all_reduce(Write, vec![0u8]).wait(),
        Unsupported,
        "lacks this reduction",
    );
    assert_eq!(
        (a.can_reduce::<f32>(Sum)?, a.can_reduce::<f32>(Write)?),
        (true, false)
    );
    let first = a.barrier().post()?;
    groups[1].barrier().wait()?;
    Ok(first.wait_timeout(LONG)?)
}

#[test]
fn members_that_disagree_on_the_length_stay_within_their_buffers() -> TestResult {
    let groups = join_all(&neighbours(2)?)?;
    let long = groups[0].broadcast(0, vec![1u8; 4000]).post()?;
    let mut short = [0u8; 64];
    groups[1].broadcast(0, &mut short[..3]).wait()?;
    assert_eq!(short[3..], [0; 61]);
    assert_eq!(long.wait_timeout(LONG)?.len(), 4000);
    Ok(())
}

#[test]
fn messages_cannot_pass_for_those_of_collectives() -> TestResult {
    let endpoints = neighbours(2)?;
    let a = &endpoints[0];
    let b = &endpoints[1];
    let any = b.recv(vec![0u8; 64]).ignore(u64::MAX).post()?;
    let to_b = a.insert(&b.address()?)?;
    assert_fails(
        a.send(to_b, b"x").tag(1 << 63).wait(),
        InvalidInput,
        "bit 63",
    );
    assert_fails(
        b.recv(vec![0u8]).tag(1 << 63).post(),
        InvalidInput,
        "bit 63",
    );
    let groups = join_all(&endpoints)?;
    let first = groups[0].barrier().post()?;
    assert!(!first.done_within(SHORT) && b.peek(0).ignore(u64::MAX).try_wait()?.is_none());
    groups[1].barrier().wait()?;
    a.send(to_b, b"hello").tag(7).wait()?;
    assert_eq!(any.wait_timeout(LONG)?.message(), b"hello");
    Ok(first.wait_timeout(LONG)?)
}

#[test]
fn closing_ends_pending_collectives_and_returns_their_buffers() -> TestResult {
    let mut groups = join_all(&neighbours(2)?)?;
    let pending = [
        groups[0].all_reduce(Sum, vec![1; 9]).post()?,
        groups[0].all_reduce(Sum, vec![2; 9]).post()?,
    ];
    assert!(!pending[0].done_within(SHORT));
    groups.remove(0);
    for (op, value) in pending.into_iter().zip([1, 2]) {
        let failed = op.wait_timeout(LONG).unwrap_err();
        assert_eq!(
            (failed.kind(), failed.into_buffer()),
            (Closed, Some(vec![value; 9]))
        );
    }
    Ok(())
}

#[test]
fn a_dead_member_fails_a_collective_that_has_no_deadline() {
    many_processes(2, |rank, links| {
        let endpoint = endpoint()?;
        let members = insert_all(&endpoint, &exchange(rank, endpoint.address()?, 2, links)?)?;
        let group = endpoint.join_group(&members, LONG)?;
        links[0].meet_while_polling(endpoint.domain())?;
        if rank == 1 {
            return Ok(links[0].receive().map(drop)?);
        }
        links[0].kill();
        let sum = group.all_reduce(Sum, vec![1u8]).post()?;
        assert!(sum.done_within(std::time::Duration::from_secs(5)));
        assert_fails(
            sum.wait(),
            libfabric::ErrorKind::Unreachable,
            "its process has ended",
        );
        Ok(())
    });
}

#[test]
fn a_dead_member_makes_a_collective_time_out_and_the_group_fail() {
    many_processes(2, |rank, links| {
        let endpoint = endpoint()?;
        let members = insert_all(&endpoint, &exchange(rank, endpoint.address()?, 2, links)?)?;
        let group = endpoint.join_group(&members, LONG)?;
        links[0].meet_while_polling(endpoint.domain())?;
        if rank == 1 {
            return Ok(links[0].receive().map(drop)?);
        }
        links[0].kill();
        let first = group.all_reduce(Sum, vec![1u8]).post()?;
        let second = group.barrier().post()?;
        let failed = first.wait_timeout(SHORT).unwrap_err();
        assert_eq!(
            (failed.kind(), failed.into_buffer()),
            (TimedOut, Some(vec![1]))
        );
        assert_fails(second.wait_timeout(LONG), Other, "out of step");
        assert_fails(group.barrier().wait(), Other, "out of step");
        Ok(endpoint.flush(LONG)?)
    });
}

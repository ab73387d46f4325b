//! What peers can do with the ticket of a region that has been dropped.

use crate::{
    guards::{EMULATED, greet, poll_briefly},
    simulator::{case, hooked_case, info, simulated, since},
};
use libfabric::{Access, Caps, Domain, Endpoint, ErrorKind, Memory, MemoryRegion, atomic};
use support::{LONG, Pair, TestResult, assert_fails, pattern};

/// One packet, and many.
const LENGTHS: [usize; 2] = [8, 200_000];

#[test]
fn dropped() {
    simulated(|| {
        case(&[], || the_device_refuses(Caps::RMA));
        case(&[], || the_device_refuses(Caps::RMA | Caps::ATOMIC));
        for variables in [&[][..], &[EMULATED], &[("EFA_SIM_RDMA", "read")]] {
            case(variables, no_write_reaches_the_memory);
        }
        hooked_case(&[EMULATED], no_write_reaches_the_memory);
        case(&[EMULATED], no_read_reaches_the_memory);
        case(&[], no_atomic_reaches_the_memory);
        case(&[], a_ticket_may_go_stale_before_the_endpoint_opens);
        case(&[("EFA_SIM_KEYS", "64")], keys_can_be_given_out_again);
    });
}

fn acquainted(caps: Caps) -> Result<Pair, Box<dyn std::error::Error>> {
    let pair = Pair::open(&info(Caps::MSG | caps))?;
    greet(&pair)?;
    poll_briefly(&pair.domain);
    Ok(pair)
}

fn the_device_refuses(caps: Caps) -> TestResult {
    let pair = acquainted(caps)?;
    for len in LENGTHS {
        let stale =
            MemoryRegion::new(&pair.b, &Memory::from_vec(pattern(len, 1)), Access::all())?.remote();
        let read = pair.a.read(pair.to_b, vec![0u8; len], &stale).post()?;
        assert_fails(read.wait_timeout(LONG), ErrorKind::AccessDenied, "fi_read");
        // Before 1.18 every write is emulated.
        if since(1, 18) {
            let write = pair.a.write(pair.to_b, vec![0u8; len], &stale).post()?;
            assert_fails(
                write.wait_timeout(LONG),
                ErrorKind::AccessDenied,
                "fi_write",
            );
        }
        greet(&pair)?;
    }
    Ok(())
}

fn no_write_reaches_the_memory() -> TestResult {
    let pair = acquainted(Caps::RMA)?;
    for len in LENGTHS {
        let memory = Memory::<u8>::zeroed(len)?;
        let live = MemoryRegion::new(&pair.b, &memory, Access::REMOTE_WRITE)?;
        let stale = MemoryRegion::new(&pair.b, &memory, Access::REMOTE_WRITE)?.remote();
        let write = |ticket| {
            pair.a
                .write(pair.to_b, vec![7u8; len], ticket)
                .delivered()
                .post()
        };
        assert!(write(&stale)?.done_within(LONG));
        assert!(memory.to_vec(..)? == vec![0; len]);
        write(&live.remote())?.wait_timeout(LONG)?;
        assert!(memory.to_vec(..)? == vec![7; len]);
    }
    greet(&pair)
}

fn no_read_reaches_the_memory() -> TestResult {
    let pair = acquainted(Caps::RMA)?;
    for len in LENGTHS {
        let memory = Memory::from_vec(vec![7u8; len]);
        let stale = MemoryRegion::new(&pair.b, &memory, Access::REMOTE_READ)?.remote();
        let read = pair.a.read(pair.to_b, vec![0u8; len], &stale).post()?;
        assert!(read.done_within(LONG) && !read.wait().is_ok_and(|bytes| bytes.contains(&7)));
        greet(&pair)?;
    }
    Ok(())
}

fn no_atomic_reaches_the_memory() -> TestResult {
    let pair = acquainted(Caps::ATOMIC)?;
    let memory = Memory::from_vec(vec![7u64; 8]);
    let stale = MemoryRegion::new(&pair.b, &memory, Access::all())?.remote();
    let fetched = pair
        .a
        .fetch_atomic(pair.to_b, atomic::Sum, vec![1; 8], &stale)
        .post()?
        .wait_timeout(LONG);
    assert!(!fetched.is_ok_and(|values| values.contains(&7)));
    pair.a
        .atomic(pair.to_b, atomic::Sum, vec![1; 8], &stale)
        .wait()?;
    greet(&pair)?;
    assert_eq!(memory.to_vec(..)?, [7; 8]);
    Ok(())
}

fn a_ticket_may_go_stale_before_the_endpoint_opens() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG | Caps::ATOMIC))?;
    let memory = Memory::from_vec(vec![7u64]);
    let stale = MemoryRegion::new(&domain, &memory, Access::all())?.remote();
    let pair = Pair::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)?;
    assert!(
        pair.a
            .fetch_atomic(pair.to_b, atomic::Sum, vec![1], &stale)
            .post()?
            .done_within(LONG)
    );
    assert_eq!(memory.to_vec(..)?, [7]);
    greet(&pair)
}

/// The provider still knows the keys of dropped regions, and the device does not.
fn keys_can_be_given_out_again() -> TestResult {
    let pair = acquainted(Caps::RMA | Caps::ATOMIC)?;
    let memory = Memory::<u64>::zeroed(1)?;
    for count in 0..500 {
        let region = MemoryRegion::new(&pair.b, &memory, Access::all())?;
        assert_eq!(
            pair.a
                .fetch_atomic(pair.to_b, atomic::Sum, vec![1], &region.remote())
                .wait()?,
            [count]
        );
    }
    Ok(())
}

/// p4d's device only reads, and c5n's has no RDMA at all.
#[test]
fn messages_need_no_rdma() {
    simulated(|| {
        for rdma in ["read", "none"] {
            case(&[("EFA_SIM_RDMA", rdma)], || {
                let datagrams = libfabric::Hints::dgram().provider("efa");
                for hints in [datagrams]
                    .into_iter()
                    .chain(crate::simulator::since(2, 1).then(efa::direct_hints))
                {
                    let pair = support::Pair::open(&hints.caps(Caps::MSG).first()?)?;
                    let incoming = pair.b.recv(vec![0u8; 8]).post()?;
                    pair.a.send(pair.to_b, b"hello").wait()?;
                    assert_eq!(incoming.wait_timeout(support::LONG)?.message(), b"hello");
                }
                Ok(())
            });
        }
    });
}

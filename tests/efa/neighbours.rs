//! Peers on the same host, whose traffic the provider hands to shm.

use crate::{
    guards::{SHM, greet},
    simulator::{case, in_child, info, simulated, since},
};
use libfabric::{
    Access, Address, AddressVector, Caps, CompletionQueue, Domain, Endpoint, EndpointOption, ErrorKind, Hints, Memory,
    MemoryRegion, atomic,
};
use std::{io, os::unix::net::UnixDatagram, ptr::NonNull, sync::Arc};
use support::{LONG, Pair, TestResult, assert_fails, pattern};

#[test]
fn faults_of_shm() {
    simulated(|| {
        case(&[SHM], an_atomic_is_no_longer_than_shm_takes);
        case(&[SHM], an_endpoint_that_has_closed_is_not_inserted);
        if !since(1, 18) {
            case(&[], an_endpoint_that_has_closed_is_not_inserted);
        }
        case(&[SHM], a_long_reply_arrives_or_its_way_is_refused);
        case(&[SHM], neighbours_close_in_any_order_over_unread_messages);
        case(&[SHM], exit_removes_the_file_of_an_open_endpoint);
        case(&[SHM], neighbours_that_were_dropped_hold_no_region_and_are_not_inserted);
        case(&[SHM], a_datagram_endpoint_needs_no_shm);
        case(&[SHM], a_neighbour_that_has_gone_takes_no_other_peers_place);
    });
}

/// Only `a` has peers, `b` and itself: from 2.4, efa allows no more while shm is on.
pub fn one_way(a: Endpoint, b: Endpoint) -> libfabric::Result<Pair> {
    let (to_a, to_b) = (a.insert(&a.address()?)?, a.insert(&b.address()?)?);
    Ok(Pair { domain: a.domain().clone(), a, b, to_a, to_b })
}

pub fn neighbours_with(caps: Caps) -> libfabric::Result<Pair> {
    let domain = Domain::open(&info(caps))?;
    one_way(Endpoint::open(&domain)?, Endpoint::open(&domain)?)
}

/// What a child has sent.
pub fn receive(socket: &UnixDatagram) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 256];
    socket.recv(&mut bytes).map(|len| bytes[..len].to_vec())
}

fn an_atomic_is_no_longer_than_shm_takes() -> TestResult {
    let Pair { a, b, to_b, .. } = neighbours_with(Caps::ATOMIC)?;
    let (fetched, compared) =
        (a.fetch_atomic_limit::<u64>(atomic::Sum)?, a.compare_atomic_limit::<u64>(atomic::IfEqual)?);
    assert_eq!([a.atomic_limit::<u64>(atomic::Sum)?, fetched, compared], [512, 512, 256]);
    let region = MemoryRegion::new(&b, &Memory::<u64>::zeroed(1024)?, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let remote = &region.remote();
    assert_fails(a.atomic(to_b, atomic::Sum, vec![1; 513], remote).wait(), ErrorKind::InvalidInput, "at most 4096");
    assert_eq!(a.fetch_atomic(to_b, atomic::Sum, vec![1; fetched], remote).wait()?, vec![0; fetched]);
    let ones = vec![1; compared];
    assert_eq!(a.compare_atomic(to_b, atomic::IfEqual, &ones, vec![2; compared], remote).wait()?, ones);
    Ok(())
}

fn an_endpoint_that_has_closed_is_not_inserted() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG))?;
    let (endpoint, closed) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?.address()?);
    assert_fails(endpoint.insert(&closed), ErrorKind::Unreachable, "has closed");
    Ok(())
}

fn a_long_reply_arrives_or_its_way_is_refused() -> TestResult {
    let reply = |pair: &Pair, from: &Endpoint, to_a| -> TestResult {
        let incoming = pair.a.recv(vec![0u8; 100_000]).post()?;
        from.send(to_a, pattern(100_000, 1)).post()?.wait_timeout(LONG)?;
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(100_000, 1));
        Ok(())
    };
    let pair = neighbours_with(Caps::MSG)?;
    greet(&pair)?;
    reply(&pair, &pair.a, pair.to_a)?;
    if !since(2, 4) {
        return reply(&pair, &pair.b, pair.b.insert(&pair.a.address()?)?);
    }
    assert_fails(pair.b.insert(&pair.a.address()?), ErrorKind::Unsupported, "FI_EFA_ENABLE_SHM_TRANSFER=0");

    let open = || {
        let domain = Domain::open(&info(Caps::MSG))?;
        Endpoint::builder(&domain).option(EndpointOption::SHARED_MEMORY_PERMITTED, false).open()
    };
    greet(&Pair::of(open()?, open()?)?)
}

fn neighbours_close_in_any_order_over_unread_messages() -> TestResult {
    for is_sender_first in [true, false] {
        let domain = Domain::open(&info(Caps::MSG))?;
        let queue = CompletionQueue::open(&domain)?;
        let open = || Endpoint::builder(&domain).queue(&queue).open();
        let Pair { a, b, to_b, .. } = one_way(open()?, open()?)?;
        for _ in 0..3 {
            a.send(to_b, vec![1u8; 1000]).post()?.wait_timeout(LONG)?;
        }
        domain.progress()?;
        drop(if is_sender_first { [a, b] } else { [b, a] });
    }
    greet(&neighbours_with(Caps::MSG)?)
}

fn a_neighbour_that_has_gone_takes_no_other_peers_place() -> TestResult {
    let (ours, theirs) = UnixDatagram::pair()?;
    let report =
        || Ok(theirs.send(&Endpoint::open(&Domain::open(&info(Caps::MSG))?)?.address()?.to_bytes()).map(drop)?);
    assert!(in_child(&[], report).success());
    let gone = Address::from_bytes(&receive(&ours)?)?;
    let endpoint = Endpoint::open(&Domain::open(&info(Caps::MSG))?)?;
    assert_fails(endpoint.insert(&gone), ErrorKind::Unreachable, "has closed");
    Ok(())
}

fn neighbours_that_were_dropped_hold_no_region_and_are_not_inserted() -> TestResult {
    let Pair { domain, a, b, .. } = neighbours_with(Caps::MSG | Caps::RMA)?;
    let (sender, owner) = (a.address()?, Arc::new(()));
    drop((a, b));
    let mut bytes = vec![0u8; 8];
    let start = NonNull::new(bytes.as_mut_ptr()).ok_or("it is allocated")?;
    // SAFETY: the owner keeps the bytes, which nothing else uses.
    let memory = unsafe { Memory::from_raw_parts(start, 8, (bytes, owner.clone())) };
    drop((MemoryRegion::new(&domain, &memory, Access::REMOTE_WRITE)?, memory));
    assert_eq!(Arc::strong_count(&owner), 1);
    assert_fails(Endpoint::open(&domain)?.insert(&sender), ErrorKind::Unreachable, "has closed");
    Ok(())
}

fn a_datagram_endpoint_needs_no_shm() -> TestResult {
    let domain = Domain::open(&Hints::dgram().provider("efa").caps(Caps::MSG).first()?)?;
    let (vector, endpoint) = (AddressVector::open(&domain)?, Endpoint::open(&domain)?);
    assert_eq!(vector.address(vector.insert(&endpoint.address()?)?)?, endpoint.address()?);
    Ok(())
}

fn exit_removes_the_file_of_an_open_endpoint() -> TestResult {
    let (ours, theirs) = UnixDatagram::pair()?;
    let leave_open = || {
        let _endpoint = Endpoint::open(&Domain::open(&info(Caps::MSG))?)?;
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        theirs.send(maps.split_whitespace().find(|word| word.starts_with("/dev/shm/")).ok_or("no file")?.as_bytes())?;
        std::process::exit(0)
    };
    assert!(in_child(&[], leave_open).success());
    assert!(!std::fs::exists(String::from_utf8(receive(&ours)?)?)?);
    Ok(())
}

//! Peers on the same host, whose traffic the provider would hand to shm.

use crate::{
    guards::{greet, poll_briefly},
    others::Other,
    simulator::{case, hooked_case, in_child, info, posted, simulated, since},
};
use libfabric::{
    Access, Address, AddressVector, Caps, CompletionQueue, Counted, Counter, Domain, Endpoint,
    EndpointOption, ErrorKind, Hints, Memory, MemoryRegion, atomic,
};
use std::{os::unix::net::UnixDatagram, ptr::NonNull, sync::Arc};
use support::{LONG, Pair, SHORT, TestResult, assert_fails, pattern, skip};

#[test]
fn traffic_stays_on_the_device() {
    simulated(|| {
        case(&[], endpoints_of_one_process_exchange_long_messages);
        hooked_case(&[], endpoints_of_one_process_exchange_long_messages);
        case(&[], the_longest_atomics_work);
        case(&[], an_endpoint_that_has_closed_is_unreachable);
        case(
            &[("FI_EFA_ENABLE_SHM_TRANSFER", "0")],
            an_endpoint_that_has_closed_is_unreachable,
        );
        case(&[], a_message_arrives_from_a_stranger);
        case(&[], neighbours_close_in_any_order_over_unread_messages);
        case(&[], exit_removes_the_file_of_an_open_endpoint);
        case(&[], neighbours_that_were_dropped_hold_no_region);
        case(&[], a_datagram_endpoint_needs_no_shm);
        case(&[], a_child_of_fork_exchanges_long_messages_with_its_parent);
    });
}

#[test]
fn declining_shm() {
    simulated(|| {
        if !since(1, 21) {
            return skip("the options need libfabric 1.21");
        }
        case(&[], || {
            some_endpoints_decline(EndpointOption::SHARED_MEMORY_PERMITTED)
        });
        case(&[], || {
            some_endpoints_decline(EndpointOption::CUDA_API_PERMITTED)
        });
        case(&[], an_endpoint_that_declines_has_no_file);
    });
}

#[test]
fn neighbours_written_in_c() {
    simulated(|| case(&[], a_neighbour_that_uses_shm_is_heard_known_and_answered));
}

fn endpoints_of_one_process_exchange_long_messages() -> TestResult {
    let pair = Pair::open(&info(Caps::MSG))?;
    greet(&pair)?;
    for (from, peer) in [
        (&pair.b, pair.to_a),
        (&pair.a, pair.a.insert(&pair.a.address()?)?),
    ] {
        let incoming = pair.a.recv(vec![0u8; 100_000]).post()?;
        from.send(peer, pattern(100_000, 1))
            .post()?
            .wait_timeout(LONG)?;
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(100_000, 1));
    }
    assert!(posted(0, c"sends") > 20);
    Ok(())
}

fn the_longest_atomics_work() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&info(Caps::ATOMIC))?;
    let fetched = a.fetch_atomic_limit::<u64>(atomic::Sum)?;
    let compared = a.compare_atomic_limit::<u64>(atomic::IfEqual)?;
    assert!(
        fetched >= 512 && compared >= 256,
        "{fetched} and {compared}"
    );
    let region = MemoryRegion::new(
        &b,
        &Memory::<u64>::zeroed(fetched)?,
        Access::REMOTE_READ | Access::REMOTE_WRITE,
    )?;
    let remote = &region.remote();
    assert_fails(
        a.atomic(to_b, atomic::Sum, vec![1; 2 * fetched], remote)
            .wait(),
        ErrorKind::InvalidInput,
        "",
    );
    assert_eq!(
        a.fetch_atomic(to_b, atomic::Sum, vec![1; fetched], remote)
            .wait()?,
        vec![0; fetched]
    );
    let ones = vec![1; compared];
    assert_eq!(
        a.compare_atomic(to_b, atomic::IfEqual, &ones, vec![2; compared], remote)
            .wait()?,
        ones
    );
    a.atomic(to_b, atomic::Sum, vec![1], remote)
        .delivered()
        .wait()?;
    assert_eq!(region.memory().to_vec(..2)?, [3, 2]);
    Ok(())
}

/// shm would crash on one of this process, and give the number of another's to the next peer.
fn an_endpoint_that_has_closed_is_unreachable() -> TestResult {
    let open = || Endpoint::open(&Domain::open(&info(Caps::MSG))?);
    let (ours, theirs) = UnixDatagram::pair()?;
    assert!(
        in_child(&[], || Ok(theirs
            .send(&open()?.address()?.to_bytes())
            .map(drop)?))
        .success()
    );
    let endpoint = open()?;
    let of_this_process = open()?.address()?;
    for closed in [Address::from_bytes(&receive(&ours)?)?, of_this_process] {
        let sent = endpoint
            .send(endpoint.insert(&closed)?, vec![1u8; 8])
            .post()?;
        assert_fails(sent.wait_timeout(LONG), ErrorKind::Unreachable, "fi_send");
    }
    greet(&Pair::of(endpoint, open()?)?)
}

fn a_message_arrives_from_a_stranger() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG))?;
    let [a, b] = [Endpoint::open(&domain)?, Endpoint::open(&domain)?];
    for len in [8, 100_000, 2 << 20] {
        let outgoing = a.send(a.insert(&b.address()?)?, pattern(len, 1)).post()?;
        assert!(b.recv(vec![0u8; len]).post()?.wait_timeout(LONG)?.message() == pattern(len, 1));
        outgoing.wait_timeout(LONG)?;
    }
    Ok(())
}

fn neighbours_close_in_any_order_over_unread_messages() -> TestResult {
    for is_sender_first in [true, false] {
        let domain = Domain::open(&info(Caps::MSG))?;
        let queue = CompletionQueue::open(&domain)?;
        let open = || Endpoint::builder(&domain).queue(&queue).open();
        let Pair { a, b, to_b, .. } = Pair::of(open()?, open()?)?;
        for _ in 0..3 {
            a.send(to_b, vec![1u8; 1000]).post()?.wait_timeout(LONG)?;
        }
        domain.progress()?;
        drop(if is_sender_first { [a, b] } else { [b, a] });
    }
    assert_eq!(mapped_files()?, [""; 0]);
    Ok(())
}

fn neighbours_that_were_dropped_hold_no_region() -> TestResult {
    let Pair { domain, a, b, .. } = Pair::open(&info(Caps::MSG | Caps::RMA))?;
    let owner = Arc::new(());
    drop((a, b));
    let mut bytes = vec![0u8; 8];
    let start = NonNull::new(bytes.as_mut_ptr()).ok_or("it is allocated")?;
    // SAFETY: the owner keeps the bytes, which nothing else uses.
    let memory = unsafe { Memory::from_raw_parts(start, 8, (bytes, owner.clone())) };
    drop((
        MemoryRegion::new(&domain, &memory, Access::REMOTE_WRITE)?,
        memory,
    ));
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

fn a_datagram_endpoint_needs_no_shm() -> TestResult {
    let domain = Domain::open(&Hints::dgram().provider("efa").caps(Caps::MSG).first()?)?;
    let vector = AddressVector::open(&domain)?;
    let endpoint = Endpoint::open(&domain)?;
    assert_eq!(
        vector.address(vector.insert(&endpoint.address()?)?)?,
        endpoint.address()?
    );
    Ok(())
}

fn exit_removes_the_file_of_an_open_endpoint() -> TestResult {
    let (ours, theirs) = UnixDatagram::pair()?;
    let leave_open = || {
        let _endpoint = Endpoint::open(&Domain::open(&info(Caps::MSG))?)?;
        theirs.send(mapped_files()?[0].as_bytes())?;
        std::process::exit(0)
    };
    assert!(in_child(&[], leave_open).success());
    assert!(!std::fs::exists(String::from_utf8(receive(&ours)?)?)?);
    Ok(())
}

fn a_child_of_fork_exchanges_long_messages_with_its_parent() -> TestResult {
    let us = Endpoint::open(&Domain::open(&info(Caps::TAGGED))?)?;
    Other::start(&us)?.call(&us, 100_000)
}

fn some_endpoints_decline(option: EndpointOption<bool>) -> TestResult {
    let info = info(Caps::TAGGED);
    let domain = Domain::open(&info)?;
    // All that the provider would have given shm parts before the first endpoint declines.
    let sibling = Domain::open_on(domain.fabric(), &info)?;
    let queues = [(); 3].map(|()| CompletionQueue::open(&domain).unwrap());
    let counter = Counter::open(&domain)?;
    let declining = |queue| {
        Endpoint::builder(&domain)
            .queue(queue)
            .option(option, false)
    };
    let endpoints = [
        Endpoint::builder(&domain).queue(&queues[0]).open()?,
        declining(&queues[0]).open()?,
        declining(&queues[1])
            .counter(&counter, Counted::SEND)
            .open()?,
        Endpoint::builder(&domain).queue(&queues[2]).open()?,
    ];
    for from in &endpoints {
        for to in &endpoints {
            let incoming = to.recv(vec![0u8; 8]).tag(1).post()?;
            from.send(from.insert(&to.address()?)?, b"hello")
                .tag(1)
                .post()?
                .wait_timeout(LONG)?;
            assert_eq!(incoming.wait_timeout(LONG)?.message(), b"hello");
        }
    }
    Other::start(&endpoints[1])?.call(&endpoints[1], 100_000)?;
    let on_sibling = Endpoint::open(&sibling)?;
    for endpoint in [&endpoints[0], &on_sibling] {
        Other::start_in_c(endpoint)?.call(endpoint, 8)?;
    }
    Ok(())
}

fn an_endpoint_that_declines_has_no_file() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG))?;
    let _endpoint = Endpoint::builder(&domain)
        .option(EndpointOption::SHARED_MEMORY_PERMITTED, false)
        .open()?;
    assert!(
        !mapped_files()?
            .iter()
            .any(|file| std::fs::exists(file).unwrap())
    );
    Ok(())
}

fn a_neighbour_that_uses_shm_is_heard_known_and_answered() -> TestResult {
    let us = Endpoint::open(&Domain::open(&info(
        Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV,
    ))?)?;
    let itself = us.insert(&us.address()?)?;
    let from_itself = us.recv(vec![0u8; 8]).tag(2).source(itself).post()?;
    let foreign = Other::start_in_c(&us)?;
    for len in [8, 5000, 100_000, 2 << 20] {
        let answer = us.recv(vec![0u8; len]).tag(2).source(foreign.peer).post()?;
        us.send(foreign.peer, pattern(len, 1))
            .tag(1)
            .post()?
            .wait_timeout(LONG)?;
        let answer = answer.wait_timeout(LONG)?;
        assert!(answer.message() == pattern(len, 1));
        assert_eq!(answer.source(), Some(foreign.peer));

        let short = us
            .recv(vec![0u8; len / 2])
            .tag(2)
            .source(foreign.peer)
            .post()?;
        us.send(foreign.peer, pattern(len, 2))
            .tag(1)
            .post()?
            .wait_timeout(LONG)?;
        assert_fails(
            short.wait_timeout(LONG),
            ErrorKind::Truncated,
            &format!("the message had {len}"),
        );
    }
    poll_briefly(us.domain());
    assert!(!from_itself.done_within(SHORT));
    Ok(())
}

/// The files in `/dev/shm` that this process has mapped.
pub fn mapped_files() -> std::io::Result<Vec<String>> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    Ok(maps
        .split_whitespace()
        .filter(|word| word.starts_with("/dev/shm/"))
        .map(String::from)
        .collect())
}

/// What a child has sent.
pub fn receive(socket: &UnixDatagram) -> std::io::Result<Vec<u8>> {
    let mut bytes = [0; 256];
    socket.recv(&mut bytes).map(|len| bytes[..len].to_vec())
}

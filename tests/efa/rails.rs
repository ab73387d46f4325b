//! Rail groups, on tcp and on both EFA fabrics.

use crate::simulator::{DEVICE_RDMA, case, fail, posted, simulated, since};
use efa::{RailAddress, RailRegion, Rails, RemoteRailRegion};
use libfabric::{Access, Caps, ErrorKind, Hints, Info, Local, Memory, Shared, Threading};
use std::{sync::mpsc, thread};
use support::{LONG, SHORT, TestResult, assert_contains, assert_fails, pattern};

const CAPS: Caps = Caps::MSG.union(Caps::RMA);
const STRIPE: usize = 4096;
const LEN: usize = 100_003;
const PAGE: usize = 1000;
const PAGES: usize = LEN / PAGE;
const REORDERED: (&str, &str) = ("EFA_SIM_REORDER_US", "300");

fn tcp(rails: usize) -> Vec<Info> {
    vec![support::info("tcp", CAPS); rails]
}

fn on_each_device(hints: Hints) -> Vec<Info> {
    let hints = hints.caps(CAPS);
    let on = |device: &efa::Device| {
        hints
            .clone()
            .pci_address(device.pci_address().unwrap())
            .first()
            .unwrap()
    };
    efa::devices().unwrap().iter().map(on).collect()
}

fn open<M: Threading>(infos: &[Info]) -> libfabric::Result<Rails<M>> {
    let rails = Rails::builder(infos).stripe_size(STRIPE).open_as::<M>()?;
    for rail in rails.rails() {
        let queues =
            [rail.data(), rail.control()].map(|each| [each.transmit_queue(), each.receive_queue()]);
        assert!(
            queues
                .as_flattened()
                .iter()
                .all(|queue| queue.domain().as_raw() == rail.domain().as_raw())
        );
    }
    Ok(rails)
}

fn region<M: Threading>(rails: &Rails<M>, bytes: Vec<u8>) -> RailRegion<u8, M> {
    RailRegion::new(rails, &Memory::from_vec(bytes), Access::all()).unwrap()
}

fn reversed_pages() -> impl Iterator<Item = (usize, usize)> {
    (0..PAGES).zip((0..PAGES).rev())
}

fn with_pages_reversed(bytes: &[u8]) -> Vec<u8> {
    bytes[..PAGES * PAGE]
        .chunks(PAGE)
        .rev()
        .flatten()
        .copied()
        .collect()
}

/// Two threads, each with a group of its own. The target learns of each write from its notices
/// alone.
fn transfers<M: Threading>(infos: &[Info]) -> TestResult {
    let (to_target, at_target) = mpsc::channel::<Vec<u8>>();
    let (to_source, at_source) = mpsc::channel();
    let data = &pattern(LEN, 1);
    let last = infos.len() - 1;
    let target = move || -> TestResult {
        let rails = open::<M>(infos)?;
        let peer = rails.insert(&RailAddress::from_bytes(&at_target.recv_timeout(LONG)?)?)?;
        to_source.send(rails.address()?.to_bytes())?;
        let inbox = region(&rails, vec![0; 3 * LEN]);
        let control = rails.rails()[last].control();
        let farewell = control.recv(vec![0u8; 8]).post()?;
        control
            .send(peer.control(last), inbox.remote().to_bytes())
            .wait()?;

        rails.wait_landed(1, 1, LONG)?;
        assert!(inbox.memory().to_vec(..LEN)? == *data);
        rails.wait_landed(0xff_ffff, 5, LONG)?;
        assert!(inbox.memory().to_vec(2 * LEN..3 * LEN)? == *data);
        rails.wait_landed(2, 1, LONG)?;
        assert!(inbox.memory().to_vec(LEN..LEN + PAGES * PAGE)? == with_pages_reversed(data));
        assert_eq!(rails.wait_for(farewell, LONG)?.message(), b"done");
        assert!(!rails.try_landed(1, 1)?);
        assert_fails(
            rails.wait_landed(2, 1, SHORT),
            ErrorKind::TimedOut,
            "only 0 of 1 writes with id 2",
        );
        Ok(())
    };
    thread::scope(|scope| {
        let target = scope.spawn(move || target().unwrap());
        let rails = open::<M>(infos)?;
        to_target.send(rails.address()?.to_bytes())?;
        let peer = rails.insert(&RailAddress::from_bytes(&at_source.recv_timeout(LONG)?)?)?;
        let control = rails.rails()[last].control();
        let ticket = rails.wait_for(control.recv(vec![0u8; 1024]).post()?, LONG)?;
        let remote = RemoteRailRegion::from_bytes(ticket.message())?;
        let source = region(&rails, data.clone());
        let whole = source.slice(..)?;
        let paged = remote.slice(LEN..)?;

        let mut writes = vec![
            rails
                .write(&peer, &whole, &remote)
                .notify(1)
                .delivered()
                .post()?,
        ];
        writes.push(
            rails
                .write_pages(&peer, &whole, &paged, PAGE, reversed_pages())
                .notify(2)
                .delivered()
                .post()?,
        );
        // One id for writes of no byte, of one stripe, of two and of all.
        for range in [0..0, 0..7, 7..5000, 5000..60_000, 60_000..LEN] {
            let here = source.slice(range.clone())?;
            let there = remote.slice(2 * LEN + range.start..)?;
            writes.push(rails.write(&peer, &here, &there).notify(0xff_ffff).post()?);
        }
        drop((whole, source));
        writes
            .into_iter()
            .try_for_each(|write| write.wait_timeout(LONG))?;

        let copy = region(&rails, vec![0; LEN]);
        smol::block_on(
            rails
                .read_pages(&peer, &copy.slice(..)?, &paged, PAGE, reversed_pages())
                .post()?,
        )?;
        assert!(copy.memory().to_vec(..PAGES * PAGE)? == data[..PAGES * PAGE]);
        copy.memory().write(0, &[0; LEN])?;
        rails.read(&peer, &copy.slice(..)?, &remote).wait()?;
        assert!(copy.memory().to_vec(..)? == *data);
        control.send(peer.control(last), b"done").wait()?;
        target.join().map_err(|_| "the target failed".into())
    })
}

#[test]
fn on_tcp() -> TestResult {
    transfers::<Shared>(&tcp(3))?;
    transfers::<Local>(&tcp(2))
}

#[test]
fn on_efa() {
    simulated(|| {
        case(&[DEVICE_RDMA, REORDERED], || {
            transfers::<Local>(&on_each_device(efa::hints()))
        });
        case(&[("EFA_SIM_RDMA", "none"), REORDERED], || {
            transfers::<Shared>(&on_each_device(efa::hints()))
        });
    });
}

#[test]
fn on_efa_each_rail_is_used_and_can_fail() {
    simulated(|| {
        // These versions otherwise refuse an endpoint's immediate data to itself.
        let unsolicited = if since(2, 1) && !since(2, 4) {
            "0"
        } else {
            "1"
        };
        case(
            &[
                DEVICE_RDMA,
                ("FI_EFA_USE_UNSOLICITED_WRITE_RECV", unsolicited),
            ],
            || rails_take_turns_and_one_fails(&on_each_device(efa::hints())),
        );
        if since(2, 4) {
            let direct = || on_each_device(efa::direct_hints());
            case(&[], || rails_take_turns_and_one_fails(&direct()));
            case(&[REORDERED], || transfers::<Local>(&direct()));
            // Here each notice takes a receive.
            case(&[("EFA_SIM_RDMA", "write"), REORDERED], || {
                transfers::<Shared>(&direct())
            });
        }
    });
}

fn rails_take_turns_and_one_fails(infos: &[Info]) -> TestResult {
    let rails = Rails::builder(infos)
        .stripe_size(STRIPE)
        .option(efa::option::RNR_RETRY, 7)
        .open()?;
    assert_eq!(rails.rails()[1].data().option(efa::option::RNR_RETRY)?, 7);
    let itself = rails.insert(&rails.address()?)?;
    let source = region(&rails, pattern(LEN, 2));
    let target = region(&rails, vec![0; LEN]);
    let read = |len| {
        rails
            .read(&itself, &target.slice(..len)?, &source.remote())
            .wait()
    };
    let reads = || [0, 1].map(|device| posted(device, c"reads"));
    for (len, expected) in [
        (STRIPE, [1, 0]),
        (1, [1, 1]),
        (1, [2, 1]),
        (STRIPE + 1, [3, 2]),
        (LEN, [4, 3]),
    ] {
        read(len)?;
        assert_eq!(reads(), expected, "after {len} bytes");
    }

    // 1.17 reports nothing of a peer that it has never reached with a message.
    rails
        .write(&itself, &source.slice(..)?, &target.remote())
        .delivered()
        .wait()?;
    fail(1, 0);
    let write = rails
        .write(&itself, &source.slice(..)?, &target.remote())
        .notify(1)
        .delivered()
        .post()?;
    drop(source);
    let error = write.wait_timeout(LONG).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert_contains(&error, "rail 1 (efa_1-rdm): fi_write");
    assert_contains(&error, "security group");
    assert!(!rails.try_landed(1, 1)?);
    Ok(())
}

#[test]
fn mistakes_are_refused_before_anything_moves() -> TestResult {
    use ErrorKind::InvalidInput;
    assert_fails(Rails::open(&[]), InvalidInput, "from 1 to 64 rails, not 0");
    assert_fails(Rails::open(&tcp(65)), InvalidInput, "not 65");
    assert_fails(
        Rails::builder(&tcp(1)).stripe_size(0).open(),
        InvalidInput,
        "stripe cannot be empty",
    );
    assert_fails(
        Rails::open(&[support::info("tcp", Caps::MSG)]),
        ErrorKind::Unsupported,
        "needs FI_RMA",
    );

    let rails = open::<Shared>(&tcp(2))?;
    let single = open::<Shared>(&tcp(1))?;
    let other = open::<Shared>(&tcp(2))?;
    assert_fails(
        rails.insert(&single.address()?),
        InvalidInput,
        "the peer has 1 rails, and this group has 2",
    );
    let itself = rails.insert(&rails.address()?)?;
    let target = region(&rails, vec![0; LEN]);
    let source = region(&rails, vec![1; LEN]).slice(..)?;
    let remote = target.remote();
    let narrow = region(&single, vec![1]);
    let refused =
        |write: efa::RailWriteBuilder, part| assert_fails(write.post(), InvalidInput, part);
    refused(
        rails.write(&single.insert(&single.address()?)?, &source, &remote),
        "the peer has 1 rails",
    );
    refused(
        rails.write(&itself, &narrow.slice(..)?, &remote),
        "the local region has 1 rails",
    );
    refused(
        rails.write(&itself, &source, &narrow.remote()),
        "the remote region has 1 rails",
    );
    refused(
        rails.write(&itself, &region(&other, vec![1; LEN]).slice(..)?, &remote),
        "is registered with",
    );
    refused(
        rails.write(&itself, &source, &remote.slice(1..)?),
        "do not fit",
    );
    refused(
        rails.write(&itself, &source, &remote).notify(1 << 24),
        "an id is at most 0xffffff",
    );
    refused(
        rails.write_pages(&itself, &source, &remote, 0, [(0, 0)]),
        "a page cannot be empty",
    );
    refused(
        rails.write_pages(&itself, &source, &remote, usize::MAX, [(0, 0)]),
        "not among the 0 local",
    );
    refused(
        rails.write_pages(
            &itself,
            &source,
            &remote,
            PAGE,
            reversed_pages().chain([(0, PAGES)]),
        ),
        "(0, 100)",
    );
    rails
        .write_pages(&itself, &source, &remote, PAGE, [])
        .notify(3)
        .wait()?;
    rails.wait_landed(3, 1, LONG)?;
    assert!(target.memory().to_vec(..)? == [0; LEN]);

    // The other group is never polled.
    let silent = rails.insert(&other.address()?)?;
    let stuck = rails
        .read(&silent, &source, &region(&other, vec![0; LEN]).remote())
        .post()?;
    assert_fails(
        stuck.wait_timeout(SHORT),
        ErrorKind::TimedOut,
        "(lo): the stripe did not complete",
    );
    Ok(())
}

#[test]
fn wide_elements_are_cut_whole() -> TestResult {
    let rails = Rails::builder(&tcp(3)).stripe_size(1).open_as::<Local>()?;
    let itself = rails.insert(&rails.address()?)?;
    for len in [1, 32, 33, 65, 1000] {
        let values: Vec<[u32; 3]> = (0..len).map(|place| [place, !place, 7]).collect();
        let source = RailRegion::new(&rails, &Memory::from_vec(values.clone()), Access::empty())?;
        let target = RailRegion::new(&rails, &Memory::zeroed(values.len())?, Access::REMOTE_WRITE)?;
        rails
            .write(&itself, &source.slice(..)?, &target.remote())
            .notify(len)
            .wait()?;
        rails.wait_landed(len, 1, LONG)?;
        assert_eq!(target.memory().to_vec(..)?, values);
    }
    Ok(())
}

#[test]
fn a_builder_can_be_awaited_and_then_reports_its_refusal() -> TestResult {
    let rails = open::<Shared>(&tcp(2))?;
    let itself = rails.insert(&rails.address()?)?;
    let long = region(&rails, vec![0; 8]);
    let short = region(&rails, vec![7; 4]);
    smol::block_on(async {
        rails
            .read(&itself, &long.slice(..4)?, &short.remote())
            .await?;
        assert_eq!(long.memory().to_vec(..)?, [7, 7, 7, 7, 0, 0, 0, 0]);
        assert_fails(
            rails
                .write(&itself, &long.slice(..)?, &short.remote())
                .await,
            ErrorKind::InvalidInput,
            "do not fit",
        );
        Ok(())
    })
}

#[test]
fn damaged_addresses_and_tickets_are_refused() -> TestResult {
    fn assert_refuses_damage(bytes: &[u8], is_taken: impl Fn(&[u8]) -> bool) {
        assert!(is_taken(bytes) && !is_taken(&[bytes, &[0]].concat()));
        for place in 0..bytes.len() {
            assert!(!is_taken(&bytes[..place]), "cut at {place}");
            for bit in 0..8 {
                let mut damaged = bytes.to_vec();
                damaged[place] ^= 1 << bit;
                assert!(!is_taken(&damaged), "bit {bit} of byte {place}");
            }
        }
    }
    let rails = open::<Shared>(&tcp(2))?;
    let address = rails.address()?.to_bytes();
    let ticket = region(&rails, vec![0; 8]).remote().to_bytes();
    assert_refuses_damage(&address, |bytes| RailAddress::from_bytes(bytes).is_ok());
    assert_refuses_damage(&ticket, |bytes| {
        RemoteRailRegion::<u8>::from_bytes(bytes).is_ok()
    });
    assert_fails(
        RailAddress::from_bytes(&ticket),
        ErrorKind::InvalidInput,
        "not a rail group's address",
    );
    assert_fails(
        RemoteRailRegion::<u32>::from_bytes(&ticket),
        ErrorKind::InvalidInput,
        "not for u32",
    );
    Ok(())
}

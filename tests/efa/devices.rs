//! Devices, addresses, options and the provider's tables.

use crate::simulator::{DEVICE_RDMA, case, info, posted, simulated, since};
use efa::{Address, Domain, option::*};
use libfabric::{
    Access, Caps, CompletionQueue, Endpoint, EndpointOption, ErrorKind, Memory, MemoryRegion,
    OptionValue, Result, Version, api_version, version,
};
use nix::sys::resource::{UsageWho, getrusage};
use std::time::Duration;
use support::{LONG, Pair, TestResult, assert_contains, assert_fails};

#[test]
fn discovery() {
    simulated(|| {
        case(
            &[
                ("EFA_SIM_DEVICES", "18"),
                ("EFA_SIM_PART", "0xefa2"),
                ("EFA_SIM_RDMA", "write"),
            ],
            devices_are_typed,
        );
        case(
            &[
                ("EFA_SIM_DEVICES", "0"),
                ("SYSFS_PATH", env!("CARGO_TARGET_TMPDIR")),
            ],
            || {
                assert_fails(
                    efa::devices(),
                    ErrorKind::NoMatch,
                    "no EFA device: the kernel lists none",
                );
                assert_fails(efa::hints().first(), ErrorKind::NoMatch, "efa");
                Ok(())
            },
        );
        case(&[("FI_PROVIDER", "tcp")], || {
            assert_fails(
                efa::devices(),
                ErrorKind::NoMatch,
                "which FI_PROVIDER may be hiding",
            );
            Ok(())
        });
    });
}

fn devices_are_typed() -> TestResult {
    let devices = efa::devices()?;
    assert_eq!(devices.len(), 18);
    for (index, device) in devices.iter().enumerate() {
        assert_eq!(
            (device.name(), device.part()),
            (&*format!("efa_{index}"), Some(0xefa2))
        );
        assert_eq!(
            device.pci_address(),
            Some(format!("0000:{:x}:00.0", 0x10 + index).parse()?)
        );
        assert_eq!(
            (device.numa_node(), device.link_speed()),
            (Some(index as u32 / 16), 100_000_000_000)
        );
        let rdma = device.rdma().ok_or("libefa answers")?;
        assert_eq!(
            (rdma.read, rdma.write, rdma.unsolicited_write),
            (true, true, false)
        );
    }
    // `efa_1` is also the start of other names.
    let found = devices[1].hints().query()?;
    assert!(
        found
            .iter()
            .all(|info| (info.fabric_name(), info.domain_name()) == ("efa", "efa_1-rdm"))
    );
    match devices[17].direct_hints().first() {
        Ok(info) => assert_eq!(
            (info.fabric_name(), info.domain_name()),
            ("efa-direct", "efa_17-rdm")
        ),
        Err(error) => assert!(
            !since(2, 1) && error.kind() == ErrorKind::NoMatch,
            "{error}"
        ),
    }
    let topology = efa::Topology::discover()?;
    assert_fails(
        topology.groups()[1].infos(&efa::hints()),
        ErrorKind::NoMatch,
        "nothing on efa_18",
    );
    let infos = topology.groups()[0].infos(&efa::hints())?;
    assert_eq!((infos.len(), infos[15].domain_name()), (16, "efa_15-rdm"));
    Ok(())
}

#[test]
fn endpoints() {
    simulated(|| {
        case(&[], an_address_rebuilt_from_its_parts_reaches_its_endpoint);
        case(
            &[DEVICE_RDMA, ("EFA_SIM_RDMA", "read")],
            options_reach_the_provider_or_name_the_version,
        );
        case(&[], tables_are_gated_by_version);
        case(&[("FI_HOOK", "noop")], || {
            let cause = if since(2, 3) {
                "FI_HOOK"
            } else {
                "needs libfabric 2.3"
            };
            assert_fails(
                Domain::open(&info(Caps::MSG))?.gda(),
                ErrorKind::Unsupported,
                cause,
            );
            Ok(())
        });
        if since(2, 3) {
            case(&[], efa_direct_has_the_functions_for_gpus);
        }
    });
}

fn an_address_rebuilt_from_its_parts_reaches_its_endpoint() -> TestResult {
    let endpoint = Endpoint::open(&*Domain::open(&info(Caps::MSG))?)?;
    let address = Address::try_from(&endpoint.address()?)?;
    assert_eq!(
        address.to_string(),
        format!(
            "fi_addr_efa://[{}]:{}:{}",
            address.gid(),
            address.qpn(),
            address.qkey()
        )
    );
    let link = endpoint
        .info()
        .nic()
        .and_then(|nic| nic.link_address())
        .ok_or("it has a link")?;
    assert_eq!(link, format!("EFA-{}", address.gid()));

    let itself =
        endpoint.insert(&Address::new(address.gid(), address.qpn(), address.qkey())?.into())?;
    let incoming = endpoint.recv(vec![0u8; 8]).post()?;
    endpoint.send(itself, b"hello").wait()?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"hello");
    assert!(posted(0, c"sends") > 0);

    assert_fails(
        Address::new("::".parse()?, 1, 1),
        ErrorKind::InvalidInput,
        "cannot be zero",
    );
    let ip: libfabric::Address = "fi_sockaddr_in://127.0.0.1:1".parse()?;
    assert_fails(
        Address::try_from(&ip),
        ErrorKind::InvalidInput,
        "is not an EFA address",
    );
    Ok(())
}

/// Gives `result` if the library has the option, and otherwise asserts that it says so.
#[track_caller]
fn if_known<T: OptionValue, R>(option: EndpointOption<T>, result: Result<R>) -> Option<Result<R>> {
    if version() >= option.since() {
        return Some(result);
    }
    let error = result.err().expect("the library lacks the option");
    assert_eq!((error.kind(), error.code()), (ErrorKind::Unsupported, None));
    assert_contains(
        error,
        &format!("{} needs libfabric {}", option.name(), option.since()),
    );
    None
}

fn options_reach_the_provider_or_name_the_version() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG | Caps::RMA))?;
    let endpoint = Endpoint::builder(&domain).option(RNR_RETRY, 5).open()?;
    assert_eq!(endpoint.option(RNR_RETRY)?, 5);
    for (option, expected) in [
        (EMULATED_READ, false),
        (EMULATED_WRITE, true),
        (EMULATED_ATOMICS, true),
    ] {
        if let Some(value) = if_known(option, endpoint.option(option)) {
            assert_eq!(value?, expected, "{option:?}");
        }
    }
    // The simulated device has no 128-byte order.
    for (option, value, is_taken) in [
        (USE_DEVICE_RDMA, true, api_version() >= Version::new(1, 18)),
        (USE_DEVICE_RDMA, false, false),
        (SENDRECV_IN_ORDER_ALIGNED_128_BYTES, true, false),
        (WRITE_IN_ORDER_ALIGNED_128_BYTES, true, false),
        (WRITE_IN_ORDER_ALIGNED_128_BYTES, false, true),
        (HOMOGENEOUS_PEERS, true, true),
        (USE_UNSOLICITED_WRITE_RECV, false, true),
        (EMULATED_WRITE, false, false),
    ] {
        if let Some(opened) = if_known(
            option,
            Endpoint::builder(&domain).option(option, value).open(),
        ) {
            assert_eq!(opened.is_ok(), is_taken, "{option:?} = {value}: {opened:?}");
            assert!(opened.err().is_none_or(
                |error| error.code().is_some() && error.to_string().contains(option.name())
            ));
        }
    }
    Ok(())
}

fn tables_are_gated_by_version() -> TestResult {
    let domain = Domain::open(&info(Caps::MSG))?;
    let memory = Memory::<u8>::zeroed(4096)?;
    let region = MemoryRegion::new(&domain, &memory, Access::empty())?;
    if since(1, 21) {
        let found = domain.query_mr(&region)?;
        assert_eq!(
            (found.receive, found.rdma_read, found.rdma_receive),
            (Some(1), Some(2), Some(3))
        );
        let tcp = libfabric::Domain::open(&support::info("tcp", Caps::MSG))?;
        let foreign = MemoryRegion::new(&tcp, &memory, Access::empty())?;
        assert_fails(
            domain.query_mr(&foreign),
            ErrorKind::InvalidInput,
            "the region is registered with",
        );
    } else {
        assert_fails(
            domain.query_mr(&region),
            ErrorKind::Unsupported,
            "needs libfabric 1.21",
        );
    }
    if since(2, 6) {
        let direct = Domain::open(&efa::direct_hints().first()?)?;
        assert_eq!(
            (
                direct.has_feature("mixed_hmem_iov")?,
                domain.has_feature("mixed_hmem_iov")?
            ),
            (true, false)
        );
    } else {
        assert_fails(
            domain.has_feature("mixed_hmem_iov"),
            ErrorKind::Unsupported,
            "needs libfabric 2.6",
        );
    }
    assert_fails(domain.has_feature("a\0b"), ErrorKind::InvalidInput, "NUL");
    assert_fails(
        domain.gda(),
        ErrorKind::Unsupported,
        if since(2, 3) {
            "ops\" on efa"
        } else {
            "needs libfabric 2.3"
        },
    );
    Ok(())
}

fn efa_direct_has_the_functions_for_gpus() -> TestResult {
    let info = efa::direct_hints().caps(Caps::MSG).first()?;
    let domain = Domain::open(&info)?;
    let other = Domain::open(&info)?;
    let gda = domain.gda()?;
    let pair = Pair::of(Endpoint::open(&domain)?, Endpoint::open(&other)?)?;
    let route = gda.route(&pair.a, pair.to_b)?;
    let address = Address::try_from(&pair.b.address()?)?;
    assert_eq!((route.qpn, route.qkey), (address.qpn(), address.qkey()));
    let memory = Memory::<u8>::zeroed(64)?;
    let regions = [&domain, &domain, &other]
        .map(|on| MemoryRegion::new(on, &memory, Access::empty()).unwrap());
    assert_ne!(gda.local_key(&regions[0])?, gda.local_key(&regions[1])?);

    // The simulated device has no rings, so these show only that each call reaches its own
    // function.
    assert_fails(
        gda.work_rings(&pair.a),
        ErrorKind::Unsupported,
        "query_qp_wqs",
    );
    assert_fails(
        gda.completion_ring(&pair.a.receive_queue()),
        ErrorKind::Unsupported,
        "query_cq",
    );
    let mut nowhere = [0_u64; 16];
    let nowhere = nowhere.as_mut_ptr().cast();
    // SAFETY: zeros are valid attributes, which name no memory.
    let (queue, counter) = unsafe {
        (
            gda.cq_open_ext(&mut Default::default(), nowhere),
            gda.cntr_open_ext(&mut Default::default(), nowhere),
        )
    };
    assert_eq!(
        queue.err().and_then(|error| error.call()),
        Some("cq_open_ext")
    );
    assert_fails(
        counter,
        ErrorKind::Unsupported,
        if since(2, 6) {
            "cntr_open_ext"
        } else {
            "needs libfabric 2.6"
        },
    );

    assert_fails(
        gda.route(&pair.b, pair.to_a),
        ErrorKind::InvalidInput,
        "the endpoint belongs to",
    );
    assert_fails(
        gda.route(&pair.a, pair.to_a),
        ErrorKind::InvalidInput,
        "vector",
    );
    assert_fails(
        gda.local_key(&regions[2]),
        ErrorKind::InvalidInput,
        "the region is registered with",
    );
    assert_fails(
        gda.completion_ring(&CompletionQueue::open(&other)?),
        ErrorKind::InvalidInput,
        "the queue belongs to",
    );
    Ok(())
}

#[test]
fn sleeping() {
    simulated(|| {
        case(
            &[("FI_EFA_ENABLE_SHM_TRANSFER", "0")],
            a_wait_sleeps_until_there_is_news,
        )
    });
}

fn a_wait_sleeps_until_there_is_news() -> TestResult {
    let open = || Endpoint::open(&libfabric::Domain::open(&info(Caps::MSG))?);
    let Pair { a, b, to_b, .. } = Pair::of(open()?, open()?)?;
    let naps =
        || getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.voluntary_context_switches());
    let receive = b.recv(vec![0u8; 8]).post()?;
    let before = naps()?;
    assert!(!receive.done_within(Duration::from_millis(500)));
    let count = naps()? - before;
    assert!(
        count < 60 || version() < Version::new(2, 6),
        "it woke {count} times"
    );
    let sender = std::thread::spawn(move || a.send(to_b, b"news").wait().map(|_| a));
    assert_eq!(receive.wait_timeout(LONG)?.message(), b"news");
    while !sender.is_finished() {
        b.domain().progress()?;
    }
    sender.join().expect("it does not panic")?;
    Ok(())
}

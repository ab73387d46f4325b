//! What queries find.

use crate::child::{isolated, on_efa};
use libfabric::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Hints, Info, Limit, LinkState, MrMode,
    Order, PciAddress, ProgressModel, ResourceManagement, ThreadingModel, Version, api_version,
    providers, version,
};
use std::{env, thread};

const PROVIDERS: [&str; 3] = ["tcp", "sockets", "shm"];

#[test]
fn the_library_is_the_expected_one() {
    assert_eq!(api_version(), version().min(Version::HEADERS));
    if let Ok(expected) = env::var("EXPECT_LIBFABRIC") {
        assert_eq!(version().to_string(), expected);
    }
}

#[test]
fn providers_are_listed_even_when_hidden() {
    isolated(&[("FI_PROVIDER", "udp")], || {
        let listed = providers().unwrap();
        for name in PROVIDERS {
            let provider = listed
                .iter()
                .find(|provider| provider.name() == name)
                .expect(name);
            assert!(provider.version() > Version::new(0, 0));
        }
    });
}

#[test]
fn every_match_has_what_was_asked() {
    for provider in PROVIDERS {
        let hints = Hints::rdm()
            .provider(provider)
            .loopback()
            .caps(Caps::TAGGED)
            .caps(Caps::RMA);
        let hints = hints
            .at_least(Limit::ImmediateDataSize, 4)
            .threading(ThreadingModel::Safe);
        let hints = hints
            .data_progress(ProgressModel::Manual)
            .address_vector_type(AddressVectorType::Table);
        for info in hints
            .resource_management(ResourceManagement::Enabled)
            .query()
            .unwrap()
        {
            assert_eq!(info.provider().split(';').next(), Some(provider));
            assert_eq!(
                (info.endpoint_type(), info.api_version()),
                (EndpointType::Rdm, api_version())
            );
            assert!(info.caps().contains(Caps::TAGGED | Caps::RMA), "{info:#?}");
            assert!(
                info.transmit_order().contains(Order::SAS)
                    && info.limit(Limit::ImmediateDataSize) >= 4
            );
            assert_eq!(
                (info.threading(), info.data_progress()),
                (ThreadingModel::Safe, Some(ProgressModel::Manual))
            );
            assert_eq!(info.address_vector_type(), Some(AddressVectorType::Table));
            assert_eq!(
                info.resource_management(),
                Some(ResourceManagement::Enabled)
            );
        }
    }
}

#[test]
fn a_later_hint_replaces_an_earlier() {
    let info = Hints::msg()
        .provider("udp")
        .provider("shm")
        .endpoint_type(EndpointType::Rdm)
        .first()
        .unwrap();
    assert_eq!(info.to_string(), "shm FI_EP_RDM on shm (shm)");
}

#[test]
fn reliable_unconnected_endpoints_come_first() {
    let mut types: Vec<_> = Hints::new()
        .loopback()
        .query()
        .unwrap()
        .iter()
        .map(Info::endpoint_type)
        .collect();
    types.dedup();
    assert_eq!(
        types,
        [EndpointType::Rdm, EndpointType::Msg, EndpointType::Dgram]
    );
}

#[test]
fn loopback_keeps_to_this_host_whatever_the_interface_variables_say() {
    for variables in [
        &[][..],
        &[("FI_TCP_IFACE", "absent0"), ("FI_SOCKETS_IFACE", "absent0")],
    ] {
        isolated(variables, || {
            let found = Hints::new().loopback().query().unwrap();
            for info in &found {
                match info.source().and_then(|own| own.socket_address()) {
                    Some(address) => assert!(address.ip().is_loopback(), "{info:#?}"),
                    None => assert!(["shm", "sm2"].contains(&info.provider()), "{info:#?}"),
                }
            }
            assert!(
                PROVIDERS
                    .iter()
                    .all(|name| found.iter().any(|info| info.provider() == *name)),
                "{found:?}"
            );
        });
    }
}

#[test]
fn source_and_destination_are_resolved_together() {
    let info = Hints::msg()
        .provider("tcp")
        .source("127.0.0.1", "4000")
        .destination("127.0.0.2", "4001")
        .first()
        .unwrap();
    assert_eq!(info.address_format(), AddressFormat::SOCKADDR_IN);
    assert_eq!(
        info.source(),
        Some("fi_sockaddr_in://127.0.0.1:4000".parse().unwrap())
    );
    assert_eq!(
        info.destination(),
        Some("fi_sockaddr_in://127.0.0.2:4001".parse().unwrap())
    );
}

#[test]
fn shm_is_not_offered_the_mode_in_which_it_checks_no_keys() {
    for info in Hints::rdm()
        .provider("shm")
        .caps(Caps::RMA)
        .query()
        .unwrap()
    {
        assert!(!info.mr_mode().contains(MrMode::VIRT_ADDR), "{info:#?}");
    }
}

#[test]
fn a_device_is_described_and_can_be_chosen_by_its_pci_address() {
    on_efa(&[], || {
        let address = PciAddress::new(0, 0x11, 0, 0);
        let info = Hints::rdm()
            .provider("efa")
            .pci_address(address)
            .first()
            .unwrap();
        assert_eq!(
            (info.fabric_name(), info.domain_name()),
            ("efa", "efa_1-rdm")
        );
        let nic = info.nic().unwrap();
        assert_eq!(
            (nic.name(), nic.driver(), nic.vendor_id()),
            (Some("efa_1"), Some("efa"), Some("0x1d0f"))
        );
        assert_eq!(
            (nic.pci_address(), nic.link_state(), nic.link_speed()),
            (Some(address), LinkState::Up, 100_000_000_000)
        );
        assert_eq!(
            serde_json::to_value(&info).unwrap()["nic"]["pci"],
            "0000:11:00.0"
        );
    });
}

#[test]
fn threads_can_make_the_first_query_at_once() {
    isolated(&[], || {
        let threads = [(); 8]
            .map(|()| thread::spawn(|| format!("{:?}", Hints::new().loopback().query().unwrap())));
        let answers = threads.map(|thread| thread.join().unwrap());
        assert!(
            answers.iter().all(|answer| *answer == answers[0]),
            "{answers:#?}"
        );
    });
}

#[test]
fn extreme_limits_match_or_are_explained() {
    let attributes = serde_json::to_value(Hints::rdm().loopback().first().unwrap()).unwrap();
    let groups = attributes
        .as_object()
        .unwrap()
        .iter()
        .filter_map(|(name, group)| Some((name, group.as_object()?)));
    let paths =
        groups.flat_map(|(name, group)| group.keys().map(move |field| format!("{name}.{field}")));
    let limits: Vec<Limit> = paths.filter_map(|path| path.parse().ok()).collect();
    assert!(limits.len() > 30, "{limits:?}");
    for limit in limits {
        for provider in PROVIDERS {
            match Hints::rdm()
                .provider(provider)
                .at_least(limit, usize::MAX)
                .first()
            {
                Ok(info) => assert_eq!(info.limit(limit), usize::MAX),
                Err(error) => {
                    assert!(
                        error
                            .to_string()
                            .lines()
                            .last()
                            .unwrap()
                            .contains(&limit.to_string()),
                        "{error}"
                    )
                }
            }
        }
    }
}

#[test]
fn at_least_never_lowers_a_limit() {
    let limits = [
        Limit::TransmitQueueSize,
        Limit::ReceiveQueueSize,
        Limit::ReceiveIovLimit,
        Limit::InjectSize,
    ];
    for provider in ["tcp", "tcp;ofi_rxm", "shm", "sockets"] {
        let hints = Hints::rdm().provider(provider).loopback();
        let usual = hints.first().unwrap();
        let asked = limits
            .iter()
            .fold(hints, |hints, &limit| hints.at_least(limit, 1));
        let asked = asked.first().unwrap();
        assert_eq!(
            limits.map(|limit| asked.limit(limit)),
            limits.map(|limit| usual.limit(limit)),
            "{provider}"
        );
    }
}

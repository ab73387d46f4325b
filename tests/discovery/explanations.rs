//! What the error says when nothing matches, or a hint makes no sense.

use crate::child::{isolated, on_efa};
use crate::{assert_contains, assert_fails};
use libfabric::{
    AddressFormat, Caps, ErrorKind, Hints, Limit, PciAddress, ProgressModel, Protocol, Version,
};

#[track_caller]
fn explains(hints: Hints, reason: &str) {
    assert_fails(hints.query(), ErrorKind::NoMatch, reason);
}

fn udp() -> Hints {
    Hints::dgram().provider("udp")
}

#[test]
fn the_first_line_repeats_the_request_and_the_next_blames_one_hint() {
    let error = udp()
        .caps(Caps::MSG | Caps::RMA)
        .query()
        .unwrap_err()
        .to_string();
    let request =
        "endpoint type FI_EP_DGRAM, provider \"udp\", capability FI_MSG, capability FI_RMA";
    assert_eq!(
        error.lines().next().unwrap(),
        format!("no provider matches {request}")
    );
    assert_eq!(
        error.lines().last().unwrap(),
        "  udp: ruled out by capability FI_RMA"
    );
}

#[test]
fn each_provider_is_given_its_own_reason() {
    let error = Hints::dgram()
        .caps(Caps::TAGGED)
        .domain("nowhere")
        .query()
        .unwrap_err()
        .to_string();
    let reason = |provider| {
        let lines = error
            .lines()
            .filter_map(|line| line.trim().split_once(": ruled out by "));
        let mut own =
            lines.filter(|(providers, _)| providers.split(", ").any(|name| name == provider));
        let (_, reason) = own.next().expect(&error);
        assert_eq!(own.next(), None);
        reason
    };
    assert_contains(reason("shm"), "endpoint type FI_EP_DGRAM");
    assert_eq!(reason("udp"), "capability FI_TAGGED");
    assert_contains(reason("sockets"), "domain \"nowhere\"");
}

#[test]
fn what_is_on_offer_is_listed() {
    let shm = || Hints::new().provider("shm");
    explains(
        Hints::msg().provider("shm"),
        "shm: ruled out by endpoint type FI_EP_MSG (on offer: FI_EP_RDM)",
    );
    explains(
        shm().address_format(AddressFormat::EFA),
        "address format FI_ADDR_EFA (on offer: FI_ADDR_STR)",
    );
    explains(
        shm().protocol(Protocol::UDP),
        "protocol FI_PROTO_UDP (on offer: FI_PROTO_SHM)",
    );
    explains(
        shm().fabric("elsewhere"),
        "fabric \"elsewhere\" (on offer: shm)",
    );
    explains(
        shm().domain("elsewhere"),
        "domain \"elsewhere\" (on offer: shm)",
    );
    let most = shm().first().unwrap().inject_size();
    explains(
        shm().at_least(Limit::InjectSize, 1 << 30),
        &format!("size of at least 1073741824 (on offer: {most})"),
    );
}

#[test]
fn other_hints_are_named() {
    explains(
        udp().pci_address(PciAddress::new(0, 0xfe, 1, 2)),
        "udp: ruled out by PCI address 0000:fe:01.2",
    );
    explains(
        udp().order(libfabric::Order::SAS),
        "udp: ruled out by order FI_ORDER_SAS",
    );
    explains(
        udp().transmit_contexts(1000),
        "udp: ruled out by 1000 transmit contexts",
    );
    explains(
        udp().shared_receive_context(),
        "udp: ruled out by a shared receive context",
    );
    explains(
        udp().source("127.0.0.1", "no-such-service"),
        "udp: ruled out by source node \"127.0.0.1\" with service",
    );
}

#[test]
fn a_key_is_never_shown() {
    let hints = udp().domain_auth_key(b"secret");
    assert_eq!(format!("{hints:?}").matches("key of 6 bytes").count(), 1);
    let error = hints.query().unwrap_err().to_string();
    assert_contains(
        &error,
        "udp: ruled out by a domain authorization key of 6 bytes",
    );
    assert!(!error.contains("secret"));
}

#[test]
fn a_misspelt_name_gets_the_nearest() {
    for (wrong, right) in [
        ("tpc", "tcp"),
        ("socket", "sockets"),
        ("tcp;rxm", "ofi_rxm"),
    ] {
        explains(
            Hints::new().provider(wrong),
            &format!("did you mean {right:?}?"),
        );
    }
    explains(
        Hints::new().provider("shm").domain("smh"),
        "did you mean \"shm\"?",
    );
    explains(
        Hints::new().provider("shm").fabric("SHM"),
        "did you mean \"shm\"?",
    );
}

#[test]
fn an_unknown_provider_gets_the_list() {
    let error = Hints::new()
        .provider("carrier-pigeon")
        .query()
        .unwrap_err()
        .to_string();
    assert_contains(
        &error,
        &format!(
            "libfabric {} has no provider \"carrier-pigeon\"",
            libfabric::version()
        ),
    );
    assert_contains(error.split_once("; it has ").unwrap().1, "sockets");
}

#[test]
fn a_provider_without_a_device_says_so() {
    on_efa(&[("EFA_SIM_DEVICES", "0")], || {
        explains(Hints::new().provider("efa"), "no device")
    });
    explains(
        Hints::new().provider("shm;ofi_rxm"),
        "found no device, or cannot be layered so",
    );
}

#[test]
fn fi_provider_is_blamed_for_what_it_hides() {
    for filter in ["udp", "udp,sockets", "^shm", "^tcp,shm"] {
        isolated(&[("FI_PROVIDER", filter)], || {
            explains(
                Hints::new().provider("shm"),
                &format!("shm: hidden by FI_PROVIDER={filter:?}"),
            );
            explains(
                Hints::new().domain("shm"),
                &format!("FI_PROVIDER={filter:?} hides the other providers"),
            );
            assert!(
                !udp()
                    .caps(Caps::RMA)
                    .query()
                    .unwrap_err()
                    .to_string()
                    .contains("FI_PROVIDER")
            );
        });
    }
    isolated(&[("FI_PROVIDER", "tpc")], || {
        explains(Hints::new(), "FI_PROVIDER=\"tpc\" hides")
    });
}

#[test]
fn loopback_rules_out_a_device_unless_it_is_named() {
    on_efa(&[], || {
        let device = Hints::rdm().provider("efa").loopback().first().unwrap();
        explains(
            Hints::rdm().domain(device.domain_name()).loopback(),
            "efa: ruled out by loopback",
        );
    });
}

#[test]
fn a_hint_that_makes_no_sense_is_refused() {
    let any = Hints::new;
    for (hints, message) in [
        (any().provider(""), "the provider's name is empty"),
        (any().provider("tc\0p"), "contains a NUL"),
        (any().provider("^"), "is not a provider's name"),
        (any().provider("tcp;"), "is not a provider's name"),
        (any().provider("a;b;c;d"), "is not a provider's name"),
        (
            any().provider(&"x".repeat(1 << 20)),
            "has 1048576 bytes; the limit is 255",
        ),
        (any().fabric(""), "the fabric's name is empty"),
        (any().domain("l\0"), "the domain's name"),
        (any().source("", ""), "needs a node or a service"),
        (
            any().source("127.0.0.1", "65536"),
            "not a port from 0 to 65535",
        ),
        (
            any().destination("127.0.0.1", "-1"),
            "not a port from 0 to 65535",
        ),
        (any().domain_auth_key(&[]), "1 to 256 bytes, not 0"),
        (
            any().endpoint_auth_key(&[0; 257]),
            "1 to 256 bytes, not 257",
        ),
        (any().transmit_contexts(0), "cannot have 0 contexts"),
        (any().receive_contexts(usize::MAX), "cannot have"),
        (
            any().data_progress(ProgressModel::ControlUnified),
            "is for control progress",
        ),
    ] {
        assert_fails(hints.query(), ErrorKind::InvalidInput, message);
    }
}

#[test]
fn a_hint_from_a_newer_libfabric_names_the_version() {
    for (hints, needed) in [
        (udp().caps(Caps::TAGGED_MULTI_RECV), Version::new(2, 0)),
        (
            udp().at_least(Limit::EndpointAuthKeys, 9),
            Version::new(1, 20),
        ),
    ] {
        if libfabric::api_version() < needed {
            assert_fails(
                hints.query(),
                ErrorKind::Unsupported,
                &format!("needs libfabric {needed}"),
            );
        } else {
            explains(hints, "udp: ruled out by");
        }
    }
}

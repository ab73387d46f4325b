//! Providers, hosts and addresses, as people type them.

use crate::assert_contains;
use libfabric::{Address, ErrorKind, Hints};
use std::net::SocketAddr;

fn providers(names: &str) -> Vec<String> {
    let found = Hints::rdm().provider(names).loopback().query().unwrap();
    let mut providers: Vec<String> = found.iter().map(|info| info.provider().into()).collect();
    providers.dedup();
    providers
}

#[test]
fn a_list_gives_its_providers_in_order() {
    for names in [
        "shm,sockets",
        " SHM ,\tSockets\n",
        "shm sockets",
        "shm,,sockets,shm,",
        "absent,shm,sockets",
    ] {
        assert_eq!(providers(names), ["shm", "sockets"], "{names:?}");
    }
    assert_eq!(providers("sockets,shm"), ["sockets", "shm"]);
    assert_eq!(providers(" TCP ; ofi_RXM "), ["tcp;ofi_rxm"]);
}

#[test]
fn a_caret_excludes_all_that_follow() {
    for names in ["^tcp,udp", " ^ TCP, udp", "^tcp,^udp"] {
        let found = providers(names);
        assert!(found.contains(&"shm".into()), "{found:?}");
        assert!(
            !found
                .iter()
                .any(|name| name.contains("tcp") || name.contains("udp")),
            "{found:?}"
        );
    }
    let error = Hints::rdm().provider("tcp,^shm").first().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_contains(error.to_string(), "both names and excludes");
}

#[test]
fn each_missing_name_of_a_list_is_explained() {
    let error = Hints::rdm().provider("tpc,sokets").first().unwrap_err();
    assert_contains(error.to_string(), "did you mean \"tcp\"?");
    assert_contains(error.to_string(), "did you mean \"sockets\"?");
}

#[test]
fn a_host_may_carry_its_port() {
    let source = |node, service| {
        Hints::msg()
            .provider("tcp")
            .loopback()
            .source(node, service)
            .first()
    };
    for (node, service, expected) in [
        (" 127.0.0.1 ", " 4711\n", "127.0.0.1:4711"),
        ("127.0.0.1:4711", "", "127.0.0.1:4711"),
        ("127.0.0.1:4711", "4711", "127.0.0.1:4711"),
        ("::1", "4711", "[::1]:4711"),
        ("[::1]", "4711", "[::1]:4711"),
        ("[::1]:4711", "", "[::1]:4711"),
    ] {
        let found = source(node, service)
            .unwrap()
            .source()
            .unwrap()
            .socket_address();
        assert_eq!(found, expected.parse().ok(), "{node:?}");
    }
    assert_contains(
        source("127.0.0.1:1", "2").unwrap_err().to_string(),
        "has a port",
    );
    assert_contains(
        source("127.0.0.1:70000", "").unwrap_err().to_string(),
        "not a port",
    );
}

#[test]
fn an_ip_address_needs_no_scheme() {
    for (typed, expected) in [
        ("127.0.0.1:4711\n", "127.0.0.1:4711"),
        ("[::1]:4711", "[::1]:4711"),
        ("FI_SOCKADDR_IN://127.0.0.1:4711", "127.0.0.1:4711"),
    ] {
        let expected: SocketAddr = expected.parse().unwrap();
        assert_eq!(typed.parse::<Address>().unwrap(), expected.into());
    }
}

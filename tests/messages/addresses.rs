//! Addresses as bytes, as text and in the provider's form.

use crate::fixtures::*;
use libfabric::{ErrorKind::InvalidInput, *};
use support::unhex;
use support::*;

/// Format version 1. Every later release must read these.
const GOLDEN: [(&str, &str); 4] = [
    (
        "fi_sockaddr_in://127.0.0.1:4711",
        "46410102000000020012677f000001000000000000000040fff755",
    ),
    (
        "fi_sockaddr_in6://[::1]:4711",
        "464101030000000a00126700000000000000000000000000000000000000010000000042f0f049",
    ),
    (
        "fi_shm://12:0:1",
        "4641010900000066695f73686d3a2f2f31323a303a3100f67d35c9",
    ),
    (
        "fi_addr_efa://[fe80::1]:7:9",
        "4641010c000000fe8000000000000000000000000000010700000009000000000000000000000088f51732",
    ),
];
const FROM_A_LATER_RELEASE: &str = "46410202000000020012677f0000010000000000000000c9efdfa0";
const SEALED_BUT_SHORT: &str = "4641010200000002001267dc218f2f";

fn assert_survives_every_form(address: &Address) -> TestResult {
    assert_eq!(&Address::from_bytes(&address.to_bytes())?, address);
    assert_eq!(&address.to_string().parse::<Address>()?, address);
    assert_eq!(
        &Address::from_raw_bytes(address.format(), address.as_raw_bytes())?,
        address
    );
    assert_eq!(
        &serde_json::from_str::<Address>(&serde_json::to_string(address)?)?,
        address
    );
    Ok(())
}

#[test]
fn format_version_1_is_pinned() -> TestResult {
    for (text, hex) in GOLDEN {
        assert_eq!(text.parse::<Address>()?.to_bytes(), unhex(hex), "{text}");
        assert_eq!(Address::from_bytes(&unhex(hex))?.to_string(), text);
        assert_eq!(
            serde_json::to_value(Address::from_bytes(&unhex(hex))?)?,
            text
        );
    }
    Ok(())
}

#[test]
fn an_endpoint_is_reached_through_each_form() {
    everywhere(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let a = Endpoint::open(&domain)?;
        let b = Endpoint::open(&domain)?;
        assert_survives_every_form(&b.address()?)?;
        let from_c = Address::from_raw_bytes(info.address_format(), b.address()?.as_raw_bytes())?;
        let peer = a.insert(&format!(" {}\n", b.address()?).parse()?)?;
        assert_eq!(a.insert(&from_c)?, peer);
        assert_delivers(&a, peer, &b);
        Ok(())
    });
}

#[test]
fn names_that_look_like_other_formats_stay_names() -> TestResult {
    for name in [
        "plain",
        "fi_sockaddr_in://127.0.0.1:1",
        "fi_addr_9://00",
        "a://\"\\",
    ] {
        assert_survives_every_form(&Address::from_raw_bytes(
            AddressFormat::STR,
            format!("{name}\0").as_bytes(),
        )?)?;
    }
    assert_survives_every_form(&"fi_sockaddr_in6://[::1%3]:1".parse()?)?;
    assert_survives_every_form(&Address::from_raw_bytes(
        AddressFormat::from_raw(u32::MAX),
        &[0xff; 256],
    )?)
}

#[test]
fn any_flipped_bit_or_changed_length_is_noticed() {
    for good in GOLDEN.map(|(_, hex)| unhex(hex)) {
        for bit in 0..8 * good.len() {
            let mut damaged = good.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_fails(Address::from_bytes(&damaged), InvalidInput, "an address");
        }
        for len in 0..good.len() {
            assert_fails(
                Address::from_bytes(&good[..len]),
                InvalidInput,
                "an address",
            );
        }
        assert_fails(
            Address::from_bytes(&[&good[..], &[0]].concat()),
            InvalidInput,
            "damaged",
        );
    }
    assert_fails(
        Address::from_bytes(&vec![0; 1 << 20]),
        InvalidInput,
        "1048576 bytes are not an address",
    );
    assert_fails(
        Address::from_bytes(&unhex(SEALED_BUT_SHORT)),
        InvalidInput,
        "wrong length",
    );
    assert_fails(
        Address::from_bytes(&unhex(FROM_A_LATER_RELEASE)),
        ErrorKind::Unsupported,
        "format version 2",
    );
}

#[test]
fn raw_bytes_that_a_provider_would_read_past_are_refused() -> TestResult {
    let [v4, v6] = [GOLDEN[0].0.parse::<Address>()?, GOLDEN[1].0.parse()?];
    let cases: [(_, &[u8], _); 12] = [
        (
            AddressFormat::SOCKADDR_IN,
            &v4.as_raw_bytes()[..4],
            "wrong length or family",
        ),
        (
            AddressFormat::SOCKADDR_IN,
            &[0; 16],
            "wrong length or family",
        ),
        (
            AddressFormat::SOCKADDR_IN,
            &[0xa5; 16],
            "wrong length or family",
        ),
        (
            AddressFormat::SOCKADDR_IN,
            v6.as_raw_bytes(),
            "wrong length or family",
        ),
        (
            AddressFormat::SOCKADDR,
            &v6.as_raw_bytes()[..16],
            "wrong length or family",
        ),
        (AddressFormat::STR, b"fi_shm://endless", "zero byte"),
        (AddressFormat::STR, b"\0", "at least one"),
        (AddressFormat::STR, b"two\nlines\0", "visible ASCII"),
        (AddressFormat::STR, &[], "not 0"),
        (AddressFormat::STR, &[b'x'; 257], "not 257"),
        (AddressFormat::EFA, &[1; 31], "32 bytes, not 31"),
        (AddressFormat::EFA, &[0; 32], "cannot be zero"),
    ];
    for (format, raw, why) in cases {
        assert_fails(Address::from_raw_bytes(format, raw), InvalidInput, why);
    }
    Ok(())
}

#[test]
fn bad_text_is_quoted_in_its_error() {
    let malformed = [
        "",
        "127.0.0.1",
        "fi_sockaddr_in://localhost:4711",
        "fi_sockaddr_in://127.0.0.1:65536",
        "fi_sockaddr_in://[::1]:1",
        "fi_addr_efa://[fe80::1]:7",
        "fi_addr_77://abc",
        "fi_addr_77://éé",
        "fi_shm://a\0b",
    ];
    for text in malformed {
        assert_fails(
            text.parse::<Address>(),
            InvalidInput,
            &format!("`{}` is not an address", text.escape_debug()),
        );
    }
    assert_fails(
        "x".repeat(1 << 20).parse::<Address>(),
        InvalidInput,
        "not 1048576",
    );
    assert_contains(
        serde_json::from_str::<Address>("\"nowhere\"").unwrap_err(),
        "`nowhere` is not an address",
    );
}

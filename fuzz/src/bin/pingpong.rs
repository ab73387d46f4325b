//! The control connection of `ofi pingpong`.
#![no_main]

#[path = "../../../src/pingpong/wire.rs"]
mod wire;

use wire::{Kind, MAX_ADDRESS_LEN, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for kind in [
        Kind::Name,
        Kind::Ready,
        Kind::Go,
        Kind::Count,
        Kind::Counted,
    ] {
        match parse(kind, bytes) {
            Ok(Some((message, len))) => {
                assert_eq!(message.encode(), bytes[..len]);
                assert_eq!(parse(kind, &bytes[..len - 1]), Ok(None));
            }
            Ok(None) => assert!(bytes.len() < 8 + MAX_ADDRESS_LEN),
            Err(fault) => assert!(!fault.contains(char::is_control)),
        }
    }
});

//! The stored forms of an address, and of a rail group's.
#![no_main]

use efa::RailAddress;
use fuzz::{assert_round_trips, seal, seal_rails};
use libfabric::Address;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for stored in [bytes, &seal(b"FA", bytes), &seal_rails(b"RA", b"FA", bytes)] {
        if let Ok(address) = Address::from_bytes(stored) {
            assert_round_trips(&address);
        }
        if let Ok(group) = RailAddress::from_bytes(stored) {
            assert!(group.rail_count() > 0);
            assert_eq!(RailAddress::from_bytes(&group.to_bytes()).unwrap(), group);
        }
    }
});

//! An address in a provider's own form, after four bytes for its format.
#![no_main]

use libfabric::{Address, AddressFormat};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&format, raw)) = bytes.split_first_chunk() else {
        return;
    };
    if let Ok(address) =
        Address::from_raw_bytes(AddressFormat::from_raw(u32::from_le_bytes(format)), raw)
    {
        assert!(raw.len() <= Address::MAX_RAW_LEN);
        fuzz::assert_round_trips(&address);
    }
});

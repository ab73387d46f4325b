//! An address as text.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(address) = String::from_utf8_lossy(bytes).parse() {
        fuzz::assert_round_trips(&address);
    }
});

//! The frames of a `Failover`.
#![no_main]

#[path = "../../../libfabric-protocols/src/failover/frame.rs"]
#[expect(dead_code, reason = "any version and length is parsed")]
mod frame;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(frame) = frame::Frame::parse(bytes) {
        assert_eq!(frame.to_bytes(), bytes);
    }
});

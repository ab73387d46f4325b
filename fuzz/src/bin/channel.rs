//! The frames of a `Channel`.
#![no_main]

#[path = "../../../libfabric-protocols/src/channel/frame.rs"]
#[expect(dead_code, reason = "any version is parsed")]
mod frame;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((header, Some(body))) = frame::parse(bytes) {
        let mut written = Vec::new();
        frame::write(&mut written, header, body);
        assert_eq!(written, bytes);
    }
});

//! The messages of a `ByteStream`.
#![no_main]

#[path = "../../../libfabric/src/connection/stream/frame.rs"]
mod frame;

/// What that file imports from its own crate.
mod error {
    pub type Result<T> = std::result::Result<T, Error>;

    pub struct Error;

    impl Error {
        pub fn invalid(_: &str) -> Self {
            Self
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok((header, payload)) = frame::Header::parse(bytes) {
        assert_eq!([&header.to_bytes(), payload].concat(), bytes);
        assert_eq!(payload.is_empty(), header.kind != frame::Kind::Data);
    }
});

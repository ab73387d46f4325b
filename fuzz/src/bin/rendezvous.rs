//! What ranks send when they meet over TCP, and the table that they gather.
#![no_main]

use libfabric::job::fuzz::{gathered_table, tcp_frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tcp_frame(bytes);
    gathered_table(bytes);
});

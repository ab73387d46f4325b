//! A PMI launcher's replies, and the values that the library stores there.
#![no_main]

use libfabric::job::fuzz::{pmi_reply, pmi_value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pmi_reply(bytes);
    pmi_value(bytes);
});

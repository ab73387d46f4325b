//! What the integration tests share: the providers to run on, endpoints to run with, and processes
//! of their own.

mod launcher;
mod layer;
mod other;
mod process;
mod provider;

pub use launcher::{mpiexec, mpirun};
pub use layer::{Layer, with_layer};
pub use other::Other;
pub use process::{
    Link, isolated, isolated_under, isolated_with_network, many_processes, script, skip,
    two_processes,
};
pub use provider::{Pair, case, each, hints, info, on, tested, verbs_address};

use libfabric::{Error, ErrorKind};
use std::time::Duration;

/// A deadline that only a hang reaches.
pub const LONG: Duration = Duration::from_secs(30);
/// How long to look for something that must not happen.
pub const SHORT: Duration = Duration::from_millis(30);

/// What a test's body returns, so that it can use `?`.
pub type TestResult = Result<(), Box<dyn std::error::Error>>;

/// Bytes that differ with their place and with `seed`.
pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    const PERIOD: usize = 4099;
    let period: Vec<u8> = (0..PERIOD.min(len))
        .map(|place| (place ^ place >> 8) as u8 ^ seed)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Asserts that `text` contains `part`.
#[track_caller]
pub fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// Asserts that `result` is an error of this kind, whose message contains `part`.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, impl Into<Error>>, kind: ErrorKind, part: &str) {
    let Err(error) = result.map_err(Into::into) else {
        panic!("it succeeded, and should have failed with {kind:?}")
    };
    assert_eq!(error.kind(), kind, "{error}");
    assert_contains(error, part);
}

/// The bytes that these hexadecimal digits stand for.
pub fn unhex(digits: &str) -> Vec<u8> {
    let byte = |place| u8::from_str_radix(&digits[place..][..2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

//! Discovery and `ofi info`, on the real library.

mod child;
mod environment;
mod explanations;
mod logging;
mod matches;
mod serialized;
mod spelling;
mod tool;
mod typed;

use libfabric::{Error, ErrorKind};

#[track_caller]
fn assert_contains(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, part: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_contains(error, part);
}

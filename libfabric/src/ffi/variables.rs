//! Reading environment variables as libfabric does.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_int},
    ptr,
};

/// Reads a boolean as libfabric does.
pub(crate) fn boolean(value: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(value));
    is_one_of(["1", "true", "yes", "on"])
        .then_some(true)
        .or(is_one_of(["0", "false", "no", "off"]).then_some(false))
}

/// Reads an integer as libfabric does, overflow and trailing text included.
pub(crate) fn integer(value: &str) -> c_int {
    let value = CString::new(value).unwrap_or_default();
    // SAFETY: `value` is terminated, and the end pointer is optional.
    unsafe { libc::strtol(value.as_ptr(), ptr::null_mut(), 0) as c_int }
}

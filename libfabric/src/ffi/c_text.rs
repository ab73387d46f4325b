//! Text that libfabric owns.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

/// Copies a C string, replacing what is not UTF-8.
///
/// # Safety
/// `text` is null or points to a terminated string.
pub(crate) unsafe fn copy(text: *const c_char) -> Option<String> {
    (!text.is_null()).then(|| {
        // SAFETY: the caller vouches for a pointer that is not null.
        unsafe { CStr::from_ptr(text) }
            .to_string_lossy()
            .into_owned()
    })
}

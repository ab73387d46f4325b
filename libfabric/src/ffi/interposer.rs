//! Noticing a preloaded library, such as a profiler, that wraps libfabric's objects.
#![allow(unsafe_code)]

use libfabric_sys as sys;
use std::{ffi::c_void, mem::MaybeUninit};

/// Whether `fi_fabric`, from which every object descends, comes from another file than libfabric.
pub(crate) fn is_interposed() -> bool {
    file_of(sys::fi_fabric as _) != file_of(sys::fi_strerror as _)
}

/// Where the library or program that has `function` is loaded.
pub(crate) fn file_of(function: *const c_void) -> Option<*mut c_void> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and has filled `found` unless it returns 0.
    unsafe {
        (libc::dladdr(function, found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase)
    }
}

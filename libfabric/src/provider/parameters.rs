//! Setting the providers' parameters, which exist only as environment variables.
//!
//! `setenv` may free the array that another thread's `getenv` is walking. So the variables go into
//! a new array, which takes the place of the old one in a single store, and neither is ever freed.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_int, c_void},
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::*},
};

/// A variable's name and value.
pub(super) type Parameter = (&'static str, &'static str);

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    /// Exported for providers, and declared in a header that is not installed everywhere.
    fn fi_param_get(provider: *mut c_void, name: *const c_char, value: *mut c_void) -> c_int;
}

/// The variables that were added. Dropping this takes them out, so that programs started later do
/// not inherit them.
pub(crate) struct Added(Vec<*mut c_char>);

/// Adds those of `list` that the user has not set.
pub(super) fn add(list: Vec<Parameter>) -> Added {
    let missing = list
        .into_iter()
        .filter(|(name, _)| env::var_os(name).is_none());
    let entries = missing.filter_map(|(name, value)| CString::new(format!("{name}={value}")).ok());
    let added = Added(entries.map(CString::into_raw).collect());
    if !added.0.is_empty() {
        replace_environment(|entries| entries.extend(&added.0));
    }
    added
}

impl Drop for Added {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            replace_environment(|entries| entries.retain(|entry| !self.0.contains(entry)));
        }
    }
}

/// Asking does not initialise it. Initialising defines the parameter `provider`.
pub(super) fn is_initialised() -> bool {
    static IS_KNOWN: AtomicBool = AtomicBool::new(false);
    let mut value = ptr::null_mut::<c_char>();
    // SAFETY: no provider stands for libfabric's core, the name is terminated, and that parameter
    // is a string.
    let mut ask = || unsafe {
        fi_param_get(
            ptr::null_mut(),
            c"provider".as_ptr(),
            (&raw mut value).cast(),
        )
    };
    let is_initialised = IS_KNOWN.load(Relaxed) || ask() != -libc::ENOENT;
    IS_KNOWN.fetch_or(is_initialised, Relaxed);
    is_initialised
}

fn replace_environment(change: impl Fn(&mut Vec<*mut c_char>)) {
    // SAFETY: `environ` is an aligned pointer that lives for ever. Whoever else writes it does so
    // by `setenv`, whose caller vouches that no other thread uses the environment.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let _ = current.fetch_update(AcqRel, Acquire, |old| {
        let entries = (0..).map(|index| {
            if old.is_null() {
                ptr::null_mut()
            } else {
                // SAFETY: the array ends with a null pointer, and the walk stops there.
                unsafe { *old.add(index) }
            }
        });
        let mut new: Vec<_> = entries.take_while(|entry| !entry.is_null()).collect();
        change(&mut new);
        new.push(ptr::null_mut());
        Some(keep(new))
    });
}

/// Leaks `entries`, and leaves them where a leak checker finds them.
fn keep(entries: Vec<*mut c_char>) -> *mut *mut c_char {
    struct Kept {
        entries: Vec<*mut c_char>,
        _earlier: *mut Kept,
    }
    static LATEST: AtomicPtr<Kept> = AtomicPtr::new(ptr::null_mut());
    let kept = Box::leak(Box::new(Kept {
        entries,
        _earlier: LATEST.load(Relaxed),
    }));
    let start = kept.entries.as_mut_ptr();
    LATEST.store(kept, Relaxed);
    start
}

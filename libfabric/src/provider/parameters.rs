//! Setting the providers' parameters, which exist only as environment variables.
//!
//! `setenv` may free the array that another thread's `getenv` is walking. So the variables go into a new array, which
//! takes the place of the old one in a single store, and neither is ever freed.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char},
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::*},
};

/// A variable's name and value.
pub(super) type Parameter = (&'static str, &'static str);

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Adds those of `list` that the user has not set. Later calls do nothing.
pub(super) fn set_once(list: impl Fn() -> Vec<Parameter>) {
    // No `Once`, which a child of `fork` could inherit half done. Threads that race here set the same values.
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.load(Acquire) {
        return;
    }
    // SAFETY: `environ` is an aligned pointer that lives for ever. Whoever else writes it does so by `setenv`, whose
    // caller vouches that no other thread uses the environment.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    loop {
        let old = current.load(Acquire);
        let missing = list().into_iter().filter(|(name, _)| env::var_os(name).is_none());
        let entries = missing.filter_map(|(name, value)| CString::new(format!("{name}={value}")).ok());
        let mut new: Vec<*mut c_char> = entries.map(CString::into_raw).collect();
        if new.is_empty() {
            break;
        }
        if !old.is_null() {
            // SAFETY: the array ends with a null pointer, and the walk stops there.
            new.extend((0..).map(|index| unsafe { *old.add(index) }).take_while(|entry| !entry.is_null()));
        }
        new.push(ptr::null_mut());
        if current.compare_exchange(old, new.leak().as_mut_ptr(), AcqRel, Acquire).is_ok() {
            break;
        }
    }
    IS_DONE.store(true, Release);
}

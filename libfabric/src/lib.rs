//! Safe, zero-copy libfabric (OFI) at the speed of C.
#![deny(unsafe_code)]

mod base;
#[cfg(feature = "job")]
pub mod job;

pub use base::error::{Error, ErrorKind, Result};
pub use base::process::first_call;
pub use libfabric_sys as sys;

//! Raw bindings to [libfabric](https://ofiwg.github.io/libfabric/), generated from the installed
//! headers (1.17 to 2.x). Static inline functions are included, so the whole C API is here under
//! its C names.
//!
//! ```
//! use libfabric_sys::*;
//!
//! // SAFETY: `fi_version` takes nothing and returns a constant.
//! assert!(unsafe { fi_version() } >= FI_VERSION(1, 17));
//! let flags: u64 = FI_MSG | FI_DIRECTED_RECV;
//! let hints = fi_info { caps: flags, ..Default::default() };
//! assert!(hints.next.is_null());
//! ```
//!
//! Flags are `u64`. Error codes, `mr_mode` bits, control commands and option names are `i32`, as
//! their parameters are. Versions are `u32`. C enums are integers, since the library may return
//! values that the headers lack. `Default` is all zeroes.
//!
//! # Finding libfabric
//!
//! The first of these is used: the prefix in `LIBFABRIC_DIR`, what pkg-config finds outside the
//! system's folders, `/opt/amazon/efa`, pkg-config, `/usr/local`, `/usr`. The last three are taken
//! within `PKG_CONFIG_SYSROOT_DIR`, if that is set. `LIBFABRIC_INCLUDE_DIR` names other headers; a
//! prefix that has none is built against the installed ones.
//!
//! The build script of a package that depends on this one is given:
//!
//! | Variable | Value |
//! |---|---|
//! | `DEP_FABRIC_VERSION` | the headers' version, such as `1.22` |
//! | `DEP_FABRIC_INCLUDE`, `DEP_FABRIC_LIB_DIR` | the folders of the headers and of the library |
//! | `DEP_FABRIC_LINK_ARG` | only for a library outside the system folders: the argument that sets a run path |
//!
//! Pass the last to `cargo::rustc-link-arg`, or set `LD_LIBRARY_PATH` when the program runs.
#![no_std]
#![allow(non_snake_case)]

#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    missing_debug_implementations,
    missing_docs
)]
#[allow(non_camel_case_types, non_upper_case_globals, dead_code)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use generated::*;

// What follows are macros that bindgen cannot evaluate in some or all versions of the headers.

/// Any peer.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
/// The peer is not in the address vector.
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
/// The memory region has no key.
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;
/// As a context count: the endpoint uses a shared context.
pub const FI_SHARED_CONTEXT: usize = usize::MAX;
/// As a key size: authorization keys are held by the address vector (since 1.20).
pub const FI_AV_AUTH_KEY: usize = usize::MAX;
/// The tag bits of the `FI_TAG_MPI` format (since 2.0).
pub const FI_MPI_IGNORE_TAG: u64 = u32::MAX as u64;
/// The payload bits of the `FI_TAG_MPI` format (since 2.0).
pub const FI_MPI_IGNORE_PAYLOAD: u64 = (u8::MAX as u64) << 32;
/// No registration mode. Deprecated in 2.0.
pub const FI_MR_UNSPEC: i32 = 0;
/// The registration mode of API 1.4 with virtual addresses. Deprecated in 2.0.
pub const FI_MR_BASIC: i32 = 1;
/// The registration mode of API 1.4 with offsets. Deprecated in 2.0.
pub const FI_MR_SCALABLE: i32 = 2;
/// No ordering. Deprecated in 2.0.
pub const FI_ORDER_NONE: u64 = 0;
/// Completions are in order. Deprecated in 2.0.
pub const FI_ORDER_STRICT: u64 = 0x1ff;
/// Data is placed in order. Deprecated in 2.0.
pub const FI_ORDER_DATA: u64 = 1 << 16;
/// The mode bit that `FI_MR_LOCAL` replaced. Deprecated in 2.0.
pub const FI_LOCAL_MR: u64 = 1 << 55;
/// Registration is asynchronous. Deprecated in 2.0.
pub const FI_REG_MR: u64 = 1 << 59;

/// Packs a version as libfabric does.
pub const fn FI_VERSION(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The major part of a packed version.
pub const fn FI_MAJOR(version: u32) -> u32 {
    version >> 16
}

/// The minor part of a packed version.
pub const fn FI_MINOR(version: u32) -> u32 {
    version & 0xffff
}

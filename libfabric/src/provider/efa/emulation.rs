//! Whether the EFA provider serves peers' remote accesses in software.
#![allow(unsafe_code)]

use crate::ffi::{option::EndpointOption, version::Version};
use libfabric_sys as sys;

// SAFETY: `fi_efa(7)` gives both options this type, and they are only read.
const EMULATED: [EndpointOption<bool>; 2] = unsafe {
    [
        EndpointOption::new(
            -0xefa_0000 + 1,
            "FI_OPT_EFA_EMULATED_READ",
            Version::new(1, 18),
        ),
        EndpointOption::new(
            -0xefa_0000 + 2,
            "FI_OPT_EFA_EMULATED_WRITE",
            Version::new(1, 18),
        ),
    ]
};

/// Atomics always are, and so are writes in the versions that cannot be asked.
///
/// # Safety
/// `ep` is an enabled endpoint of that provider, and is serialized.
pub(crate) unsafe fn emulates_remote_access(ep: *mut sys::fid, has_atomics: bool) -> bool {
    // SAFETY: the caller's contract.
    has_atomics
        || EMULATED
            .iter()
            .any(|option| unsafe { option.get(ep) }.unwrap_or(true))
}

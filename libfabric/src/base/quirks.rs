//! The one table of how providers differ from the manual. Nothing else compares a provider's name.

use super::version::Version;

/// What to expect of one provider, in one version of libfabric. The default is a provider that follows the manual.
#[derive(Debug, Clone, Default)]
pub(crate) struct Quirks {
    /// It reaches only processes on this host.
    pub(crate) host_only: bool,
    /// Offered `FI_MR_VIRT_ADDR`, it lets peers access memory without checking key or bounds.
    pub(crate) unchecked_virtual_addresses: bool,
    /// libfabric lists this fabric first, but another of the same provider suits more programs.
    pub(crate) second_choice: bool,
}

impl Quirks {
    /// `provider` is the full name, such as `tcp;ofi_rxm`; `version` is the library's.
    pub(crate) fn of(provider: &str, fabric: &str, _version: Version) -> Self {
        let core = provider.split(';').next().unwrap_or(provider);
        let shared_memory = matches!(core, "shm" | "sm2");
        Self {
            host_only: shared_memory,
            unchecked_virtual_addresses: shared_memory,
            second_choice: core == "efa" && fabric == "efa-direct",
        }
    }
}

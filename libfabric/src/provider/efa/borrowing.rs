//! Enabling an endpoint of a provider that `borrows_shm`.
//!
//! If an option rules shm out as an endpoint is enabled, `efa_rdm_ep_close_shm_resources` closes
//! the shm parts of its vector, queues, domain and fabric, which other endpoints go on using. So
//! those options are set afterwards.
#![allow(unsafe_code)]

use super::{ShmVector, shm_file};
use crate::{
    error::Result,
    ffi::{
        fid::Fid,
        option::{EndpointOption, Setting},
        version::{Version, api_version},
    },
};
use std::sync::Arc;

const SHARED_MEMORY: EndpointOption<bool> = EndpointOption::SHARED_MEMORY_PERMITTED;
const CUDA: EndpointOption<bool> = EndpointOption::CUDA_API_PERMITTED;

/// The options that can rule shm out, where they have been set to false.
pub(crate) struct Prohibitions {
    shared_memory: bool,
    cuda: bool,
    /// Before interface 1.18, the provider starts with CUDA forbidden.
    cuda_by_default: bool,
}

impl Prohibitions {
    /// Takes them out of `settings`.
    pub(crate) fn take(settings: &mut Vec<Setting>) -> Self {
        let cuda_by_default =
            api_version() < Version::new(1, 18) && last_value(settings, CUDA).is_none();
        let [shared_memory, cuda] = [SHARED_MEMORY, CUDA].map(|option| {
            let is_forbidden = last_value(settings, option) == Some(false);
            settings.retain(|setting| !is_forbidden || setting.value_of(option).is_none());
            is_forbidden
        });
        Self {
            shared_memory,
            cuda,
            cuda_by_default,
        }
    }

    /// Runs `enable`, which binds and enables `ep`, and then applies the prohibitions.
    ///
    /// # Safety
    /// `ep` is a new endpoint, `shm` belongs to its vector, and no other thread is inside their
    /// domain.
    pub(crate) unsafe fn around(
        &self,
        ep: &Fid,
        has_hmem: bool,
        shm: Option<&ShmVector>,
        enable: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's contract. The provider only stores these two, whenever they are set.
        let set =
            |option: EndpointOption<bool>, value| unsafe { option.with(value).apply(ep.raw()) };
        // shm would call CUDA to fill a GPU's buffer. Without CUDA, the provider refuses the
        // option.
        let is_cuda_forbidden = self.cuda || self.cuda_by_default;
        let would_call_cuda = is_cuda_forbidden && has_hmem && set(CUDA, true).is_ok();
        match shm {
            // SAFETY: the caller's contract.
            Some(shm) => unsafe { shm.attached(enable) }?,
            None => enable()?,
        }
        // SAFETY: the caller's contract.
        let address = unsafe { ep.name() }?;
        if self.shared_memory || would_call_cuda {
            shm_file::remove(&address);
        } else if let Some(file) = shm_file::adopt(&address, shm.is_some())? {
            ep.keep(Arc::new(file));
        }
        if self.shared_memory {
            set(SHARED_MEMORY, false)?;
        }
        if self.cuda {
            // `EINVAL` says that there is no CUDA to refrain from.
            set(CUDA, false).or_else(|error| {
                if error.code() == Some(libc::EINVAL) {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        } else if would_call_cuda {
            // This fails only where the device cannot reach a GPU's memory, which then needs CUDA.
            let _ = set(CUDA, false);
        }
        Ok(())
    }
}

fn last_value(settings: &[Setting], option: EndpointOption<bool>) -> Option<bool> {
    settings
        .iter()
        .rev()
        .find_map(|setting| setting.value_of(option))
}

//! Where memory lives.

use std::os::fd::RawFd;

/// An accelerator that holds memory.
#[doc(alias = "fi_hmem_iface")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accelerator {
    /// An NVIDIA GPU, by its CUDA ordinal.
    Cuda(u16),
    /// An AMD GPU, by its ordinal.
    Rocm(u16),
    /// An Intel GPU, by its place in Level Zero's lists.
    LevelZero {
        /// The index of the driver.
        driver: u8,
        /// The index of the device in that driver.
        device: u16,
    },
    /// An AWS Trainium or Inferentia device, by its ordinal.
    Neuron(u16),
    /// An Intel Gaudi device, by its ordinal.
    SynapseAi(u16),
}

impl Accelerator {
    /// The `iface` and `device` of `fi_mr_attr`.
    pub(super) fn raw(self) -> (u32, i32) {
        use libfabric_sys as sys;
        match self {
            Self::Cuda(ordinal) => (sys::FI_HMEM_CUDA, ordinal.into()),
            Self::Rocm(ordinal) => (sys::FI_HMEM_ROCR, ordinal.into()),
            Self::LevelZero { driver, device } => {
                (sys::FI_HMEM_ZE, i32::from(driver) << 16 | i32::from(device))
            }
            Self::Neuron(ordinal) => (sys::FI_HMEM_NEURON, ordinal.into()),
            Self::SynapseAi(ordinal) => (sys::FI_HMEM_SYNAPSEAI, ordinal.into()),
        }
    }
}

/// A range of bytes to register.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) device: Option<Accelerator>,
    /// The descriptor, and where in it `start` is.
    pub(crate) dmabuf: Option<(RawFd, u64)>,
}

impl Extent {
    pub(crate) fn host(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            device: None,
            dmabuf: None,
        }
    }
}

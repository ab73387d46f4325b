//! A fabric: the network that domains attach to.
#![allow(unsafe_code)]

use crate::{
    discovery::{Info, repair},
    error::Result,
    ffi::fid::{Fid, Locking},
    os::process,
    provider::{rxm, with_fabric_parameters},
    sync::lock::{Locks, Width},
};
use libfabric_sys as sys;
use std::{fmt, panic::Location, ptr, sync::Arc};

/// One provider's view of one network.
///
/// [`Domain::open`](crate::Domain::open) opens a fabric of its own. Open one yourself to put
/// several domains on it, with [`Domain::open_on`](crate::Domain::open_on).
///
/// ```
/// use libfabric::{Domain, Fabric, Hints};
///
/// let info = Hints::rdm().provider("tcp").loopback().first()?;
/// let fabric = Fabric::open(&info)?;
/// let domains = [Domain::open_on(&fabric, &info)?, Domain::open_on(&fabric, &info)?];
/// assert_eq!(domains[0].fabric().as_raw(), domains[1].fabric().as_raw());
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_fabric")]
#[derive(Clone)]
pub struct Fabric {
    pub(crate) fid: Arc<Fid>,
    info: Info,
    opened: &'static Location<'static>,
}

impl Fabric {
    /// Opens the fabric that `info` describes.
    #[doc(alias = "fi_fabric")]
    #[track_caller]
    pub fn open(info: &Info) -> Result<Self> {
        let open = |out| {
            // SAFETY: `info` came from `fi_getinfo`, and its attributes are only read.
            let open = || unsafe { sys::fi_fabric(info.raw().fabric_attr, out, ptr::null_mut()) };
            with_fabric_parameters(info.quirks(), open)
        };
        let open = || {
            // SAFETY: `fi_fabric` stores a new fabric when it succeeds.
            unsafe { Fid::open_root("fi_fabric", Locks::new(Width::Domain), Locking::Root, open) }
        };
        let fid = process::enter(|| repair::opening(info, None, open))?;
        if info.quirks().needs_guard {
            // SAFETY: the fabric is rxm's, and new.
            unsafe { rxm::watch(&fid) }?;
        }
        Ok(Self {
            fid: Arc::new(fid),
            info: info.clone(),
            opened: Location::caller(),
        })
    }

    /// Fails in a child of `fork`.
    pub(crate) fn check(&self) -> Result<()> {
        self.fid.process().check(("fabric", self.opened))
    }

    /// What the fabric was opened from.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The C object, valid while this handle lives. Do not close it.
    pub fn as_raw(&self) -> *mut sys::fid_fabric {
        self.fid.raw()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric")
            .field("provider", &self.info.provider())
            .field("name", &self.info.fabric_name())
            .finish()
    }
}

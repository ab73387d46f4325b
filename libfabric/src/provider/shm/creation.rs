//! Making an endpoint's file: under a name that is free, and with all the room that it needs.
#![allow(unsafe_code)]

use super::{
    file::{self, EndpointFile},
    lending::{self, OwnFile},
    names::{self, file_of},
    neighbours,
    region::Region,
    space::{self, Size, Turn},
};
use crate::{
    error::{Error, Result, check},
    ffi::fid::Fid,
};
use libfabric_sys as sys;
use std::{fs::File, sync::Arc};

/// Lasts from before `fi_endpoint` until the endpoint is enabled.
pub(crate) struct Creation {
    _turn: Option<Turn>,
}

/// Kept by an endpoint until it has closed.
struct Claim {
    file: Arc<OwnFile>,
    is_fixed: bool,
}

impl Creation {
    /// Fails unless an endpoint with this source address, and queues of these sizes, can have a
    /// file.
    pub(crate) fn begin(source: &[u8], transmits: usize, receives: usize) -> Result<Self> {
        let source = source.split(|&byte| byte == 0).next().unwrap_or(source);
        let creation = Self {
            _turn: space::take_turn(),
        };
        if names::is_fixed(source) {
            creation.clear(source);
        }
        neighbours::check_source(source)?;
        Size::of(transmits, receives).check()?;
        Ok(creation)
    }

    /// For the shm endpoint that efa opens behind each of its own, and that carries nothing between
    /// users of this library. So it needs only the pages that the provider writes at first.
    pub(crate) fn begin_hidden() -> Result<Self> {
        let creation = Self {
            _turn: space::take_turn(),
        };
        let advice = "efa opens one for each of its own, unless FI_EFA_ENABLE_SHM_TRANSFER=0";
        Size::of(1024, 1024)
            .check()
            .map(|()| creation)
            .map_err(|error| error.with_note(advice))
    }

    /// Removes the file of this name, if the endpoint that made it has gone.
    fn clear(&self, name: &[u8]) {
        if let Ok(Some(file)) = EndpointFile::open(name) {
            if file.bears(name) && file.is_abandoned() {
                space::remove(name, &file);
            }
        }
    }

    /// Renames an endpoint whose name is taken, as by a process with the same id in another
    /// namespace. The provider would remove that file, and then fail or crash.
    ///
    /// # Safety
    /// `endpoint` is one of shm that has `name`, is not enabled, and is serialized.
    pub(crate) unsafe fn avoid_namesakes(&self, endpoint: &Fid, name: &[u8]) -> Result<()> {
        let is_taken = |name: &[u8]| {
            self.clear(name);
            names::path_of(name).is_some_and(|path| path.symlink_metadata().is_ok())
        };
        if !is_taken(name) {
            return Ok(());
        }
        let stem = name.strip_suffix(b"\0").unwrap_or(name);
        let others =
            (1..=u16::MAX).map(|number| [stem, format!(":{number}\0").as_bytes()].concat());
        let mut other = others
            .into_iter()
            .find(|other| !is_taken(other))
            .ok_or_else(|| Error::from_code("fi_setname", libc::EEXIST))?;
        // SAFETY: the caller's contract; the name is terminated.
        check("fi_setname", unsafe {
            sys::fi_setname(endpoint.raw(), other.as_mut_ptr().cast(), other.len())
        })
    }

    /// Call it once `endpoint` is enabled, and has made the file `name`.
    ///
    /// # Safety
    /// If `may_lend`, the endpoint is serialized, has no wrapper, and uses no accelerator, from which
    /// closing would unregister the mapping by its address.
    pub(crate) unsafe fn finish(self, endpoint: &Fid, name: &[u8], may_lend: bool) -> Result<()> {
        let os_error = |error: std::io::Error| {
            Error::from_code("open", error.raw_os_error().unwrap_or(libc::EIO))
        };
        let Some(file) = EndpointFile::open(name).map_err(os_error)? else {
            // Its layout is not known, and so neither is how much of it is padding.
            let path = names::path_of(file_of(name)).unwrap_or_default();
            let file = File::options()
                .read(true)
                .write(true)
                .open(path)
                .map_err(os_error)?;
            space::reserve(&file, file.metadata().map_err(os_error)?.len() as usize)?;
            file::lock(&file);
            endpoint.keep(Arc::new(file));
            return Ok(());
        };
        space::reserve(&file.file, file.used_len())?;
        // This mapping keeps the file locked, and needs no descriptor for that.
        let region = Region::map(&file)?;
        region.keep_from_children();
        file::lock(&file.file);
        // A filter of system calls denies it. The provider would take the word of a peer that has
        // none.
        if !region.is_attachable() {
            region.set_uses_cma(false);
        }

        // SAFETY: the caller's contract, and `region` is given to just one of the two.
        let file = unsafe {
            let lent = may_lend
                .then(|| lending::offer(endpoint, &file, name, region))
                .flatten();
            lent.unwrap_or_else(|| OwnFile::new(region, &file, name, endpoint.process()))
        };
        endpoint.keep(Arc::new(Claim {
            file,

            is_fixed: names::is_fixed(name),
        }));
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_fixed && self.file.process.is_current() {
            self.file.region.refuse_commands();
        }
    }
}

//! Lending an endpoint's own mapping of its file to its neighbours in this process.
//!
//! A thread that reaches the same memory at two addresses misses its cache, which costs a small
//! message a sixth of its time. And before 1.22, an endpoint that sends to itself knows that by the
//! address, and would otherwise wait for its own lock (`smr_progress_resp_entry`).
//!
//! The provider unmaps the file as the endpoint closes. So it is then handed a second mapping, and
//! the first stays until no neighbour has it.
#![allow(unsafe_code)]

use super::{
    endpoint::Endpoint,
    file::{EndpointFile, Owner},
    names::file_of,
    place::Place,
    region::Region,
};
use crate::{
    ffi::fid::Fid,
    os::process::{PerProcess, Process},
};
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

static OFFERED: PerProcess<Mutex<HashMap<Owner, Weak<OwnFile>>>> = PerProcess::new();

/// A mapping of the file of one of this process's endpoints, which the provider will not unmap.
pub(super) struct OwnFile {
    pub(super) region: Region,
    /// `fi_av_remove`, called through the raw handle, leaves alone the mapping of a peer of this name.
    pub(super) name: Box<[u8]>,
    owner: Owner,
    pub(super) process: Process,
}

/// Dropped just before the endpoint closes, which uses its mapping only to unlink and unmap it.
struct Handover {
    endpoint: Endpoint,
    second: Region,
}

impl OwnFile {
    /// # Safety
    /// `region` is a mapping of `file`, which nothing else unmaps.
    pub(super) unsafe fn new(
        region: Region,
        file: &EndpointFile,
        name: &[u8],
        process: Process,
    ) -> Arc<Self> {
        Arc::new(Self {
            region,
            name: file_of(name).into(),
            owner: file.owner,
            process,
        })
    }
}

/// Swaps `second` for the endpoint's own mapping, and offers that to its neighbours.
///
/// # Safety
/// `endpoint` is a new one of shm that is enabled and serialized, and has `file` under `name`. The
/// caller has it keep the result.
pub(super) unsafe fn offer(
    endpoint: &Fid,
    file: &EndpointFile,
    name: &[u8],
    second: Region,
) -> Option<Arc<OwnFile>> {
    let offered = OFFERED.get().ok()?;
    // SAFETY: the caller's contract, and `Handover` goes before the endpoint does.
    let found = Endpoint::new(unsafe { Place::new(endpoint.raw()) }, file.layout);
    let found = found.filter(|found| found.region.start.address() == file.owner.base_address)?;
    endpoint.drop_before_closing(Box::new(Handover {
        endpoint: found,
        second,
    }));
    // SAFETY: the provider now unmaps `second` in its place.
    let first = unsafe { OwnFile::new(found.region, file, name, endpoint.process()) };
    offered.lock().insert(file.owner, Arc::downgrade(&first));
    Some(first)
}

/// The mapping that `owner` uses itself, if it is a neighbour that has offered it.
pub(super) fn borrow(owner: Owner) -> Option<Arc<OwnFile>> {
    OFFERED.get().ok()?.lock().get(&owner)?.upgrade()
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.endpoint.anchor.set(0, self.second.start.address());
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        if let Ok(offered) = OFFERED.get() {
            offered.lock().remove(&self.owner);
        }
        // SAFETY: `new`'s contract, and whatever uses the mapping has this value.
        unsafe { self.region.unmap() };
    }
}

//! The steps that opening takes for an endpoint that is, or has, a file in `/dev/shm`.
#![allow(unsafe_code)]

use super::open::name_of;
use crate::{
    address::AddressVector,
    discovery::{Caps, EndpointType, Info, Limit},
    error::Result,
    ffi::fid::Fid,
    provider::shm::{Creation, Transfers},
    sync::{Threading, lock::Width},
};
use std::sync::Arc;

/// Call it before `fi_endpoint`.
pub(super) fn begin(info: &Info) -> Result<Option<Creation>> {
    if let Some(source) = info.source_bytes().filter(|_| info.quirks().names_files) {
        return Creation::begin(source, info.limit(Limit::TransmitQueueSize), info.limit(Limit::ReceiveQueueSize))
            .map(Some);
    }
    let has_hidden_file = info.quirks().borrows_shm && info.endpoint_type() == EndpointType::Rdm;
    has_hidden_file.then(Creation::begin_hidden).transpose()
}

/// Runs `enable`, in which the provider makes the file.
///
/// # Safety
/// `endpoint` is a new one, made from `info`, and is serialized.
pub(super) unsafe fn create<M: Threading>(
    creation: Option<Creation>,
    endpoint: &Fid,
    info: &Info,
    vector: Option<&AddressVector<M>>,
    enable: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let creation = match creation {
        Some(creation) if info.quirks().names_files => creation,
        _ => return enable(),
    };
    // SAFETY: the caller's contract.
    let name = || unsafe { name_of(endpoint, info) };
    // SAFETY: the caller's contract.
    unsafe { creation.avoid_namesakes(endpoint, name()?.as_raw_bytes()) }?;
    enable()?;
    creation.finish(endpoint, name()?.as_raw_bytes())?;
    vector.and_then(|vector| vector.0.slots.as_ref()).map_or(Ok(()), |slots| slots.check_endpoints())
}

/// `has_one_driver` says that the endpoint has one queue and no counter.
///
/// # Safety
/// As `create`, which has enabled it.
pub(super) unsafe fn attach<M: Threading>(
    endpoint: &Fid,
    info: &Info,
    vector: Option<&AddressVector<M>>,
    has_one_driver: bool,
) -> Result<Option<Arc<Transfers>>> {
    let Some(vector) = vector.and_then(|vector| Some((&vector.0.fid, vector.0.slots.as_ref()?))) else {
        return Ok(None);
    };
    let is_shared = endpoint.locks().width() == Width::Queue && !has_one_driver;
    let accesses_memory = info.caps().intersects(Caps::RMA | Caps::ATOMIC);
    // SAFETY: the caller's contract.
    unsafe { Transfers::attach(endpoint, name_of(endpoint, info)?.as_raw_bytes(), vector, is_shared, accesses_memory) }
}

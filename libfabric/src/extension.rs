//! What the `efa` crate needs of this one. It is no part of the API, and changes with any release.

use crate::{
    Domain, Endpoint, EndpointBuilder, EndpointOption, MemoryRegion, OptionValue,
    error::{Error, Result},
    ffi::fid,
    os::process::Process,
    sync::{
        Threading,
        lock::{Exclusive, Locks},
    },
};
use bytemuck::Pod;
use parking_lot::MutexGuard;
use std::{
    fmt,
    sync::{Arc, Weak},
};

pub use crate::provider::efa::fork::{
    ForkStatus, accept_abort, enable_fork_support, fork_status, prevent_abort,
};
pub use crate::provider::ibverbs::{Rdma, efa_rdma};

/// An option with its value, for endpoints of either threading mode.
#[derive(Clone)]
pub struct Setting(crate::ffi::option::Setting);

impl Setting {
    /// `option`, set to `value`.
    pub fn new<T: OptionValue>(option: EndpointOption<T>, value: T) -> Self {
        Self(option.with(value))
    }

    /// Like [`EndpointBuilder::option`].
    pub fn apply<M: Threading>(&self, builder: EndpointBuilder<M>) -> EndpointBuilder<M> {
        builder.setting(self.0.clone())
    }
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Setting")
    }
}

/// Like [`Domain::serialized`], and fails unless `endpoint` belongs to `domain` and is still open.
pub fn with_endpoint<R, M: Threading>(
    domain: &Domain<M>,
    endpoint: &Endpoint<M>,
    call: impl FnOnce() -> R,
) -> Result<R> {
    domain.0.check()?;
    domain.0.check_owns("endpoint", &endpoint.domain().0)?;
    endpoint.port.0.fid.exclusively(|_| Ok(call()))
}

/// Like [`Domain::serialized`], and fails unless `region` is registered with `domain`.
pub fn with_region<R, T: Pod, M: Threading>(
    domain: &Domain<M>,
    region: &MemoryRegion<T, M>,
    call: impl FnOnce() -> R,
) -> Result<R> {
    let whole = region.slice(..)?;
    match &whole.registration().domain_name {
        theirs if *theirs == domain.0.name => domain.serialized(call),
        theirs => Err(Error::invalid(format!(
            "the region is registered with {theirs}, not with {domain:?}"
        ))),
    }
}

/// Lets any thread hold a domain still, as a fork handler must. It does not keep the domain alive.
///
/// In a [`Local`](crate::Local) domain it holds only opening, closing and registering, since
/// operations take no lock.
pub struct Brake {
    locks: Weak<Locks>,
    process: Process,
}

/// Keeps other threads out of domains until it is dropped. In a child of `fork`, forget it instead.
#[must_use = "the domains go on when this is dropped"]
pub struct Braking {
    _domains: Vec<Exclusive>,
    _roots: Option<MutexGuard<'static, ()>>,
}

impl Brake {
    /// The brake of `domain`.
    pub fn of<M: Threading>(domain: &Domain<M>) -> Self {
        Self {
            locks: Arc::downgrade(domain.0.fid.shared_locks()),
            process: domain.0.process,
        }
    }

    /// False once the domain and everything on it has closed, and in a child of `fork`.
    pub fn is_live(&self) -> bool {
        self.locks.strong_count() > 0 && self.process.is_current()
    }

    /// Waits for other threads to leave the domains that are live. It holds none inside libfabric's
    /// log callback, where this thread may be in one itself.
    pub fn apply(brakes: &[Self]) -> Braking {
        let usable = brakes.iter().filter(|brake| brake.process.is_usable());
        let domains =
            Locks::exclusive_all(usable.filter_map(|brake| brake.locks.upgrade()).collect());
        // The provider's own handler walks its list of domains.
        let roots = Process::current()
            .ok()
            .filter(|process| process.is_usable())
            .and_then(|_| fid::roots().ok());
        Braking {
            _domains: domains,
            _roots: roots,
        }
    }
}

impl fmt::Debug for Brake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Brake")
            .field("is_live", &self.is_live())
            .finish()
    }
}

impl fmt::Debug for Braking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Braking")
    }
}

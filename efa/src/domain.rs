//! A domain that takes part in `fork`.

use crate::{ForkPolicy, fork, invalid};
use libfabric::{AddressFormat, Info, Result, Shared, Threading, extension::Brake};
use std::{fmt, ops::Deref};

/// A domain on an EFA device. It dereferences to [`libfabric::Domain`].
///
/// The first that opens installs this crate's fork handlers; nothing else does. Before a `fork`
/// they wait for other threads to leave every EFA domain, and afterwards let them go on in the
/// parent. In the child, inherited handles fail with [`Forked`](libfabric::ErrorKind::Forked).
///
/// ```
/// use efa::{Domain, ForkPolicy};
/// use libfabric::{Endpoint, Local};
///
/// for device in efa::devices().unwrap_or_default() {
///     let domain = Domain::open_with_as::<Local>(&device.hints().first()?, ForkPolicy::Refuse)?;
///     println!("{}", Endpoint::open(&domain)?.address()?);
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Domain<M: Threading = Shared>(libfabric::Domain<M>);

pub(crate) fn is_efa(info: &Info) -> bool {
    info.address_format() == AddressFormat::EFA
}

impl Domain<Shared> {
    /// Opens a domain whose handles any thread may use. It fails if a later `fork` would abort.
    #[doc(alias = "fi_domain")]
    #[track_caller]
    pub fn open(info: &Info) -> Result<Self> {
        Self::open_as(info)
    }

    /// Opens a domain in the threading mode `M`.
    #[track_caller]
    pub fn open_as<M: Threading>(info: &Info) -> Result<Domain<M>> {
        Self::open_with_as(info, ForkPolicy::default())
    }

    /// Like [`open`](Self::open), and follows `policy` if a later `fork` would abort.
    #[track_caller]
    pub fn open_with(info: &Info, policy: ForkPolicy) -> Result<Self> {
        Self::open_with_as(info, policy)
    }

    /// Like [`open_as`](Self::open_as), and follows `policy` if a later `fork` would abort.
    #[track_caller]
    pub fn open_with_as<M: Threading>(info: &Info, policy: ForkPolicy) -> Result<Domain<M>> {
        if !is_efa(info) {
            return Err(invalid(format!(
                "{info} is no EFA device; find one with `efa::hints` or `efa::devices`"
            )));
        }
        policy.check()?;
        let domain = libfabric::Domain::open_as::<M>(info)?;
        fork::enrol(Brake::of(&domain))?;
        Ok(Domain(domain))
    }
}

impl<M: Threading> Deref for Domain<M> {
    type Target = libfabric::Domain<M>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<M: Threading> From<Domain<M>> for libfabric::Domain<M> {
    /// The fork handlers go on covering it.
    fn from(domain: Domain<M>) -> Self {
        domain.0
    }
}

impl<M: Threading> Clone for Domain<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Threading> fmt::Debug for Domain<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

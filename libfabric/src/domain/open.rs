//! A domain: one network interface, and the locks over everything opened on it.
#![allow(unsafe_code)]

use super::{fabric::Fabric, quarantine::Quarantine};
use crate::{
    discovery::{Caps, EndpointType, Info, MrMode, ProgressModel, ThreadingModel, repair},
    error::{Error, Result},
    ffi::fid::{Fid, Locking},
    os::process::{Origin, Process},
    progress::drivers::Drivers,
    provider::{Quirks, shm::neighbours::Tether},
    sync::{
        Extensions, Handle, Shareable, Shared, Threading, clone_handle, debug,
        lock::{Locks, Width},
        unique_id,
    },
};
use libfabric_sys as sys;
use std::{
    fmt,
    panic::Location,
    ptr,
    sync::{Arc, atomic::AtomicU64},
};

/// One network interface, on which endpoints, queues and memory regions are opened.
///
/// Those keep their domain alive, so handles can be dropped in any order.
///
/// ```
/// use libfabric::{Domain, Hints, Local};
///
/// let info = Hints::rdm().provider("tcp").loopback().first()?;
/// let for_all_threads = Domain::open(&info)?;
/// let for_this_thread = Domain::open_as::<Local>(&info)?;
/// assert_eq!(for_all_threads.info().domain_name(), for_this_thread.info().domain_name());
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_domain")]
pub struct Domain<M: Threading = Shared>(pub(crate) Handle<DomainInner, M>);
clone_handle!(Domain);

/// What a blocking wait does while nothing happens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Waiting {
    /// Spin briefly, then sleep: on the provider's descriptor if it has one, otherwise for up to a
    /// millisecond.
    #[default]
    Sleep,
    /// Only spin: the lowest latency, for a thread that has a core to itself.
    Spin,
}

pub(crate) struct DomainInner {
    pub(crate) id: u64,
    /// Tells it from every other, in messages.
    pub(crate) name: Arc<str>,
    pub(crate) process: Process,
    /// As given to `fi_domain`.
    pub(crate) info: Info,
    pub(crate) drivers: Arc<Drivers>,
    pub(crate) quarantine: Arc<Quarantine>,
    pub(crate) keys_used: AtomicU64,
    /// How many endpoints with the quirk `shares_early_messages` have been opened.
    pub(crate) sharers: AtomicU64,
    pub(crate) places: Option<Arc<crate::provider::places::Places>>,
    pub(crate) extensions: parking_lot::Mutex<Extensions>,
    pub(crate) fid: Arc<Fid>,
    pub(crate) fabric: Fabric,
    opened: &'static Location<'static>,
    pub(crate) tether: Option<Arc<Tether>>,
}

// SAFETY: its queues are `Shared` too, and its extensions are handles on this domain.
unsafe impl Shareable for DomainInner {}

impl Domain<Shared> {
    /// Opens a domain whose handles any thread may use.
    #[doc(alias = "fi_domain")]
    #[track_caller]
    pub fn open(info: &Info) -> Result<Self> {
        Self::open_as(info)
    }

    /// Opens a domain in the threading mode `M`.
    #[track_caller]
    pub fn open_as<M: Threading>(info: &Info) -> Result<Domain<M>> {
        Self::open_on_as(&Fabric::open(info)?, info)
    }

    /// Like [`open`](Self::open), on a fabric that is already open.
    #[track_caller]
    pub fn open_on(fabric: &Fabric, info: &Info) -> Result<Self> {
        Self::open_on_as(fabric, info)
    }

    /// Like [`open_as`](Self::open_as), on a fabric that is already open.
    #[track_caller]
    pub fn open_on_as<M: Threading>(fabric: &Fabric, info: &Info) -> Result<Domain<M>> {
        fabric.check()?;
        if (fabric.info().provider(), fabric.info().fabric_name())
            != (info.provider(), info.fabric_name())
        {
            let domain = info.domain_name();
            let provider = info.provider();
            return Err(Error::invalid(format!(
                "domain {domain} of provider {provider} is not on {fabric:?}"
            )));
        }
        let width = match info.threading() {
            _ if !M::SHARED => Width::Domain,
            ThreadingModel::Safe => Width::Queue,
            // Control calls may then not run beside the data path.
            _ if info.control_progress() == Some(ProgressModel::ControlUnified) => Width::Domain,
            _ if info.quirks().splits_completion_domains
                && info.endpoint_type() == EndpointType::Rdm =>
            {
                Width::Domain
            }
            ThreadingModel::Completion | ThreadingModel::Fid | ThreadingModel::Endpoint => {
                Width::Joined
            }
            _ => Width::Domain,
        };
        let info = if width == Width::Domain {
            serialized(info)?
        } else {
            info.clone()
        };
        super::admit::admit(&info)?;
        let given = if info.quirks().registers_badly {
            without_cache(&info)?
        } else if info.quirks().unifies_only_bindings
            && info.threading() == ThreadingModel::Completion
        {
            unified(&info)?
        } else {
            with_senders(&info)?
        };
        let locks = Locks::new(width);
        let open = || {
            fabric.fid.exclusively(|_| {
                // SAFETY: the fabric is open and of this provider; `fi_domain` only reads `given`,
                // which the domain keeps.
                let open = |out| unsafe {
                    sys::fi_domain(
                        fabric.as_raw(),
                        given.as_raw().cast_mut(),
                        out,
                        ptr::null_mut(),
                    )
                };
                // SAFETY: `fi_domain` stores a new domain when it succeeds.
                unsafe { Fid::open_root("fi_domain", locks.clone(), Locking::Root, open) }
            })
        };
        let fid = repair::opening(&info, Some(&locks), open)?;
        fid.keep(fabric.fid.clone());
        fid.keep(Arc::new(given));
        let process = Process::current()?;
        let id = unique_id();
        let opened = Location::caller();
        debug!(
            "opened domain #{id}: {info}, with workarounds for {}",
            info.quirks().list()
        );
        Ok(Domain(Handle::new(DomainInner {
            id,
            name: format!(
                "domain #{id} ({}, {}, opened at {opened})",
                info.domain_name(),
                info.provider()
            )
            .into(),
            process,
            drivers: Drivers::new(process, M::SHARED),
            quarantine: Arc::default(),
            keys_used: AtomicU64::new(0),
            sharers: AtomicU64::new(0),
            places: info
                .quirks()
                .transmits_per_domain
                .map(crate::provider::places::Places::new),
            extensions: Default::default(),
            fid: Arc::new(fid),
            fabric: fabric.clone(),
            opened,
            tether: info.quirks().lends_mappings.then(|| Tether::new(process)),
            info,
        })))
    }
}

/// Tells the provider that one thread at a time calls it, control calls included, so that it can
/// drop its locks.
fn serialized(info: &Info) -> Result<Info> {
    let mut copy = info.duplicate()?;
    // SAFETY: the copy is ours, and `fi_dupinfo` gives it domain attributes.
    let domain = unsafe { &mut *(*copy.as_mut_ptr()).domain_attr };
    // A provider's own progress thread needs its locks.
    if !(info.quirks().has_progress_thread && info.data_progress() == Some(ProgressModel::Auto)) {
        domain.threading = sys::FI_THREAD_DOMAIN;
        if info.quirks().unifies_control_progress {
            domain.control_progress = ProgressModel::ControlUnified as _;
        }
    }
    Ok(info.with_raw(copy))
}

/// Binding and closing take every lock of the domain, so the provider need take none for them.
fn unified(info: &Info) -> Result<Info> {
    let mut copy = info.duplicate()?;
    // SAFETY: the copy is ours, and `fi_dupinfo` gives it domain attributes.
    unsafe {
        (*(*copy.as_mut_ptr()).domain_attr).control_progress = ProgressModel::ControlUnified as _
    };
    Ok(info.with_raw(copy))
}

/// To match its early messages to receives from one peer, the library needs the provider to say who
/// sent each.
fn with_senders(info: &Info) -> Result<Info> {
    if !(info.quirks().blocks_on_early_messages && info.caps().contains(Caps::DIRECTED_RECV)) {
        return Ok(info.clone());
    }
    let mut copy = info.duplicate()?;
    // SAFETY: the copy is ours.
    unsafe { (*copy.as_mut_ptr()).caps |= sys::FI_SOURCE };
    Ok(info.with_raw(copy))
}

/// Tells the provider that every buffer is registered, as it is. So it keeps no cache of
/// registrations, which its fork handler would flush from whichever thread forks.
fn without_cache(info: &Info) -> Result<Info> {
    let mut copy = info.duplicate()?;
    // SAFETY: the copy is ours, and `fi_dupinfo` gives it domain attributes.
    unsafe { (*(*copy.as_mut_ptr()).domain_attr).mr_mode |= MrMode::LOCAL.bits() as i32 };
    Ok(info.with_raw(copy))
}

impl<M: Threading> Domain<M> {
    /// What the domain was opened with.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The fabric that the domain is on.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// Chooses what waits do. Call it before opening endpoints: queues opened for spinning have no
    /// descriptor to maintain, which makes them faster.
    pub fn set_waiting(&self, waiting: Waiting) {
        self.0.drivers.set_spins(waiting == Waiting::Spin);
    }

    /// Fails as every other call would in a child of `fork`, for the cost of one comparison. Call it
    /// before taking a lock of your own, which a thread that the child lacks may hold.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.0.check()
    }

    /// Polls every queue once, for a process that is only the target of others.
    pub fn progress(&self) -> Result<()> {
        self.0.check()?;
        self.0.drivers.progress_all();
        Ok(())
    }

    /// Runs `call` with no other thread inside the domain, for C calls on what any `as_raw` gives.
    ///
    /// `call` must not use the domain's handles or fork: that deadlocks. In a child of `fork`, it
    /// is not run.
    ///
    /// ```
    /// let domain = libfabric::Domain::open(&libfabric::Hints::rdm().provider("tcp").loopback().first()?)?;
    /// // SAFETY: the domain is open, and serialized.
    /// let class = domain.serialized(|| unsafe { (*domain.as_raw()).fid.fclass })?;
    /// assert_eq!(class, libfabric::sys::FI_CLASS_DOMAIN as usize);
    /// # Ok::<(), libfabric::Error>(())
    /// ```
    pub fn serialized<R>(&self, call: impl FnOnce() -> R) -> Result<R> {
        self.0.check()?;
        self.0.fid.exclusively(|_| Ok(call()))
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut sys::fid_domain {
        self.0.fid.raw()
    }
}

impl DomainInner {
    /// Fails in a child of `fork`. Call it before taking any lock.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        // The origin is put together only for a closer look.
        if self.process.is_surely_usable() {
            Ok(())
        } else {
            self.check_closely()
        }
    }

    #[cold]
    fn check_closely(&self) -> Result<()> {
        self.process.check(self.origin())
    }

    #[inline]
    pub(crate) fn origin(&self) -> Origin {
        ("domain", self.opened)
    }

    /// Fails unless `what`, an object of `other`, may be bound to something of this domain.
    pub(crate) fn check_owns(&self, what: &str, other: &Self) -> Result<()> {
        if self.id == other.id {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} belongs to {other}, not to {self}"
        )))
    }

    pub(crate) fn quirks(&self) -> &Quirks {
        self.info.quirks()
    }

    pub(crate) fn has_mr_mode(&self, mode: MrMode) -> bool {
        self.info.mr_mode().intersects(mode)
    }

    pub(crate) fn spins(&self) -> bool {
        self.drivers.spins()
    }

    /// For an object through which endpoints can be progressed or addressed.
    pub(crate) fn new_tether(&self) -> Option<Arc<Tether>> {
        self.tether.as_ref().map(|_| Tether::new(self.process))
    }
}

impl fmt::Display for DomainInner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl<M: Threading> fmt::Debug for Domain<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&*self.0, f)
    }
}

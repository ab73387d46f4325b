//! One call of `fi_mr_regattr`, in every registration mode.
#![allow(unsafe_code)]

pub(crate) use super::device::Extent;
use crate::{
    discovery::{Caps, Limit, MrMode},
    domain::{Domain, DomainInner, quarantine::Quarantine},
    error::{Error, ErrorKind, Result, check},
    ffi::{
        fid::{Fid, Kept, Locking},
        version::{Version, api_version},
    },
    os::process::Process,
    provider::{efa, shm::keys::revoke},
    sync::{Shareable, Threading},
};
use libfabric_sys as sys;
use std::{
    ffi::c_void,
    hash::{BuildHasher, RandomState},
    ops::Deref,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

bitflags::bitflags! {
    /// What peers may do to a region. Its own process may always send from it and receive into it.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub struct Access: u64 {
        /// Read it. An atomic that fetches needs this too.
        const REMOTE_READ = 1 << 12;
        /// Write it. An atomic that changes it needs this too.
        const REMOTE_WRITE = 1 << 13;
    }
}

impl Access {
    pub(super) fn check(self) -> Result<()> {
        Self::from_bits(self.bits())
            .map(drop)
            .ok_or_else(|| Error::invalid(format!("{self:?} has unknown bits")))
    }
}

/// What memory can be registered on: an endpoint, or a [`Domain`] unless the provider ties memory
/// to endpoints (`FI_MR_ENDPOINT`); or what dereferences to either, such as an `Arc` or `efa`'s
/// domain.
pub trait Registrar<M: Threading>: sealed::Sealed<M> {}

impl<M: Threading, D: Deref<Target: Registrar<M>>> Registrar<M> for D {}

impl<M: Threading, D: Deref<Target: Registrar<M>>> sealed::Sealed<M> for D {
    fn site(&self) -> Site<'_> {
        (**self).site()
    }
}

pub(crate) mod sealed {
    use super::*;

    pub trait Sealed<M: Threading> {
        fn site(&self) -> Site<'_>;
    }

    /// Where a registration is made.
    #[derive(Clone, Copy)]
    #[expect(missing_debug_implementations, reason = "users cannot name it")]
    pub struct Site<'a> {
        pub(crate) domain: &'a DomainInner,
        pub(crate) endpoint: Option<(u64, &'a Arc<Fid>)>,
    }
}
pub(crate) use sealed::Site;

impl<M: Threading> Registrar<M> for Domain<M> {}

impl<M: Threading> sealed::Sealed<M> for Domain<M> {
    fn site(&self) -> Site<'_> {
        Site {
            domain: &self.0,
            endpoint: None,
        }
    }
}

/// What peers get of a registration.
#[derive(Default)]
pub(crate) struct Exposure<'a> {
    pub(crate) access: Access,
    /// Keeps the memory's addresses valid.
    pub(crate) owner: Option<&'a Kept>,
    pub(crate) counter: Option<&'a Arc<Fid>>,
    /// It is only sent from. Hardware refuses more for pages that cannot be written.
    pub(crate) is_read_only: bool,
}

/// What a region's `Fid` keeps its memory by.
struct Owner(#[expect(dead_code, reason = "held for its drop")] Kept);

pub(crate) struct Registration {
    /// Equals a port's `scope` if that port may use the memory with no further check.
    pub(crate) plain_scope: u64,
    /// Null unless the provider needs it.
    pub(crate) descriptor: *mut c_void,
    /// The id of the domain, or of the endpoint under `FI_MR_ENDPOINT`.
    pub(crate) scope: u64,
    pub(crate) is_on_device: bool,
    pub(super) key: u64,
    pub(super) access: Access,
    /// What peers call the first byte.
    pub(super) remote_base: u64,
    pub(crate) domain_name: Arc<str>,
    /// Keeps the memory too, if that has an owner.
    pub(crate) fid: Arc<Fid>,
    endpoint: Option<Arc<Fid>>,
    quarantined: Option<(Arc<Quarantine>, Kept)>,
    /// Closed in its place, if closing it could crash a transfer that is under way.
    decoy: Option<Fid>,
    /// The domain, if it `cannot_close_reachable_regions`.
    needs_tombstone_in: Option<Arc<Fid>>,
    process: Process,
    is_closed: bool,
}

// SAFETY: it is never changed, and closes under the domain's lock.
unsafe impl Shareable for Registration {}

// SAFETY: the descriptor is only handed to the provider.
unsafe impl Send for Registration {}
// SAFETY: as for `Send`.
unsafe impl Sync for Registration {}

/// `fi_mr_attr` as of 2.6, so that older headers can reach the newer fields.
#[repr(C)]
struct Attributes {
    source: *const c_void,
    source_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    context_and_auth_key: [usize; 3],
    interface: u32,
    /// A union of `int`s and a `uint64_t`.
    device: Device,
    later: [usize; 8],
}

#[repr(C, align(8))]
struct Device([i32; 2]);

const _: () = assert!(
    std::mem::offset_of!(Attributes, device) == std::mem::offset_of!(sys::fi_mr_attr, device)
);

#[repr(C)]
struct Dmabuf {
    descriptor: i32,
    offset: u64,
    len: usize,
    base: *mut u8,
}

const FI_MR_DMABUF: u64 = 1 << 40;

/// Registered in place of nothing. It is never read or written.
static SPARE: AtomicU8 = AtomicU8::new(0);

impl Registration {
    /// # Safety
    /// `extent` stays valid until the result is dropped and, if peers get access, until
    /// `exposure.owner` is.
    pub(crate) unsafe fn new(
        site: Site<'_>,
        extent: Extent,
        exposure: Exposure<'_>,
    ) -> Result<Self> {
        let domain = site.domain;
        domain.check()?;
        check_supported(domain, extent, exposure.access)?;
        let endpoint = site
            .endpoint
            .filter(|_| domain.has_mr_mode(MrMode::ENDPOINT));
        if endpoint.is_none() && domain.has_mr_mode(MrMode::ENDPOINT) {
            return Err(Error::invalid(
                "this provider ties memory to endpoints: register it on one, not on the domain",
            ));
        }

        // Hardware cannot register nothing.
        let extent = if extent.len == 0 {
            Extent::host(SPARE.as_ptr(), 1)
        } else {
            extent
        };
        // SAFETY: the caller's contract; the spare byte is never freed, and nothing reads it.
        let fid = Arc::new(unsafe { register(domain, extent, &exposure) }?);
        if let Some(owner) = exposure.owner {
            fid.keep(Arc::new(Owner(owner.clone())));
        }
        if let Some(counter) = exposure.counter {
            fid.keep(counter.clone());
        }
        // SAFETY: the region is enabled, so these fields are final; no endpoint can have closed it
        // yet.
        let fields = || unsafe { (sys::fi_mr_desc(fid.raw()), sys::fi_mr_key(fid.raw())) };
        let (descriptor, key) = match (exposure.counter, endpoint.map(|(_, endpoint)| endpoint)) {
            (None, None) => fields(),
            (counter, endpoint) => {
                fid.set_up(|| bind(&fid, counter, endpoint).map(|()| fields()))?
            }
        };
        if !exposure.access.is_empty() {
            domain.drivers.become_target();
        }

        let is_on_device = extent.device.is_some();
        let scope = endpoint.map_or(domain.id, |(id, _)| id);
        let reachable = exposure.owner.filter(|_| !exposure.access.is_empty());
        let is_used_in_steps = domain
            .quirks()
            .uses_closed_regions_above
            .is_some_and(|most| extent.len > most);
        // SAFETY: the spare byte is never freed, and peers get no access to it.
        let decoy = || unsafe {
            register(
                domain,
                Extent::host(SPARE.as_ptr(), 1),
                &Exposure::default(),
            )
        };
        let decoy = (is_used_in_steps && reachable.is_some())
            .then(decoy)
            .transpose()?;
        Ok(Self {
            plain_scope: if is_on_device { 0 } else { scope },
            descriptor: if needs_descriptor(domain, extent) {
                descriptor
            } else {
                ptr::null_mut()
            },
            scope,
            is_on_device,
            key,
            remote_base: if domain.has_mr_mode(MrMode::VIRT_ADDR) {
                extent.start.addr() as u64
            } else {
                0
            },
            domain_name: domain.name.clone(),
            fid,
            endpoint: endpoint.map(|(_, endpoint)| endpoint.clone()),
            quarantined: reachable.map(|owner| (domain.quarantine.clone(), owner.clone())),
            decoy,
            needs_tombstone_in: reachable
                .filter(|_| domain.quirks().cannot_close_reachable_regions)
                .map(|_| domain.fid.clone()),
            process: domain.process,
            is_closed: false,
            access: exposure.access,
        })
    }
}

fn needs_descriptor(domain: &DomainInner, extent: Extent) -> bool {
    extent.device.is_some() || domain.info.needs_registration() || domain.has_mr_mode(MrMode::HMEM)
}

fn check_supported(domain: &DomainInner, extent: Extent, access: Access) -> Result<()> {
    let caps = domain.info.caps();
    let provider = domain.info.provider();
    access.check()?;
    let wanted = Caps::from_bits_retain(access.bits());
    let is_offered =
        caps.intersects(Caps::RMA | Caps::ATOMIC) && caps.with_directions().contains(wanted);
    if !access.is_empty() && !is_offered {
        return Err(Error::unsupported(format!(
            "remote access needs FI_RMA or FI_ATOMIC, with {wanted}, in the hints"
        )));
    }
    if let Some(device) = extent.device.filter(|_| !caps.contains(Caps::HMEM)) {
        return Err(Error::unsupported(format!(
            "memory on {device:?} needs FI_HMEM, which this {provider} domain lacks"
        )));
    }
    if extent.dmabuf.is_some() && api_version() < Version::new(1, 20) {
        return Err(Error::unsupported(
            "a dma-buf needs libfabric 1.20, both its headers and its library",
        ));
    }
    Ok(())
}

/// # Safety
/// As `Registration::new`.
unsafe fn register(domain: &DomainInner, extent: Extent, exposure: &Exposure<'_>) -> Result<Fid> {
    let range = libc::iovec {
        iov_base: extent.start.cast(),
        iov_len: extent.len,
    };
    let dmabuf = extent.dmabuf.filter(|_| !domain.quirks().misplaces_dmabufs);
    let dmabuf = dmabuf.map(|(descriptor, offset)| {
        let base = extent.start.wrapping_sub(offset as usize);
        Dmabuf {
            descriptor,
            offset,
            len: extent.len,
            base,
        }
    });
    let (interface, device) = extent
        .device
        .map_or((sys::FI_HMEM_SYSTEM, 0), |device| device.raw());
    // A provider that moves large messages by remote reads lets peers read whatever is registered
    // for sending.
    let messages = if needs_descriptor(domain, extent) {
        sys::FI_SEND | sys::FI_RECV
    } else {
        0
    };
    // A device refuses a kind of transfer that it cannot make, even if none is asked of it.
    let caps = domain.info.caps().with_directions();
    let transfers = match messages {
        0 => sys::FI_READ | sys::FI_WRITE,
        _ if caps.intersects(Caps::RMA | Caps::ATOMIC) => {
            (caps & (Caps::READ | Caps::WRITE)).bits()
        }
        _ => 0,
    };
    let filling = if exposure.is_read_only {
        sys::FI_RECV | sys::FI_READ
    } else {
        0
    };
    // As rxm does for whatever is sent. No ticket carries this access.
    let needs_own_key =
        domain.quirks().confuses_local_regions && domain.info.caps().contains(Caps::ATOMIC);
    let remote = if needs_own_key && exposure.access.is_empty() {
        Access::REMOTE_READ
    } else {
        exposure.access
    };
    let attributes = Attributes {
        source: dmabuf
            .as_ref()
            .map_or(ptr::from_ref(&range).cast(), |dmabuf| {
                ptr::from_ref(dmabuf).cast()
            }),
        source_count: 1,
        access: (messages | transfers) & !filling | remote.bits(),
        offset: 0,
        requested_key: fresh_key(domain)?,
        context_and_auth_key: [0; 3],
        interface,
        device: Device([device, 0]),
        later: [0; 8],
    };
    // With atomics, rxm files every registration by its key.
    let needs_key = !exposure.access.is_empty() || caps.contains(Caps::ATOMIC);
    let flags = if dmabuf.is_some() { FI_MR_DMABUF } else { 0 }
        | extent.device.map_or(0, |_| sys::FI_HMEM_DEVICE_ONLY)
        | exposure.counter.map_or(0, |_| sys::FI_RMA_EVENT)
        | if needs_key {
            domain.quirks().uncached_flag
        } else {
            0
        };
    // While it serves a peer, a provider may look a region up twice.
    let locking = if exposure.access.is_empty() {
        Locking::Control
    } else {
        Locking::Exclusive
    };
    // SAFETY: the attributes have C's layout and describe valid memory; success stores a new
    // region.
    let open = || unsafe {
        let open = |out| {
            sys::fi_mr_regattr(
                domain.fid.raw(),
                ptr::from_ref(&attributes).cast(),
                flags,
                out,
            )
        };
        domain.fid.open("fi_mr_regattr", locking, open)
    };
    let mut opened = open();
    // A device may give out the key of a tombstone again, or need its place.
    let is_crowded_out =
        |error: &Error| matches!(error.code(), Some(sys::FI_ENOKEY | sys::FI_ENOMEM));
    while opened.as_ref().is_err_and(is_crowded_out) && domain.quarantine.close_oldest_tombstone() {
        opened = open();
    }
    opened.map_err(|error| match (extent.device, error.kind()) {
        (Some(device), ErrorKind::Unsupported) => error.with_note(format_args!(
            "this libfabric was built without {device:?}, or cannot load its driver"
        )),
        (None, ErrorKind::Exhausted) => {
            error.with_note("the limit on locked memory (`ulimit -l`) may be too low")
        }
        _ => error,
    })
}

/// Never repeats within a domain. Where keys are wide enough, a ticket of another domain is
/// unlikely to match one.
fn fresh_key(domain: &DomainInner) -> Result<u64> {
    if domain.has_mr_mode(MrMode::PROV_KEY) {
        return Ok(0);
    }
    let serial = domain.keys_used.fetch_add(1, Relaxed);
    match domain.info.limit(Limit::KeySize) {
        bytes @ 1..8 if serial >> (8 * bytes) != 0 => Err(Error::new(
            ErrorKind::Exhausted,
            format!("every key of {bytes} bytes has been used in this domain"),
        )),
        0..8 => Ok(serial),
        _ => Ok((RandomState::new().hash_one(domain.id) >> 41 | 1) << 40 | serial),
    }
}

/// Call it exclusively.
fn bind(region: &Arc<Fid>, counter: Option<&Arc<Fid>>, endpoint: Option<&Arc<Fid>>) -> Result<()> {
    if let Some(counter) = counter {
        // SAFETY: both are open, and of one domain.
        check("fi_mr_bind", unsafe {
            sys::fi_mr_bind(region.raw(), counter.raw(), sys::FI_REMOTE_WRITE)
        })?;
    }
    let Some(endpoint) = endpoint else {
        return Ok(());
    };
    if !endpoint.is_open() {
        return Err(Error::closed());
    }
    // SAFETY: both are open, and of one domain.
    unsafe {
        check(
            "fi_mr_bind",
            sys::fi_mr_bind(region.raw(), endpoint.raw(), 0),
        )?;
        check("fi_mr_enable", sys::fi_mr_enable(region.raw()))?;
    }
    endpoint.add_dependent(region);
    Ok(())
}

impl Registration {
    /// Like dropping it, and says whether the provider has let go of the memory. `is_quiet` says
    /// that no peer has a transfer under way.
    pub(super) fn end(mut self, is_quiet: bool) -> bool {
        self.close(is_quiet)
    }

    fn close(&mut self, is_quiet: bool) -> bool {
        if std::mem::replace(&mut self.is_closed, true) {
            return true;
        }
        if !self.process.is_usable() {
            std::mem::forget((self.quarantined.take(), self.fid.clone(), self.decoy.take()));
            return false;
        }
        if let Some((quarantine, owner)) = &self.quarantined {
            let is_entombed = self.needs_tombstone_in.as_ref().is_some_and(|domain| {
                // SAFETY: only efa needs tombstones, and this is a registration of host memory on
                // that domain.
                !self.is_on_device && unsafe { efa::key_map::entomb(domain, &self.fid) }
            });
            if is_entombed || self.decoy.is_some() || quarantine.keeps_keys() {
                let may_revoke = !quarantine.keeps_keys() && !self.process.is_exiting();
                let revokes = |decoy| may_revoke && revoke(&self.fid, decoy);
                let has_let_go = is_entombed || self.decoy.as_ref().is_some_and(revokes);
                if has_let_go {
                    drop(self.fid.take_kept::<Owner>());
                    quarantine.hold(owner);
                }
                if is_entombed || (has_let_go && is_quiet) {
                    quarantine.add_tombstone(self.fid.clone());
                } else {
                    quarantine.hold(&(self.fid.clone() as Kept));
                }
                return has_let_go;
            }
        }
        let closed = self.fid.close();
        // After the close, so that every endpoint that could have begun a transfer is counted.
        if let Some((quarantine, owner)) = &self.quarantined {
            quarantine.hold(owner);
        }
        // One that refuses is left for its endpoint to close.
        if let (Ok(_), Some(endpoint)) = (&closed, &self.endpoint) {
            endpoint.remove_dependent(&self.fid);
        }
        closed.is_ok()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.close(false);
    }
}

//! The provider's own tables of functions. They have no size field, so the library's version says
//! what is in them.
#![allow(unsafe_code)]

use crate::{Domain, invalid};
use libfabric::{
    CompletionQueue, Endpoint, Error, ErrorKind, MemoryRegion, Peer, Result, Shared, Threading,
    Version,
    bytemuck::Pod,
    extension::{with_endpoint, with_region},
    sys::{self, fid_cntr, fid_cq, fid_domain, fid_ep, fid_mr},
};
use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
};

/// A structure that the provider fills, with room for what later versions may add.
#[repr(C)]
struct Roomy<T>(T, [u64; 16]);

impl<T: Default> Roomy<T> {
    fn new() -> Self {
        Self(T::default(), [0; 16])
    }
}

#[repr(C)]
struct DomainTable {
    query_mr: unsafe extern "C" fn(*mut fid_mr, *mut Roomy<[u16; 4]>) -> c_int,
}

#[repr(C)]
struct FeatureTable {
    query: unsafe extern "C" fn(*const c_char) -> bool,
}

#[repr(C)]
#[derive(Debug)]
struct GdaTable {
    query_addr:
        unsafe extern "C" fn(*mut fid_ep, sys::fi_addr_t, *mut u16, *mut u16, *mut u32) -> c_int,
    query_qp_wqs:
        unsafe extern "C" fn(*mut fid_ep, *mut Roomy<WorkRing>, *mut Roomy<WorkRing>) -> c_int,
    query_cq: unsafe extern "C" fn(*mut fid_cq, *mut Roomy<CompletionRing>) -> c_int,
    cq_open_ext: unsafe extern "C" fn(
        Raw<fid_domain>,
        Raw<sys::fi_cq_attr>,
        Raw,
        Raw<Raw<fid_cq>>,
        Raw,
    ) -> c_int,
    get_mr_lkey: unsafe extern "C" fn(*mut fid_mr) -> u64,
}

/// The table as of 2.6.
#[repr(C)]
struct LongerGdaTable {
    earlier: GdaTable,
    cntr_open_ext: unsafe extern "C" fn(
        Raw<fid_domain>,
        Raw<sys::fi_cntr_attr>,
        Raw<Raw<fid_cntr>>,
        Raw,
        Raw,
    ) -> c_int,
}

type Raw<T = c_void> = *mut T;

/// The interconnects through which the device reaches a region, where it reports them.
#[doc(alias = "fi_efa_mr_attr")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Interconnects {
    /// For receiving a message.
    pub receive: Option<u16>,
    /// For an RDMA read.
    pub rdma_read: Option<u16>,
    /// For receiving an RDMA write.
    pub rdma_receive: Option<u16>,
}

/// How a work request names a peer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Route {
    /// The number of the address handle.
    pub ahn: u16,
    /// The peer's queue pair number.
    pub qpn: u16,
    /// The peer's queue key.
    pub qkey: u32,
}

/// A device's ring of sends or of receives, valid while its endpoint is open.
#[doc(alias = "fi_efa_wq_attr")]
#[repr(C)]
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct WorkRing {
    /// The first entry.
    pub buffer: *mut u8,
    /// The size of an entry, in bytes.
    pub entry_size: u32,
    /// The number of entries.
    pub entries: u32,
    /// The register that tells the device of new entries.
    pub doorbell: *mut u32,
    /// The most entries that one ring of the doorbell may cover.
    pub max_batch: u32,
}

impl Default for WorkRing {
    fn default() -> Self {
        Self {
            buffer: ptr::null_mut(),
            entry_size: 0,
            entries: 0,
            doorbell: ptr::null_mut(),
            max_batch: 0,
        }
    }
}

/// The rings of one endpoint.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct WorkRings {
    /// For sends, reads and writes.
    pub sends: WorkRing,
    /// For receives.
    pub receives: WorkRing,
}

/// A device's ring of completions, valid while its queue is open.
#[doc(alias = "fi_efa_cq_attr")]
#[repr(C)]
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct CompletionRing {
    /// The first entry.
    pub buffer: *mut u8,
    /// The size of an entry, in bytes.
    pub entry_size: u32,
    /// The number of entries.
    pub entries: u32,
}

impl Default for CompletionRing {
    fn default() -> Self {
        Self {
            buffer: ptr::null_mut(),
            entry_size: 0,
            entries: 0,
        }
    }
}

fn require(what: &str, since: Version) -> Result<()> {
    match libfabric::version() {
        library if library >= since => Ok(()),
        library => Err(unsupported(format!(
            "{what} needs libfabric {since}, and this is {library}"
        ))),
    }
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

/// Some of these functions return a positive code.
fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(Error::from_code(call, code))
    }
}

/// The provider follows a null pointer for an accelerator's memory that it reaches only by copies,
/// whose keys are wide.
fn check_known_to_device<T: Pod, M: Threading>(region: &MemoryRegion<T, M>) -> Result<()> {
    let is_known = u32::try_from(region.remote().key()).is_ok();
    if is_known {
        Ok(())
    } else {
        Err(unsupported(
            "the device has no direct access to this region",
        ))
    }
}

impl<M: Threading> Domain<M> {
    /// # Safety
    /// `owner` is this domain or its fabric, and from `since` on, its table called `name` begins
    /// with a `T`.
    unsafe fn table<T>(&self, owner: *mut sys::fid, name: &CStr, since: Version) -> Result<&T> {
        require(&format!("the table {name:?}"), since)?;
        // These functions would take a hook's wrappers for the provider's own objects.
        if std::env::var_os("FI_HOOK").is_some_and(|hooks| !hooks.is_empty()) {
            return Err(unsupported(format!(
                "the table {name:?} cannot be used with FI_HOOK set"
            )));
        }
        let mut table = ptr::null_mut();
        // SAFETY: the owner is open and serialized.
        let open =
            || unsafe { sys::fi_open_ops(owner, name.as_ptr(), 0, &mut table, ptr::null_mut()) };
        let opened = check("fi_open_ops", self.serialized(open)?);
        opened.map_err(|error| {
            error.context(format_args!("{name:?} on {}", self.info().fabric_name()))
        })?;
        // SAFETY: the caller's contract; the provider's tables are static.
        unsafe { table.cast::<T>().as_ref() }
            .ok_or_else(|| unsupported(format!("the table {name:?} is missing")))
    }

    /// How the device reaches `region`, which must be registered with this domain. It needs
    /// libfabric 1.21.
    #[doc(alias = "FI_EFA_DOMAIN_OPS")]
    pub fn query_mr<T: Pod>(&self, region: &MemoryRegion<T, M>) -> Result<Interconnects> {
        // SAFETY: `fi_ext_efa.h` has declared the table so since 1.21.
        let table: &DomainTable =
            unsafe { self.table(self.as_raw().cast(), c"efa domain ops", Version::new(1, 21)) }?;
        with_region(self, region, || ())?;
        check_known_to_device(region)?;
        let mut answer = Roomy::new();
        check(
            "query_mr",
            // SAFETY: the region is open, of this domain, and known to the device.
            self.serialized(|| unsafe { (table.query_mr)(region.as_raw(), &mut answer) })?,
        )?;
        let [valid, ids @ ..] = answer.0;
        let [receive, rdma_read, rdma_receive] =
            [0, 1, 2].map(|bit| (valid >> bit & 1 == 1).then_some(ids[bit]));
        Ok(Interconnects {
            receive,
            rdma_read,
            rdma_receive,
        })
    }

    /// Whether the provider has the feature that `fi_efa(7)` calls `name`, such as
    /// `mixed_hmem_iov`. It needs libfabric 2.6.
    #[doc(alias = "FI_EFA_FEATURE_OPS")]
    pub fn has_feature(&self, name: &str) -> Result<bool> {
        let name = CString::new(name).map_err(|_| invalid("a feature's name cannot have a NUL"))?;
        let fabric = self.fabric().as_raw().cast();
        // SAFETY: `fi_ext_efa.h` has declared the table so since 2.6.
        let table: &FeatureTable =
            unsafe { self.table(fabric, c"efa feature ops", Version::new(2, 6)) }?;
        // SAFETY: the name is terminated, and the function only compares it with constants.
        Ok(unsafe { (table.query)(name.as_ptr()) })
    }

    /// The functions for GPU-driven transfers. They need libfabric 2.3, and the `efa-direct`
    /// fabric.
    #[doc(alias = "FI_EFA_GDA_OPS")]
    pub fn gda(&self) -> Result<Gda<'_, M>> {
        // SAFETY: `fi_ext_efa.h` has declared the table so since 2.3.
        let table = unsafe { self.table(self.as_raw().cast(), GDA, Version::new(2, 3)) }?;
        Ok(Gda {
            domain: self,
            table,
        })
    }
}

const GDA: &CStr = c"efa gda ops";

/// What a GPU needs to post to a device's queues itself (GPUDirect Async), from [`Domain::gda`].
///
/// Every object given must belong to that domain. Once a GPU uses a ring, post nothing on its
/// endpoint from here.
///
/// ```
/// for device in efa::devices().unwrap_or_default() {
///     let domain = efa::Domain::open(&device.direct_hints().first()?)?;
///     let endpoint = libfabric::Endpoint::open(&domain)?;
///     println!("the doorbell is at {:p}", domain.gda()?.work_rings(&endpoint)?.sends.doorbell);
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fi_efa_ops_gda")]
#[derive(Debug)]
pub struct Gda<'a, M: Threading = Shared> {
    domain: &'a Domain<M>,
    table: &'a GdaTable,
}

impl<M: Threading> Gda<'_, M> {
    /// How a work request on `endpoint` names `peer`.
    #[doc(alias = "query_addr")]
    pub fn route(&self, endpoint: &Endpoint<M>, peer: Peer) -> Result<Route> {
        let peer = endpoint.address_vector().raw_peer(peer)?;
        let mut route = Route::default();
        let Route { ahn, qpn, qkey } = &mut route;
        // SAFETY: the endpoint is open, of this domain and serialized, and the peer is in its
        // vector.
        let query = || unsafe { (self.table.query_addr)(endpoint.as_raw(), peer, ahn, qpn, qkey) };
        check("query_addr", with_endpoint(self.domain, endpoint, query)?).map(|()| route)
    }

    /// The endpoint's rings.
    #[doc(alias = "query_qp_wqs")]
    pub fn work_rings(&self, endpoint: &Endpoint<M>) -> Result<WorkRings> {
        let mut sends = Roomy::new();
        let mut receives = Roomy::new();
        // SAFETY: the endpoint is open, enabled, of this domain and serialized.
        let query =
            || unsafe { (self.table.query_qp_wqs)(endpoint.as_raw(), &mut sends, &mut receives) };
        check("query_qp_wqs", with_endpoint(self.domain, endpoint, query)?).map(|()| WorkRings {
            sends: sends.0,
            receives: receives.0,
        })
    }

    /// The queue's ring.
    #[doc(alias = "query_cq")]
    pub fn completion_ring(&self, queue: &CompletionQueue<M>) -> Result<CompletionRing> {
        if queue.domain().as_raw() != self.domain.as_raw() {
            return Err(invalid(format!(
                "the queue belongs to {:?}, not to {:?}",
                queue.domain(),
                self.domain
            )));
        }
        let mut ring = Roomy::new();
        // SAFETY: the queue is open, of this domain and serialized.
        let query = || unsafe { (self.table.query_cq)(queue.as_raw(), &mut ring) };
        check("query_cq", self.domain.serialized(query)?).map(|()| ring.0)
    }

    /// The key by which a work request names `region` as its own buffer.
    #[doc(alias = "get_mr_lkey")]
    pub fn local_key<T: Pod>(&self, region: &MemoryRegion<T, M>) -> Result<u32> {
        // SAFETY: the region is open, of this domain and serialized.
        let key = with_region(self.domain, region, || unsafe {
            (self.table.get_mr_lkey)(region.as_raw())
        })?;
        key.try_into()
            .map_err(|_| unsupported("the device has no direct access to this region"))
    }

    /// Opens a C completion queue whose ring is in a GPU's memory.
    ///
    /// # Safety
    /// `memory` points to a valid `fi_efa_cq_init_attr` of the library in use. The caller closes
    /// the queue before the domain, and serializes its calls with
    /// [`serialized`](libfabric::Domain::serialized).
    pub unsafe fn cq_open_ext(
        &self,
        attributes: &mut sys::fi_cq_attr,
        memory: *mut c_void,
    ) -> Result<*mut fid_cq> {
        let domain = self.domain.as_raw();
        let mut queue = ptr::null_mut();
        // SAFETY: the caller's contract; the domain is open and serialized.
        let open = || unsafe {
            (self.table.cq_open_ext)(domain, attributes, memory, &mut queue, ptr::null_mut())
        };
        check("cq_open_ext", self.domain.serialized(open)?).map(|()| queue)
    }

    /// Opens a C counter whose values are in a GPU's memory. It needs libfabric 2.6.
    ///
    /// # Safety
    /// As [`cq_open_ext`](Self::cq_open_ext), with a `fi_efa_comp_cntr_init_attr`.
    pub unsafe fn cntr_open_ext(
        &self,
        attributes: &mut sys::fi_cntr_attr,
        memory: *mut c_void,
    ) -> Result<*mut fid_cntr> {
        let domain = self.domain.as_raw();
        let mut counter = ptr::null_mut();
        // SAFETY: `fi_ext_efa.h` has declared the table so since 2.6.
        let table: &LongerGdaTable =
            unsafe { self.domain.table(domain.cast(), GDA, Version::new(2, 6)) }?;
        // SAFETY: the caller's contract; the domain is open and serialized.
        let open = || unsafe {
            (table.cntr_open_ext)(domain, attributes, &mut counter, ptr::null_mut(), memory)
        };
        check("cntr_open_ext", self.domain.serialized(open)?).map(|()| counter)
    }
}

//! Keeps the traffic to peers on this host on the device.
//!
//! efa hands that traffic to an shm endpoint of its own, which this library cannot reach to work
//! around shm's faults, and which checks no keys. Turning shm off would stall every neighbour that
//! has it on, since that transmits through shm without asking. So the shm endpoint stays, to
//! receive, and the provider is kept from transmitting through it.
//!
//! The provider takes a peer for a neighbour only if, as that is inserted, `efa_av::shm_rdm_av`
//! points to an shm vector. No call clears that pointer without also closing the whole domain's
//! shm, so it is cleared here.
#![allow(unsafe_code)]

use super::shm_file;
use crate::{
    error::{Error, Result},
    ffi::{
        fid::{Fid, Locking},
        version::{Version, version},
    },
    provider::{
        ibverbs,
        inspect::{self, WORD},
    },
};
use libfabric_sys as sys;
use std::{
    ffi::CString,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering::Relaxed},
    },
};

/// How far before its `fid_av` an `efa_av` may begin. In 1.17 a table of 256 peers lies between.
const FURTHEST: usize = 4096;

/// Until this version efa ran its own protocol over shm, so a neighbour that used shm had to be
/// answered through it.
pub(super) const SEPARATE_PROTOCOLS: Version = Version::new(1, 19);

/// The shm vector behind one of efa's.
pub(crate) struct ShmVector {
    /// `efa_av::shm_rdm_av`, which is null except in `attached`.
    field: usize,
    fid: Arc<Fid>,
}

impl ShmVector {
    /// Takes the shm vector from `vector`, which then keeps it. `None` if none is found.
    ///
    /// # Safety
    /// `vector` is a new efa vector of `domain`, whose context nothing else has had.
    pub(crate) unsafe fn detach(domain: &Arc<Fid>, vector: &Fid) -> Result<Option<Self>> {
        let Some(field) =
            find_field(inspect::beneath_hooks(vector.raw::<sys::fid_av>()).expose_provenance())
        else {
            return Ok(None);
        };
        // SAFETY: `find_field` saw the pointer to this vector's shm vector there, and nobody else
        // has the vector yet. With the pointer null, the provider neither uses nor closes the shm
        // vector.
        let fid = unsafe {
            domain.open(
                "fi_av_open",
                Locking::Exclusive,
                |out: *mut *mut sys::fid_av| {
                    *out = pointer_at(field).swap(ptr::null_mut(), Relaxed);
                    0
                },
            )
        }?;
        let fid = Arc::new(fid);
        vector.keep(fid.clone());
        Ok(Some(Self { field, fid }))
    }

    /// Runs `call` while the provider has the shm vector, as binding an endpoint needs.
    ///
    /// # Safety
    /// The efa vector is open, and no other thread is inside its domain.
    pub(crate) unsafe fn attached<R>(&self, call: impl FnOnce() -> R) -> R {
        // SAFETY: the field is part of the efa vector, which the caller keeps open.
        let field = unsafe { pointer_at(self.field) };
        field.store(self.fid.raw(), Relaxed);
        let result = call();
        field.store(ptr::null_mut(), Relaxed);
        result
    }

    /// Runs `insert`, which puts `address` into the efa vector. If that peer transmits through shm,
    /// it enters the shm vector too, so that its messages are known to be from it.
    ///
    /// # Safety
    /// As `attached`.
    pub(crate) unsafe fn insert(
        &self,
        address: &[u8],
        insert: impl FnOnce() -> Result<sys::fi_addr_t>,
    ) -> Result<sys::fi_addr_t> {
        if !shm_file::transmits_through_shm(address) {
            return insert();
        }
        if version() < SEPARATE_PROTOCOLS {
            // SAFETY: the caller's contract.
            return unsafe { self.attached(insert) };
        }
        let peer = insert()?;
        let name = shm_file::name(address)
            .and_then(|name| CString::new(name).ok())
            .unwrap_or_default();
        let mut source = peer;
        // SAFETY: the shm vector is open and serialized, and takes a terminated name in place.
        let count = unsafe {
            sys::fi_av_insert(
                self.fid.raw(),
                name.as_ptr().cast(),
                1,
                &mut source,
                sys::FI_AV_USER_ID,
                ptr::null_mut(),
            )
        };
        match count {
            1 => Ok(peer),
            _ => Err(Error::from_code("fi_av_insert", libc::ENOSPC)
                .with_note("efa takes 256 peers that use shm")),
        }
    }
}

/// For a vector whose shm vector was not found: fails if the provider would transmit to `address`
/// through shm.
pub(crate) fn check_is_no_neighbour(address: &[u8]) -> Result<()> {
    if shm_file::has_any_that_transmits() && ibverbs::is_efa_neighbour(address) {
        return Err(Error::unsupported(
            "this libfabric cannot be kept from using shm for a peer on this host; set FI_EFA_ENABLE_SHM_TRANSFER=0",
        ));
    }
    Ok(())
}

/// For a `Local` domain of a provider that `is_undone_by_a_miss`: fails if it would transmit to
/// `address` through shm.
pub(crate) fn check_needs_no_shm(address: &[u8]) -> Result<()> {
    if shm_file::transmits_through_shm(address) {
        return Err(Error::unsupported(
            "that peer uses shm, and before libfabric 1.18 a query on any thread would crash a `Local` domain's \
             transfers to it: open the domain as `Shared`, or set FI_EFA_ENABLE_SHM_TRANSFER=0 in both processes",
        ));
    }
    Ok(())
}

/// # Safety
/// `field` is the address of a pointer that outlives the result.
unsafe fn pointer_at<'a>(field: usize) -> &'a AtomicPtr<sys::fid_av> {
    // SAFETY: the caller's contract.
    unsafe { AtomicPtr::from_ptr(ptr::with_exposed_provenance_mut(field)) }
}

/// Looks before `vector` for a pointer to another vector with the same context, which efa passes on
/// to shm.
fn find_field(vector: usize) -> Option<usize> {
    // A `fid_av` is its class, its context and two tables of functions.
    let vector_at = |address: usize| {
        let [class, context, _, functions] = inspect::read::<[usize; 4]>(address)?;
        (class == sys::FI_CLASS_AV && functions != 0).then_some((context, functions))
    };
    let (context, functions) = vector_at(vector)?;
    // Some versions keep the context only in the `util_av` that the `fid_av` begins.
    let has_context = |address| {
        inspect::read::<[usize; 32]>(address).is_some_and(|words| words.contains(&context))
    };
    let is_shm_vector = |address| {
        vector_at(address).is_some_and(|found| found.1 != functions) && has_context(address)
    };
    let fields = (WORD..=FURTHEST)
        .step_by(WORD)
        .map(|distance| vector - distance);
    let mut words = fields.map_while(|field| Some((field, inspect::read::<usize>(field)?)));
    words
        .find(|&(_, word)| word != 0 && word % WORD == 0 && is_shm_vector(word))
        .map(|(field, _)| field)
}

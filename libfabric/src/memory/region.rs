//! Registered shared memory, and slices of it as buffers.
#![allow(unsafe_code)]

use super::{
    Access, Buffer, Memory, RecvBuffer, Registrar, RemoteRegion, Segments, SendBuffer,
    buffer::buffer,
    range::{recount, within},
    registration::{Exposure, Registration, Site},
    shared::Backing,
};
use crate::{
    error::Result,
    ffi::fid::Fid,
    sync::{Handle, Shareable, Shared, Threading},
};
use bytemuck::Pod;
use libfabric_sys as sys;
use std::{fmt, marker::PhantomData, ops::RangeBounds, sync::Arc};

/// A [`Memory`] that is registered with a domain: the target of peers' reads, writes and atomics,
/// and a source of buffers that need no copy on any provider.
///
/// The registration ends when the last clone or slice of it is dropped. That is safe at any moment,
/// also in the middle of a peer's transfer. On the `efa` fabric, and on shm above 32 KiB, one that
/// peers could reach can last until the domain's open endpoints close.
///
/// ```
/// use libfabric::{Access, Caps, Domain, Endpoint, Hints, Memory, MemoryRegion, RemoteRegion};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let to_b = a.insert(&b.address()?)?;
///
/// let memory = Memory::<u64>::zeroed(1024)?;
/// let region = MemoryRegion::new(&b, &memory, Access::REMOTE_WRITE)?;
/// let ticket = region.remote().to_bytes(); // send this to the peer
///
/// let remote = RemoteRegion::<u64>::from_bytes(&ticket)?;
/// a.write(to_b, &[1, 2, 3], &remote.slice(8..11)?).delivered().wait()?;
/// assert_eq!(memory.to_vec(8..11)?, [1, 2, 3]);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_mr")]
pub struct MemoryRegion<T: Pod = u8, M: Threading = Shared> {
    inner: Handle<RegionInner, M>,
    memory: Memory<T>,
}

struct RegionInner {
    registration: Arc<Registration>,
    /// Dropped after the registration, so that a quarantine has it by then.
    backing: Arc<Backing>,
}

// SAFETY: it is never changed, and its registration closes under the domain's lock.
unsafe impl Shareable for RegionInner {}

/// Part of a region, as a buffer. Any number of operations may use the same elements at once.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::MSG).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let region = MemoryRegion::new(&b, &Memory::<u8>::zeroed(4)?, Access::empty())?;
/// let incoming = b.recv(region.slice(2..)?).post()?;
/// a.send(to_b, b"hi").wait()?;
/// incoming.wait()?;
/// assert_eq!(region.memory().to_vec(..)?, b"\0\0hi");
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct RegionSlice<T: Pod = u8, M: Threading = Shared> {
    region: Handle<RegionInner, M>,
    /// In bytes.
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod, M: Threading> MemoryRegion<T, M> {
    /// Registers `memory`. It may be registered many times, on several domains, with different
    /// access.
    #[doc(alias("fi_mr_reg", "fi_mr_regattr"))]
    pub fn new(on: &impl Registrar<M>, memory: &Memory<T>, access: Access) -> Result<Self> {
        Self::counted(on.site(), memory, access, None)
    }

    pub(crate) fn counted(
        site: Site<'_>,
        memory: &Memory<T>,
        access: Access,
        counter: Option<&Arc<Fid>>,
    ) -> Result<Self> {
        let backing = memory.backing.clone();
        let exposure = Exposure {
            access,
            owner: Some(&backing.owner),
            counter,
            is_read_only: false,
        };
        // SAFETY: the registration keeps the owner, which keeps the extent valid.
        let registration = Arc::new(unsafe { Registration::new(site, backing.extent, exposure) }?);
        Ok(Self {
            inner: Handle::new(RegionInner {
                registration,
                backing,
            }),
            memory: memory.clone(),
        })
    }

    /// The ticket with which a peer reaches this region.
    #[doc(alias = "fi_mr_key")]
    pub fn remote(&self) -> RemoteRegion<T> {
        let Registration {
            remote_base, key, ..
        } = *self.inner.registration;
        RemoteRegion::issue(
            remote_base,
            key,
            self.inner.backing.extent,
            self.inner.registration.access,
        )
    }

    /// Some of the elements, as a buffer.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RegionSlice<T, M>> {
        RegionSlice::cut(&self.inner, 0, self.memory.len(), range)
    }

    /// The memory that is registered.
    pub fn memory(&self) -> &Memory<T> {
        &self.memory
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.inner.registration.access
    }

    /// The C object, valid while this handle lives and, under `FI_MR_ENDPOINT`, its endpoint is
    /// open. Do not close it.
    pub fn as_raw(&self) -> *mut sys::fid_mr {
        self.inner.registration.fid.raw()
    }
}

impl<T: Pod, M: Threading> RegionSlice<T, M> {
    #[inline]
    fn cut(
        region: &Handle<RegionInner, M>,
        offset: usize,
        len: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let range = within(range, len)?;
        let offset = offset + range.start * size_of::<T>();
        Ok(Self {
            region: region.clone(),
            offset,
            len: range.end - range.start,
            element: PhantomData,
        })
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of these elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Self::cut(&self.region, self.offset, self.len, range)
    }

    /// The same bytes as elements of another type.
    pub fn cast<U: Pod>(&self) -> Result<RegionSlice<U, M>> {
        let len = recount::<U>(self.as_ptr().addr(), self.len * size_of::<T>())?;
        Ok(RegionSlice {
            region: self.region.clone(),
            offset: self.offset,
            len,
            element: PhantomData,
        })
    }

    /// The first element, valid while this slice lives.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.region
            .backing
            .extent
            .start
            .wrapping_add(self.offset)
            .cast()
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        &self.region.registration
    }

    /// Keeps the registration and the elements as they are.
    pub(crate) fn pin(&self) -> crate::ffi::fid::Kept {
        Arc::new((
            self.region.registration.clone(),
            self.region.backing.clone(),
        ))
    }
}

buffer!(owned: [M: Threading,] RegionSlice<T, M>);

// SAFETY: the slice keeps its region, whose memory does not move and is never lent as a Rust slice.
unsafe impl<T: Pod, M: Threading> SendBuffer<M> for RegionSlice<T, M> {
    const IS_STATIC: bool = true;

    #[inline(always)]
    fn segments(&self, out: &mut Segments<M>) {
        out.region(self);
    }
}

// SAFETY: as for `SendBuffer`.
unsafe impl<T: Pod, M: Threading> RecvBuffer<M> for RegionSlice<T, M> {
    const IS_STATIC: bool = true;

    #[inline(always)]
    fn segments_mut(&mut self, out: &mut Segments<M>) {
        out.region(self);
    }
}

impl<T: Pod, M: Threading> Clone for MemoryRegion<T, M> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            memory: self.memory.clone(),
        }
    }
}

impl<T: Pod, M: Threading> Clone for RegionSlice<T, M> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            region: self.region.clone(),
            ..*self
        }
    }
}

impl<T: Pod, M: Threading> fmt::Debug for MemoryRegion<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion")
            .field("memory", &self.memory)
            .field("access", &self.access())
            .finish()
    }
}

impl<T: Pod, M: Threading> fmt::Debug for RegionSlice<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionSlice")
            .field("byte_offset", &self.offset)
            .field("len", &self.len)
            .finish()
    }
}

impl<M: Threading> Segments<M> {
    /// Adds part of a region, which the buffer must keep alive.
    #[inline(always)]
    pub fn region<T: Pod>(&mut self, slice: &RegionSlice<T, M>) {
        self.registered(
            slice.as_ptr().cast(),
            slice.len() * size_of::<T>(),
            slice.registration(),
        );
    }
}

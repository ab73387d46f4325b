//! Memory that peers may write at any moment.
#![allow(unsafe_code)]

use super::{
    device::{Accelerator, Extent},
    range::{byte_len, element_size, outside, recount, within},
};
use crate::{
    error::{Error, Result},
    ffi::fid::Kept,
    os::pages::{Mapping, copy_shared, page_size},
    sync::contain,
};
use bytemuck::Pod;
use parking_lot::Mutex;
use std::{
    any::type_name,
    fmt,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::RangeBounds,
    os::fd::{AsRawFd, OwnedFd},
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{self, Ordering, fence},
    },
};

/// Elements that the network may read and write, once they are registered as a
/// [`MemoryRegion`](super::MemoryRegion).
///
/// Since a peer can write at any moment, the elements are copied in and out, or used as atomics;
/// they are never lent as a slice. A copy that overlaps a transfer may see some old bytes and some
/// new. Clones share the elements.
///
/// ```
/// use libfabric::Memory;
/// use std::sync::atomic::Ordering;
///
/// let memory = Memory::<u64>::zeroed(1024)?;
/// memory.write(8, &[1, 2, 3])?;
/// memory.as_atomic()?[9].fetch_add(40, Ordering::Relaxed);
/// assert_eq!(memory.to_vec(8..11)?, [1, 42, 3]);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone)]
pub struct Memory<T: Pod = u8> {
    pub(super) backing: Arc<Backing>,
    element: PhantomData<T>,
}

pub(super) struct Backing {
    pub(super) extent: Extent,
    /// Keeps the addresses valid; a quarantine may hold it for longer than `self` lives.
    pub(super) owner: Kept,
    /// Of the atomics that have been lent, or 0: Rust does not allow atomics of two sizes to race.
    atomic_size: atomic::AtomicUsize,
}

// SAFETY: the bytes are reached only by racy copies and as atomics, and `owner` is `Send + Sync`.
unsafe impl Send for Backing {}
// SAFETY: as for `Send`.
unsafe impl Sync for Backing {}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Some(mapping) = self
            .owner
            .downcast_ref::<Mapping>()
            .filter(|_| Arc::strong_count(&self.owner) > 1)
        {
            mapping.vacate();
        }
    }
}

/// A user's value, which is dropped wherever the memory is released.
struct Foreign<O>(Mutex<Option<O>>);

impl<O> Drop for Foreign<O> {
    fn drop(&mut self) {
        contain(|| *self.0.get_mut() = None);
    }
}

/// A `Vec` taken apart, so that nothing claims its elements as unique.
struct Allocation<T: Pod>(*mut T, usize);

// SAFETY: plain data may be freed by any thread.
unsafe impl<T: Pod> Send for Allocation<T> {}

impl<T: Pod> Drop for Allocation<T> {
    fn drop(&mut self) {
        // SAFETY: these are the pointer and capacity of a `Vec<T>` that was not dropped.
        drop(unsafe { Vec::from_raw_parts(self.0, 0, self.1) });
    }
}

impl<T: Pod> Memory<T> {
    /// `len` zeroed elements, on pages of their own.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::mapped(len, Mapping::new)
    }

    /// Like [`zeroed`](Self::zeroed), on 2 MiB pages: reserved ones if there are enough, otherwise
    /// transparent ones.
    pub fn zeroed_huge(len: usize) -> Result<Self> {
        Self::mapped(len, Mapping::huge)
    }

    fn mapped(len: usize, map: fn(usize) -> Result<Mapping>) -> Result<Self> {
        if align_of::<T>() > page_size() {
            return Err(Error::invalid(format!(
                "{} needs more alignment than a page has",
                type_name::<T>()
            )));
        }
        let bytes = byte_len::<T>(len)?;
        let mapping = map(bytes)?;
        Ok(Self::new(
            Extent::host(mapping.start(), bytes),
            Arc::new(mapping),
        ))
    }

    /// Takes over the elements, without copying them.
    ///
    /// Once peers have had access, they stay allocated until the endpoints that could reach them
    /// have closed.
    pub fn from_vec(vec: Vec<T>) -> Self {
        let mut vec = ManuallyDrop::new(vec);
        let start = vec.as_mut_ptr();
        let bytes = vec.len() * element_size::<T>();
        Self::foreign(
            Extent::host(start.cast(), bytes),
            Allocation(start, vec.capacity()),
        )
    }

    /// Host memory from elsewhere, such as a mapped file. `owner` is dropped, on any thread, once
    /// nothing can reach it.
    ///
    /// # Safety
    /// `ptr` points to `len` aligned, initialised, writable elements, which stay so until `owner`
    /// is dropped. No reference to them is used meanwhile.
    pub unsafe fn from_raw_parts(ptr: NonNull<T>, len: usize, owner: impl Send + 'static) -> Self {
        Self::foreign(
            Extent::host(ptr.as_ptr().cast(), len * element_size::<T>()),
            owner,
        )
    }

    /// An accelerator's memory. The host never touches it: copies and atomics give an error.
    ///
    /// # Safety
    /// `ptr` points to `len` aligned elements of the accelerator `on`, which stay allocated until
    /// `owner` is dropped.
    #[doc(alias = "FI_HMEM")]
    pub unsafe fn from_accelerator(
        ptr: NonNull<T>,
        len: usize,
        on: Accelerator,
        owner: impl Send + 'static,
    ) -> Self {
        let extent = Extent::host(ptr.as_ptr().cast(), len * element_size::<T>());
        Self::foreign(
            Extent {
                device: Some(on),
                ..extent
            },
            owner,
        )
    }

    /// Like [`from_accelerator`](Self::from_accelerator), registered through a dma-buf.
    /// Registration needs libfabric 1.20.
    ///
    /// # Safety
    /// As `from_accelerator`; also, `dmabuf` holds those same elements from byte `offset` on.
    #[doc(alias = "FI_MR_DMABUF")]
    pub unsafe fn from_dmabuf(
        ptr: NonNull<T>,
        len: usize,
        on: Accelerator,
        dmabuf: OwnedFd,
        offset: u64,
        owner: impl Send + 'static,
    ) -> Self {
        let extent = Extent::host(ptr.as_ptr().cast(), len * element_size::<T>());
        let extent = Extent {
            device: Some(on),
            dmabuf: Some((dmabuf.as_raw_fd(), offset)),
            ..extent
        };
        Self::foreign(extent, (dmabuf, owner))
    }

    fn foreign(extent: Extent, owner: impl Send + 'static) -> Self {
        Self::new(extent, Arc::new(Foreign(Mutex::new(Some(owner)))))
    }

    fn new(extent: Extent, owner: Kept) -> Self {
        Self {
            backing: Arc::new(Backing {
                extent,
                owner,
                atomic_size: 0.into(),
            }),
            element: PhantomData,
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.backing.extent.len / element_size::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The accelerator that holds the elements, unless the host does.
    pub fn accelerator(&self) -> Option<Accelerator> {
        self.backing.extent.device
    }

    /// The first element, valid while any handle to this memory lives.
    pub fn as_ptr(&self) -> *mut T {
        self.backing.extent.start.cast()
    }

    /// The same bytes as elements of another type.
    pub fn cast<U: Pod>(&self) -> Result<Memory<U>> {
        recount::<U>(self.as_ptr().addr(), self.backing.extent.len)?;
        Ok(Memory {
            backing: self.backing.clone(),
            element: PhantomData,
        })
    }

    /// Copies elements out, from `offset` on, until `into` is full.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        let from = self.host_range(offset, into.len())?;
        // SAFETY: both ranges are valid host memory, and any bytes are a valid `T`.
        unsafe { copy_shared(from.cast(), into.as_mut_ptr().cast(), size_of_val(into)) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `from` in, at `offset`.
    pub fn write(&self, offset: usize, from: &[T]) -> Result<()> {
        let to = self.host_range(offset, from.len())?;
        fence(Ordering::Release);
        // SAFETY: both ranges are valid host memory, and this memory is lent to nobody as a slice.
        unsafe { copy_shared(from.as_ptr().cast(), to.cast(), size_of_val(from)) };
        Ok(())
    }

    /// A copy of some elements.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<T>> {
        let range = within(range, self.len())?;
        let from = self.host_range(range.start, range.len())?;
        let mut copy = Vec::<T>::with_capacity(range.len());
        // SAFETY: the source is valid host memory, and the copy initialises all that `set_len`
        // claims.
        unsafe {
            copy_shared(
                from.cast(),
                copy.as_mut_ptr().cast(),
                range.len() * size_of::<T>(),
            );
            copy.set_len(range.len());
        }
        fence(Ordering::Acquire);
        Ok(copy)
    }

    /// The elements as atomics. libfabric does not promise that its own atomics exclude these.
    ///
    /// One memory is used as atomics of one size only, whatever it is [cast](Self::cast) to.
    pub fn as_atomic(&self) -> Result<&[T::Atomic]>
    where
        T: HasAtomic,
    {
        let start = self.host_range(0, self.len())?;
        let size = size_of::<T>();
        let lent = &self.backing.atomic_size;
        if lent.load(Ordering::Relaxed) != size {
            if let Err(other) = lent.compare_exchange(0, size, Ordering::Relaxed, Ordering::Relaxed)
            {
                if other != size {
                    return Err(Error::invalid(format!(
                        "this memory is used as atomics of {other} bytes, so not of {size}"
                    )));
                }
            }
        }
        // SAFETY: an atomic has its integer's size and alignment on 64-bit targets, and allows
        // shared writes.
        Ok(unsafe { slice::from_raw_parts(start.cast(), self.len()) })
    }

    /// The elements as a plain slice.
    ///
    /// # Safety
    /// Nothing writes them while the slice is in use: no peer, no operation and no other handle.
    pub unsafe fn as_slice(&self) -> Result<&[T]> {
        let start = self.host_range(0, self.len())?;
        // SAFETY: valid host memory, which the caller keeps unchanged.
        Ok(unsafe { slice::from_raw_parts(start, self.len()) })
    }

    /// The elements as a plain mutable slice.
    ///
    /// # Safety
    /// Nothing else reads or writes them while the slice is in use: no peer, no operation and no
    /// other handle.
    pub unsafe fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let start = self.host_range(0, self.len())?;
        // SAFETY: valid host memory, which the caller has to itself.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.len()) })
    }

    fn host_range(&self, offset: usize, len: usize) -> Result<*mut T> {
        if let Some(device) = self.accelerator() {
            return Err(Error::unsupported(format!(
                "the host cannot touch memory on {device:?}"
            )));
        }
        if offset > self.len() || len > self.len() - offset {
            return Err(outside(
                offset as u128,
                offset as u128 + len as u128,
                self.len(),
            ));
        }
        Ok(self.as_ptr().wrapping_add(offset))
    }
}

impl<T: Pod> From<Vec<T>> for Memory<T> {
    fn from(vec: Vec<T>) -> Self {
        Self::from_vec(vec)
    }
}

impl<T: Pod> fmt::Debug for Memory<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("len", &self.len())
            .field("accelerator", &self.accelerator())
            .finish()
    }
}

mod sealed {
    pub trait Sealed {}
}

/// An integer that the standard library has an atomic for.
pub trait HasAtomic: Pod + sealed::Sealed {
    /// That atomic.
    type Atomic;
}

macro_rules! has_atomic {
    ($($integer:ty => $atomic:ident),*) => {$(
        impl sealed::Sealed for $integer {}
        impl HasAtomic for $integer {
            type Atomic = atomic::$atomic;
        }
    )*};
}
has_atomic!(u8 => AtomicU8, u16 => AtomicU16, u32 => AtomicU32, u64 => AtomicU64, usize => AtomicUsize);
has_atomic!(i8 => AtomicI8, i16 => AtomicI16, i32 => AtomicI32, i64 => AtomicI64, isize => AtomicIsize);

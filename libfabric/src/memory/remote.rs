//! The ticket to a peer's region.

use super::{
    Access,
    device::Extent,
    range::{byte_len, element_size, recount, within},
};
use crate::{
    address::envelope::Envelope,
    error::{Error, Result},
};
use bytemuck::Pod;
use std::{
    any::{TypeId, type_name},
    fmt,
    hash::{Hash, Hasher},
    marker::PhantomData,
    ops::RangeBounds,
};

/// Version 1, little-endian: access (`u8`: 1 read, 2 write), skew (`u8`), element kind (`u8`),
/// element size (`u32`), address, key, and length in bytes (`u64` each).
const STORED: Envelope = Envelope {
    what: "a region's ticket",
    magic: *b"FR",
    version: 1,
    longest_body: 31,
};
const ACCESS_SHIFT: u32 = Access::REMOTE_READ.bits().trailing_zeros();
const KINDS: [&str; 4] = ["values", "unsigned integers", "signed integers", "floats"];

/// The right to reach some elements of a peer's [`MemoryRegion`](super::MemoryRegion).
///
/// Bounds, element type and access are checked here, before anything is sent. Use a ticket only
/// with the peer that issued it, and only while its region lives: not every provider reports a
/// stale one.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let region = MemoryRegion::new(&b, &Memory::<u64>::zeroed(8)?, Access::REMOTE_WRITE)?;
/// let ticket = region.remote().to_bytes();
///
/// let remote = RemoteRegion::<u64>::from_bytes(&ticket)?;
/// a.write(to_b, &[7], &remote.slice(3..)?).wait()?;
/// assert!(remote.slice(..9).is_err() && RemoteRegion::<f32>::from_bytes(&ticket).is_err());
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fi_rma_iov")]
pub struct RemoteRegion<T: Pod = u8> {
    pub(crate) window: Window,
    element: PhantomData<fn() -> T>,
}

/// A ticket, in bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub(crate) address: u64,
    pub(crate) key: u64,
    pub(crate) len: usize,
    pub(crate) access: Access,
    /// Added to `address`, which may be an offset, it gives the low bits of the real address.
    skew: u8,
}

impl Window {
    pub(crate) fn alignment_bits(&self) -> usize {
        usize::from((self.address as u8).wrapping_add(self.skew))
    }
}

/// An index into `KINDS`.
fn kind_of<T: 'static>() -> u8 {
    macro_rules! is_any_of {
        ($($type:ty),*) => { [$(TypeId::of::<$type>()),*].contains(&TypeId::of::<T>()) };
    }
    match () {
        () if is_any_of!(u8, u16, u32, u64, u128, usize) => 1,
        () if is_any_of!(i8, i16, i32, i64, i128, isize) => 2,
        () if is_any_of!(f32, f64) => 3,
        () => 0,
    }
}

impl<T: Pod> RemoteRegion<T> {
    pub(super) fn issue(address: u64, key: u64, extent: Extent, access: Access) -> Self {
        let skew = (extent.start.addr() as u8).wrapping_sub(address as u8);
        Self {
            window: Window {
                address,
                key,
                len: extent.len,
                access,
                skew,
            },
            element: PhantomData,
        }
    }

    /// `len` elements of a C program's region. `address` is what that program would pass to
    /// `fi_write`: a virtual address under `FI_MR_VIRT_ADDR`, otherwise an offset.
    pub fn from_raw_parts(address: u64, key: u64, len: usize, access: Access) -> Result<Self> {
        access.check()?;
        Self::checked(Window {
            address,
            key,
            len: byte_len::<T>(len)?,
            access,
            skew: 0,
        })
    }

    fn checked(window: Window) -> Result<Self> {
        if window.address.checked_add(window.len as u64).is_none() {
            return Err(Error::invalid(format!(
                "{} bytes at {:#x} pass the last address",
                window.len, window.address
            )));
        }
        // The ticket holds 8 bits of the alignment.
        recount::<T>(
            if align_of::<T>() > 256 {
                0
            } else {
                window.alignment_bits()
            },
            window.len,
        )?;
        Ok(Self {
            window,
            element: PhantomData,
        })
    }

    /// A versioned form with a checksum, which every later release reads. It has 38 bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Window {
            address,
            key,
            len,
            access,
            skew,
        } = self.window;
        let head = [(access.bits() >> ACCESS_SHIFT) as u8, skew, kind_of::<T>()];
        let size = (size_of::<T>() as u32).to_le_bytes();
        STORED.seal(&[
            &head,
            &size,
            &address.to_le_bytes(),
            &key.to_le_bytes(),
            &(len as u64).to_le_bytes(),
        ])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote for the same element type.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body = STORED.open(bytes)?;
        let malformed = || Error::invalid("the ticket is malformed");
        let (&[access, skew, kind], body) = body.split_first_chunk().ok_or_else(malformed)?;
        let (&size, body) = body.split_first_chunk().ok_or_else(malformed)?;
        let Ok(&[address, key, len]) = bytemuck::try_cast_slice::<u8, [u8; 8]>(body) else {
            return Err(malformed());
        };
        let access = Access::from_bits(u64::from(access) << ACCESS_SHIFT).ok_or_else(malformed)?;
        let size = u32::from_le_bytes(size);
        let kind_name = KINDS.get(usize::from(kind)).ok_or_else(malformed)?;
        if (kind, size as usize) != (kind_of::<T>(), element_size::<T>()) {
            let wanted = type_name::<T>();
            return Err(Error::invalid(format!(
                "the ticket is for {kind_name} of {size} bytes, not for {wanted}"
            )));
        }
        let [address, key, len] = [address, key, len].map(u64::from_le_bytes);
        Self::checked(Window {
            address,
            key,
            len: len as usize,
            access,
            skew,
        })
    }

    /// Some of the elements.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len())?;
        let address = self.window.address + (range.start * size_of::<T>()) as u64;
        let len = (range.end - range.start) * size_of::<T>();
        Ok(Self {
            window: Window {
                address,
                len,
                ..self.window
            },
            element: PhantomData,
        })
    }

    /// The same bytes as elements of another type.
    pub fn cast<U: Pod>(&self) -> Result<RemoteRegion<U>> {
        RemoteRegion::checked(self.window)
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.window.len / element_size::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.window.len == 0
    }

    /// What a C program would pass to `fi_write` as the address of the first element.
    pub fn address(&self) -> u64 {
        self.window.address
    }

    /// The region's key.
    pub fn key(&self) -> u64 {
        self.window.key
    }

    /// What the ticket allows.
    pub fn access(&self) -> Access {
        self.window.access
    }
}

impl<T: Pod> Clone for RemoteRegion<T> {
    fn clone(&self) -> Self {
        Self {
            window: self.window,
            element: PhantomData,
        }
    }
}

impl<T: Pod> PartialEq for RemoteRegion<T> {
    fn eq(&self, other: &Self) -> bool {
        self.window == other.window
    }
}

impl<T: Pod> Eq for RemoteRegion<T> {}

impl<T: Pod> Hash for RemoteRegion<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.window.hash(state);
    }
}

// The key is left out: it is what grants access.
impl<T: Pod> fmt::Debug for RemoteRegion<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("RemoteRegion");
        fields
            .field("address", &self.address())
            .field("len", &self.len())
            .field("access", &self.access());
        fields.finish_non_exhaustive()
    }
}

#[cfg(feature = "serde")]
impl<T: Pod> serde::Serialize for RemoteRegion<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de, T: Pod> serde::Deserialize<'de> for RemoteRegion<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

//! Memory that is registered on every rail.

use super::{Rails, stored::Stored};
use libfabric::{
    Access, Memory, MemoryRegion, RegionSlice, RemoteRegion, Result, Shared, Threading,
    bytemuck::Pod,
};
use std::{fmt, ops::RangeBounds};

/// A [`Memory`] that is registered on every rail of a group; see [`Rails`] and [`MemoryRegion`].
pub struct RailRegion<T: Pod = u8, M: Threading = Shared>(Vec<MemoryRegion<T, M>>);

/// Part of a [`RailRegion`], to write from or read into. It keeps the memory registered, and any
/// number of operations may use it at once.
pub struct RailSlice<T: Pod = u8, M: Threading = Shared>(pub(super) Vec<RegionSlice<T, M>>);

/// The right to reach some elements of a peer's [`RailRegion`]: a [`RemoteRegion`] for each rail.
pub struct RemoteRailRegion<T: Pod = u8>(pub(super) Vec<RemoteRegion<T>>);

impl<T: Pod, M: Threading> RailRegion<T, M> {
    /// Registers `memory` on each of `rails`.
    pub fn new(rails: &Rails<M>, memory: &Memory<T>, access: Access) -> Result<Self> {
        rails
            .on_each(|_, rail| MemoryRegion::new(rail.data(), memory, access))
            .map(Self)
    }

    /// The ticket with which a peer reaches this region.
    pub fn remote(&self) -> RemoteRailRegion<T> {
        RemoteRailRegion(self.0.iter().map(MemoryRegion::remote).collect())
    }

    /// Some of the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RailSlice<T, M>> {
        self.0
            .iter()
            .map(|region| region.slice(bounds(&range)))
            .collect::<Result<_>>()
            .map(RailSlice)
    }

    /// The memory that is registered.
    pub fn memory(&self) -> &Memory<T> {
        self.0[0].memory()
    }

    /// The registration on each rail.
    pub fn regions(&self) -> &[MemoryRegion<T, M>] {
        &self.0
    }
}

impl<T: Pod, M: Threading> RailSlice<T, M> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0[0].len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

const STORED: Stored = Stored {
    what: "a rail region's ticket",
    magic: *b"RR",
};

impl<T: Pod> RemoteRailRegion<T> {
    /// A versioned form with checksums, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        STORED.join(self.0.iter().map(RemoteRegion::to_bytes))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote for the same element type.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parts = STORED.split(bytes, RemoteRegion::<T>::from_bytes)?;
        let is_alike = |part: &RemoteRegion<T>| {
            (part.len(), part.access()) == (parts[0].len(), parts[0].access())
        };
        if parts.iter().all(is_alike) {
            Ok(Self(parts))
        } else {
            Err(STORED.damaged())
        }
    }

    /// Some of the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0
            .iter()
            .map(|remote| remote.slice(bounds(&range)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0[0].len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The ticket on each rail.
    pub fn regions(&self) -> &[RemoteRegion<T>] {
        &self.0
    }
}

fn bounds(range: &impl RangeBounds<usize>) -> impl RangeBounds<usize> {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

// Deriving these would demand them of `T` and `M`.
macro_rules! clone_and_debug {
    ($($name:ident<T $(, $mode:ident)?>),*) => {$(
        impl<T: Pod $(, $mode: Threading)?> Clone for $name<T $(, $mode)?> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }

        impl<T: Pod $(, $mode: Threading)?> fmt::Debug for $name<T $(, $mode)?> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("rails", &self.0.len()).field("first", &self.0[0]).finish()
            }
        }
    )*};
}
clone_and_debug!(RailRegion<T, M>, RailSlice<T, M>, RemoteRailRegion<T>);

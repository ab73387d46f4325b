//! Fields of the provider's structures, by offset.
#![allow(unsafe_code)]

use bytemuck::Pod;
use std::sync::atomic::{AtomicI32, AtomicUsize};

/// The start of one of the provider's structures, or of a field in one. Another process may be
/// writing it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place(*mut u8);

// SAFETY: the provider's structures belong to no thread, and each access is volatile.
unsafe impl Send for Place {}
// SAFETY: as for `Send`.
unsafe impl Sync for Place {}

impl Place {
    /// # Safety
    /// While the value and those derived from it are used, the structure stays alive, and each
    /// offset that they are given is that of a field in the layout that the structure was checked
    /// against.
    pub(super) unsafe fn new(start: *mut u8) -> Self {
        Self(start)
    }

    pub(super) fn as_ptr(self) -> *mut u8 {
        self.0
    }

    pub(super) fn address(self) -> usize {
        self.0.expose_provenance()
    }

    pub(super) fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// The structure that has this field at `offset`.
    pub(super) fn container(self, offset: usize) -> Self {
        Self(self.0.wrapping_sub(offset))
    }

    pub(super) fn get<T: Pod>(self, offset: usize) -> T {
        // SAFETY: `new`'s contract; C aligns its fields.
        unsafe { self.at(offset).0.cast::<T>().read_volatile() }
    }

    pub(super) fn set<T: Pod>(self, offset: usize, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.at(offset).0.cast::<T>().write_volatile(value) }
    }

    pub(super) fn atomic_word(&self, offset: usize) -> &AtomicUsize {
        // SAFETY: as in `get`.
        unsafe { AtomicUsize::from_ptr(self.at(offset).0.cast()) }
    }

    pub(super) fn atomic_int(&self, offset: usize) -> &AtomicI32 {
        // SAFETY: as in `get`.
        unsafe { AtomicI32::from_ptr(self.at(offset).0.cast()) }
    }

    /// What the pointer at `offset` points to.
    pub(super) fn follow(self, offset: usize) -> Option<Self> {
        let address: usize = self.get(offset);
        (address != 0).then_some(Self(std::ptr::with_exposed_provenance_mut(address)))
    }

    /// The links of the `dlist` that this is the head of.
    pub(super) fn ring(self) -> impl Iterator<Item = Self> {
        std::iter::successors(self.follow(0), |link| link.follow(0))
            .take_while(move |&link| link != self)
    }
}

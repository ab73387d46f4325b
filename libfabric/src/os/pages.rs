//! Memory mapped from the system.
#![allow(unsafe_code)]

use crate::error::{Error, Result};
pub(crate) use nix::sys::mman::MmapAdvise;
use nix::{
    sys::mman::{MapFlags, ProtFlags, madvise, mmap_anonymous, munmap},
    unistd::{SysconfVar, sysconf},
};
use std::{
    ffi::c_void,
    num::NonZeroUsize,
    ptr::{self, NonNull},
};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Zeroed private pages, unmapped on drop.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: owns its pages and lends no reference into them.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

pub(crate) fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .expect("Linux has a page size") as usize
}

impl Mapping {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::map(len, page_size(), MapFlags::empty())
    }

    /// From the reserved pool of huge pages if it has enough, otherwise marked for transparent
    /// ones.
    pub(crate) fn huge(len: usize) -> Result<Self> {
        Self::map(
            len,
            HUGE_PAGE,
            MapFlags::MAP_HUGETLB | MapFlags::MAP_HUGE_2MB,
        )
        .or_else(|_| {
            let mut mapping = Self::map(
                len.max(1).saturating_add(HUGE_PAGE),
                HUGE_PAGE,
                MapFlags::empty(),
            )?;
            // The last aligned place, so that it can adjoin the mapping made before it.
            let before = HUGE_PAGE - mapping.start.addr() % HUGE_PAGE;
            let start = mapping.start.wrapping_add(before);
            let len = mapping.len - HUGE_PAGE;
            mapping.len = before;
            drop((
                mapping,
                (before < HUGE_PAGE).then(|| Self {
                    start: start.wrapping_add(len),
                    len: HUGE_PAGE - before,
                }),
            ));
            let mapping = Self { start, len };
            mapping.advise(MmapAdvise::MADV_HUGEPAGE);
            Ok(mapping)
        })
    }

    /// Addresses that cost nothing until they are written.
    pub(crate) fn unreserved(len: usize) -> Result<Self> {
        Self::map(len, page_size(), MapFlags::MAP_NORESERVE)
    }

    fn map(len: usize, unit: usize, flags: MapFlags) -> Result<Self> {
        let len = len
            .max(1)
            .checked_next_multiple_of(unit)
            .and_then(NonZeroUsize::new)
            .ok_or_else(|| Error::from_code("mmap", libc::ENOMEM))?;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        match unsafe { mmap_anonymous(None, len, READ_WRITE, MapFlags::MAP_PRIVATE | flags) } {
            Ok(start) => Ok(Self {
                start: start.as_ptr().cast(),
                len: len.get(),
            }),
            Err(code) => Err(Error::from_code("mmap", code as i32)
                .context(format_args!("cannot map {len} bytes"))),
        }
    }

    fn address(&self) -> NonNull<c_void> {
        NonNull::new(self.start.cast()).expect("nothing is mapped at 0")
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Gives the pages back and keeps the addresses, which then read as zeros.
    pub(crate) fn discard(&self) {
        self.advise(MmapAdvise::MADV_DONTNEED);
    }

    /// Like `discard`, for good. A large range also gives back its page tables, its reserved huge
    /// pages, and its share of committed memory, with too much of which `fork` fails.
    pub(crate) fn vacate(&self) {
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE | MapFlags::MAP_FIXED;
        let replace = |len| {
            // SAFETY: the range is this mapping, which the kernel replaces in one step by another
            // that is as accessible.
            unsafe { mmap_anonymous(Some(self.address().addr()), len, READ_WRITE, flags) }.ok()
        };
        // A small one stays as it is, and so in one piece with its neighbours.
        if self.len < HUGE_PAGE || NonZeroUsize::new(self.len).and_then(replace).is_none() {
            self.discard();
        }
    }

    pub(crate) fn advise(&self, advice: MmapAdvise) -> bool {
        // SAFETY: the range is this mapping, which stays mapped.
        unsafe { madvise(self.address(), self.len, advice).is_ok() }
    }

    /// Unmaps the pages that lie wholly past `len`, which is not 0.
    pub(crate) fn truncate(&mut self, len: usize) {
        let kept = len.next_multiple_of(page_size());
        if kept < self.len {
            drop(Self {
                start: self.start.wrapping_add(kept),
                len: self.len - kept,
            });
            self.len = kept;
        }
    }

    /// Takes over `next` if it begins where this one ends.
    pub(crate) fn absorb(&mut self, next: Self) -> Option<Self> {
        if self.start.addr() + self.len != next.start.addr() {
            return Some(next);
        }
        self.len += next.len;
        std::mem::forget(next);
        None
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever was given its address has kept this value alive.
        let _ = unsafe { munmap(self.address(), self.len) };
    }
}

/// Copies bytes that a device, a provider or another thread may be reading or writing meanwhile.
///
/// # Safety
/// Both ranges are valid host memory.
#[inline]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    type Move =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    static MOVE: Move = libc::memmove;
    if len > 0 {
        // SAFETY: the caller's contract. The volatile load hides which function this is, so the
        // compiler sees foreign code that acts like relaxed atomic copies of single bytes, and
        // cannot assume that there is no race.
        unsafe { ptr::read_volatile(&MOVE)(to.cast(), from.cast(), len) };
    }
}

/// Moves whole pages without copying them, and leaves zeroed ones in their place.
/// False, and nothing done, if the kernel cannot: before Linux 5.7, or for some kinds of mapping.
///
/// # Safety
/// Both ranges are mapped and aligned to pages, and no reference leads into either.
pub(crate) unsafe fn move_pages(from: *mut u8, to: *mut u8, len: usize) -> bool {
    let remap = |from: *mut u8, flag, to: *mut u8| {
        // SAFETY: the caller's contract, and the range between the two steps is ours.
        let moved = unsafe { libc::mremap(from.cast(), len, len, libc::MREMAP_MAYMOVE | flag, to) };
        (moved != libc::MAP_FAILED).then_some(moved.cast::<u8>())
    };
    // In one step, a refusal could come after the target has been unmapped.
    let Some(start) = remap(from, libc::MREMAP_DONTUNMAP, ptr::null_mut()) else {
        return false;
    };
    if remap(start, libc::MREMAP_FIXED, to).is_none() {
        let between = Mapping { start, len };
        // SAFETY: both are mapped.
        unsafe { copy_shared(between.start, to, len) };
    }
    true
}

//! Memory mapped from the system.
#![allow(unsafe_code)]

use crate::error::{Error, Result};
use std::ptr;

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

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
    // SAFETY: no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Mapping {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::map(len, page_size(), 0)
    }

    /// From the reserved pool of huge pages if it has enough, otherwise marked for transparent ones.
    pub(crate) fn huge(len: usize) -> Result<Self> {
        Self::map(len, HUGE_PAGE, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB).or_else(|_| {
            let mut mapping = Self::map(len.max(1).saturating_add(HUGE_PAGE), HUGE_PAGE, 0)?;
            // The last aligned place, so that it can adjoin the mapping made before it.
            let before = HUGE_PAGE - mapping.start.addr() % HUGE_PAGE;
            let (start, len) = (mapping.start.wrapping_add(before), mapping.len - HUGE_PAGE);
            mapping.len = before;
            drop((
                mapping,
                (before < HUGE_PAGE).then(|| Self { start: start.wrapping_add(len), len: HUGE_PAGE - before }),
            ));
            let mapping = Self { start, len };
            mapping.advise(libc::MADV_HUGEPAGE);
            Ok(mapping)
        })
    }

    /// Addresses that cost nothing until they are written.
    pub(crate) fn unreserved(len: usize) -> Result<Self> {
        Self::map(len, page_size(), libc::MAP_NORESERVE)
    }

    fn map(len: usize, unit: usize, flags: i32) -> Result<Self> {
        let len = len.max(1).checked_next_multiple_of(unit).ok_or_else(|| Error::from_code("mmap", libc::ENOMEM))?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os_error("mmap").context(format_args!("cannot map {len} bytes")));
        }
        Ok(Self { start: start.cast(), len })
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
        self.advise(libc::MADV_DONTNEED);
    }

    /// Like `discard`, for good. A large range also gives back its page tables, its reserved huge pages, and its share
    /// of committed memory, with too much of which `fork` fails.
    pub(crate) fn vacate(&self) {
        const FLAGS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the range is this mapping, which the kernel replaces in one step by another that is as accessible.
        let replace = || unsafe { libc::mmap(self.start.cast(), self.len, READ_WRITE, FLAGS, -1, 0) };
        // A small one stays as it is, and so in one piece with its neighbours.
        if self.len < HUGE_PAGE || replace() == libc::MAP_FAILED {
            self.discard();
        }
    }

    pub(crate) fn advise(&self, advice: i32) -> bool {
        // SAFETY: the range is this mapping, which stays mapped.
        unsafe { libc::madvise(self.start.cast(), self.len, advice) == 0 }
    }

    /// Unmaps the pages that lie wholly past `len`, which is not 0.
    pub(crate) fn truncate(&mut self, len: usize) {
        let kept = len.next_multiple_of(page_size());
        if kept < self.len {
            drop(Self { start: self.start.wrapping_add(kept), len: self.len - kept });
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
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// Copies bytes that a device, a provider or another thread may be reading or writing meanwhile.
///
/// # Safety
/// Both ranges are valid host memory.
#[inline]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    type Move = unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    static MOVE: Move = libc::memmove;
    if len > 0 {
        // SAFETY: the caller's contract. The volatile load hides which function this is, so the compiler sees foreign
        // code that acts like relaxed atomic copies of single bytes, and cannot assume that there is no race.
        unsafe { ptr::read_volatile(&MOVE)(to.cast(), from.cast(), len) };
    }
}

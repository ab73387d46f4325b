//! Checks on ranges and element types.

use crate::error::{Error, Result};
use std::{
    any::type_name,
    ops::{Bound, Range, RangeBounds},
};

#[inline]
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start <= end && end <= len as u128 {
        Ok(start as usize..end as usize)
    } else {
        Err(outside(start, end, len))
    }
}

#[cold]
pub(super) fn outside(start: u128, end: u128, len: usize) -> Error {
    Error::invalid(format!(
        "the range {start}..{end} is not within the {len} elements that there are"
    ))
}

/// The size of `T`, which must have one.
pub(super) const fn element_size<T>() -> usize {
    const {
        assert!(
            size_of::<T>() > 0,
            "elements of shared memory must have a size"
        )
    };
    size_of::<T>()
}

pub(super) fn byte_len<T>(len: usize) -> Result<usize> {
    let bytes = len
        .checked_mul(element_size::<T>())
        .filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        Error::invalid(format!(
            "{len} elements of {} do not fit in memory",
            type_name::<T>()
        ))
    })
}

/// How many `U` there are in `bytes` bytes at `address`.
pub(super) fn recount<U>(address: usize, bytes: usize) -> Result<usize> {
    if address % align_of::<U>() == 0 && bytes % element_size::<U>() == 0 {
        return Ok(bytes / element_size::<U>());
    }
    Err(Error::invalid(format!(
        "these {bytes} bytes are not whole, aligned elements of {}",
        type_name::<U>()
    )))
}

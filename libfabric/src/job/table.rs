//! Every rank's bytes as one string: for each, a little-endian 32-bit length and then the bytes.

use super::{Job, MAX_GATHER_TOTAL};
use crate::{Error, ErrorKind, Result};

const PREFIX: usize = size_of::<u32>();

/// The longest table of `size` ranks.
pub(super) fn max_len(size: usize) -> usize {
    size.saturating_mul(Job::MAX_GATHER_LEN)
        .min(MAX_GATHER_TOTAL)
        + size * PREFIX
}

pub(super) fn pack(entries: &[Vec<u8>]) -> Vec<u8> {
    let mut table = Vec::with_capacity(entries.iter().map(|entry| PREFIX + entry.len()).sum());
    for entry in entries {
        table.extend_from_slice(&(entry.len() as u32).to_le_bytes());
        table.extend_from_slice(entry);
    }
    table
}

pub(super) fn unpack(mut table: &[u8], size: usize) -> Result<Vec<Vec<u8>>> {
    let mut next = || {
        let (prefix, rest) = table.split_first_chunk::<PREFIX>()?;
        let len =
            Some(u32::from_le_bytes(*prefix) as usize).filter(|&len| len <= Job::MAX_GATHER_LEN)?;
        let entry;
        (entry, table) = rest.split_at_checked(len)?;
        Some(entry.to_vec())
    };
    let entries: Option<Vec<_>> = (0..size).map(|_| next()).collect();
    entries.filter(|_| table.is_empty()).ok_or_else(|| {
        Error::new(
            ErrorKind::Other,
            format!("rank 0 sent something that is not a table of {size} ranks"),
        )
    })
}

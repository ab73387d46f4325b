//! Numbers that tell objects apart.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A number that nothing else in this process has: never 0.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

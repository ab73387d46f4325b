//! The threading modes, and the locks that follow them.

mod contain;
mod extensions;
mod id;
pub(crate) mod lock;
#[cfg(loom)]
pub(crate) mod model;
mod threading;

pub(crate) use contain::{contain, debug, is_contained};
pub(crate) use extensions::Extensions;
pub(crate) use id::unique_id;
pub(crate) use threading::{Handle, Shareable, WeakHandle, clone_handle};
pub use threading::{Local, Shared, Threading};

/// Gives `value`, and tells the compiler that this is seldom reached.
#[cold]
#[inline(always)]
pub(crate) fn cold<T>(value: T) -> T {
    value
}

//! What is true of the whole process.

use super::error::Result;
use std::{panic::Location, sync::OnceLock};

static FIRST_CALL: OnceLock<&'static Location<'static>> = OnceLock::new();

/// The source line at which this process, or the one it was forked from, first used libfabric through this crate.
pub fn first_call() -> Option<&'static Location<'static>> {
    FIRST_CALL.get().copied()
}

/// Runs `call`, which may initialise libfabric: `fi_getinfo`, `fi_getparams`, `fi_fabric` and the like.
#[track_caller]
pub(crate) fn enter<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    let caller = Location::caller();
    FIRST_CALL.get_or_init(|| caller);
    call()
}

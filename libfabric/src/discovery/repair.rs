//! Keeps a provider's objects out of use between a query that undoes it and the one that repairs
//! it.
//!
//! Holding a domain's locks does not stop the operations of a `Local` one, so those are admitted
//! only where they do not need what is undone.

use super::Info;
use crate::{
    error::Result,
    os::process::{PerProcess, Process},
    provider::Quirks,
    sync::lock::Locks,
};
use parking_lot::Mutex;
use std::sync::{Arc, Weak};

/// Locked before any fabric or domain.
static USERS: PerProcess<Mutex<Users>> = PerProcess::new();

#[derive(Default)]
struct Users {
    /// Asking for it again repairs the provider.
    latest_match: Option<Info>,
    domains: Vec<Weak<Locks>>,
}

/// Runs `query`, which asks `provider`, or every one.
pub(super) fn around(
    provider: Option<&str>,
    query: impl FnOnce() -> Result<Vec<Info>>,
) -> Result<Vec<Info>> {
    if !Quirks::is_undone_by_asking(provider) {
        return query();
    }
    let mut users = USERS.get()?.lock();
    let _held = Locks::exclusive_all(users.domains.iter().filter_map(Weak::upgrade).collect());
    let found = query();
    match found
        .iter()
        .flatten()
        .find(|info| info.quirks().is_undone_by_a_miss)
    {
        Some(info) => users.latest_match = Some(info.clone()),
        None => users.latest_match.iter().try_for_each(ask_again)?,
    }
    found
}

/// Runs `open`, which opens the fabric or the domain of `info`. From then on, queries hold the
/// locks of `domain`.
pub(crate) fn opening<R>(
    info: &Info,
    domain: Option<&Arc<Locks>>,
    open: impl FnOnce() -> Result<R>,
) -> Result<R> {
    if !info.quirks().is_undone_by_a_miss {
        return open();
    }
    let _call = Process::current()?.control_call_or_pause()?;
    let mut users = USERS.get()?.lock();
    // The match was made before a `fork`.
    if users.latest_match.is_none() {
        ask_again(info)?;
        users.latest_match = Some(info.clone());
    }
    users.domains.retain(|locks| locks.strong_count() > 0);
    users.domains.extend(domain.map(Arc::downgrade));
    open()
}

fn ask_again(info: &Info) -> Result<()> {
    info.owned().matches(None, None, 0).map(drop)
}

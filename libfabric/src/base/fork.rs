//! Follows the EFA provider's decision about `fork`, which it takes once and does not tell.

use super::{
    environment::fork_support_is_requested,
    error::{Error, Result},
    process::first_call,
    verbs::{self, ForkSupport},
    version::{Version, version},
};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

/// What `fork` does to a process that has opened an EFA domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ForkStatus {
    /// The kernel copies registered pages for the child, so nothing more is needed.
    Unneeded,
    /// libibverbs keeps registered pages from the child. The parent goes on.
    Enabled,
    /// The provider aborts the parent.
    WillAbort,
}

/// Inherited by a child of `fork`, as the provider's own state is.
static SEEN: AtomicU8 = AtomicU8::new(0);
const INITIALISED: u8 = 1;
const DOMAIN_OPENED: u8 = 2;
const ENABLED: u8 = 4;

fn is_enabled_in_verbs() -> bool {
    verbs::fork_support() == Some(ForkSupport::Enabled)
}

/// Whether the provider will find, or has found, fork support on.
fn is_enabled(seen: u8) -> bool {
    let still_asks_verbs = seen & DOMAIN_OPENED == 0 && version() < Version::new(2, 0);
    match seen {
        _ if seen & ENABLED != 0 => true,
        _ if seen & INITIALISED == 0 => fork_support_is_requested() || is_enabled_in_verbs(),
        _ => still_asks_verbs && is_enabled_in_verbs(),
    }
}

fn reach(stage: u8) {
    let advance = |seen| (seen & stage == 0).then(|| seen | stage | if is_enabled(seen) { ENABLED } else { 0 });
    let _ = SEEN.fetch_update(SeqCst, SeqCst, advance);
}

/// Call it before libfabric initialises its providers.
pub(crate) fn note_initialisation() {
    reach(INITIALISED);
}

/// Call it before a provider that handles `fork` opens a domain.
pub(crate) fn note_domain() {
    reach(DOMAIN_OPENED);
}

/// What `fork` does once an EFA domain is open. Asking does not initialise libfabric.
///
/// The provider decides when libfabric is first used. If C code in this process did that before this crate, and has
/// changed the environment or called `ibv_fork_init` since, the answer can be wrong.
#[doc(alias = "ibv_is_fork_initialized")]
pub fn fork_status() -> ForkStatus {
    match verbs::fork_support() {
        Some(ForkSupport::Unneeded) => ForkStatus::Unneeded,
        _ if is_enabled(SEEN.load(SeqCst)) => ForkStatus::Enabled,
        _ => ForkStatus::WillAbort,
    }
}

/// Makes `fork` safe for a process that will use EFA, unless it is already. Call it before any discovery.
///
/// Unlike `FI_EFA_FORK_SAFE=1`, this cannot keep the provider from using huge pages, which exclude fork support: on a
/// machine that has any, set `FI_EFA_USE_HUGE_PAGE=0` too.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it comes too late, or the environment rules fork support out.
#[doc(alias = "ibv_fork_init")]
pub fn enable_fork_support() -> Result<()> {
    const INSTEAD: &str = "enable it earlier, or start the program with FI_EFA_FORK_SAFE=1";
    if fork_status() != ForkStatus::WillAbort {
        return Ok(());
    }
    let too_late = || {
        let place = first_call().map(|place| format!(" at {place}")).unwrap_or_default();
        Error::invalid(format!("it is too late for fork support, since libfabric was first used{place}; {INSTEAD}"))
    };
    if SEEN.load(SeqCst) != 0 {
        return Err(too_late());
    }
    if std::env::var_os("RDMAV_HUGEPAGES_SAFE").is_some() {
        return Err(Error::invalid("EFA refuses fork support while RDMAV_HUGEPAGES_SAFE is set, so unset that"));
    }
    verbs::enable_fork_support().map_err(|error| error.context("cannot enable fork support").with_note(INSTEAD))?;
    // Another thread may have begun discovery meanwhile.
    let _ = SEEN.compare_exchange(0, ENABLED, SeqCst, SeqCst);
    if fork_status() == ForkStatus::WillAbort { Err(too_late()) } else { Ok(()) }
}

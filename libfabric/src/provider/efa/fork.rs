//! Follows the EFA provider's decision about `fork`, which it takes once and does not tell, and
//! turns fork support on just before that decision if it would otherwise be to abort.

use crate::{
    error::{Error, ErrorKind, Result},
    ffi::{
        variables::boolean,
        version::{Version, version},
    },
    os::process::first_call,
    provider::ibverbs::{self, ForkSupport},
    sync::contain,
};
use std::env;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

const INSTEAD: &str =
    "start the program with FI_EFA_FORK_SAFE=1, or use Linux 5.13 with rdma-core 35";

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
/// `ibv_fork_init` has failed, as it does once any memory has been registered.
const REFUSED: u8 = 8;
/// The program wants its domains although a `fork` will abort.
const ACCEPTED: u8 = 16;

/// The stage at which the provider asks libibverbs whether fork support is on.
fn deciding_stage() -> u8 {
    if version() < Version::new(2, 0) {
        DOMAIN_OPENED
    } else {
        INITIALISED
    }
}

/// Whether the provider will find, or has found, fork support on, if nothing more is done.
fn is_enabled(seen: u8) -> bool {
    seen & ENABLED != 0
        || (seen & INITIALISED == 0 && fork_support_is_requested())
        || (seen & deciding_stage() == 0 && ibverbs::fork_support() == Some(ForkSupport::Enabled))
}

fn is_unneeded() -> bool {
    ibverbs::fork_support() == Some(ForkSupport::Unneeded)
}

/// Fails if fork support can no longer be turned on.
fn check_possible(seen: u8) -> Result<()> {
    if std::env::var_os("RDMAV_HUGEPAGES_SAFE").is_some() {
        return Err(Error::invalid(
            "EFA refuses fork support while RDMAV_HUGEPAGES_SAFE is set, so unset that",
        ));
    }
    if efa_wants_huge_pages() {
        return Err(Error::invalid(
            "FI_EFA_USE_HUGE_PAGE excludes fork support, so unset that",
        ));
    }
    if seen & REFUSED != 0 {
        return Err(Error::invalid(format!(
            "it is too late for fork support, since memory is registered; {INSTEAD}"
        )));
    }
    if seen & deciding_stage() != 0 {
        let place = first_call()
            .map(|place| format!(" at {place}"))
            .unwrap_or_default();
        let cause = format!(
            "it is too late for fork support, since libfabric was first used{place}; {INSTEAD}"
        );
        return Err(Error::invalid(cause));
    }
    Ok(())
}

/// Whether this library is going to turn fork support on, or has.
pub(crate) fn is_left_to_library() -> bool {
    !is_unneeded()
        && check_possible(SEEN.load(SeqCst)).is_ok()
        && !ibverbs::efa_devices().is_empty()
}

fn reach(stage: u8) {
    let advance = |seen| {
        (seen & stage == 0).then(|| seen | stage | if is_enabled(seen) { ENABLED } else { 0 })
    };
    let _ = SEEN.fetch_update(SeqCst, SeqCst, advance);
}

/// Call it before libfabric initialises its providers.
///
/// From 2.0 this is the last chance, whichever provider is asked for. Fork support changes nothing
/// until memory is registered with a device, and is left alone on a machine without EFA.
pub(crate) fn note_initialisation() {
    if deciding_stage() == INITIALISED
        && SEEN.load(SeqCst) & INITIALISED == 0
        && is_left_to_library()
    {
        // An EFA domain, if one is ever opened, gives the reason for a failure.
        let _ = enable_fork_support();
    }
    reach(INITIALISED);
}

/// Call it before a provider that handles `fork` opens a domain. It fails if a `fork` would then
/// abort, unless the program has accepted that.
pub(crate) fn admit_domain() -> Result<()> {
    if SEEN.load(SeqCst) & ACCEPTED == 0 {
        prevent_abort()?;
    }
    reach(DOMAIN_OPENED);
    Ok(())
}

/// Like [`enable_fork_support`], with the error that opening a domain gives.
pub fn prevent_abort() -> Result<()> {
    const DANGER: &str = "with an EFA domain open, fork() aborts this process, as does a `Command` with `pre_exec`, \
        `uid` or a changed PATH";
    enable_fork_support().map_err(|error| error.with_kind(ErrorKind::Unsupported).context(DANGER))
}

/// Lets EFA domains open from now on, although a `fork` will abort. True the first time.
pub fn accept_abort() -> bool {
    SEEN.fetch_or(ACCEPTED, SeqCst) & ACCEPTED == 0
}

/// What `fork` does once an EFA domain is open. Asking does not initialise libfabric.
///
/// The provider decides when libfabric is first used. If C code in this process did that before
/// this crate, and has changed the environment or called `ibv_fork_init` since, the answer can be
/// wrong.
#[doc(alias = "ibv_is_fork_initialized")]
pub fn fork_status() -> ForkStatus {
    if is_unneeded() {
        ForkStatus::Unneeded
    } else if is_enabled(SEEN.load(SeqCst)) || is_left_to_library() {
        ForkStatus::Enabled
    } else {
        ForkStatus::WillAbort
    }
}

/// Makes `fork` safe for a process that will use EFA, unless it is already.
///
/// Discovery, or before libfabric 2.0 the first EFA domain, does this by itself. Call it earlier if
/// other code in the process may use libfabric or register memory before then.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it comes too late, or the environment rules
/// fork support out.
#[doc(alias = "ibv_fork_init")]
pub fn enable_fork_support() -> Result<()> {
    if is_unneeded() || is_enabled(SEEN.load(SeqCst)) {
        return Ok(());
    }
    check_possible(SEEN.load(SeqCst))?;
    if let Err(error) = ibverbs::enable_fork_support() {
        SEEN.fetch_or(REFUSED, SeqCst);
        return Err(error
            .with_kind(ErrorKind::InvalidInput)
            .context("cannot enable fork support")
            .with_note(INSTEAD));
    }
    contain(|| {
        log::debug!("turned on libibverbs' fork support, without which EFA aborts on fork()")
    });
    // Another thread may have passed the deciding stage meanwhile.
    let confirm =
        |seen| (seen & ENABLED != 0 || seen & deciding_stage() == 0).then_some(seen | ENABLED);
    SEEN.fetch_update(SeqCst, SeqCst, confirm)
        .map(drop)
        .or_else(check_possible)
}

pub(super) fn fork_support_is_requested() -> bool {
    env::var("FI_EFA_FORK_SAFE").is_ok_and(|value| boolean(&value) == Some(true))
        || ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"]
            .iter()
            .any(|name| env::var_os(name).is_some())
}

fn efa_wants_huge_pages() -> bool {
    let is_set = env::var("FI_EFA_USE_HUGE_PAGE").is_ok_and(|value| boolean(&value) == Some(true));
    is_set && version() >= Version::new(1, 19)
}

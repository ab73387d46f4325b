//! The fork handlers, and what to do where a fork would abort.
#![allow(unsafe_code)]

use libfabric::{
    Error, Result, Version,
    extension::{Brake, Braking, accept_abort, prevent_abort},
};
use std::{
    cell::Cell,
    mem::{self, ManuallyDrop},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicI32, Ordering::*},
    },
};

/// What opening a domain does if fork support is needed and cannot be turned on, so that the status
/// is [`WillAbort`](crate::ForkStatus::WillAbort).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ForkPolicy {
    /// Opens it, and logs a warning the first time. From then on, `libfabric::Domain` opens EFA
    /// domains too.
    Warn,
    /// Fails with [`Unsupported`](libfabric::ErrorKind::Unsupported), before the provider installs
    /// its handler.
    #[default]
    Refuse,
}

impl ForkPolicy {
    pub(crate) fn check(self) -> Result<()> {
        warn_of_known_fault();
        match (prevent_abort(), self) {
            (Err(error), Self::Warn) => {
                if accept_abort() {
                    log::warn!("{error}");
                }
                Ok(())
            }
            (result, _) => result,
        }
    }
}

/// What is wrong with EFA in this release of libfabric that no wrapper can mend, and what to do.
///
/// ```
/// use libfabric::Version;
///
/// assert!(efa::known_fault(Version::new(2, 0)).is_some_and(|fault| fault.contains("fi_getinfo")));
/// assert_eq!(efa::known_fault(Version::new(2, 1)), None);
/// ```
pub fn known_fault(version: Version) -> Option<&'static str> {
    (version == Version::new(2, 0)).then_some(
        "libfabric 2.0.0 installs EFA's fork handler in any fi_getinfo that reaches the provider, so without fork \
         support a program that never opens an EFA domain aborts on fork(); use 1.22, or 2.1 or later",
    )
}

pub(crate) fn warn_of_known_fault() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if let Some(fault) = known_fault(libfabric::version()).filter(|_| !WARNED.swap(true, Relaxed)) {
        log::warn!("{fault}");
    }
}

// The standard mutex, because a child must unlock it, and `parking_lot` would look for threads that
// are gone.
static DOMAINS: Mutex<Vec<Brake>> = Mutex::new(Vec::new());

/// What the forking thread holds from one handler to the next.
struct Stillness {
    braking: Braking,
    domains: MutexGuard<'static, Vec<Brake>>,
}

// With no destructor, it stays usable while the thread ends.
thread_local!(static HELD: Cell<Option<ManuallyDrop<Stillness>>> = const { Cell::new(None) });

fn domains() -> MutexGuard<'static, Vec<Brake>> {
    DOMAINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it after the domain has opened: handlers run newest first, so ours then precede the
/// provider's, which flushes every domain's cache of registrations without a lock.
pub(crate) fn enrol(brake: Brake) -> Result<()> {
    install()?;
    let mut domains = domains();
    domains.retain(Brake::is_live);
    domains.push(brake);
    Ok(())
}

fn install() -> Result<()> {
    // Unlike `Once`, this starts over in a child that was forked while it ran.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    static CODE: AtomicI32 = AtomicI32::new(0);
    extern "C" fn register() {
        // SAFETY: the handlers are plain functions that do not unwind.
        CODE.store(
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) },
            Release,
        );
    }
    // SAFETY: only `pthread_once` touches `ONCE`.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
    match CODE.load(Acquire) {
        0 => Ok(()),
        code => Err(Error::from_code("pthread_atfork", code)),
    }
}

extern "C" fn before() {
    // A child that started `install` over can have the handlers twice.
    let held = HELD.take().unwrap_or_else(|| {
        let domains = domains();
        ManuallyDrop::new(Stillness {
            braking: Brake::apply(&domains),
            domains,
        })
    });
    HELD.set(Some(held));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// The domains stay locked: the core refuses their handles before it takes any lock.
extern "C" fn in_child() {
    if let Some(Stillness {
        braking,
        mut domains,
    }) = HELD.take().map(ManuallyDrop::into_inner)
    {
        mem::forget((braking, mem::take(&mut *domains)));
    }
}

//! What is true of the whole process: its first call, whether it has forked, and whether it is exiting.
#![allow(unsafe_code)]

use super::{
    error::{Error, ErrorKind, Result},
    neighbours,
    pages::Mapping,
};
use std::{
    cell::Cell,
    panic::Location,
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::*},
    time::{Duration, Instant},
};

// No lock or `Once` here: a child of `fork` could inherit it held.
static FIRST_CALL: AtomicPtr<Location<'static>> = AtomicPtr::new(ptr::null_mut());
static CURRENT: AtomicPtr<Page> = AtomicPtr::new(ptr::null_mut());
static EXIT_HOOKED: AtomicBool = AtomicBool::new(false);

/// How long `exit` waits for other threads to leave libfabric's control calls.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// `Page::gate` while nothing needs a closer look.
const OPEN: u32 = 1;
/// Added to `Page::gate` for each reason to look closer.
const DETOUR: u32 = 2;

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Reads as zeros in a child of `fork`, where the kernel supports that.
struct Page {
    gate: AtomicU32,
    id: AtomicU32,
    exiting: AtomicBool,
    control_calls: AtomicU32,
}

/// The process that made a handle.
#[derive(Clone, Copy)]
pub(crate) struct Process(&'static Page);

/// A control call under way, which `exit` waits for.
pub(crate) struct ControlCall(Process);

/// The source line at which this process, or the one it was forked from, first used libfabric through this crate.
pub fn first_call() -> Option<&'static Location<'static>> {
    // SAFETY: only ever set from a `&'static Location`.
    unsafe { FIRST_CALL.load(Acquire).as_ref() }
}

/// Runs `call`, which may initialise libfabric: `fi_getinfo`, `fi_getparams`, `fi_fabric` and the like.
#[track_caller]
pub(crate) fn enter<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    let caller = ptr::from_ref(Location::caller()).cast_mut();
    let _ = FIRST_CALL.compare_exchange(ptr::null_mut(), caller, AcqRel, Acquire);
    if !EXIT_HOOKED.swap(true, AcqRel) {
        // SAFETY: `at_exit` is a plain function. Registered after libfabric was loaded, it runs before its destructor.
        unsafe { libc::atexit(at_exit) };
    }
    let _call = Process::current()?.control_call()?;
    call()
}

/// Runs users' code from inside a provider's call. If that code uses a handle, it gets an error.
pub(crate) fn callback(run: impl FnOnce()) {
    let Ok(process) = Process::current() else { return };
    if IN_CALLBACK.replace(true) {
        return;
    }
    process.0.gate.fetch_add(DETOUR, Relaxed);
    super::threading::contain(run);
    process.0.gate.fetch_sub(DETOUR, Relaxed);
    IN_CALLBACK.set(false);
}

extern "C" fn at_exit() {
    let Some(process) = Process::existing() else { return };
    process.0.exiting.store(true, SeqCst);
    let start = Instant::now();
    while process.0.control_calls.load(SeqCst) > 0 && start.elapsed() < EXIT_PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
    }
    neighbours::remove_files();
}

impl Process {
    pub(crate) fn current() -> Result<Self> {
        let seen = CURRENT.load(Acquire);
        if let Some(process) = Self::at(seen) {
            return Ok(process);
        }
        let mapping = Mapping::new(size_of::<Page>())?;
        let gate = if mapping.advise(libc::MADV_WIPEONFORK) { OPEN } else { OPEN + DETOUR };
        let address = mapping.start().cast::<Page>();
        // SAFETY: zeroed, aligned memory is a valid `Page`; it is leaked below before any other use.
        let page = unsafe { &*address };
        page.gate.store(gate, Relaxed);
        page.id.store(std::process::id(), Relaxed);
        if CURRENT.compare_exchange(seen, address, AcqRel, Acquire).is_err() {
            return Self::current();
        }
        std::mem::forget(mapping);
        Ok(Self(page))
    }

    fn existing() -> Option<Self> {
        Self::at(CURRENT.load(Acquire))
    }

    fn at(page: *const Page) -> Option<Self> {
        // SAFETY: `CURRENT` holds null or a page that is never unmapped.
        unsafe { page.as_ref() }.map(Self).filter(|process| process.is_current())
    }

    /// One comparison for the data path; if false, ask `is_usable`.
    #[inline(always)]
    pub(crate) fn is_surely_usable(self) -> bool {
        self.0.gate.load(Relaxed) == OPEN
    }

    /// False in a child of `fork`, and inside a callback from the provider.
    #[inline]
    pub(crate) fn is_usable(self) -> bool {
        self.is_surely_usable() || (self.is_current() && !IN_CALLBACK.get())
    }

    pub(crate) fn is_current(self) -> bool {
        self.is_surely_usable() || self.0.id.load(Relaxed) == std::process::id()
    }

    /// Why `is_usable` is false, for an object of the domain opened at `opened`.
    #[cold]
    pub(crate) fn refusal(self, opened: Option<&Location<'_>>) -> Error {
        if self.is_current() {
            return Error::invalid("libfabric cannot be used from inside its own log callback");
        }
        let mut message = "this handle belongs to the process that this one was forked from".to_owned();
        if let Some(opened) = opened {
            message += &format!("; its domain was opened at {opened}");
        }
        if let Some(first) = first_call() {
            message += &format!("; libfabric was first used at {first}");
        }
        Error::new(ErrorKind::Forked, message)
    }

    /// Leave to open or close something. Refused once libfabric's own teardown may have begun.
    pub(crate) fn control_call(self) -> Result<ControlCall> {
        if !self.is_usable() {
            return Err(self.refusal(None));
        }
        self.0.control_calls.fetch_add(1, SeqCst);
        let call = ControlCall(self);
        if self.0.exiting.load(SeqCst) {
            return Err(Error::new(ErrorKind::Closed, "the process is exiting"));
        }
        Ok(call)
    }
}

impl Drop for ControlCall {
    fn drop(&mut self) {
        self.0.0.control_calls.fetch_sub(1, SeqCst);
    }
}

/// A global that a child of `fork` gets afresh, since a thread that is gone may have held its lock.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub(crate) fn get(&self) -> Result<&'static T> {
        let seen = self.0.load(Acquire);
        // SAFETY: null, or a box that was leaked below.
        if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(process, _)| process.is_current()) {
            return Ok(value);
        }
        // The loser of a race leaks an empty value.
        let fresh = Box::into_raw(Box::new((Process::current()?, T::default())));
        let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
        self.get()
    }
}

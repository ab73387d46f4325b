//! What is true of the whole process: its first call, whether it has forked, and whether it is
//! exiting.
#![allow(unsafe_code)]

use super::pages::{Mapping, MmapAdvise};
use crate::error::{Error, ErrorKind, Result};
use std::{
    cell::Cell,
    iter,
    marker::PhantomData,
    panic::Location,
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::*},
    time::{Duration, Instant},
};

// No lock or `Once` here: a child of `fork` could inherit it held.
static FIRST_CALL: AtomicPtr<Location<'static>> = AtomicPtr::new(ptr::null_mut());
static CURRENT: AtomicPtr<Generation> = AtomicPtr::new(ptr::null_mut());
static TIDY: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
static EXIT_HOOKED: AtomicBool = AtomicBool::new(false);
/// The threads that are in a control call. A child of `fork` keeps the count, and has none of the
/// threads.
static CONTROL_CALLS: AtomicU32 = AtomicU32::new(0);

/// How long `exit` waits for other threads to leave libfabric's control calls.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);
/// How long other threads are then kept out of libfabric. The process usually ends first, but an
/// exit handler may be waiting for one of them.
const EXIT_PAUSE: Duration = Duration::from_secs(2);

/// `Page::gate` while nothing needs a closer look.
const OPEN: u32 = 1;
/// Added to `Page::gate` for each reason to look closer.
const DETOUR: u32 = 2;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    static CONTROL_DEPTH: Cell<u32> = const { Cell::new(0) };
    /// This thread is the one that is exiting, or has had its pause.
    static IS_PAST_PAUSE: Cell<bool> = const { Cell::new(false) };
}

/// This process, or one that it descends from by `fork`.
struct Generation {
    process: Process,
    id: u32,
    parent: Option<&'static Generation>,
}

/// Reads as zeros in a child of `fork`, where the kernel supports that.
struct Page {
    gate: AtomicU32,
    id: AtomicU32,
    exiting: AtomicBool,
    /// Forked during a control call, so libfabric's global locks may be held by a thread that is
    /// gone.
    is_torn: AtomicBool,
}

/// The process that made a handle.
#[derive(Clone, Copy)]
pub(crate) struct Process(&'static Page);

/// "domain" or "fabric", and the source line that opened it.
pub(crate) type Origin = (&'static str, &'static Location<'static>);

/// A control call under way, which `exit` waits for.
pub(crate) struct ControlCall(PhantomData<*const ()>);

/// The source line at which this process, or the one it was forked from, first used libfabric
/// through this crate.
pub fn first_call() -> Option<&'static Location<'static>> {
    // SAFETY: only ever set from a `&'static Location`.
    unsafe { FIRST_CALL.load(Acquire).as_ref() }
}

/// Runs `call`, which may initialise libfabric: `fi_getinfo`, `fi_getparams`, `fi_fabric` and the
/// like.
#[track_caller]
pub(crate) fn enter<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    let caller = ptr::from_ref(Location::caller()).cast_mut();
    let _ = FIRST_CALL.compare_exchange(ptr::null_mut(), caller, AcqRel, Acquire);
    if !EXIT_HOOKED.swap(true, AcqRel) {
        // SAFETY: `at_exit` is a plain function. Registered after libfabric was loaded, it runs
        // before its destructor.
        unsafe { libc::atexit(at_exit) };
    }
    let _call = Process::current()?.control_call_or_pause()?;
    call()
}

/// The ids of the processes that used libfabric before they forked into this one.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    let generations = iter::successors(Generation::newest(), |generation| generation.parent);
    generations
        .filter(|generation| !generation.process.is_current())
        .map(|generation| generation.id)
}

/// Runs users' code from inside a provider's call. If that code uses a handle, it gets an error.
pub(crate) fn callback(run: impl FnOnce()) {
    let Ok(process) = Process::current() else {
        return;
    };
    if IN_CALLBACK.replace(true) {
        return;
    }
    process.0.gate.fetch_add(DETOUR, Relaxed);
    crate::sync::contain(run);
    process.0.gate.fetch_sub(DETOUR, Relaxed);
    IN_CALLBACK.set(false);
}

/// Has `tidy` run at exit, once no other thread is in a control call. There is one such function.
pub(super) fn on_exit(tidy: fn()) {
    TIDY.store(tidy as *mut (), Release);
}

extern "C" fn at_exit() {
    let Some(process) = Process::existing().filter(|process| !process.0.is_torn.load(Relaxed))
    else {
        return;
    };
    IS_PAST_PAUSE.set(true);
    process.0.exiting.store(true, SeqCst);
    process.0.gate.fetch_add(DETOUR, SeqCst);
    let start = Instant::now();
    let own = u32::from(CONTROL_DEPTH.get() > 0);
    while CONTROL_CALLS.load(SeqCst) > own && start.elapsed() < EXIT_PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
    }
    // SAFETY: null, or a `fn()` from `on_exit`.
    if let Some(tidy) = unsafe { std::mem::transmute::<*mut (), Option<fn()>>(TIDY.load(Acquire)) }
    {
        tidy();
    }
}

impl Generation {
    fn newest() -> Option<&'static Self> {
        // SAFETY: `CURRENT` holds null or a leaked box.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }
}

impl Process {
    pub(crate) fn current() -> Result<Self> {
        let parent = Generation::newest();
        if let Some(newest) = parent.filter(|newest| newest.process.is_current()) {
            return Ok(newest.process);
        }
        let mapping = Mapping::new(size_of::<Page>())?;
        let gate = if mapping.advise(MmapAdvise::MADV_WIPEONFORK) {
            OPEN
        } else {
            OPEN + DETOUR
        };
        // SAFETY: zeroed, aligned memory is a valid `Page`; it is leaked below before any other
        // use.
        let page = unsafe { &*mapping.start().cast::<Page>() };
        page.gate.store(gate, Relaxed);
        page.id.store(std::process::id(), Relaxed);
        page.is_torn.store(
            CONTROL_CALLS.load(SeqCst) > u32::from(CONTROL_DEPTH.get() > 0),
            Relaxed,
        );
        // The loser of a race leaks this.
        let fresh = Box::into_raw(Box::new(Generation {
            process: Self(page),
            id: std::process::id(),
            parent,
        }));
        if CURRENT
            .compare_exchange(
                parent.map_or(ptr::null(), ptr::from_ref).cast_mut(),
                fresh,
                AcqRel,
                Acquire,
            )
            .is_err()
        {
            return Self::current();
        }
        std::mem::forget(mapping);
        Ok(Self(page))
    }

    fn existing() -> Option<Self> {
        Generation::newest()
            .map(|newest| newest.process)
            .filter(|process| process.is_current())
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

    /// Fails unless `is_usable`, for an object of what was opened at `opened`. Call it before
    /// taking any lock.
    #[inline]
    pub(crate) fn check(self, opened: Origin) -> Result<()> {
        if self.is_surely_usable() {
            Ok(())
        } else {
            self.check_closely(opened)
        }
    }

    #[cold]
    fn check_closely(self, opened: Origin) -> Result<()> {
        if !self.is_usable() {
            return Err(self.refusal(Some(opened)));
        }
        self.pause_at_exit();
        Ok(())
    }

    /// Nothing closes then, so a `Drop` should skip the calls that prepare for that, which would
    /// pause it.
    #[inline]
    pub(crate) fn is_exiting(self) -> bool {
        self.0.exiting.load(Relaxed)
    }

    /// Holds this thread while another ends the process, so that it meets neither libfabric's
    /// teardown nor an error.
    #[inline]
    pub(crate) fn pause_at_exit(self) {
        if self.is_exiting() && CONTROL_DEPTH.get() == 0 && !IS_PAST_PAUSE.replace(true) {
            std::thread::sleep(EXIT_PAUSE);
        }
    }

    /// Why `is_usable` is false.
    #[cold]
    fn refusal(self, opened: Option<Origin>) -> Error {
        if self.is_current() {
            return Error::invalid("libfabric cannot be used from inside its own log callback");
        }
        let mut message =
            "this handle belongs to the process that this one was forked from".to_owned();
        if let Some((what, opened)) = opened {
            message += &format!("; its {what} was opened at {opened}");
        }
        forked(message)
    }

    /// As `control_call`, for callers that are no `Drop`.
    pub(crate) fn control_call_or_pause(self) -> Result<ControlCall> {
        self.control_call().inspect_err(|_| self.pause_at_exit())
    }

    /// Leave to open or close something. Refused once libfabric's own teardown may have begun,
    /// unless it is part of a call that has leave.
    pub(crate) fn control_call(self) -> Result<ControlCall> {
        if !self.is_usable() {
            return Err(self.refusal(None));
        }
        if self.0.is_torn.load(Relaxed) {
            return Err(forked(
                "this process was forked while another thread was opening or closing something, \
                 so libfabric's own locks may be held for good"
                    .into(),
            ));
        }
        let call = ControlCall(PhantomData);
        if CONTROL_DEPTH.replace(CONTROL_DEPTH.get() + 1) > 0 {
            return Ok(call);
        }
        CONTROL_CALLS.fetch_add(1, SeqCst);
        if self.0.exiting.load(SeqCst) {
            return Err(Error::new(ErrorKind::Closed, "the process is exiting"));
        }
        Ok(call)
    }
}

fn forked(mut message: String) -> Error {
    if let Some(first) = first_call() {
        message += &format!("; libfabric was first used at {first}");
    }
    Error::new(ErrorKind::Forked, message)
}

impl Drop for ControlCall {
    fn drop(&mut self) {
        if CONTROL_DEPTH.replace(CONTROL_DEPTH.get() - 1) == 1 {
            CONTROL_CALLS.fetch_sub(1, SeqCst);
        }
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
        if let Some((_, value)) =
            // SAFETY: null, or a box that was leaked below.
            unsafe { seen.as_ref() }.filter(|(process, _)| process.is_current())
        {
            return Ok(value);
        }
        // The loser of a race leaks an empty value.
        let fresh = Box::into_raw(Box::new((Process::current()?, T::default())));
        let _ = self.0.compare_exchange(seen, fresh, AcqRel, Acquire);
        self.get()
    }
}

//! The one owner of a libfabric object.
#![allow(unsafe_code)]

use crate::{
    error::{Error, Result, check},
    os::process::{PerProcess, Process},
    sync::{
        contain,
        lock::{Exclusive, Locks},
    },
    take::take_all_if,
};
use libfabric_sys as sys;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use std::{
    any::Any,
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Of an address, in bytes.
pub(crate) const LONGEST_NAME: usize = 256;

/// Something that must outlive a libfabric object.
pub(crate) type Kept = Arc<dyn Any + Send + Sync>;

/// Which of the domain's locks opening and closing an object takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Locking {
    Control,
    Exclusive,
    /// The control lock, and then `roots`.
    Root,
}

/// Keeps fabrics and domains from opening and closing: providers keep them in global lists, some
/// with no lock. No other lock is taken under it.
pub(crate) fn roots() -> Result<MutexGuard<'static, ()>> {
    static ROOTS: PerProcess<Mutex<()>> = PerProcess::new();
    Ok(ROOTS.get()?.lock())
}

/// Closes on drop, then lets go of what it kept. If it cannot close, all of that is leaked with it.
///
/// Never drop one under a lock of its domain.
pub(crate) struct Fid {
    raw: NonNull<sys::fid>,
    process: Process,
    locks: Arc<Locks>,
    locking: Locking,
    closed: AtomicBool,
    kept: Mutex<Vec<Kept>>,
    /// An endpoint's regions under `FI_MR_ENDPOINT`, by address. They must close before it does.
    dependents: Mutex<FxHashMap<u64, Arc<Fid>>>,
    /// What uses the object from another thread.
    attendant: Mutex<Option<Box<dyn Send>>>,
}

// SAFETY: libfabric's objects belong to no thread, and every call on one is made under its domain's
// locks. A `Local` domain's objects reach another thread only through `neighbours`, after that
// domain's last handle has gone.
unsafe impl Send for Fid {}
// SAFETY: as for `Send`.
unsafe impl Sync for Fid {}

impl Fid {
    /// Opens an object that has no parent in libfabric, or that starts a new set of locks.
    ///
    /// # Safety
    /// If `open` returns 0, it has stored a new object that begins with a `fid`.
    pub(crate) unsafe fn open_root<T>(
        call: &'static str,
        locks: Arc<Locks>,
        locking: Locking,
        open: impl FnOnce(*mut *mut T) -> i32,
    ) -> Result<Self> {
        let process = Process::current()?;
        let _call = process.control_call_or_pause()?;
        let mut raw = ptr::null_mut();
        let opened = check(call, with_locks(&locks, locking, || open(&mut raw)));
        // Registration has limits of its own.
        opened.map_err(|error| {
            if call.starts_with("fi_mr") {
                error
            } else {
                crate::os::shortage::explain(error)
            }
        })?;
        let raw = NonNull::new(raw.cast()).ok_or_else(|| Error::from_code(call, libc::EIO))?;
        let (closed, kept, dependents, attendant) = Default::default();
        Ok(Self {
            raw,
            process,
            locks,
            locking,
            closed,
            kept,
            dependents,
            attendant,
        })
    }

    /// Opens an object that shares this one's locks, and keeps it alive.
    ///
    /// # Safety
    /// As `open_root`.
    pub(crate) unsafe fn open<T>(
        self: &Arc<Self>,
        call: &'static str,
        locking: Locking,
        open: impl FnOnce(*mut *mut T) -> i32,
    ) -> Result<Self> {
        let _call = self.process.control_call_or_pause()?;
        // SAFETY: the caller's contract.
        let child = unsafe { Self::open_root(call, self.locks.clone(), locking, open) }?;
        child.keep(self.clone());
        Ok(child)
    }

    #[inline(always)]
    pub(crate) fn raw<T>(&self) -> *mut T {
        self.raw.as_ptr().cast()
    }

    /// The address of an endpoint, as the provider gives it.
    ///
    /// # Safety
    /// This is an open endpoint of any kind, and is serialized.
    pub(crate) unsafe fn name(&self) -> Result<Vec<u8>> {
        let mut name = [0_u64; LONGEST_NAME / 8];
        let mut len = LONGEST_NAME;
        // SAFETY: the caller's contract; `len` is the room that there is.
        check("fi_getname", unsafe {
            sys::fi_getname(self.raw(), name.as_mut_ptr().cast(), &mut len)
        })?;
        Ok(bytemuck::bytes_of(&name)[..len.min(LONGEST_NAME)].to_vec())
    }

    pub(crate) fn process(&self) -> Process {
        self.process
    }

    pub(crate) fn locks(&self) -> &Locks {
        &self.locks
    }

    pub(crate) fn shared_locks(&self) -> &Arc<Locks> {
        &self.locks
    }

    pub(crate) fn keep(&self, kept: Kept) {
        self.kept.lock().push(kept);
    }

    /// `attendant` is dropped under the domain's locks, just before the object closes.
    pub(crate) fn drop_before_closing(&self, attendant: Box<dyn Send>) {
        *self.attendant.lock() = Some(attendant);
    }

    /// Gives up what it keeps of type `T`, though it stays open.
    pub(crate) fn take_kept<T: Any>(&self) -> Vec<Kept> {
        take_all_if(&mut self.kept.lock(), |kept| kept.is::<T>())
    }

    /// Call it exclusively. `dependent` has the same locks, and does not keep this object.
    pub(crate) fn add_dependent(&self, dependent: &Arc<Self>) {
        self.dependents
            .lock()
            .insert(Arc::as_ptr(dependent).addr() as u64, dependent.clone());
    }

    pub(crate) fn remove_dependent(&self, dependent: &Arc<Self>) {
        self.dependents
            .lock()
            .remove(&(Arc::as_ptr(dependent).addr() as u64));
    }

    pub(crate) fn has_dependents(&self) -> bool {
        !self.dependents.lock().is_empty()
    }

    /// Stable while any of the domain's locks is held.
    pub(crate) fn is_open(&self) -> bool {
        !self.closed.load(Relaxed)
    }

    /// Runs control calls on this object, with no other thread inside its domain.
    pub(crate) fn exclusively<R>(
        &self,
        run: impl FnOnce(&mut Exclusive) -> Result<R>,
    ) -> Result<R> {
        let _call = self.process.control_call_or_pause()?;
        let mut exclusive = self.locks.exclusive();
        if !self.is_open() {
            return Err(Error::closed());
        }
        run(&mut exclusive)
    }

    /// Closes the object now, if it is open. What it kept is the caller's to drop.
    pub(crate) fn close(&self) -> Result<Vec<Kept>> {
        let _call = self.process.control_call()?;
        with_locks(&self.locks, self.locking, || self.close_locked())?;
        let mut kept = std::mem::take(&mut *self.kept.lock());
        kept.extend(
            self.dependents
                .lock()
                .drain()
                .map(|(_, dependent)| dependent as Kept),
        );
        Ok(kept)
    }

    /// Closes objects of one domain in order, with no other call between. It stops at the first
    /// that fails.
    pub(crate) fn close_together(all: &[&Self]) -> Result<()> {
        let Some(first) = all.first() else {
            return Ok(());
        };
        let _call = first.process.control_call()?;
        with_locks(&first.locks, Locking::Exclusive, || {
            all.iter().try_for_each(|each| each.close_locked())
        })
    }

    /// Runs `set_up` exclusively. If it fails, the object is closed before another thread can meet
    /// it half made.
    pub(crate) fn set_up<R>(&self, set_up: impl FnOnce() -> Result<R>) -> Result<R> {
        self.exclusively(|_| set_up().inspect_err(|_| drop(self.close_locked())))
    }

    fn close_locked(&self) -> Result<()> {
        if self.is_open() {
            drop(self.attendant.lock().take());
            self.dependents
                .lock()
                .values()
                .try_for_each(|dependent| dependent.close_locked())?;
            // SAFETY: the object is open, and the callers' locks keep every other call on it out.
            check("fi_close", unsafe { sys::fi_close(self.raw()) })?;
            self.closed.store(true, Relaxed);
        }
        Ok(())
    }
}

fn with_locks<R>(locks: &Locks, locking: Locking, run: impl FnOnce() -> R) -> R {
    let _control = (locking != Locking::Exclusive).then(|| locks.control());
    let _exclusive = (locking == Locking::Exclusive).then(|| locks.exclusive());
    let _roots = (locking == Locking::Root).then(roots);
    run()
}

impl Drop for Fid {
    fn drop(&mut self) {
        match self.close() {
            // Last kept, first dropped: the parent goes last.
            Ok(kept) => {
                for each in kept.into_iter().rev() {
                    drop(each);
                }
            }
            Err(error) => {
                std::mem::forget((
                    std::mem::take(self.kept.get_mut()),
                    std::mem::take(self.dependents.get_mut()),
                ));
                std::mem::forget(self.attendant.get_mut().take());
                if error.call().is_some() {
                    contain(|| log::debug!("leaking an object that would not close: {error}"));
                }
            }
        }
    }
}

//! A domain, or any bundle of handles, for each thread.

use super::Domain;
use crate::{
    discovery::Info,
    error::{Error, ErrorKind, Result},
    os::process::Process,
    sync::{Local, contain},
    take::take_all_if,
};
use std::{
    any::Any,
    cell::RefCell,
    fmt,
    rc::Rc,
    sync::{Arc, Weak},
};

/// Gives each thread a value of its own, opened on first use: a [`Local`] domain, or whatever you
/// build on one.
///
/// A thread's value is dropped when the thread ends or calls [`clear_thread_locals`]. Threads that
/// are still running, or ending, when the process exits need no care. A child of `fork` opens its
/// own values.
///
/// ```
/// use libfabric::{Domain, Endpoint, Hints, Local, PerThread};
///
/// let info = Hints::rdm().provider("tcp").loopback().first()?;
/// let endpoints = PerThread::new(move || Endpoint::open(&Domain::open_as::<Local>(&info)?));
///
/// let here = endpoints.get()?.address()?;
/// let there = std::thread::scope(|s| s.spawn(|| endpoints.get()?.address()).join().unwrap())?;
/// assert_ne!(here, there);
/// assert_eq!(here, endpoints.get()?.address()?);
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct PerThread<T: 'static = Domain<Local>> {
    identity: Arc<()>,
    opener: Box<dyn Opener<T>>,
}

/// A closure would hide the user's source line from the domain's messages.
trait Opener<T>: Send + Sync {
    #[track_caller]
    fn open(&self) -> Result<T>;
}

impl<T, F: Fn() -> Result<T> + Send + Sync> Opener<T> for F {
    fn open(&self) -> Result<T> {
        self()
    }
}

impl Opener<Domain<Local>> for Info {
    fn open(&self) -> Result<Domain<Local>> {
        Domain::open_as(self)
    }
}

struct Entry {
    holder: Weak<()>,
    process: Process,
    value: Rc<dyn Any>,
}

/// In the order of opening.
struct Entries(Vec<Entry>);

thread_local!(static ENTRIES: RefCell<Entries> = const { RefCell::new(Entries(Vec::new())) });

impl PerThread {
    /// Gives each thread a `Local` domain.
    pub fn domain(info: &Info) -> Self {
        Self {
            identity: Arc::default(),
            opener: Box::new(info.clone()),
        }
    }
}

impl<T> PerThread<T> {
    /// Gives each thread what `open` returns there.
    pub fn new(open: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self {
            identity: Arc::default(),
            opener: Box::new(open),
        }
    }

    /// This thread's value. If opening it fails, the next call tries again.
    #[track_caller]
    pub fn get(&self) -> Result<Rc<T>> {
        let known = ENTRIES.try_with(|entries| {
            let entries = entries.borrow();
            let entry = entries
                .0
                .iter()
                .find(|entry| self.owns(entry) && entry.process.is_current())?;
            entry.value.clone().downcast().ok()
        });
        if let Some(value) =
            known.map_err(|_| Error::new(ErrorKind::Closed, "this thread is ending"))?
        {
            return Ok(value);
        }
        release(|entry| entry.holder.strong_count() == 0);
        let process = Process::current()?;
        let value = Rc::new(self.opener.open()?);
        let entry = Entry {
            holder: Arc::downgrade(&self.identity),
            process,
            value: value.clone(),
        };
        ENTRIES.with_borrow_mut(|entries| entries.0.push(entry));
        Ok(value)
    }

    fn owns(&self, entry: &Entry) -> bool {
        entry.holder.as_ptr() == Arc::as_ptr(&self.identity)
    }
}

/// Drops this thread's value now. Another thread drops its own when it next opens one, at the
/// latest when it ends.
impl<T> Drop for PerThread<T> {
    fn drop(&mut self) {
        release(|entry| self.owns(entry));
    }
}

/// Drops this thread's value of every [`PerThread`], newest first. The next use opens another.
///
/// Call it from a pool's exit handler to close endpoints at a moment of your choosing. Forgetting
/// it is safe.
pub fn clear_thread_locals() {
    release(|_| true);
}

fn release(select: impl Fn(&Entry) -> bool) {
    // Dropped once the borrow has ended, since a value's `Drop` may use a holder.
    drop(ENTRIES.try_with(|entries| Entries(take_all_if(&mut entries.borrow_mut().0, select))));
}

impl Drop for Entries {
    fn drop(&mut self) {
        while let Some(entry) = self.0.pop() {
            match entry.process.is_current() {
                // A panic in a thread-local destructor would abort the process.
                true => contain(|| drop(entry)),
                false => std::mem::forget(entry),
            }
        }
    }
}

impl<T> fmt::Debug for PerThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerThread").finish_non_exhaustive()
    }
}

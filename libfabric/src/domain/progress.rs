//! Threads and tasks that keep a domain moving for the program.

use super::open::Domain;
use crate::{
    error::{Error, ErrorKind, Result},
    progress::{task::Driving, wait::Wait},
    sync::{Shared, Threading},
};
use parking_lot::Mutex;
use std::{marker::PhantomData, pin::Pin, sync::atomic::Ordering::SeqCst, thread::JoinHandle};
use std::{
    sync::{Arc, atomic::AtomicBool},
    task::Waker,
};

impl<M: Threading> Domain<M> {
    /// A future that polls this domain for all others, and sleeps while nothing happens. Spawn it
    /// once, on any executor; it ends when the domain closes.
    ///
    /// Without it, each pending future wakes itself, which keeps a core busy. With the `tokio`
    /// feature it is started for you, except for a [`Local`](crate::Local) domain on a runtime of
    /// several threads. Once it has been polled, the others rely on it until it is dropped.
    ///
    /// ```
    /// use libfabric::{Domain, Endpoint, Hints};
    ///
    /// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
    /// smol::spawn(domain.drive()).detach();
    ///
    /// let endpoint = Endpoint::open(&domain)?;
    /// let (itself, incoming) = (endpoint.insert(&endpoint.address()?)?, endpoint.recv(vec![0u8; 8]).post()?);
    /// smol::block_on(async {
    ///     endpoint.send(itself, b"hello").await?;
    ///     assert_eq!(incoming.await?.message(), b"hello");
    ///     Ok::<(), libfabric::Error>(())
    /// })?;
    /// # Ok::<(), libfabric::Error>(())
    /// ```
    #[doc(alias = "fi_trywait")]
    pub fn drive(&self) -> impl Future<Output = ()> + use<M> {
        let mut task = Driving::new(&self.0.drivers);
        let mode = PhantomData::<M>;
        std::future::poll_fn(move |context| {
            let _stays_on_its_thread_if_local = &mode;
            Pin::new(&mut task).poll(context)
        })
    }
}

/// A thread that keeps a domain moving, until this guard is dropped.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let _serving = domain.progress_thread()?;
/// let region = MemoryRegion::new(&b, &Memory::from_vec(vec![7u8]), Access::REMOTE_READ)?;
/// assert_eq!(a.read(to_b, vec![0], &region.remote()).wait()?, [7]);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the thread stops when this is dropped"]
pub struct ProgressThread {
    domain: Domain,
    stop: Arc<Stop>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug, Default)]
struct Stop {
    asked: AtomicBool,
    sleeper: Mutex<Option<Waker>>,
}

impl Domain<Shared> {
    /// Starts a thread that polls this domain, so that peers' reads, writes and atomics are served
    /// while this process computes.
    pub fn progress_thread(&self) -> Result<ProgressThread> {
        self.0.check()?;
        let domain = self.clone();
        let stop = Arc::<Stop>::default();
        let run = {
            let stop = stop.clone();
            move || {
                let mut wait = Wait::new(None);
                loop {
                    if let Some(waker) = wait.waker() {
                        *stop.sleeper.lock() = Some(waker.clone());
                    }
                    if stop.asked.load(SeqCst) {
                        return;
                    }
                    wait.idle(false, [(&*domain.0.drivers, None)]);
                }
            }
        };
        let thread = std::thread::Builder::new()
            .name("ofi-progress".into())
            .spawn(run);
        let thread = thread.map_err(|error| {
            Error::new(
                ErrorKind::Exhausted,
                format!("cannot start a thread: {error}"),
            )
        })?;
        Ok(ProgressThread {
            domain: self.clone(),
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if !self.domain.0.process.is_current() {
            return std::mem::forget(thread);
        }
        self.stop.asked.store(true, SeqCst);
        if let Some(sleeper) = self.stop.sleeper.lock().take() {
            sleeper.wake();
        }
        // A buffer that the thread itself releases could own this guard.
        if self.domain.0.process.is_usable() && thread.thread().id() != std::thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

/// Keeps all of `domains` moving until `look` finds something; `None` at the deadline.
///
/// It spins, yields and sleeps as every other wait does, and looks at least every millisecond. It
/// is for a protocol that waits for things of several kinds.
pub fn wait_until<R, M: Threading>(
    domains: &[Domain<M>],
    timeout: Option<std::time::Duration>,
    mut look: impl FnMut() -> Option<R>,
) -> Result<Option<R>> {
    domains.iter().try_for_each(|domain| domain.0.check())?;
    let mut wait = Wait::on_timer(timeout);
    loop {
        let found = look();
        if found.is_some()
            || !wait.idle(
                false,
                domains.iter().map(|domain| (&*domain.0.drivers, None)),
            )
        {
            return Ok(found);
        }
    }
}

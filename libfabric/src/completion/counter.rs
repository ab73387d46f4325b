//! Counters of completions.
#![allow(unsafe_code)]

use super::deferred::{self, Waiting};
use crate::{
    discovery::{Caps, Info},
    domain::Domain,
    error::{Error, ErrorKind, Result, check},
    ffi::fid::{Fid, Locking},
    memory::{Access, Memory, MemoryRegion, Registrar},
    progress::wait::Wait,
    provider::shm::neighbours::Tether,
    sync::{Handle, Shareable, Shared, Threading, clone_handle, lock::Guarded},
};
use bytemuck::Pod;
use libfabric_sys as sys;
use std::{fmt, ptr, sync::Arc, time::Duration};

bitflags::bitflags! {
    /// What a [`Counter`] counts on an endpoint.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub struct Counted: u64 {
        /// Its reads, and its atomics that fetch.
        const READ = 1 << 8;
        /// Its writes, and its other atomics.
        const WRITE = 1 << 9;
        /// Its receives.
        const RECV = 1 << 10;
        /// Its sends.
        const SEND = 1 << 11;
        /// Peers' reads through it. This needs [`Caps::RMA_EVENT`].
        const REMOTE_READ = 1 << 12;
        /// Peers' writes through it. This needs [`Caps::RMA_EVENT`].
        const REMOTE_WRITE = 1 << 13;
    }
}

impl Counted {
    pub(crate) fn check(self, info: &Info) -> Result<()> {
        if self.is_empty() || Self::from_bits(self.bits()).is_none() {
            return Err(Error::invalid(format!("a counter cannot count {self:?}")));
        }
        if !self.intersects(Self::REMOTE_READ | Self::REMOTE_WRITE) {
            return Ok(());
        }
        if info.quirks().miscounts_remote_access {
            let provider = info.provider();
            return Err(Error::unsupported(format!(
                "{provider} counts only the remote writes that carry immediate data"
            )));
        }
        if !info.caps().contains(Caps::RMA_EVENT) {
            return Err(Error::unsupported(
                "counting peers' accesses needs FI_RMA_EVENT in the hints",
            ));
        }
        Ok(())
    }
}

/// Counts operations as they succeed, and those that fail apart. A transfer that goes in parts
/// counts once for each.
///
/// ```
/// use libfabric::{Counted, Counter, Domain, Endpoint, Hints};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// let received = Counter::open(&domain)?;
/// let endpoint = Endpoint::builder(&domain).counter(&received, Counted::RECV).open()?;
/// let incoming = endpoint.recv(vec![0u8; 8]).post()?;
/// endpoint.send(endpoint.insert(&endpoint.address()?)?, b"one").wait()?;
/// assert_eq!(received.wait_reached(1, Duration::from_secs(10))?, 1);
/// assert!(incoming.is_done());
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_cntr")]
pub struct Counter<M: Threading = Shared>(pub(crate) Handle<CounterInner<M>, M>);
clone_handle!(Counter);

pub(crate) struct CounterInner<M: Threading> {
    /// Reading a counter moves its endpoints' data, so it shares their lock.
    pub(crate) lock: Guarded<(), M>,
    pub(crate) fid: Arc<Fid>,
    waiting: Arc<Waiting>,
    pub(crate) tether: Option<Arc<Tether>>,
    pub(crate) domain: Domain<M>,
}

// SAFETY: every call on the counter takes `lock`.
unsafe impl<M: Threading> Shareable for CounterInner<M> {}

impl<M: Threading> Counter<M> {
    /// Opens a counter at zero.
    #[doc(alias = "fi_cntr_open")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        domain.0.check()?;
        // With a wait object, some providers start a thread of their own.
        let mut attributes = sys::fi_cntr_attr {
            wait_obj: sys::FI_WAIT_NONE,
            ..Default::default()
        };
        // SAFETY: the domain is open, and `fi_cntr_open` stores a new counter when it succeeds.
        let fid = unsafe {
            let open =
                |out| sys::fi_cntr_open(domain.as_raw(), &mut attributes, out, ptr::null_mut());
            domain.0.fid.open("fi_cntr_open", Locking::Exclusive, open)
        }?;
        let waiting = Arc::<Waiting>::default();
        fid.keep(waiting.clone());
        let lock = Guarded::new(fid.locks(), ());
        let tether = domain.0.new_tether();
        Ok(Self(Handle::new(CounterInner {
            lock,
            fid: Arc::new(fid),
            waiting,
            tether,
            domain: domain.clone(),
        })))
    }

    fn call<R>(&self, call: impl FnOnce(*mut sys::fid_cntr) -> R) -> Result<R> {
        self.0.domain.0.check()?;
        let _guard = self.0.lock.lock();
        Ok(call(self.as_raw()))
    }

    fn change(
        &self,
        name: &'static str,
        to: unsafe extern "C" fn(*mut sys::fid_cntr, u64) -> i32,
        value: u64,
    ) -> Result<()> {
        // SAFETY: the counter is open and serialized.
        check(name, self.call(|counter| unsafe { to(counter, value) })?)
    }

    /// How many operations have succeeded. It keeps the domain moving, so it can be called in a
    /// loop.
    #[doc(alias = "fi_cntr_read")]
    pub fn read(&self) -> Result<u64> {
        self.0.domain.progress()?;
        self.successes()
    }

    fn successes(&self) -> Result<u64> {
        // SAFETY: the counter is open and serialized.
        self.call(|counter| unsafe { sys::fi_cntr_read(counter) })
    }

    /// How many operations have failed.
    #[doc(alias = "fi_cntr_readerr")]
    pub fn errors(&self) -> Result<u64> {
        // SAFETY: the counter is open and serialized.
        self.call(|counter| unsafe { sys::fi_cntr_readerr(counter) })
    }

    /// Adds to the count of successes.
    #[doc(alias = "fi_cntr_add")]
    pub fn add(&self, value: u64) -> Result<()> {
        self.change("fi_cntr_add", sys::fi_cntr_add, value)
    }

    /// Has the provider add `value` to this counter once `trigger` has reached `threshold`. With
    /// [`SendBuilder::when`](crate::SendBuilder::when), an operation can so wait for several
    /// counters. This needs [`Caps::TRIGGER`]; counters cannot wait for each other in a circle.
    #[doc(alias("FI_QUEUE_WORK", "fi_deferred_work"))]
    pub fn add_when(&self, value: u64, trigger: &Self, threshold: u64) -> Result<()> {
        let domain = &self.0.domain;
        domain.0.check()?;
        domain.0.check_owns("counter", &trigger.0.domain.0)?;
        let provider = domain.info().provider();
        if !domain.info().caps().contains(Caps::TRIGGER) {
            return Err(Error::unsupported(format!(
                "this {provider} domain needs FI_TRIGGER in the hints for `add_when`"
            )));
        }
        if let Some(most) = domain
            .0
            .quirks()
            .largest_threshold
            .filter(|&most| threshold.max(value) > most)
        {
            return Err(Error::invalid(format!(
                "{provider} counts to {most} at most"
            )));
        }
        if !domain
            .0
            .fid
            .locks()
            .join(&[self.0.lock.group(), trigger.0.lock.group()])
        {
            let threading = domain.info().threading();
            return Err(Error::invalid(format!(
                "under {threading}, the counters cannot serve different endpoints"
            )));
        }
        let [own, theirs] =
            [self, trigger].map(|counter| (counter.0.fid.clone(), counter.0.waiting.clone()));
        // SAFETY: the counters are this domain's, in which no other thread is.
        let defer = |_: &mut _| unsafe {
            deferred::add_when(domain.as_raw(), &own, value, &theirs, threshold)
        };
        // What has run is dropped once the locks are free, since that can close a counter.
        domain.0.fid.exclusively(defer).map(drop)
    }

    /// Sets the count of successes.
    #[doc(alias = "fi_cntr_set")]
    pub fn set(&self, value: u64) -> Result<()> {
        self.change("fi_cntr_set", sys::fi_cntr_set, value)
    }

    /// Adds to the count of failures.
    #[doc(alias = "fi_cntr_adderr")]
    pub fn add_errors(&self, value: u64) -> Result<()> {
        self.change("fi_cntr_adderr", sys::fi_cntr_adderr, value)
    }

    /// Sets the count of failures.
    #[doc(alias = "fi_cntr_seterr")]
    pub fn set_errors(&self, value: u64) -> Result<()> {
        self.change("fi_cntr_seterr", sys::fi_cntr_seterr, value)
    }

    /// Blocks until at least `threshold` operations have succeeded, and gives the count.
    ///
    /// Short of that, it fails as soon as [`errors`](Self::errors) is not zero;
    /// [`set_errors`](Self::set_errors) clears them.
    #[doc(alias = "fi_cntr_wait")]
    pub fn wait_reached(&self, threshold: u64, timeout: Duration) -> Result<u64> {
        let mut wait = Wait::on_timer(Some(timeout));
        let mut last = None;
        loop {
            let count = self.count_towards(threshold)?;
            if count >= threshold {
                return Ok(count);
            }
            if !wait.idle(
                last.replace(count) != Some(count),
                [(&*self.0.domain.0.drivers, None)],
            ) {
                return Err(Error::timed_out(
                    &format!("the counter reached only {count} of {threshold}"),
                    timeout,
                ));
            }
        }
    }

    /// The count, or an error if it is short of `threshold` and operations have failed.
    pub(crate) fn count_towards(&self, threshold: u64) -> Result<u64> {
        let count = self.successes()?;
        let errors = if count < threshold { self.errors()? } else { 0 };
        // Successes that came before those errors may have come after the first look.
        let count = if errors > 0 { self.successes()? } else { count };
        match if count < threshold { errors } else { 0 } {
            0 => Ok(count),
            errors => Err(Error::new(
                ErrorKind::Other,
                format!(
                    "{errors} counted operations failed, with {count} of {threshold} done; their queue has the causes"
                ),
            )),
        }
    }

    /// The domain that the counter belongs to.
    pub fn domain(&self) -> &Domain<M> {
        &self.0.domain
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut sys::fid_cntr {
        self.0.fid.raw()
    }
}

impl<T: Pod, M: Threading> MemoryRegion<T, M> {
    /// Like [`new`](Self::new), and `counter` counts peers' writes to this region. It needs
    /// [`Caps::RMA_EVENT`].
    #[doc(alias = "fi_mr_bind")]
    pub fn with_counter(
        on: &impl Registrar<M>,
        memory: &Memory<T>,
        access: Access,
        counter: &Counter<M>,
    ) -> Result<Self> {
        let site = on.site();
        site.domain.check_owns("counter", &counter.0.domain.0)?;
        Counted::REMOTE_WRITE.check(&site.domain.info)?;
        Self::counted(site, memory, access, Some(&counter.0.fid))
    }
}

impl<M: Threading> fmt::Debug for Counter<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter")
            .field("domain", &self.0.domain)
            .finish()
    }
}

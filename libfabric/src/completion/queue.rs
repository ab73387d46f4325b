//! The public face of a completion queue.

use crate::{
    domain::Domain,
    engine::{Queue, State, events::Event},
    error::{Error, Result},
    sync::{Handle, Shared, Threading, clone_handle},
};
use libfabric_sys as sys;
use std::{fmt, time::Duration};

/// Where the operations of one or more endpoints complete.
///
/// Results reach their [`Op`](crate::Op)s by themselves, so a program uses a queue only for
/// [`Event`]s, or to have many endpoints polled by one call.
///
/// ```
/// use libfabric::{Access, Caps, Domain, Endpoint, Hints, Memory, MemoryRegion};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let region = MemoryRegion::new(&b, &Memory::<u8>::zeroed(5)?, Access::REMOTE_WRITE)?;
///
/// a.write(a.insert(&b.address()?)?, b"hello", &region.remote()).data(42).wait()?;
/// b.receive_queue().wait_immediates(42, 1, Duration::from_secs(10))?;
/// assert_eq!(region.memory().to_vec(..)?, b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_cq")]
pub struct CompletionQueue<M: Threading = Shared>(pub(crate) Handle<Queue<M>, M>);
clone_handle!(CompletionQueue);

pub(crate) fn next_event(state: &mut State) -> Option<Event> {
    state.events.pop().or_else(|| {
        state.read_event_queues();
        state.events.pop()
    })
}

impl<M: Threading> CompletionQueue<M> {
    /// Opens a queue with room for the operations of one endpoint.
    #[doc(alias = "fi_cq_open")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        Self::with_capacity(domain, 0)
    }

    /// Opens a queue with room for this many unread completions. Hardware can overrun a queue that
    /// is too small.
    pub fn with_capacity(domain: &Domain<M>, completions: usize) -> Result<Self> {
        Queue::open(domain, completions).map(Self)
    }

    /// Polls once, and takes the oldest event. In a child of `fork`, that is always an error.
    #[doc(alias("fi_cq_read", "fi_cq_readerr"))]
    pub fn try_event(&self) -> Option<Event> {
        self.0
            .try_for(next_event)
            .unwrap_or_else(|error| Some(Event::Error(error)))
    }

    /// Blocks until there is an event, and takes it.
    #[doc(alias = "fi_cq_sread")]
    pub fn wait_event(&self, timeout: Duration) -> Result<Event> {
        self.0
            .wait_for(Some(timeout), next_event)?
            .ok_or_else(|| Error::timed_out("no event came", timeout))
    }

    /// Blocks until `count` writes with the immediate `data` have arrived, and takes their events.
    ///
    /// Other events stay in the queue. After a timeout, so do these.
    pub fn wait_immediates(&self, data: u64, count: usize, timeout: Duration) -> Result<()> {
        let taken = self.0.wait_for(Some(timeout), |state| {
            state.events.take_immediates(data, count).then_some(())
        })?;
        taken.ok_or_else(|| {
            let arrived = self.0.briefly(|state| state.events.immediates(data));
            Error::timed_out(
                &format!("only {arrived} of {count} writes with immediate {data:#x} arrived"),
                timeout,
            )
        })
    }

    /// Polls once, and takes `count` writes with the immediate `data` if that many have arrived.
    pub fn try_immediates(&self, data: u64, count: usize) -> Result<bool> {
        Ok(self
            .0
            .try_for(|state| state.events.take_immediates(data, count).then_some(()))?
            .is_some())
    }

    /// Adds an [`Event::Signal`], so that another thread can end a wait for an event.
    #[doc(alias("fi_cq_signal", "fi_eq_write"))]
    pub fn signal(&self, value: u64) -> Result<()> {
        self.0.domain.0.check()?;
        self.0.with(|state| state.signal(value));
        Ok(())
    }

    /// The domain that the queue belongs to.
    pub fn domain(&self) -> &Domain<M> {
        &self.0.domain
    }

    /// The C object, valid while this handle lives. Do not close it or read from it.
    pub fn as_raw(&self) -> *mut sys::fid_cq {
        self.0.fid.raw()
    }
}

impl<M: Threading> fmt::Debug for CompletionQueue<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("domain", self.domain())
            .finish()
    }
}

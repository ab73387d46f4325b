//! shm's transfers, when a peer refuses one, is slow, or dies in the middle of it.
//!
//! | Symptom | Cause | Versions | Test, in `providers` |
//! |---|---|---|---|
//! | A refused access succeeds | `smr_progress_cmd_rma` returns it unmarked | 2.6 | `a_refused_access_is_an_error` |
//! | A refused access never ends | it does not answer | before | the same |
//! | One unanswered transmit holds up the rest | `smr_progress_resp` stops at it | before 2.6 | `a_slow_peer_…` |
//! | Transmits to the dead use up the queue | nothing ends them | all | `transmits_to_the_dead_…` |
//! | Refusals and deaths use up the buffers | only success gives them back | all | `refused_writes_…`, `dead_senders_…` |
//! | A process spins, or hears nothing more | one died with its lock, or its place in a queue | all | `a_sender_killed_…` |
//!
//! Nothing here changes what a peer sees, so it may be a C program.
#![allow(unsafe_code)]

mod lock;
mod parts;
mod reclaim;
mod responses;
mod returns;
mod suspects;
mod watchdog;

use super::{PeerMap, endpoint::Endpoint, file::EndpointFile, layout::Protocol, place::Place};
use crate::{error::Result, ffi::fid::Fid};
use parking_lot::Mutex;
use responses::Responses;
use returns::Returns;
use std::{ffi::c_void, sync::Arc};

// `util_ep`.
const CONTEXT: usize = 8;
const TYPE: usize = 272;
const PROGRESS: usize = 296;

type Progress = unsafe extern "C" fn(endpoint: *mut u8);

/// Use it only while its endpoint is open, and under the lock of that one's transmit queue.
pub(crate) struct Transfers {
    provider: Provider,
    /// Other threads may drive the endpoint while one posts.
    is_contended: bool,
    /// Keeps the provider's progress apart from posts and patrols, once that goes through
    /// `progress`.
    state: Mutex<State>,
}

/// One endpoint of the provider.
struct Provider {
    start: Place,
    endpoint: Endpoint,
    peers: Arc<PeerMap>,
    progress: Progress,
}

enum State {
    Responses(Responses),
    Returns(Returns),
}

impl Transfers {
    /// `None` unless the layout is known. `is_shared` says that no one lock covers the endpoint's
    /// queues and counters.
    ///
    /// # Safety
    /// `endpoint` is a new one of shm, called `name`, that is enabled and serialized. `peers` are
    /// those of its `vector`.
    pub(crate) unsafe fn attach(
        endpoint: &Fid,
        name: &[u8],
        (vector, peers): (&Arc<Fid>, &Arc<PeerMap>),
        is_shared: bool,
        accesses_memory: bool,
    ) -> Result<Option<Arc<Self>>> {
        // SAFETY: the caller's contract, and the type's.
        let start = unsafe { Place::new(endpoint.raw()) };
        let Some(file) = EndpointFile::open(name).ok().flatten() else {
            return Ok(None);
        };
        let is_known = |found: &Endpoint| {
            start.get::<u32>(TYPE) == libfabric_sys::FI_EP_RDM
                && start.get::<usize>(CONTEXT) == 0
                && found.region.is_plain()
        };
        let Some(found) = Endpoint::new(start, file.layout).filter(is_known) else {
            return Ok(None);
        };
        // SAFETY: that field holds such a function.
        let progress = unsafe { start.at(PROGRESS).as_ptr().cast::<Progress>().read() };
        let (state, is_contended) = match file.layout.protocol {
            Protocol::V10 => (
                State::Returns(Returns::default()),
                is_shared && accesses_memory,
            ),
            _ => (State::Responses(Responses::default()), is_shared),
        };
        let provider = Provider {
            start,
            endpoint: found,
            peers: peers.clone(),
            progress,
        };
        let own = Arc::new(Self {
            provider,
            is_contended,
            state: Mutex::new(state),
        });
        endpoint.keep(own.clone());
        endpoint.keep(Arc::new(watchdog::watch(&file, vector, peers)?));
        start.set(CONTEXT, Arc::as_ptr(&own).expose_provenance());
        // The second is for `reclaim::limit_credit`.
        if is_contended || (accesses_memory && file.layout.protocol == Protocol::V4) {
            own.provider.intercept();
        }
        Ok(Some(own))
    }

    /// Whether each transmit that its peer answers must go through `post`.
    pub(crate) fn sees_answered_transmits(&self) -> bool {
        self.is_contended && !self.misses_refusals()
    }

    /// Whether reads, and writes that complete on delivery, must go through `post` and then
    /// `is_refused`.
    pub(crate) fn misses_refusals(&self) -> bool {
        self.provider.protocol() == Protocol::V10
    }

    /// Makes the `call` that starts a transmit. `address` is that of its last remote range, if it
    /// has any.
    pub(crate) fn post(
        &self,
        context: *mut c_void,
        address: Option<u64>,
        call: impl FnOnce() -> isize,
    ) -> isize {
        match (&mut *self.state.lock(), address) {
            (State::Returns(returns), Some(address)) => {
                returns.post(&self.provider, context.addr(), address, call)
            }
            _ => call(),
        }
    }

    /// Whether the target refused an access that has ended.
    pub(crate) fn is_refused(&self, context: *mut c_void) -> bool {
        match &mut *self.state.lock() {
            State::Returns(returns) => returns.is_refused(&self.provider, context.addr()),
            State::Responses(_) => false,
        }
    }

    /// Ends the transmits that will get no answer, and takes back what peers will not return.
    pub(crate) fn patrol(&self) {
        let mut state = self.state.lock();
        match &mut *state {
            State::Responses(responses) => responses.patrol(&self.provider),
            State::Returns(returns) => returns.patrol(&self.provider),
        }
        reclaim::reclaim(&self.provider, || state.progress(&self.provider));
    }
}

impl State {
    fn progress(&mut self, provider: &Provider) {
        match self {
            Self::Responses(responses) => responses.progress(provider),
            Self::Returns(_) => provider.progress(),
        }
    }
}

impl Provider {
    fn protocol(&self) -> Protocol {
        self.endpoint.region.layout.protocol
    }

    /// Has queues and counters call `progress` from now on. Until then, a poll costs nothing more.
    fn intercept(&self) {
        self.start.set(PROGRESS, progress as Progress as usize);
    }

    /// Call it under the lock of the state.
    fn progress(&self) {
        // SAFETY: the endpoint is open. Its queues may call this from several threads, or the
        // domain's lock is held.
        unsafe { (self.progress)(self.start.as_ptr()) };
        reclaim::limit_credit(self.endpoint.region);
    }
}

/// # Safety
/// `endpoint` is open, and has been through `Transfers::attach`.
unsafe extern "C" fn progress(endpoint: *mut u8) {
    // SAFETY: the caller's contract; the endpoint keeps what its context points to.
    let own = unsafe {
        &*std::ptr::with_exposed_provenance::<Transfers>(Place::new(endpoint).get(CONTEXT))
    };
    own.state.lock().progress(&own.provider);
}

//! The event queue that a domain's connections share, and what it says of each.

use super::{
    ConnectError,
    event_queue::{Entry, EventQueue},
    watchers::Watchers,
};
use crate::{
    domain::Domain,
    engine::slot::Token,
    error::{Error, Result},
    port::{Bindings, Port, PortInner},
    progress::{
        drivers::{Attendance, Progress},
        sleep::Sleep,
    },
    sync::{Handle, Threading, WeakHandle},
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

/// A read takes every lock of the domain and a system call, so waits for other things make one only
/// this often.
const READ_INTERVAL: Duration = Duration::from_millis(1);
const MOST_PER_READ: usize = 1 << 12;
/// How long a receive may look for a message that the provider has kept from a peer that has gone.
const LAST_CALL: Duration = Duration::from_millis(250);

/// What is known of one connection.
#[derive(Default)]
pub(super) struct Status {
    /// The private data of the answer, if the handshake succeeded.
    pub(super) handshake: OnceLock<Result<Vec<u8>, ConnectError>>,
    pub(super) ended: OnceLock<()>,
    pub(super) watchers: Arc<Watchers>,
}

struct Line<M: Threading> {
    status: Arc<Status>,
    port: WeakHandle<PortInner<M>, M>,
}

/// A connection whose peer has gone, with the receives that it was last seen to have, and since
/// when.
struct Straggler<M: Threading> {
    port: WeakHandle<PortInner<M>, M>,
    receives: Vec<Token>,
    since: Instant,
}

pub(super) struct ConnectionEvents<M: Threading> {
    queue: EventQueue,
    /// By the address of the endpoint.
    lines: Mutex<HashMap<usize, Line<M>>>,
    stragglers: Mutex<Vec<Straggler<M>>>,
    /// `None` after a sleep, which an entry may have ended.
    last_read: Mutex<Option<Instant>>,
    attendance: Arc<Attendance>,
    domain: Domain<M>,
}

impl<M: Threading> ConnectionEvents<M> {
    /// Finds or opens the domain's, and adds its queue to `bindings`.
    pub(super) fn of(domain: &Domain<M>, bindings: &mut Bindings<M>) -> Result<Handle<Self, M>> {
        if let Some(vector) = &bindings.vector {
            domain.0.check_owns("address vector", &vector.0.domain.0)?;
            return Err(Error::invalid(
                "a connection has one peer, and takes no address vector",
            ));
        }
        let mut extensions = domain.0.extensions.lock();
        let known = extensions.get::<Option<WeakHandle<Self, M>>>();
        let events = match known.as_ref().and_then(WeakHandle::upgrade) {
            Some(events) => events,
            None => Self::open(domain)?,
        };
        *known = Some(events.downgrade());
        bindings.event_queue = Some(events.queue.fid.clone());
        Ok(events)
    }

    fn open(domain: &Domain<M>) -> Result<Handle<Self, M>> {
        let events = Handle::new(Self {
            queue: EventQueue::open(&domain.0, &domain.0.fid)?,
            lines: Mutex::default(),
            stragglers: Mutex::default(),
            last_read: Mutex::default(),
            attendance: Arc::default(),
            domain: domain.clone(),
        });
        domain.0.drivers.add(&events.attendance, events.downgrade());
        Ok(events)
    }

    /// Has `begin` start the handshake of a new endpoint, with no other thread inside the domain.
    pub(super) fn add(
        &self,
        port: &Port<M>,
        status: &Arc<Status>,
        begin: impl FnOnce(*mut sys::fid_ep) -> Result<()>,
    ) -> Result<()> {
        // Entries may be left from an endpoint that had the same address.
        self.read()?;
        let line = Line {
            status: status.clone(),
            port: port.0.downgrade(),
        };
        let _former = self.lines.lock().insert(key(port), line);
        port.0.fid.exclusively(|_| begin(port.0.fid.raw()))
    }

    pub(super) fn remove(&self, port: &Port<M>, status: &Arc<Status>) {
        let mut lines = self.lines.lock();
        let is_own = lines
            .get(&key(port))
            .is_some_and(|line| Arc::ptr_eq(&line.status, status));
        is_own.then(|| lines.remove(&key(port)));
    }

    fn statuses(&self) -> Vec<Arc<Status>> {
        self.lines
            .lock()
            .values()
            .map(|line| line.status.clone())
            .collect()
    }

    /// Passes on what is in the queue. True if that was anything.
    pub(super) fn read(&self) -> Result<bool> {
        let mut changed = Vec::new();
        let result = self.queue.reading(|read| {
            for _ in 0..MOST_PER_READ {
                let Some(entry) = read()? else { break };
                changed.extend(self.record(entry));
            }
            Ok(())
        });
        for (line, has_ended) in &changed {
            if *has_ended {
                if let Some(port) = line.port.upgrade() {
                    self.hang_up(&port);
                }
                let _ = line.status.ended.set(());
            }
            line.status.watchers.wake();
        }
        result.map(|()| !changed.is_empty())
    }

    /// Runs under the domain's locks, so that a handshake is recorded before the end that follows
    /// it.
    fn record(&self, entry: Entry) -> Option<(Line<M>, bool)> {
        let (subject, outcome) = match entry {
            Entry::Connected { subject, data } => (subject, Ok(data)),
            Entry::Shutdown { subject } => (subject, Err(Error::disconnected().into())),
            Entry::Failed {
                subject,
                error,
                data,
            } => (subject, Err(ConnectError { error, data })),
            Entry::Request { .. } | Entry::Other => return None,
        };
        let lines = self.lines.lock();
        let has_ended = outcome.is_err();
        let Line { status, port } = lines.get(&subject)?;
        let _ = status.handshake.set(outcome);
        Some((
            Line {
                status: status.clone(),
                port: port.clone(),
            },
            has_ended,
        ))
    }

    /// Providers go on taking operations after the peer has gone, and some never complete them.
    fn hang_up(&self, port: &Handle<PortInner<M>, M>) {
        if port.info.quirks().keeps_messages_after_shutdown {
            port.transmit
                .queue
                .with(|state| state.shut(port.transmit.lane, &Error::disconnected()));
            let straggler = Straggler {
                port: port.downgrade(),
                receives: Vec::new(),
                since: Instant::now(),
            };
            return self.stragglers.lock().push(straggler);
        }
        port.shut(&Error::disconnected());
        end_receives(port);
    }

    /// Cancels the receives that have found no message in time. True if some are still looking.
    fn tend_stragglers(&self) -> bool {
        let mut stragglers = std::mem::take(&mut *self.stragglers.lock());
        let mut is_looking = false;
        stragglers.retain_mut(|straggler| {
            let Some(port) = straggler.port.upgrade() else {
                return false;
            };
            let receives = port
                .receive
                .queue
                .briefly(|state| state.unfinished(port.receive.lane));
            is_looking |= !receives.is_empty();
            if receives != straggler.receives {
                straggler.receives = receives;
                straggler.since = Instant::now();
            } else if !receives.is_empty() && straggler.since.elapsed() > LAST_CALL {
                end_receives(&port);
            }
            true
        });
        self.stragglers.lock().append(&mut stragglers);
        is_looking
    }
}

/// For a connection whose peer has gone. Without `fi_cancel`, as on verbs, only closing ends them.
fn end_receives<M: Threading>(port: &PortInner<M>) {
    port.cancel_receives();
    if port
        .receive
        .queue
        .briefly(|state| state.lane(port.receive.lane).cannot_cancel)
    {
        port.shut(&Error::disconnected());
        port.close();
    }
}

fn key<M: Threading>(port: &Port<M>) -> usize {
    port.0.fid.raw::<sys::fid>().addr()
}

impl<M: Threading> Progress for WeakHandle<ConnectionEvents<M>, M> {
    fn try_progress(&self) -> bool {
        let Some(events) = self.upgrade() else {
            return false;
        };
        match events.last_read.try_lock() {
            Some(mut last) if last.is_none_or(|last| last.elapsed() >= READ_INTERVAL) => {
                *last = Some(Instant::now())
            }
            _ => return false,
        }
        events.tend_stragglers();
        events.read().unwrap_or(false)
    }

    fn try_arm(&self, sleep: &mut Sleep) {
        let Some(events) = self.upgrade() else { return };
        *events.last_read.lock() = None;
        sleep.needs_timer |= events.tend_stragglers();
        events.queue.arm(sleep);
    }

    fn is_awaited(&self) -> bool {
        self.upgrade().is_some_and(|events| {
            events
                .statuses()
                .iter()
                .any(|status| !status.watchers.is_empty())
        })
    }

    fn wake_futures(&self) {
        for status in self.upgrade().iter().flat_map(|events| events.statuses()) {
            status.watchers.wake();
        }
    }
}

impl<M: Threading> Drop for ConnectionEvents<M> {
    fn drop(&mut self) {
        if self.domain.0.process.is_usable() {
            self.domain.0.drivers.remove(&self.attendance);
        }
    }
}

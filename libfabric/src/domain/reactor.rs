//! Where pending futures meet the tasks that drive their domain.
//!
//! A future leaves its waker with what it waits for, and then *parks*. One task polls the queues for all of them, so
//! only those with a result are woken. Futures never drive for each other, since any may be left unpolled.

use super::{driving::Driving, progress::Drivers, unique_id};
use crate::base::{hash::IntMap, threading::contain};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    task::{Context, Waker},
};

#[cfg(feature = "tokio")]
pub(super) type RuntimeId = tokio::runtime::Id;
#[cfg(not(feature = "tokio"))]
pub(super) type RuntimeId = std::convert::Infallible;

#[derive(Default)]
pub(super) struct Reactor(Mutex<Board>);

/// No waker is cloned, woken or dropped while this is locked.
#[derive(Default)]
struct Board {
    seats: Vec<Seat>,
    /// The futures that nothing signals, by their wakers' data.
    pollers: IntMap<Waker>,
    counts: Counts,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counts {
    /// Each follows a call into the provider, after which `fi_trywait` must be asked again.
    pub(super) parks: u64,
    /// The parks that began a new wait, whose end is likely to be near.
    pub(super) fresh: u64,
}

/// A driving task.
struct Seat {
    id: u64,
    /// The one runtime whose futures rely on it, since another's could outlast it. `None` if the user runs it.
    runtime: Option<RuntimeId>,
    /// Until then, futures wake themselves.
    is_running: bool,
    /// Set while it sleeps.
    waker: Option<Waker>,
}

/// What a driving task learns at the start of a turn.
pub(super) struct Briefing {
    pub(super) counts: Counts,
    pub(super) pollers: usize,
    /// The user runs a task, so no other is needed.
    pub(super) has_users_task: bool,
}

impl Reactor {
    pub(super) fn take_seat(&self) -> u64 {
        self.0.lock().take_seat(None)
    }

    pub(super) fn leave(&self, id: u64) {
        let seat = self.0.lock().seats.extract_if(.., |seat| seat.id == id).next();
        drop(seat);
        self.wake_pollers();
    }

    pub(super) fn begin_turn(&self, id: u64, is_running: bool) -> Briefing {
        let mut board = self.0.lock();
        board.seat(id).is_running = is_running;
        let has_users_task = board.seats.iter().any(|seat| seat.runtime.is_none());
        Briefing { counts: board.counts, pollers: board.pollers.len(), has_users_task }
    }

    /// Has the next park wake the task. False if there has been one since the turn began with `counts`.
    pub(super) fn may_sleep(&self, id: u64, counts: Counts, waker: &Waker) -> bool {
        let mut waker = Some(waker.clone());
        let mut board = self.0.lock();
        std::mem::swap(&mut board.seat(id).waker, &mut waker);
        board.counts == counts
    }

    pub(super) fn wake_pollers(&self) {
        let pollers = std::mem::take(&mut self.0.lock().pollers);
        pollers.into_values().for_each(|waker| contain(|| waker.wake()));
    }

    /// Wakes the driving tasks.
    pub(super) fn rouse(&self) {
        let wakers: Vec<_> = self.0.lock().seats.iter_mut().filter_map(|seat| seat.waker.take()).collect();
        wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
    }
}

impl Board {
    fn take_seat(&mut self, runtime: Option<RuntimeId>) -> u64 {
        let id = unique_id();
        self.seats.push(Seat { id, runtime, is_running: false, waker: None });
        id
    }

    fn seat(&mut self, id: u64) -> &mut Seat {
        self.seats.iter_mut().find(|seat| seat.id == id).expect("a task keeps its seat until it is dropped")
    }
}

impl Drivers {
    /// For a future that is about to return `Pending`, and has left its waker with a queue; `is_fresh` if none was
    /// there. False if no task drives the domain, and the future has been woken to do so itself.
    pub(crate) fn park(self: &Arc<Self>, context: &Context<'_>, is_fresh: bool) -> bool {
        let is_driven = self.call_driver(is_fresh, &mut None);
        if !is_driven {
            context.waker().wake_by_ref();
        }
        is_driven
    }

    /// Sees to it that a future that is about to return `Pending`, and that nothing will wake, is polled again: at
    /// once if no task drives the domain, and otherwise the sooner the more recently anything moved.
    pub(crate) fn keep_polling(self: &Arc<Self>, context: &Context<'_>) {
        let mut poller = Some(context.waker().clone());
        let is_driven = self.call_driver(false, &mut poller);
        poller.filter(|left| !is_driven || !left.will_wake(context.waker())).into_iter().for_each(Waker::wake);
    }

    /// If a task is running, `poller` is exchanged for the waker that had its place.
    fn call_driver(self: &Arc<Self>, is_fresh: bool, poller: &mut Option<Waker>) -> bool {
        let host = Host::current(self.is_shared);
        let runtime = host.as_ref().map(Host::id);
        let mut board = self.reactor.0.lock();
        board.counts.parks += 1;
        board.counts.fresh += u64::from(is_fresh);
        match board.seats.iter_mut().find(|seat| seat.runtime.is_none() || seat.runtime == runtime) {
            Some(seat) if seat.is_running => {
                let sleeper = seat.waker.take();
                *poller = poller.take().and_then(|waker| board.pollers.insert(waker.data().addr() as u64, waker));
                drop(board);
                sleeper.into_iter().for_each(Waker::wake);
                return true;
            }
            Some(_) => {}
            None => {
                if let Some(host) = host {
                    let seat = board.take_seat(runtime);
                    drop(board);
                    host.spawn(Driving::spawned(self, seat));
                }
            }
        }
        false
    }
}

/// A runtime on which a driving task can be started unasked.
#[cfg(feature = "tokio")]
pub(super) struct Host(tokio::runtime::Handle);

#[cfg(feature = "tokio")]
impl Host {
    pub(super) fn current(is_shared: bool) -> Option<Self> {
        let handle = tokio::runtime::Handle::try_current().ok()?;
        (is_shared || handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread).then_some(Self(handle))
    }

    fn id(&self) -> RuntimeId {
        self.0.id()
    }

    fn spawn(&self, task: Driving) {
        self.0.spawn(task);
    }
}

#[cfg(not(feature = "tokio"))]
pub(super) struct Host(RuntimeId);

#[cfg(not(feature = "tokio"))]
impl Host {
    pub(super) fn current(_is_shared: bool) -> Option<Self> {
        None
    }

    fn id(&self) -> RuntimeId {
        self.0
    }

    fn spawn(&self, _task: Driving) {}
}

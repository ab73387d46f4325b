//! Where pending futures meet the tasks that drive their domain.
//!
//! A future leaves its waker with what it waits for, and then *parks*. One task polls the queues
//! for all of them, so only those with a result are woken. Futures never drive for each other,
//! since any may be left unpolled.

use super::host::RuntimeId;
use crate::sync::{contain, unique_id};
use crate::take::take_all_if;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::task::Waker;

#[derive(Default)]
pub(super) struct Reactor(Mutex<Board>);

/// No waker is cloned, woken or dropped while this is locked.
#[derive(Default)]
struct Board {
    seats: Vec<Seat>,
    /// The futures that nothing signals, by their wakers' data.
    pollers: FxHashMap<u64, Waker>,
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
    /// The one runtime whose futures rely on it, since another's could outlast it. `None` if the
    /// user runs it.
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

/// What a future that parks is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    /// A task drives the domain.
    Running,
    NotRunning,
    /// The caller is to start a task on its runtime, with this seat.
    Seated(u64),
}

impl Reactor {
    pub(super) fn call(
        &self,
        runtime: Option<RuntimeId>,
        is_fresh: bool,
        poller: &mut Option<Waker>,
    ) -> Answer {
        let mut board = self.0.lock();
        board.counts.parks += 1;
        board.counts.fresh += u64::from(is_fresh);
        match board
            .seats
            .iter_mut()
            .find(|seat| seat.runtime.is_none() || seat.runtime == runtime)
        {
            Some(seat) if seat.is_running => {
                let sleeper = seat.waker.take();
                *poller = poller
                    .take()
                    .and_then(|waker| board.pollers.insert(waker.data().addr() as u64, waker));
                drop(board);
                if let Some(sleeper) = sleeper {
                    sleeper.wake();
                }
                Answer::Running
            }
            None if runtime.is_some() => Answer::Seated(board.take_seat(runtime)),
            _ => Answer::NotRunning,
        }
    }

    pub(super) fn take_seat(&self) -> u64 {
        self.0.lock().take_seat(None)
    }

    pub(super) fn leave(&self, id: u64) {
        let seat = take_all_if(&mut self.0.lock().seats, |seat| seat.id == id);
        drop(seat);
        self.wake_pollers();
    }

    pub(super) fn begin_turn(&self, id: u64, is_running: bool) -> Briefing {
        let mut board = self.0.lock();
        board.seat(id).is_running = is_running;
        let has_users_task = board.seats.iter().any(|seat| seat.runtime.is_none());
        Briefing {
            counts: board.counts,
            pollers: board.pollers.len(),
            has_users_task,
        }
    }

    /// Has the next park wake the task. False if there has been one since the turn began with
    /// `counts`.
    pub(super) fn may_sleep(&self, id: u64, counts: Counts, waker: &Waker) -> bool {
        let mut waker = Some(waker.clone());
        let mut board = self.0.lock();
        std::mem::swap(&mut board.seat(id).waker, &mut waker);
        board.counts == counts
    }

    pub(super) fn wake_pollers(&self) {
        let pollers = std::mem::take(&mut self.0.lock().pollers);
        for waker in pollers.into_values() {
            contain(|| waker.wake());
        }
    }

    /// Wakes the driving tasks.
    pub(super) fn rouse(&self) {
        let wakers: Vec<_> = self
            .0
            .lock()
            .seats
            .iter_mut()
            .filter_map(|seat| seat.waker.take())
            .collect();
        for waker in wakers {
            contain(|| waker.wake());
        }
    }
}

impl Board {
    fn take_seat(&mut self, runtime: Option<RuntimeId>) -> u64 {
        let id = unique_id();
        self.seats.push(Seat {
            id,
            runtime,
            is_running: false,
            waker: None,
        });
        id
    }

    fn seat(&mut self, id: u64) -> &mut Seat {
        self.seats
            .iter_mut()
            .find(|seat| seat.id == id)
            .expect("a task keeps its seat until it is dropped")
    }
}

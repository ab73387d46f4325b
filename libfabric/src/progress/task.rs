//! The task that polls a domain for its pending futures: it spins briefly, then sleeps.

use super::{
    async_sleep::AsyncSleep,
    drivers::{Drivers, Reach},
    reactor::{Briefing, Reactor},
    sleep::Sleep,
};
use crate::os::process::Process;
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

const SPIN_FOR: Duration = Duration::from_micros(100);
/// A nap is this fraction of the time for which nothing has moved, which bounds the delay that it
/// adds.
const NAP_DIVISOR: u32 = 16;
/// Waking from a nap takes up to four switches of thread, and can cost 200 µs on a virtual machine.
const LONGEST_NAP: Duration = Duration::from_millis(16);
/// The longest while there may be work that does not count as movement, such as peers' reads and
/// writes.
const WATCHFUL_NAP: Duration = Duration::from_millis(4);
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
/// Futures that nothing signals are woken at most this often for each that there is, so that they
/// cannot fill a core.
const PER_POLLER: Duration = Duration::from_micros(10);
/// How often a task that was started unasked looks whether anything still waits.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

pub(crate) struct Driving {
    drivers: Reach,
    reactor: Arc<Reactor>,
    process: Process,
    /// Taken at the first poll, if the user runs the task.
    seat: Option<u64>,
    /// When a task that was started unasked last found itself needed.
    reviewed: Option<Instant>,
    fresh_parks: u64,
    last_moved: Instant,
    pollers_woken: Instant,
    sleep: AsyncSleep,
}

impl Driving {
    pub(crate) fn new(drivers: &Arc<Drivers>) -> Self {
        let now = Instant::now();
        Self {
            drivers: drivers.reach(),
            reactor: drivers.reactor.clone(),
            process: drivers.process,
            seat: None,
            reviewed: None,
            fresh_parks: 0,
            last_moved: now,
            pollers_woken: now,
            sleep: AsyncSleep::default(),
        }
    }

    /// A task that ends by itself once nothing waits.
    pub(super) fn spawned(drivers: &Arc<Drivers>, seat: u64) -> Self {
        let mut task = Self::new(drivers);
        task.seat = Some(seat);
        task.reviewed = Some(task.last_moved);
        task
    }

    fn is_needless(&mut self, drivers: &Drivers, briefing: &Briefing, now: Instant) -> bool {
        let Some(reviewed) = &mut self.reviewed else {
            return false;
        };
        if now - *reviewed < REVIEW_EVERY {
            return briefing.has_users_task;
        }
        *reviewed = now;
        now - self.last_moved >= REVIEW_EVERY && briefing.pollers == 0 && !drivers.is_awaited()
    }

    /// Wakes them if it is time. Otherwise says how long it is until then.
    fn serve_pollers(&mut self, count: usize, nap: Duration, now: Instant) -> Duration {
        let due = self.pollers_woken + nap.max(PER_POLLER.saturating_mul(count as u32));
        if count > 0 && now < due {
            return due - now;
        }
        if count > 0 {
            self.pollers_woken = now;
            self.reactor.wake_pollers();
        }
        LONGEST_SLEEP
    }

    /// Polls the domain. True if the task is now asleep, and `waker` will be woken.
    fn turn(
        &mut self,
        drivers: &Drivers,
        seat: u64,
        briefing: &Briefing,
        now: Instant,
        waker: &Waker,
    ) -> bool {
        let has_new_waits = std::mem::replace(&mut self.fresh_parks, briefing.counts.fresh)
            != briefing.counts.fresh;
        if drivers.progress_all() || has_new_waits {
            self.last_moved = now;
        }
        let quiet = if drivers.spins() {
            Duration::ZERO
        } else {
            now - self.last_moved
        };
        let nap = (quiet / NAP_DIVISOR).min(if drivers.is_target() {
            WATCHFUL_NAP
        } else {
            LONGEST_NAP
        });
        let until_pollers = self.serve_pollers(briefing.pollers, nap, now);
        if quiet < SPIN_FOR {
            return false;
        }
        let mut sleep = Sleep {
            waker: Some(waker.clone()),
            ..Sleep::default()
        };
        drivers.arm_all(&mut sleep);
        // A peer's transfer can need this side's attention without a completion, or a sign on the
        // descriptor.
        let longest = if sleep.needs_timer {
            nap
        } else {
            (quiet * 4).clamp(WATCHFUL_NAP, LONGEST_SLEEP)
        };
        !sleep.is_busy
            && self.reactor.may_sleep(seat, briefing.counts, waker)
            && self.sleep.begin(sleep, longest.min(until_pollers), waker)
    }
}

impl Future for Driving {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if !this.process.is_usable() || this.drivers.is_gone() {
            return Poll::Ready(());
        }
        this.sleep.end();
        let seat = *this.seat.get_or_insert_with(|| this.reactor.take_seat());
        let drivers = this.drivers.upgrade();
        let now = Instant::now();
        let briefing = this.reactor.begin_turn(seat, drivers.is_some());
        let is_asleep = match drivers {
            Some(drivers) if this.is_needless(&drivers, &briefing, now) => return Poll::Ready(()),
            Some(drivers) => this.turn(&drivers, seat, &briefing, now, context.waker()),
            // Another thread is running the runtime of a `Local` domain.
            None => this
                .sleep
                .begin(Sleep::default(), WATCHFUL_NAP, context.waker()),
        };
        if !is_asleep {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Driving {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(std::mem::take(&mut self.sleep));
        }
        let Some(seat) = self.seat else { return };
        self.reactor.leave(seat);
        // They park again, with another task or with none.
        self.drivers
            .upgrade()
            .filter(|_| self.process.is_usable())
            .inspect(|drivers| drivers.wake_futures());
    }
}

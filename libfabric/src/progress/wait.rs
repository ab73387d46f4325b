//! The idle half of every blocking wait: progress the domain, spin, yield, then sleep.

use super::{
    drivers::{Attendance, Drivers},
    sleep::{Alarm, Sleep},
};
use std::{
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

/// Turns between readings of the clock, while spinning.
const TURNS_PER_READING: u32 = if cfg!(loom) { 1 } else { 32 };
/// After this long with nothing moving, other threads get the core between polls.
const YIELD_AFTER: Duration = awake(Duration::from_micros(30));
const SLEEP_AFTER: Duration = awake(Duration::from_micros(300));
/// A timer wakes late, so where there is no descriptor a wait stays awake for longer than most
/// transfers take.
const NAP_AFTER: Duration = awake(Duration::from_millis(4));
const LONGEST_NAP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

/// A model check cannot depend on the clock.
const fn awake(time: Duration) -> Duration {
    if cfg!(loom) { Duration::ZERO } else { time }
}

/// A domain to keep moving, and the queue of it that the waiter polls itself.
pub(crate) type Watched<'a> = (&'a Drivers, Option<&'a Attendance>);

/// Use as: `loop { try, leaving wait.waker() if unfinished; if !wait.idle(..) { timed out } }`.
pub(crate) struct Wait {
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    expired: bool,
    turns: u32,
    quiet_since: Option<Instant>,
    /// Set once the wait is ready to sleep.
    alarm: Option<(Arc<Alarm>, Waker)>,
    drowsy: bool,
    needs_timer: bool,
}

impl Wait {
    #[inline]
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            deadline: None,
            expired: false,
            turns: 0,
            quiet_since: None,
            alarm: None,
            drowsy: false,
            needs_timer: false,
        }
    }

    /// For a wait on something that neither wakes it nor shows on a descriptor.
    pub(crate) fn on_timer(timeout: Option<Duration>) -> Self {
        Self {
            needs_timer: true,
            ..Self::new(timeout)
        }
    }

    /// What the next try must leave behind, because the next `idle` may sleep.
    #[inline]
    pub(crate) fn waker(&self) -> Option<&Waker> {
        self.alarm
            .as_ref()
            .filter(|_| self.drowsy)
            .map(|(_, waker)| waker)
    }

    /// Passes a little time. `moved` says that the last try saw activity. False once the deadline
    /// has passed and the caller has had one more try.
    #[inline]
    pub(crate) fn idle<'a>(
        &mut self,
        mut moved: bool,
        watched: impl IntoIterator<Item = Watched<'a>> + Clone,
    ) -> bool {
        if self.expired {
            return false;
        }
        let mut spins = false;
        for (drivers, own) in watched.clone() {
            drivers.process.pause_at_exit();
            moved |= drivers.progress_others(own);
            spins |= drivers.spins();
        }
        if moved {
            self.quiet_since = None;
            self.drowsy = false;
        }
        self.turns = self.turns.saturating_add(1);
        if self.timeout.is_some()
            || (self.turns >= TURNS_PER_READING && (self.deadline.is_some() || !spins))
        {
            self.turns = 0;
            if let Some(quiet) = self
                .read_clock()
                .filter(|&quiet| !spins && quiet >= YIELD_AFTER)
            {
                self.turns = TURNS_PER_READING;
                self.rest(quiet, &mut watched.into_iter());
            }
        }
        true
    }

    /// How long nothing has moved; `None` at the deadline.
    fn read_clock(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if let Some(timeout) = self.timeout.take() {
            self.deadline = now.checked_add(timeout);
        }
        self.expired = self.deadline.is_some_and(|deadline| now >= deadline);
        (!self.expired).then(|| now - *self.quiet_since.get_or_insert(now))
    }

    fn rest(&mut self, quiet: Duration, watched: &mut dyn Iterator<Item = Watched<'_>>) {
        if quiet < SLEEP_AFTER {
            return std::thread::yield_now();
        }
        if !std::mem::replace(&mut self.drowsy, true) {
            self.alarm = self
                .alarm
                .take()
                .or_else(|| Alarm::of_this_thread().map(|alarm| (alarm.clone(), alarm.waker())));
            return;
        }
        let mut sleep = Sleep {
            needs_timer: self.needs_timer || self.alarm.is_none(),
            ..Sleep::default()
        };
        for (drivers, own) in watched {
            drivers.arm(own, &mut sleep);
        }
        if sleep.is_busy || (sleep.needs_timer && quiet < NAP_AFTER) {
            return std::thread::yield_now();
        }
        let mut longest = if sleep.needs_timer {
            LONGEST_NAP.min(quiet / 32)
        } else {
            LONGEST_SLEEP.min(quiet)
        };
        if let Some(deadline) = self.deadline {
            longest = longest.min(deadline.saturating_duration_since(Instant::now()));
        }
        sleep.sleep(self.alarm.as_ref().map(|(alarm, _)| &**alarm), longest);
    }
}

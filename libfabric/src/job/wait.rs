//! Waiting with a deadline, while something else is kept going.

use super::os::{self, Watch};
use crate::{Error, ErrorKind, Result};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// Called again and again during a wait. It returns the longest that the wait may sleep before
/// calling it again: zero to spin. Its error ends the wait, and the job.
pub(crate) type Progress<'a> = &'a mut dyn FnMut() -> Result<Duration>;

pub(super) fn no_progress() -> Result<Duration> {
    Ok(Duration::MAX)
}

/// How long after a timeout we go on asking who is missing.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// One collective's clock. Moments are measured from its start, so that no timeout can overflow an
/// `Instant`.
pub(super) struct Wait<'a> {
    start: Instant,
    timeout: Duration,
    progress: Progress<'a>,
}

impl<'a> Wait<'a> {
    pub(super) fn new(timeout: Duration, progress: Progress<'a>) -> Self {
        Self {
            start: Instant::now(),
            timeout,
            progress,
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub(super) fn deadline(&self) -> Duration {
        self.timeout
    }

    pub(super) fn end_of_grace(&self) -> Duration {
        self.timeout.saturating_add(GRACE)
    }

    /// The moment `delay` from now, or the deadline if that is sooner.
    pub(super) fn after(&self, delay: Duration) -> Duration {
        self.now().saturating_add(delay).min(self.timeout)
    }

    pub(super) fn expired(&self) -> bool {
        self.now() >= self.timeout
    }

    /// Makes progress, and says how long the caller may now sleep.
    fn step(&mut self, until: Duration) -> Result<Duration> {
        Ok((self.progress)()?.min(until.saturating_sub(self.now())))
    }

    /// Makes progress, then sleeps until one of `watches` is ready. It may return early.
    pub(super) fn poll(&mut self, watches: &mut [Watch], until: Duration) -> Result<()> {
        os::poll(watches, self.step(until)?)
    }
}

/// A call that may block without a bound, on a thread of its own. Dropping this abandons it.
pub(super) struct Task<T>(Receiver<T>);

impl<T: Send + 'static> Task<T> {
    pub(super) fn start(work: impl FnOnce() -> T + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        match thread::Builder::new()
            .name("libfabric-job".into())
            .spawn(move || drop(sender.send(work())))
        {
            Ok(_) => Ok(Self(receiver)),
            Err(error) => Err(Error::new(
                ErrorKind::Exhausted,
                format!("cannot start a thread: {error}"),
            )),
        }
    }

    /// `None` if the moment `until` comes first.
    pub(super) fn result(&self, wait: &mut Wait<'_>, until: Duration) -> Result<Option<T>> {
        loop {
            match self.0.recv_timeout(wait.step(until)?) {
                Ok(value) => return Ok(Some(value)),
                Err(RecvTimeoutError::Timeout) if wait.now() < until => {}
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::new(ErrorKind::Other, "a thread panicked"));
                }
            }
        }
    }
}

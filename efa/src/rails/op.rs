//! The stripes of a read or a write, as one operation.

use super::on_rail;
use libfabric::{
    Domain, Error, ErrorKind, Op, RegionSlice, Result, Shared, Threading, bytemuck::Pod,
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

type Stripe<T, M> = (usize, Op<RegionSlice<T, M>, M>);

/// A read or a write under way, which is over once every stripe is. It can be awaited.
///
/// If a stripe fails, so does the operation, with an error that names the rail; the other stripes
/// may have moved their data. Each stripe keeps the memory alive and registered for as long as its
/// provider may touch it, so the operation and the region can be dropped at any time.
#[must_use = "only waiting tells whether it succeeded"]
pub struct RailOp<T: Pod = u8, M: Threading = Shared> {
    domains: Arc<[Domain<M>]>,
    pending: Vec<Stripe<T, M>>,
    failure: Option<Error>,
}

impl<T: Pod, M: Threading> RailOp<T, M> {
    pub(super) fn new(domains: Arc<[Domain<M>]>, pending: Vec<Stripe<T, M>>) -> Self {
        Self {
            domains,
            pending,
            failure: None,
        }
    }

    /// Leaves a refusal for the wait to report.
    pub(super) fn or_refused(posted: Result<Self>) -> Self {
        posted.unwrap_or_else(|error| Self {
            domains: Arc::new([]),
            pending: Vec::new(),
            failure: Some(error),
        })
    }

    /// Blocks until every stripe is over, keeping all the rails moving meanwhile.
    pub fn wait(self) -> Result<()> {
        self.wait_until(None)
    }

    /// Like [`wait`](Self::wait), but at the deadline cancels the stripes that have not started.
    /// The rest go on.
    pub fn wait_timeout(self, timeout: Duration) -> Result<()> {
        self.wait_until(Some(timeout))
    }

    /// Polls once, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.pending.iter().filter(|(_, op)| !op.is_done()).count() == 0
    }

    fn wait_until(mut self, timeout: Option<Duration>) -> Result<()> {
        libfabric::wait_until(&self.domains, timeout, || self.is_done().then_some(()))?;
        let mut late = None;
        for (rail, op) in std::mem::take(&mut self.pending) {
            if op.is_done() {
                self.record(rail, op.wait().err().map(Error::from));
            } else {
                op.cancel();
                late.get_or_insert(rail);
            }
        }
        if let Some((rail, timeout)) = late.zip(timeout) {
            let message = format!("the stripe did not complete within {timeout:?}");
            self.record(rail, Some(Error::new(ErrorKind::TimedOut, message)));
        }
        self.outcome()
    }

    fn record(&mut self, rail: usize, error: Option<Error>) {
        if self.failure.is_none() {
            self.failure = error.map(|error| on_rail(rail, self.domains[rail].info(), error));
        }
    }

    fn outcome(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl<T: Pod, M: Threading> Unpin for RailOp<T, M> {}

impl<T: Pod, M: Threading> Future for RailOp<T, M> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain_mut(|(rail, op)| {
            let polled = Pin::new(op).poll(context);
            polled
                .map(|result| self.record(*rail, result.err().map(Error::from)))
                .is_pending()
        });
        self.pending = pending;
        if self.pending.is_empty() {
            Poll::Ready(self.outcome())
        } else {
            Poll::Pending
        }
    }
}

impl<T: Pod, M: Threading> fmt::Debug for RailOp<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rails: Vec<_> = self.pending.iter().map(|(rail, _)| rail).collect();
        f.debug_struct("RailOp")
            .field("rails", &rails)
            .field("failure", &self.failure)
            .finish()
    }
}

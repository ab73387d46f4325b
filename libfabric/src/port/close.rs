//! Closing an endpoint that has operations under way.
//!
//! Where the provider cannot be trusted to close over an operation, the endpoint *lingers*: its
//! operations are reported as closed, without their buffers, and it is closed for real once the
//! provider has completed them all. If that never happens, it is leaked with them.

use super::{
    close_group::CloseGroup,
    inner::{Port, PortInner},
    remains::Remains,
    side::Side,
};
use crate::{
    engine::{
        State,
        slot::{Phase, Token},
    },
    error::{Error, Result},
    ffi::request::Verb,
    progress::wait::Wait,
    sync::{Handle, Threading, debug},
    take::TakeIf,
};
use std::{
    any::Any,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

/// How long a close waits for operations that stand in its way.
const PATIENCE: Duration = Duration::from_millis(100);

impl<M: Threading> Port<M> {
    pub(super) fn lend_closer(&self) {
        let port = self.0.downgrade();
        let mut closer: Arc<dyn Fn()> = Arc::new(move || {
            if let Some(port) = port.upgrade() {
                port.close();
            }
        });
        let remains = self.0.remains.lock().clone();
        if let Some(member_of) = remains
            .as_ref()
            .and_then(|remains| remains.bindings.sharing.member_of.as_ref())
        {
            closer = member_of.enrol(self.0.id, closer);
        }
        for side in self.0.sides() {
            side.queue
                .briefly(|state| state.lane(side.lane).closer = Some(closer.clone()));
        }
    }

    /// Waits until every transmit posted so far is over.
    pub(crate) fn flush(&self, timeout: Duration) -> Result<()> {
        let Side { queue, lane } = &self.0.transmit;
        self.0.domain.0.check()?;
        let mut left = queue.briefly(|state| state.unfinished(*lane));
        let flushed = queue.wait_for(Some(timeout), |state| all_over(state, &mut left))?;
        flushed.ok_or_else(|| {
            let count = queue.briefly(|state| state.unfinished(*lane).len());
            Error::timed_out(&format!("{count} transmits did not complete"), timeout)
        })
    }

    /// Awaits every transmit posted before the first poll.
    pub(crate) async fn flushed(&self) -> Result<()> {
        let mut left = None;
        poll_fn(|context| {
            let Side { queue, lane } = &self.0.transmit;
            if queue
                .try_for(|state| {
                    let left = left.get_or_insert_with(|| state.unfinished(*lane));
                    all_over(state, left)
                })?
                .is_some()
            {
                return Poll::Ready(Ok(()));
            }
            queue.domain.0.drivers.keep_polling(context);
            Poll::Pending
        })
        .await
    }
}

fn all_over(state: &State, left: &mut Vec<Token>) -> Option<()> {
    while left
        .take_next_if(|token| !matches!(state.phase(*token), Phase::Queued | Phase::Submitted))
        .is_some()
    {}
    left.is_empty().then_some(())
}

impl<M: Threading> PortInner<M> {
    /// Refuses further operations with `reason`, and fails those that the provider has not seen.
    pub(crate) fn shut(&self, reason: &Error) {
        for Side { queue, lane } in self.sides() {
            queue.with(|state| {
                state.drain();
                state.shut(*lane, reason);
            });
        }
    }

    /// The process must be usable.
    pub(crate) fn close(&self) {
        let Some(remains) = self.remains.lock().take() else {
            return;
        };
        debug!("closing endpoint #{}", self.id);
        self.swallow_unread();
        self.shut(&Error::closed());
        if let Some(group) = remains
            .bindings
            .sharing
            .member_of
            .as_ref()
            .and_then(|member_of| member_of.leave(self.id))
        {
            debug!(
                "endpoint #{} waits for the rest of its contexts to close",
                self.id
            );
            return self.park(remains, group);
        }
        if self
            .sides()
            .iter()
            .any(|side| side.queue.briefly(|state| state.must_leak(side.lane)))
        {
            // No close will end them.
            self.cancel_receives();
        }
        if !self.is_at_risk() {
            return;
        }
        self.cancel_receives();
        let mut wait = Wait::on_timer(Some(PATIENCE));
        while self.is_at_risk() {
            if self.process.is_exiting() || !wait.idle(false, [(&*self.domain.0.drivers, None)]) {
                if self.is_guarded && !self.fid.has_dependents() {
                    // The wait was for the sake of a peer in C, which can crash as it answers.
                    return;
                }
                debug!(
                    "endpoint #{} lingers until the provider has ended its operations",
                    self.id
                );
                for Side { queue, lane } in self.sides() {
                    queue.with(|state| state.linger(*lane, Box::new(remains.clone())));
                }
                return;
            }
        }
    }

    /// The port has been shut.
    fn park(&self, remains: Handle<Remains<M>, M>, group: Handle<CloseGroup, M>) {
        self.cancel_receives();
        let is_at_risk = self.is_at_risk();
        for Side { queue, lane } in self.sides() {
            let held: Box<dyn Any> = if is_at_risk {
                Box::new(group.clone())
            } else {
                Box::new(())
            };
            queue.with(|state| state.linger(*lane, held));
        }
        group.park(self.id, Box::new(remains));
    }

    pub(crate) fn cancel_receives(&self) {
        self.receive
            .queue
            .with(|state| state.cancel_receives(self.receive.lane));
    }

    pub(crate) fn is_at_risk(&self) -> bool {
        let quirks = self.info.quirks();
        let may_be_anothers = self.domain.0.sharers.load(Relaxed) > 1;
        // Its regions close first, and any operation may be using one.
        let has_regions = self.fid.has_dependents();
        let is_risky = |verb: Verb, len| {
            let is_long_send =
                matches!(verb, Verb::Send | Verb::TaggedSend) && len > self.info.inject_size();
            has_regions
                || (verb == Verb::TaggedReceive && may_be_anothers)
                || ((is_long_send || verb.is_atomic()) && quirks.cannot_close_on_request)
                || (is_long_send
                    && verb == Verb::TaggedSend
                    && quirks.cannot_close_on_long_tagged_send)
                || (verb.fills() && quirks.cannot_close_on_receive)
                || (!verb.is_receive() && quirks.cannot_close_on_transmit)
        };
        self.sides().into_iter().any(|Side { queue, lane }| {
            queue.with(|state| {
                state.drain();
                state.has_submitted(*lane, is_risky) || state.has_triggers(*lane)
            })
        })
    }
}

impl<M: Threading> Drop for PortInner<M> {
    fn drop(&mut self) {
        if self.process.is_usable() {
            self.close();
            for side in self.sides() {
                side.queue.with(|state| state.detach(side.lane));
            }
        } else {
            // Its lanes stay in use, so no other holder of the C object, such as a region, may
            // close it.
            std::mem::forget(self.remains.get_mut().take());
        }
    }
}

//! Awaiting what is not an operation: events and counts.

use super::{CompletionQueue, Counter, queue::next_event};
use crate::{
    engine::{Interest, State, events::Event},
    error::Result,
    sync::{Threading, unique_id},
};
use std::{future::poll_fn, task::Poll};

/// Takes a future's waker out of the queue when the future is dropped.
struct Watch<'a, M: Threading> {
    queue: &'a CompletionQueue<M>,
    interest: Interest,
}

impl<M: Threading> Drop for Watch<'_, M> {
    fn drop(&mut self) {
        if self.queue.0.process.is_usable() {
            self.queue
                .0
                .with(|state| state.forget_interest(self.interest));
        }
    }
}

impl<M: Threading> CompletionQueue<M> {
    /// Awaits an event, and takes it. Dropping the future loses nothing.
    pub async fn event(&self) -> Result<Event> {
        self.watch(None, next_event).await
    }

    /// Awaits `count` writes with the immediate `data`, and takes their events. Dropping the future
    /// loses nothing.
    pub async fn immediates(&self, data: u64, count: usize) -> Result<()> {
        self.watch(Some((data, count)), |state| {
            state.events.take_immediates(data, count).then_some(())
        })
        .await
    }

    async fn watch<R>(
        &self,
        immediates: Option<(u64, usize)>,
        look: impl Fn(&mut State) -> Option<R>,
    ) -> Result<R> {
        let (queue, watch) = (
            &self.0,
            Watch {
                queue: self,
                interest: Interest {
                    immediates,
                    id: unique_id(),
                },
            },
        );
        poll_fn(|context| {
            if let Some(found) = queue.try_for(&look)? {
                return Poll::Ready(Ok(found));
            }
            let mut waker = Some(context.waker().clone());
            let found = queue.with(|state| {
                look(state).ok_or_else(|| {
                    waker
                        .take()
                        .is_some_and(|waker| state.watch_events(watch.interest, waker))
                })
            });
            match found {
                Ok(found) => Poll::Ready(Ok(found)),
                Err(is_fresh) => {
                    queue.domain.0.drivers.park(context, is_fresh);
                    Poll::Pending
                }
            }
        })
        .await
    }
}

impl<M: Threading> Counter<M> {
    /// Awaits at least `threshold` successes, and gives the count. It fails as
    /// [`wait_reached`](Self::wait_reached) does.
    pub async fn reached(&self, threshold: u64) -> Result<u64> {
        let domain = &self.0.domain;
        let mut last = None;
        poll_fn(move |context| {
            domain.progress()?;
            let count = self.count_towards(threshold)?;
            if count >= threshold {
                return Poll::Ready(Ok(count));
            }
            // Counted operations may leave nothing in a queue to show that the domain is busy.
            if last.replace(count) != Some(count) {
                domain.0.drivers.park(context, true);
            }
            domain.0.drivers.keep_polling(context);
            Poll::Pending
        })
        .await
    }
}

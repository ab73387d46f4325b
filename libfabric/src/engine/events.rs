//! Completions that belong to no operation.

use crate::{address::Peer, error::Error};
use rustc_hash::FxHashMap;
use std::{
    collections::{BTreeMap, VecDeque},
    task::Waker,
};

/// A completion that belongs to no [`Op`](crate::Op). A queue keeps each until it is taken.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let region = MemoryRegion::new(&b, &Memory::<u8>::zeroed(5)?, Access::REMOTE_WRITE)?;
/// a.write(to_b, b"hello", &region.remote()).data(42).wait()?;
/// let event = b.receive_queue().wait_event(std::time::Duration::from_secs(10))?;
/// assert!(matches!(event, Event::RemoteWrite { data: 42, .. }));
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// A peer's write or atomic that carried immediate data has been carried out.
    #[non_exhaustive]
    RemoteWrite {
        /// The immediate data.
        data: u64,
        /// The writer, with [`Caps::SOURCE`](crate::Caps::SOURCE), if it is in the address vector
        /// and all the endpoints of the queue share that.
        source: Option<Peer>,
    },
    /// An operation failed whose `Op` had been dropped, or that had none; or the provider itself
    /// did.
    Error(Error),
    /// The value given to [`CompletionQueue::signal`](crate::CompletionQueue::signal).
    Signal(u64),
}

#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    /// How many writes in `queue` carry each value.
    immediates: FxHashMap<u64, usize>,
    pub(super) watchers: Watchers,
}

impl Events {
    pub(super) fn push(&mut self, event: Event) {
        let mut immediates = None;
        if let Event::RemoteWrite { data, .. } = event {
            let count = self.immediates.entry(data).or_default();
            *count += 1;
            immediates = Some((data, *count));
        }
        self.watchers.notice(immediates);
        self.queue.push_back(event);
    }

    /// For an error that each poll may give again.
    pub(super) fn push_once(&mut self, error: Error) {
        if !matches!(self.queue.back(), Some(Event::Error(last)) if last.code() == error.code()) {
            self.push(Event::Error(error));
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        let event = self.queue.pop_front()?;
        if let Event::RemoteWrite { data, .. } = event {
            self.uncount(data, 1);
        }
        Some(event)
    }

    pub(crate) fn immediates(&self, data: u64) -> usize {
        self.immediates.get(&data).copied().unwrap_or(0)
    }

    /// Removes `count` writes that carry `wanted`, or none if there are fewer.
    pub(crate) fn take_immediates(&mut self, wanted: u64, count: usize) -> bool {
        if self.immediates(wanted) < count {
            return false;
        }
        let mut left = count;
        let mut others = Vec::new();
        while left > 0 {
            match self
                .queue
                .pop_front()
                .expect("the count is of events in the queue")
            {
                Event::RemoteWrite { data, .. } if data == wanted => left -= 1,
                other => others.push(other),
            }
        }
        for other in others.into_iter().rev() {
            self.queue.push_front(other);
        }
        self.uncount(wanted, count);
        true
    }

    fn uncount(&mut self, data: u64, count: usize) {
        match self.immediates(data) - count {
            0 => self.immediates.remove(&data),
            left => self.immediates.insert(data, left),
        };
    }
}

/// Names a future that waits for events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interest {
    /// The immediate data that it wants, and how many times; `None` for any event.
    pub(crate) immediates: Option<(u64, usize)>,
    pub(crate) id: u64,
}

#[derive(Default)]
pub(super) struct Watchers {
    pub(super) waiting: BTreeMap<Interest, Waker>,
    /// Woken by the driving task, so that reading completions need not look here.
    pub(super) due: Vec<Waker>,
}

impl Watchers {
    /// An event has come. `immediates` is its data, and how many with that there now are.
    pub(super) fn notice(&mut self, immediates: Option<(u64, usize)>) {
        if self.waiting.is_empty() {
            return;
        }
        for immediates in [None].into_iter().chain(immediates.map(Some)) {
            let satisfied = Interest { immediates, id: 0 }..=Interest {
                immediates,
                id: u64::MAX,
            };
            while let Some((&interest, _)) = self.waiting.range(satisfied.clone()).next() {
                self.due.extend(self.waiting.remove(&interest));
            }
        }
    }

    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(event: &Event) -> (bool, u64) {
        match *event {
            Event::RemoteWrite { data, .. } => (true, data),
            Event::Signal(value) => (false, value),
            Event::Error(_) => unreachable!("none is pushed"),
        }
    }

    #[test]
    fn events_keep_their_order_around_the_writes_that_are_taken() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut events = Events::default();
            let mut expected = VecDeque::new();
            for _ in 0..300 {
                let data = random.u64(..3);
                let arrived = expected
                    .iter()
                    .filter(|&&event| event == (true, data))
                    .count();
                assert_eq!(events.immediates(data), arrived, "seed {seed}");
                match random.u8(..5) {
                    0 => assert_eq!(
                        events.pop().as_ref().map(summary),
                        expected.pop_front(),
                        "seed {seed}"
                    ),
                    1 => {
                        let mut left = random.usize(..4);
                        assert_eq!(
                            events.take_immediates(data, left),
                            left <= arrived,
                            "seed {seed}"
                        );
                        if left <= arrived {
                            expected.retain(|&event| {
                                let is_taken = left > 0 && event == (true, data);
                                left -= usize::from(is_taken);
                                !is_taken
                            });
                        }
                    }
                    kind => {
                        let event = if kind == 2 {
                            Event::Signal(data)
                        } else {
                            Event::RemoteWrite { data, source: None }
                        };
                        expected.push_back(summary(&event));
                        events.push(event);
                    }
                }
            }
        }
    }
}

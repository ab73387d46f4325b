//! Completions that belong to no operation.
#![allow(unsafe_code)]

use super::{State, watchers::Watchers};
use crate::{address::Peer, error::Error};
use libfabric_sys as sys;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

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
        /// The writer, with [`Caps::SOURCE`](crate::Caps::SOURCE), if it is in the address vector and all the
        /// endpoints of the queue share that.
        source: Option<Peer>,
    },
    /// An operation failed whose `Op` had been dropped, or that had none; or the provider itself did.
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
        let (mut left, mut others) = (count, Vec::new());
        while left > 0 {
            match self.queue.pop_front().expect("the count is of events in the queue") {
                Event::RemoteWrite { data, .. } if data == wanted => left -= 1,
                other => others.push(other),
            }
        }
        others.into_iter().rev().for_each(|other| self.queue.push_front(other));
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

impl State {
    /// Collects the errors that a provider reports on its endpoints' own event queues.
    pub(crate) fn read_event_queues(&mut self) {
        const MOST: usize = 64;
        for queue in self.lanes.iter().flatten().filter_map(|lane| lane.setup.event_queue.as_ref()) {
            for _ in 0..MOST {
                let mut entry = sys::fi_eq_err_entry::default();
                // SAFETY: the event queue is open, and only its one lane reads it, under this lock.
                if unsafe { sys::fi_eq_readerr(queue.raw(), &mut entry, 0) } <= 0 {
                    break;
                }
                let error = Error::from_code("fi_eq_readerr", entry.err);
                self.events.push(Event::Error(error.with_provider_text(entry.prov_errno, "outside any operation")));
            }
        }
    }
}

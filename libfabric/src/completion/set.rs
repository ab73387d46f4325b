//! Many operations, taken in the order in which they end.

use super::{Op, OpResult, Outcome};
use crate::{
    engine::{Queue, slot::Token},
    error::{Error, Result},
    progress::wait::Wait,
    sync::{Handle, Shared, Threading},
};
use std::{
    fmt,
    mem::{self, ManuallyDrop},
    task::{Context, Poll, Waker},
    time::Duration,
};

/// Operations under way, each with a key, that are taken as they end. The cost of taking one does
/// not depend on how many there are. They may be on different endpoints, queues and domains.
///
/// ```
/// use libfabric::{Domain, Endpoint, Hints, OpSet};
///
/// let endpoint = Endpoint::open(&Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?)?;
/// let itself = endpoint.insert(&endpoint.address()?)?;
/// let mut receives = OpSet::new();
/// for tag in 0..3 {
///     receives.insert(tag, endpoint.recv(vec![0u8; 8]).tag(tag).post()?);
/// }
/// endpoint.send(itself, b"second").tag(1).wait()?;
/// let (key, received) = receives.wait_next().expect("the set is not empty");
/// assert_eq!((key, received?.message()), (1, &b"second"[..]));
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct OpSet<T, K = (), M: Threading = Shared> {
    /// Operations that were over when they were posted.
    finished: Vec<(K, T)>,
    /// Older ones, the oldest last. Two stacks cost less than a ring.
    older: Vec<(K, T)>,
    /// The others. Dropped before `queues`, which must outlive every mention of their lists.
    entries: Vec<Entry<T, K, M>>,
    first_vacant: usize,
    occupied: usize,
    /// Entries that are over, the oldest last.
    ready: Vec<u32>,
    /// Taken from `finished` since the last poll, which must not starve the rest.
    unpolled: u32,
    queues: Vec<Membership<M>>,
    /// Whose turn it is, so that one busy queue does not starve the rest.
    turn: usize,
}

enum Entry<T, K, M: Threading> {
    Occupied(K, Op<T, M>),
    /// With the next vacant one, or the end of the entries.
    Vacant(usize),
}

/// The set's list in one queue.
struct Membership<M: Threading> {
    queue: Handle<Queue<M>, M>,
    list: u32,
    /// Operations that the list has yet to yield.
    awaited: usize,
}

impl<M: Threading> Drop for Membership<M> {
    fn drop(&mut self) {
        if self.queue.process.is_usable() {
            self.queue.with(|state| state.waiters.close_list(self.list));
        }
    }
}

impl<T: Outcome, K, M: Threading> OpSet<T, K, M> {
    /// An empty set.
    pub fn new() -> Self {
        Self {
            finished: Vec::new(),
            older: Vec::new(),
            entries: Vec::new(),
            first_vacant: 0,
            occupied: 0,
            ready: Vec::new(),
            unpolled: 0,
            queues: Vec::new(),
            turn: 0,
        }
    }

    /// The number of operations whose results have not been taken.
    #[inline]
    pub fn len(&self) -> usize {
        self.finished.len() + self.older.len() + self.occupied
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds an operation. Keys need not differ.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn insert(&mut self, key: K, op: Op<T, M>) {
        // Out of reach of unwinding, which would have it kept in memory throughout.
        let op = match op.take_if_done() {
            Ok(value) => return self.finished.push((key, value)),
            Err(op) => ManuallyDrop::new(op),
        };
        let place = self.first_vacant;
        self.enlist(op.pending(), place as u32);
        if place == self.entries.len() {
            self.add_entry();
        }
        let entry = &mut self.entries[place];
        let Entry::Vacant(next) = *entry else {
            unreachable!("the vacant entries are linked")
        };
        mem::forget(mem::replace(
            entry,
            Entry::Occupied(key, ManuallyDrop::into_inner(op)),
        ));
        self.first_vacant = next;
        self.occupied += 1;
    }

    #[cold]
    fn add_entry(&mut self) {
        self.entries.push(Entry::Vacant(self.entries.len() + 1));
    }

    /// Sees to it that `entry` gets into `ready`.
    #[inline(always)]
    fn enlist(&mut self, pending: Option<(&Handle<Queue<M>, M>, Token)>, entry: u32) {
        if let (Some((queue, token)), Some(member)) = (pending, self.queues.first_mut()) {
            if member.queue.is(queue)
                && queue.process.is_surely_usable()
                && queue.briefly(|state| state.join_list_fast(token, member.list, entry))
            {
                member.awaited += 1;
                return;
            }
        }
        self.enlist_slow(pending.map(|(queue, token)| (queue.clone(), token)), entry);
    }

    #[cold]
    #[inline(never)]
    fn enlist_slow(&mut self, pending: Option<(Handle<Queue<M>, M>, Token)>, entry: u32) {
        if let Some((queue, token)) = pending.filter(|(queue, _)| queue.process.is_usable()) {
            let known = self
                .queues
                .iter()
                .position(|member| member.queue.is(&queue));
            let place = known.unwrap_or_else(|| self.add_queue(&queue));
            let member = &mut self.queues[place];
            if queue.with(|state| state.join_list(token, member.list, entry)) {
                member.awaited += 1;
                return;
            }
        }
        self.ready.push(entry);
    }

    #[cold]
    fn add_queue(&mut self, queue: &Handle<Queue<M>, M>) -> usize {
        const MOST_IDLE: usize = 32;
        if self
            .queues
            .iter()
            .filter(|member| member.awaited == 0)
            .count()
            >= MOST_IDLE
        {
            self.queues.retain(|member| member.awaited > 0);
        }
        self.queues.push(Membership {
            queue: queue.clone(),
            list: queue.briefly(|state| state.waiters.open_list()),
            awaited: 0,
        });
        self.queues.len() - 1
    }

    /// Blocks until an operation is over, and gives its key and result. `None` if the set is empty.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait_next(&mut self) -> Option<(K, OpResult<T>)> {
        if !self.has_result() {
            self.wait_until_ready(None);
        }
        self.take_ready()
    }

    /// Like [`wait_next`](Self::wait_next), but fails with [`TimedOut`](crate::ErrorKind::TimedOut)
    /// at the deadline. No operation is cancelled.
    pub fn wait_next_timeout(&mut self, timeout: Duration) -> Result<Option<(K, OpResult<T>)>> {
        if !self.has_result() {
            self.wait_until_ready(Some(timeout));
        }
        match self.take_ready() {
            None if !self.is_empty() => Err(Error::timed_out(
                &format!("none of {} operations ended", self.len()),
                timeout,
            )),
            next => Ok(next),
        }
    }

    /// Polls once; `None` if no operation is over.
    #[inline]
    pub fn try_next(&mut self) -> Option<(K, OpResult<T>)> {
        if !self.has_result() && !self.collect(None) {
            for member in self.awaited() {
                member
                    .queue
                    .domain
                    .0
                    .drivers
                    .progress_others(Some(&member.queue.attendance));
            }
        }
        self.take_ready()
    }

    /// Awaits the next operation that is over; `None` if the set is empty. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self) -> Option<(K, OpResult<T>)> {
        std::future::poll_fn(|context| self.poll_ready(context)).await
    }

    pub(crate) fn poll_ready(&mut self, context: &Context<'_>) -> Poll<Option<(K, OpResult<T>)>> {
        let next = self.try_next();
        if next.is_some() || self.is_empty() {
            return Poll::Ready(next);
        }
        for member in self.awaited() {
            let waker = context.waker().clone();
            let is_fresh = member
                .queue
                .with(|state| state.waiters.watch_list(member.list, waker));
            member.queue.domain.0.drivers.park(context, is_fresh);
        }
        Poll::Pending
    }

    /// [Cancels](Op::cancel) the operations whose keys `select` takes. Their results still come
    /// from the set.
    pub fn cancel(&self, mut select: impl FnMut(&K) -> bool) {
        for (.., op) in occupants(&self.entries).filter(|(_, key, _)| select(key)) {
            op.cancel();
        }
    }

    #[inline(always)]
    fn has_result(&self) -> bool {
        !self.older.is_empty() || !self.ready.is_empty() || !self.finished.is_empty()
    }

    fn awaited(&self) -> impl Iterator<Item = &Membership<M>> + Clone {
        self.queues.iter().filter(|member| member.awaited > 0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_ready(&mut self) -> Option<(K, OpResult<T>)> {
        let Some(place) = self.ready.pop() else {
            if self.occupied > 0 {
                self.collect_now_and_then();
            }
            if self.older.is_empty() {
                self.turn_finished_over();
            }
            return self.older.pop().map(|(key, value)| (key, Ok(value)));
        };
        let vacated = mem::replace(
            &mut self.entries[place as usize],
            Entry::Vacant(self.first_vacant),
        );
        let Entry::Occupied(key, op) = vacated else {
            unreachable!("only an occupied entry is ready")
        };
        self.first_vacant = place as usize;
        self.occupied -= 1;
        Some((key, op.take_success(false).or_else(|op| op.wait_slow(None))))
    }

    #[inline(never)]
    fn turn_finished_over(&mut self) {
        mem::swap(&mut self.older, &mut self.finished);
        self.older.reverse();
    }

    #[inline(never)]
    fn collect_now_and_then(&mut self) {
        const MOST_UNPOLLED: u32 = 32;
        self.unpolled += u32::from(self.len() > self.occupied);
        if self.unpolled == MOST_UNPOLLED {
            self.unpolled = 0;
            self.collect(None);
        }
    }

    /// Fills `ready`, which is empty, from the first queue that has anything. True if anything
    /// moved.
    #[inline(never)]
    fn collect(&mut self, alarm: Option<&Waker>) -> bool {
        let mut moved = false;
        for _ in 0..self.queues.len() {
            self.turn = if self.turn + 1 < self.queues.len() {
                self.turn + 1
            } else {
                0
            };
            let Membership {
                queue,
                list,
                awaited,
            } = &mut self.queues[self.turn];
            if *awaited == 0 {
                continue;
            }
            if !queue.process.is_usable() {
                // Each gives the reason when it is taken.
                let is_stuck =
                    |op: &Op<T, M>| op.pending().is_some_and(|(other, _)| other.is(queue));
                let stuck = occupants(&self.entries).filter(|(.., op)| is_stuck(op));
                self.ready.extend(stuck.map(|(place, ..)| place));
                // The queue may yet list these entries, so its list is never read or reused.
                mem::forget(self.queues.swap_remove(self.turn));
                return true;
            }
            moved |= queue.with(|state| {
                let moved = state.waiters.take_ready(*list, &mut self.ready) || {
                    let moved = state.poll();
                    state.waiters.take_ready(*list, &mut self.ready) || moved
                };
                alarm
                    .filter(|_| !moved)
                    .inspect(|&alarm| state.waiters.add_sleeper(alarm.clone()));
                moved
            });
            if !self.ready.is_empty() {
                *awaited -= self.ready.len();
                self.ready.reverse();
                break;
            }
        }
        moved
    }

    #[inline(never)]
    fn wait_until_ready(&mut self, timeout: Option<Duration>) {
        let mut wait = Wait::new(timeout);
        while !self.is_empty() {
            let moved = self.collect(wait.waker());
            let watched = self.awaited().map(|member| {
                (
                    &*member.queue.domain.0.drivers,
                    Some(&*member.queue.attendance),
                )
            });
            if !self.ready.is_empty() || !wait.idle(moved, watched) {
                return;
            }
        }
    }
}

fn occupants<T, K, M: Threading>(
    entries: &[Entry<T, K, M>],
) -> impl Iterator<Item = (u32, &K, &Op<T, M>)> {
    (0..).zip(entries).filter_map(|(place, entry)| match entry {
        Entry::Occupied(key, op) => Some((place, key, op)),
        Entry::Vacant(_) => None,
    })
}

impl<T: Outcome, K, M: Threading> Default for OpSet<T, K, M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Outcome, K, M: Threading> Extend<(K, Op<T, M>)> for OpSet<T, K, M> {
    fn extend<I: IntoIterator<Item = (K, Op<T, M>)>>(&mut self, ops: I) {
        for (key, op) in ops {
            self.insert(key, op);
        }
    }
}

impl<T: Outcome, K, M: Threading> FromIterator<(K, Op<T, M>)> for OpSet<T, K, M> {
    fn from_iter<I: IntoIterator<Item = (K, Op<T, M>)>>(ops: I) -> Self {
        let mut set = Self::new();
        set.extend(ops);
        set
    }
}

/// It ends whenever the set is empty, and goes on if more is inserted.
#[cfg(feature = "stream")]
impl<T: Outcome, K, M: Threading> futures_core::Stream for OpSet<T, K, M> {
    type Item = (K, OpResult<T>);

    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_ready(context)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl<T, K, M: Threading> Unpin for OpSet<T, K, M> {}

impl<T: Outcome, K, M: Threading> fmt::Debug for OpSet<T, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpSet").field("len", &self.len()).finish()
    }
}

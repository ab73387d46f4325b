//! An operation under way, which holds its buffer until the provider is done with it.
#![allow(unsafe_code)]

use super::outcome::{OpResult, Outcome, sealed::News};
use crate::{
    engine::{
        Deferred, Queue, State, Verdict,
        slot::{Orphan, Phase, Token},
    },
    error::{Error, ErrorKind, Failed, Result},
    memory::Buffer,
    sync::{Handle, Shared, Threading, cold},
};
use std::{
    fmt,
    mem::{self, ManuallyDrop, MaybeUninit},
    pin::Pin,
    ptr,
    task::{Context, Poll},
    time::Duration,
};

/// How long a deadline is overrun, at most, to learn whether a cancelled receive had a message
/// after all.
const CANCEL_GRACE: Duration = Duration::from_millis(20);

pub(super) const FAST_TRIES: u32 = if cfg!(loom) { 1 } else { 128 };

/// An operation under way. Waiting for it, or awaiting it, gives the buffer back.
///
/// Dropping it never blocks: a receive is cancelled, a transmit goes on, and the library drops the
/// buffer once the provider is done with it. An error that comes later is an
/// [`Event`](crate::Event).
///
/// ```
/// use libfabric::{Domain, Endpoint, ErrorKind, Hints};
/// use std::time::Duration;
///
/// let endpoint = Endpoint::open(&Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?)?;
/// let op = endpoint.recv(vec![0u8; 64]).post()?;
/// let failed = op.wait_timeout(Duration::from_millis(1)).unwrap_err();
/// assert_eq!(failed.kind(), ErrorKind::TimedOut);
/// assert_eq!(failed.into_buffer().map(|buffer| buffer.len()), Some(64));
/// # Ok::<(), libfabric::Error>(())
/// ```
#[must_use = "dropping a receive cancels it"]
pub struct Op<T, M: Threading = Shared> {
    /// Initialised unless `Taken`. Not a `T`, which could claim that what the provider is using is
    /// unique.
    held: MaybeUninit<T>,
    stage: Stage<M>,
}

enum Stage<M: Threading> {
    Pending(Handle<Queue<M>, M>, Token),
    Done,
    /// A builder that is awaited has nowhere else to put its error.
    Refused(Error),
    Taken,
}

/// An operation that was started, or why not.
pub(crate) struct Launch<T: Outcome, M: Threading>(Result<Op<T, M>, (Error, T::Buffer)>);

impl<T: Outcome, M: Threading> Launch<T, M> {
    #[inline(always)]
    pub(crate) fn posted(self) -> Result<Op<T, M>, Failed<<T::Buffer as Buffer>::Owned>> {
        self.0
            .map_err(|(error, buffer)| Failed::new(error, Some(buffer.into_owned())))
    }

    /// Leaves a refusal for the wait to report.
    #[inline(always)]
    pub(crate) fn into_op(self) -> Op<T, M> {
        self.0.unwrap_or_else(|(error, buffer)| {
            // SAFETY: every way out of an `Op` records a report.
            let held = MaybeUninit::new(unsafe { T::around(buffer) });
            Op {
                held,
                stage: Stage::Refused(error),
            }
        })
    }
}

impl<T, M: Threading> Unpin for Op<T, M> {}

impl<T: Outcome, M: Threading> Op<T, M> {
    /// Puts `buffer` out of reach, then has `start` post an operation on it; `None` means that it
    /// is already over.
    ///
    /// # Safety
    /// `start` leaves the buffer unused by the provider unless it returns that operation's token on
    /// `queue`. If the buffer borrows, the caller sees to it that the operation is released before
    /// the borrow ends.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn start(
        queue: &Handle<Queue<M>, M>,
        buffer: T::Buffer,
        start: impl FnOnce(&mut T::Buffer) -> Result<Option<Token>>,
    ) -> Launch<T, M> {
        // SAFETY: every way out of an `Op` records a report.
        let mut held = MaybeUninit::new(unsafe { T::around(buffer) });
        // SAFETY: that is where the buffer is, and no operation uses it yet.
        Launch(
            match start(unsafe { &mut *held.as_mut_ptr().byte_add(T::inner_offset()).cast() }) {
                Ok(Some(token)) => Ok(Self {
                    held,
                    stage: Stage::Pending(queue.clone(), token),
                }),
                Ok(None) => Ok(Self {
                    held,
                    stage: Stage::Done,
                }),
                // SAFETY: it is initialised, and the provider does not have it.
                Err(error) => Err((error, unsafe { held.assume_init() }.into_inner())),
            },
        )
    }

    /// The result, if the operation was over as soon as it was posted.
    #[inline(always)]
    pub(super) fn take_if_done(self) -> Result<T, Self> {
        if matches!(self.stage, Stage::Done) {
            self.take_success(false)
        } else {
            Err(self)
        }
    }

    /// Blocks until the operation is over, keeping its domain moving meanwhile.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<T> {
        self.spin_then(|op| op.wait_slow(None))
    }

    /// Like [`wait`](Self::wait), but cancels the operation at the deadline.
    ///
    /// The buffer comes back if that succeeds, as it does for a receive that has no message and a
    /// transmit that the provider has not taken. Otherwise the operation goes on as if it had been
    /// dropped.
    #[inline]
    pub fn wait_timeout(self, timeout: Duration) -> OpResult<T> {
        self.take_success(true)
            .or_else(|op| op.wait_slow(Some(timeout)))
    }

    /// The fast path: the result, if the operation has simply succeeded, perhaps after one poll.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn take_success(self, may_poll: bool) -> Result<T, Self> {
        let mut this = ManuallyDrop::new(self);
        if !this.finish_fast(may_poll) {
            return Err(ManuallyDrop::into_inner(this));
        }
        // SAFETY: the value is initialised and released, and `this` is not dropped.
        Ok(unsafe { this.held.assume_init_read() })
    }

    /// Tries the fast path a few times, so that a prompt reply does not pay for leaving the general
    /// wait.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn spin_then(self, wait: impl FnOnce(Self) -> OpResult<T>) -> OpResult<T> {
        let mut this = ManuallyDrop::new(self);
        let mut tries = FAST_TRIES;
        while !this.finish_fast(true) {
            tries -= 1;
            if tries == 0
                || !this
                    .pending()
                    .is_some_and(|(queue, token)| is_worth_spinning(queue, token))
            {
                // Both paths leave from `held`, which lets the fast one keep it in registers.
                // SAFETY: `this` is not dropped, and is not used again but for the `held` that is
                // written here.
                this.held = MaybeUninit::new(wait(unsafe { ptr::read(&*this) })?);
                break;
            }
        }
        // SAFETY: the value is initialised and released, and `this` is not dropped.
        Ok(unsafe { this.held.assume_init_read() })
    }

    /// True if the operation has simply succeeded; the stage is then `Taken`, and the caller takes
    /// `held`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish_fast(&mut self, may_poll: bool) -> bool {
        let Self { held, stage } = self;
        match stage {
            Stage::Done => {
                // SAFETY: the value is initialised, and released.
                unsafe { held.assume_init_mut() }.record(News(&Default::default()));
                mem::forget(mem::replace(stage, Stage::Taken));
            }
            Stage::Pending(queue, token) if queue.process.is_surely_usable() => {
                let succeeded = queue.with(
                    #[inline(always)]
                    |state| {
                        // SAFETY: the value is initialised, and released. Only the library's own
                        // fields are written.
                        let take =
                            |report: &_| unsafe { held.assume_init_mut() }.record(News(report));
                        if may_poll {
                            state.poll_for_success(*token, false, take)
                        } else {
                            state.take_success(*token, false, take)
                        }
                    },
                );
                if !succeeded {
                    return cold(false);
                }
                // SAFETY: the stage is forgotten next, so this is the handle's only owner.
                let _queue = unsafe { ptr::read(queue) };
                mem::forget(mem::replace(stage, Stage::Taken));
            }
            _ => return cold(false),
        }
        true
    }

    #[cold]
    #[inline(never)]
    pub(super) fn wait_slow(mut self, timeout: Option<Duration>) -> OpResult<T> {
        let verdict = match &self.stage {
            Stage::Pending(queue, token) => wait_for_verdict(queue, *token, timeout),
            _ => self.settled_verdict(),
        };
        self.finish(verdict)
    }

    /// Waits for an operation whose buffer may be borrowed: it neither returns nor unwinds before
    /// release.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn wait_for_release(self) -> OpResult<T> {
        self.spin_then(|op| {
            if let Stage::Pending(queue, token) = &op.stage {
                release(queue, *token, None);
            }
            op.wait_slow(None)
        })
    }

    fn settled_verdict(&self) -> Verdict {
        match &self.stage {
            Stage::Done => Verdict::Done(Default::default()),
            Stage::Refused(error) => Verdict::Failed(error.clone()),
            _ => Verdict::Withheld(Error::invalid(
                "the operation's result has been taken already",
            )),
        }
    }

    fn finish(&mut self, verdict: Verdict) -> OpResult<T> {
        let (report, stranger, error) = match verdict {
            Verdict::Done(report) => (report, None, None),
            Verdict::FromStranger(report, address) => (report, Some(address), None),
            Verdict::Failed(error) => (Default::default(), None, Some(error)),
            Verdict::Withheld(error) => {
                self.abandon(true);
                return Err(Failed::new(error, None));
            }
            Verdict::Pending => unreachable!("only an operation that is over is finished"),
        };
        self.stage = Stage::Taken;
        // SAFETY: it was initialised, since `Taken` gives `Withheld`, and these verdicts mean that
        // it is released.
        let mut value = unsafe { self.held.assume_init_read() };
        value.record(News(&report));
        value.record_stranger(stranger);
        match error {
            None => Ok(value),
            Some(error) => Err(Failed::new(error, Some(value.into_inner().into_owned()))),
        }
    }

    /// Waits for at most `timeout`, and says whether the operation is over. It stays posted if not.
    pub fn done_within(&self, timeout: Duration) -> bool {
        let Some((queue, token)) = self.pending() else {
            return true;
        };
        !matches!(
            queue.wait_for(Some(timeout), |state| state.is_over(token).then_some(())),
            Ok(None)
        )
    }

    /// Polls once, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let Some((queue, token)) = self.pending() else {
            return true;
        };
        !matches!(
            queue.try_for(|state| state.is_over(token).then_some(())),
            Ok(None)
        )
    }

    /// Asks for the operation to end early. The result tells whether it did: it is `Cancelled`, or
    /// the usual one.
    ///
    /// A receive that has no message yet can be cancelled, on most providers, and so can a transmit
    /// that the provider has not taken.
    #[doc(alias = "fi_cancel")]
    pub fn cancel(&self) {
        if let Some((queue, token)) = self
            .pending()
            .filter(|(queue, _)| queue.process.is_usable())
        {
            queue.with(|state| state.cancel(token));
        }
    }
}

/// Whether polling this queue alone, at once, may end the operation.
#[inline(always)]
pub(super) fn is_worth_spinning<M: Threading>(queue: &Queue<M>, token: Token) -> bool {
    queue.process.is_surely_usable()
        && queue.domain.0.drivers.has_one()
        && !queue.briefly(|state| state.is_over(token))
}

fn verdict_of(token: Token) -> impl FnMut(&mut State) -> Option<Verdict> {
    move |state| state.is_over(token).then(|| state.verdict(token))
}

pub(super) fn wait_for_verdict<M: Threading>(
    queue: &Queue<M>,
    token: Token,
    timeout: Option<Duration>,
) -> Verdict {
    let timeout = match queue.wait_for(timeout, verdict_of(token)) {
        Ok(Some(verdict)) => return verdict,
        Err(error) => return Verdict::Withheld(error),
        Ok(None) => timeout.unwrap_or_default(),
    };
    let is_receive = queue.with(|state| {
        state.cancel(token);
        state.is_receive(token)
    });
    let timed_out = Error::timed_out("the operation did not complete", timeout);
    match queue.wait_for(
        Some(if is_receive {
            CANCEL_GRACE
        } else {
            Duration::ZERO
        }),
        verdict_of(token),
    ) {
        Ok(Some(Verdict::Failed(error))) if error.kind() == ErrorKind::Cancelled => {
            Verdict::Failed(timed_out)
        }
        Ok(Some(verdict)) => verdict,
        _ => Verdict::Withheld(timed_out),
    }
}

/// Blocks until the operation is released. Closes its endpoint if nothing else can release it, or
/// after `patience`.
#[inline(never)]
pub(super) fn release<M: Threading>(queue: &Queue<M>, token: Token, patience: Option<Duration>) {
    /// The provider is still using borrowed memory, so a bug of ours must not unwind past here.
    struct NoUnwinding;
    impl Drop for NoUnwinding {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let guard = NoUnwinding;
    let reaches = |least| {
        move |state: &mut State| {
            Some(state.phase(token)).filter(|&now| now == Phase::Free || now >= least)
        }
    };
    // An error means a child of `fork`, where the provider touches nothing.
    if let Ok(None | Some(Phase::Lingering | Phase::Ended)) =
        queue.wait_for(patience, reaches(Phase::Lingering))
    {
        if let Some(close) = queue.with(|state| state.closer(token)) {
            close();
        }
        let _ = queue.wait_for(None, reaches(Phase::Released));
    }
    mem::forget(guard);
}

impl<T, M: Threading> Op<T, M> {
    /// # Safety
    /// `held` is initialised, and in no use but by the operation of `token` on `queue`.
    pub(super) unsafe fn resume(
        held: MaybeUninit<T>,
        queue: &Handle<Queue<M>, M>,
        token: Option<Token>,
    ) -> Self {
        let stage = token.map_or(Stage::Done, |token| Stage::Pending(queue.clone(), token));
        Self { held, stage }
    }

    #[inline(always)]
    pub(crate) fn pending(&self) -> Option<(&Handle<Queue<M>, M>, Token)> {
        if let Stage::Pending(queue, token) = &self.stage {
            Some((queue, *token))
        } else {
            None
        }
    }

    /// Drops the buffer, or leaves it to the queue. `is_reported` says that the user has been given
    /// an error.
    fn abandon(&mut self, is_reported: bool) {
        match mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Taken => return,
            Stage::Pending(queue, _) if !queue.process.is_usable() => return,
            Stage::Pending(queue, token) => {
                let is_released = queue.with(|state| {
                    let is_released = state.phase(token) == Phase::Released;
                    if is_released {
                        state.dismiss(token, is_reported);
                    } else {
                        // SAFETY: the value is initialised, and not used again. A buffer that
                        // borrows is released before this point, or belongs to a scope; the buffer
                        // traits allow the queue's threads.
                        state.adopt(
                            token,
                            unsafe { Orphan::new(ptr::read(&self.held)) },
                            is_reported,
                        );
                    }
                    is_released
                });
                if !is_released {
                    return;
                }
            }
            Stage::Done | Stage::Refused(_) => {}
        }
        // SAFETY: it is initialised and released, and the stage is now `Taken`.
        unsafe { self.held.assume_init_drop() };
    }
}

impl<T, M: Threading> Drop for Op<T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Taken) {
            self.abandon(false);
        }
    }
}

impl<T: Outcome, M: Threading> Future for Op<T, M> {
    type Output = OpResult<T>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if !this.finish_fast(true) {
            std::task::ready!(this.poll_slow(context))?;
        }
        // SAFETY: the value is initialised and released, and the stage is `Taken`.
        Poll::Ready(Ok(unsafe { this.held.assume_init_read() }))
    }
}

impl<T: Outcome, M: Threading> Op<T, M> {
    /// Leaves a success in `held`, as the fast path does, so that the caller moves it from one
    /// place only.
    #[inline(never)]
    fn poll_slow(
        &mut self,
        context: &Context<'_>,
    ) -> Poll<Result<(), Failed<<T::Buffer as Buffer>::Owned>>> {
        let verdict = match self.pending() {
            None => self.settled_verdict(),
            Some((queue, token)) => std::task::ready!(poll_for_verdict(queue, token, context)),
        };
        Poll::Ready(self.finish(verdict).map(|value| _ = self.held.write(value)))
    }
}

pub(super) fn poll_for_verdict<M: Threading>(
    queue: &Queue<M>,
    token: Token,
    context: &Context<'_>,
) -> Poll<Verdict> {
    if let Err(error) = queue.domain.0.check() {
        return Poll::Ready(Verdict::Withheld(error));
    }
    let waker = context.waker().clone();
    let found = queue.with(|state| {
        // The fast path has polled, unless it was closed.
        if !queue.process.is_surely_usable() {
            state.poll();
        }
        let Some(verdict) = verdict_of(token)(state) else {
            return Err(state.watch(token, waker));
        };
        // The slot may be free now, so nothing must unwind until the `Op` has given up its token.
        state.waiters.defer(Deferred::Forget(waker));
        Ok(verdict)
    });
    match found {
        Ok(verdict) => Poll::Ready(verdict),
        Err(is_fresh) => {
            let drivers = &queue.domain.0.drivers;
            if !drivers.park(context, is_fresh) {
                drivers.progress_others(Some(&queue.attendance));
            }
            Poll::Pending
        }
    }
}

impl<T, M: Threading> fmt::Debug for Op<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stage = match &self.stage {
            Stage::Pending(..) => "posted",
            Stage::Done => "done",
            Stage::Refused(_) => "refused",
            Stage::Taken => "taken",
        };
        write!(f, "Op({stage})")
    }
}

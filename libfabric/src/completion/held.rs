//! A buffer that stays in one place while one operation after another uses it.
#![allow(unsafe_code)]

use super::{
    op::{FAST_TRIES, Op, is_worth_spinning, poll_for_verdict, wait_for_verdict},
    outcome::{Outcome, sealed::News},
};
use crate::{
    engine::{Queue, Verdict, slot::Token},
    error::Result,
    sync::{Handle, Threading},
};
use std::{
    mem::MaybeUninit,
    task::{Context, Poll},
    time::Duration,
};

/// It has no `Drop`, since it does not know its queue: its owner calls `release`.
pub(crate) struct Held<T> {
    /// Always initialised. Not a `T`, for the same reason as in `Op`.
    value: MaybeUninit<T>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Idle,
    /// Idle, and the slot of this receive is kept for the next.
    Kept(Token),
    /// This operation may be using the buffer.
    UnderWay(Token),
}

impl<T: Outcome> Held<T> {
    pub(crate) fn new(buffer: T::Buffer) -> Self {
        // SAFETY: a report is recorded next.
        let mut value = unsafe { T::around(buffer) };
        value.record(News(&Default::default()));
        Self {
            value: MaybeUninit::new(value),
            stage: Stage::Idle,
        }
    }

    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.token().is_none()
    }

    /// # Safety
    /// It is idle.
    #[inline(always)]
    pub(crate) unsafe fn buffer(&mut self) -> &mut T::Buffer {
        // SAFETY: that is where the buffer is, and no operation uses it.
        unsafe { &mut *self.value.as_mut_ptr().byte_add(T::inner_offset()).cast() }
    }

    /// Frees the slot that it has kept.
    #[inline]
    pub(crate) fn free_former<M: Threading>(&mut self, queue: &Queue<M>) {
        if let Some(former) = self.former().filter(|_| queue.process.is_usable()) {
            self.stage = Stage::Idle;
            queue.with(|state| state.dismiss(former, true));
        }
    }

    /// Notes the operation that now has the buffer, and any slot that was kept. Every method must
    /// be given its queue.
    #[inline(always)]
    pub(crate) fn begin(&mut self, token: Option<Token>) {
        self.stage = token.map_or(Stage::Idle, Stage::UnderWay);
    }

    /// True if it is idle, perhaps after one poll.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish_fast<M: Threading>(&mut self, queue: &Queue<M>) -> bool {
        let Some(token) = self.token() else {
            return true;
        };
        queue.process.is_surely_usable()
            && queue.with(
                #[inline(always)]
                |state| {
                    state.poll_for_success(token, T::IS_RECEIVED, |report| {
                        // SAFETY: the value is initialised, and released.
                        let value = unsafe { self.value.assume_init_mut() };
                        value.record(News(report));
                        self.stage = if T::IS_RECEIVED {
                            Stage::Kept(token)
                        } else {
                            Stage::Idle
                        };
                    })
                },
            )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn wait<M: Threading>(
        &mut self,
        queue: &Queue<M>,
        timeout: Option<Duration>,
    ) -> Result<&mut T> {
        if !self.finish_fast(queue) {
            self.wait_slow(queue, timeout)?;
        }
        // SAFETY: it is initialised, and idle.
        Ok(unsafe { self.value.assume_init_mut() })
    }

    #[cold]
    #[inline(never)]
    fn wait_slow<M: Threading>(
        &mut self,
        queue: &Queue<M>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Some(token) = self.token() else {
            return Ok(());
        };
        for _ in
            (0..FAST_TRIES).take_while(|_| timeout.is_none() && is_worth_spinning(queue, token))
        {
            if self.finish_fast(queue) {
                return Ok(());
            }
        }
        self.finish(wait_for_verdict(queue, token, timeout))
    }

    /// Polls once; `None` if the operation is not over.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn try_wait<M: Threading>(&mut self, queue: &Queue<M>) -> Result<Option<&mut T>> {
        let is_idle = self.finish_fast(queue) || self.try_slow(queue)?;
        // SAFETY: it is initialised, and idle.
        Ok(is_idle.then(|| unsafe { self.value.assume_init_mut() }))
    }

    #[inline(never)]
    fn try_slow<M: Threading>(&mut self, queue: &Queue<M>) -> Result<bool> {
        let Some(token) = self.token() else {
            return Ok(true);
        };
        let verdict = queue.try_for(|state| state.is_over(token).then(|| state.verdict(token)))?;
        verdict.map_or(Ok(false), |verdict| self.finish(verdict).map(|()| true))
    }

    pub(crate) fn poll<M: Threading>(
        &mut self,
        queue: &Queue<M>,
        context: &Context<'_>,
    ) -> Poll<Result<()>> {
        match self.token().filter(|_| !self.finish_fast(queue)) {
            Some(token) => {
                poll_for_verdict(queue, token, context).map(|verdict| self.finish(verdict))
            }
            None => Poll::Ready(Ok(())),
        }
    }

    fn finish(&mut self, verdict: Verdict) -> Result<()> {
        let (report, stranger, result) = match verdict {
            Verdict::Done(report) => (report, None, Ok(())),
            Verdict::FromStranger(report, address) => (report, Some(address), Ok(())),
            Verdict::Failed(error) => (Default::default(), None, Err(error)),
            Verdict::Withheld(error) => return Err(error),
            Verdict::Pending => unreachable!("only an operation that is over is finished"),
        };
        self.stage = Stage::Idle;
        // SAFETY: it is initialised, and these verdicts mean that it is released.
        let value = unsafe { self.value.assume_init_mut() };
        value.record(News(&report));
        value.record_stranger(stranger);
        result
    }
}

impl<T> Held<T> {
    #[inline(always)]
    fn token(&self) -> Option<Token> {
        if let Stage::UnderWay(token) = self.stage {
            Some(token)
        } else {
            None
        }
    }

    /// The token of the last receive, if it is idle and still has that slot.
    #[inline(always)]
    pub(crate) fn former(&self) -> Option<Token> {
        if let Stage::Kept(token) = self.stage {
            Some(token)
        } else {
            None
        }
    }

    /// # Safety
    /// `self` is not used again.
    pub(crate) unsafe fn release<M: Threading>(&mut self, queue: &Handle<Queue<M>, M>) {
        let value = std::mem::replace(&mut self.value, MaybeUninit::uninit());
        // SAFETY: the value is initialised, and only this token's operation may be using it.
        drop(unsafe { Op::resume(value, queue, self.token().or(self.former())) });
    }
}

//! What all builders share: their contents, and the ways to finish them.
#![allow(unsafe_code)]

use crate::{
    completion::{Launch, Op, OpResult, Outcome, Received, Scope},
    engine::WhenFull,
    error::{Failed, Result},
    memory::{Buffer, RecvBuffer, RegionSlice, Segments, SendBuffer},
    port::{
        Manner, Port,
        spec::{Counting, Shape, Spec},
    },
    sync::Threading,
};
use bytemuck::Pod;
use std::{fmt, marker::PhantomData};
type Buffered<U, M> = <<U as Unposted<M>>::Outcome as Outcome>::Buffer;
type Posted<U, M> =
    Result<Op<<U as Unposted<M>>::Outcome, M>, Failed<<Buffered<U, M> as Buffer>::Owned>>;

/// An operation that has not been posted. Each way to finish one says here why its buffer lives
/// long enough.
pub(crate) trait Unposted<M: Threading>: Sized {
    type Outcome: Outcome;
    /// As its buffer trait says.
    const IS_STATIC: bool;

    /// # Safety
    /// If the buffer borrows, the caller sees to it that the operation is released before the
    /// borrow ends.
    unsafe fn start(self, when_full: WhenFull) -> Launch<Self::Outcome, M>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn wait(self) -> OpResult<Self::Outcome> {
        // SAFETY: unless the buffer is `'static`, this returns only after release.
        let op = unsafe { self.start(WhenFull::Queue) }.posted()?;
        if Self::IS_STATIC {
            op.wait()
        } else {
            op.wait_for_release()
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post(self, when_full: WhenFull) -> Posted<Self, M>
    where
        Buffered<Self, M>: 'static,
    {
        // SAFETY: the buffer is `'static`.
        unsafe { self.start(when_full) }.posted()
    }

    #[inline]
    fn post_in<'scope>(self, scope: &'scope Scope<'scope, '_>) -> Posted<Self, M>
    where
        Buffered<Self, M>: 'scope,
    {
        // SAFETY: the buffer outlives the scope, which waits for the release of what it has on
        // record.
        unsafe { self.start(WhenFull::Queue) }
            .posted()
            .inspect(|op| scope.record(op))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn into_op(self) -> Op<Self::Outcome, M>
    where
        Buffered<Self, M>: 'static,
    {
        // SAFETY: the buffer is `'static`.
        unsafe { self.start(WhenFull::Queue) }.into_op()
    }
}

/// What an operation does with a buffer of type `B`.
pub(crate) trait Use<B, M: Threading> {
    type Outcome: Outcome<Buffer = B>;
    const IS_STATIC: bool;
    const FILLS: bool;
    fn list(buffer: &mut B, segments: &mut Segments<M>);
}

pub(crate) struct Reads;
pub(crate) struct Fills;
/// It fills the buffer, and yields it as [`Received`].
pub(crate) struct Receives;

impl<B: SendBuffer<M>, M: Threading> Use<B, M> for Reads {
    type Outcome = B;
    const IS_STATIC: bool = B::IS_STATIC;
    const FILLS: bool = false;

    #[inline(always)]
    fn list(buffer: &mut B, segments: &mut Segments<M>) {
        B::segments(buffer, segments);
    }
}

impl<B: RecvBuffer<M>, M: Threading> Use<B, M> for Fills {
    type Outcome = B;
    const IS_STATIC: bool = B::IS_STATIC;
    const FILLS: bool = true;

    #[inline(always)]
    fn list(buffer: &mut B, segments: &mut Segments<M>) {
        B::segments_mut(buffer, segments);
    }
}

impl<B: RecvBuffer<M>, M: Threading> Use<B, M> for Receives {
    type Outcome = Received<B>;
    const IS_STATIC: bool = B::IS_STATIC;
    const FILLS: bool = true;

    #[inline(always)]
    fn list(buffer: &mut B, segments: &mut Segments<M>) {
        B::segments_mut(buffer, segments);
    }
}

/// An operation that the port starts, and that has the `Use` `U` for its buffer.
pub(crate) struct Builder<'a, B, M: Threading, U> {
    pub(super) port: &'a Port<M>,
    pub(super) buffer: B,
    pub(super) spec: Spec,
    pub(super) shape: Option<Shape<'a>>,
    usage: PhantomData<U>,
}

impl<'a, B, M: Threading, U> Builder<'a, B, M, U> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, buffer: B, spec: Spec, shape: Option<Shape<'a>>) -> Self {
        Self {
            port,
            buffer,
            spec,
            shape,
            usage: PhantomData,
        }
    }
}

impl<B, M: Threading, U: Use<B, M>> Unposted<M> for Builder<'_, B, M, U> {
    type Outcome = U::Outcome;
    const IS_STATIC: bool = U::IS_STATIC;

    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn start(self, when_full: WhenFull) -> Launch<U::Outcome, M> {
        let Self {
            port,
            buffer,
            spec,
            shape,
            ..
        } = self;
        debug_assert!(
            U::FILLS || !spec.verb.fills(),
            "the buffer is lent only for reading"
        );
        // SAFETY: the caller's contract. Each builder has the `Use` that its verbs need, and the
        // `Op` leaves the buffer untouched until release.
        unsafe {
            Op::start(
                &port.0.side(spec.verb).queue,
                buffer,
                #[inline(always)]
                |buffer| {
                    let mut segments = Segments::new();
                    U::list(buffer, &mut segments);
                    port.0.start(spec, shape, segments, when_full)
                },
            )
        }
    }
}

impl<T: Pod, M: Threading> Builder<'_, RegionSlice<T, M>, M, Reads> {
    pub(super) fn post_counted(self) -> Result<u64> {
        let Self {
            port,
            buffer,
            spec,
            shape,
            ..
        } = self;
        let mut counts = 0;
        // SAFETY: the buffer is owned. An operation that has a slot gets its buffer as an orphan,
        // and one that has none has pinned the region.
        let op = unsafe {
            Op::<RegionSlice<T, M>, M>::start(&port.0.transmit.queue, buffer, |slice| {
                let mut segments = Segments::new();
                segments.region(slice);
                let counting = Counting {
                    pin: &|| slice.pin(),
                    parts: 0.into(),
                };
                let manner = Manner {
                    when_full: WhenFull::Queue,
                    counted: Some(&counting),
                    answer: 0,
                };
                port.0
                    .start_slow(&spec, shape, segments, manner)
                    .inspect(|_| counts = counting.parts.get())
            })
        };
        Ok(op.posted().map(|_| counts)?)
    }
}

impl<B, M: Threading, U> fmt::Debug for Builder<'_, B, M, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("peer", &self.spec.peer)
            .finish_non_exhaustive()
    }
}

/// Gives a public wrapper of an `Unposted` what it has beside `wait` and `post`.
macro_rules! other_endings {
    ($name:ident: $bound:ident -> $outcome:ty) => {
        impl<'a, B: $bound<M>, M: Threading> $name<'a, B, M> {
            /// Like [`post`](Self::post), but fails with
            /// [`WouldBlock`](crate::ErrorKind::WouldBlock) if the provider has no room. It then
            /// polls the domain, so it can be called in a loop.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn try_post(self) -> Result<Op<$outcome, M>, Failed<B::Owned>>
            where
                B: 'static,
            {
                self.0.post(WhenFull::Refuse)
            }

            /// Like [`post`](Self::post), for a buffer that is borrowed until the end of a
            /// [`scope`](crate::scope).
            #[inline]
            pub fn post_in<'scope>(
                self,
                scope: &'scope $crate::completion::Scope<'scope, '_>,
            ) -> Result<Op<$outcome, M>, Failed<B::Owned>>
            where
                B: 'scope,
            {
                self.0.post_in(scope)
            }
        }

        impl<B: $bound<M> + 'static, M: Threading> IntoFuture for $name<'_, B, M> {
            type Output = OpResult<$outcome>;
            type IntoFuture = Op<$outcome, M>;

            #[cfg_attr(not(debug_assertions), inline(always))]
            fn into_future(self) -> Self::IntoFuture {
                self.0.into_op()
            }
        }

        impl<B, M: Threading> std::fmt::Debug for $name<'_, B, M> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.0).finish()
            }
        }
    };
}
pub(crate) use other_endings;

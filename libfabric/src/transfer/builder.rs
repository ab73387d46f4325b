//! What all builders share: their contents, their modifiers, and the ways to finish them.
#![allow(unsafe_code)]

use crate::{
    completion::{Launch, Op, Outcome},
    engine::Patience,
    error::Result,
    memory::{RegionSlice, Segments},
    port::{
        Manner, Port,
        spec::{Counting, LEVELS, Shape, Spec},
    },
    sync::Threading,
};
use bytemuck::Pod;
use libfabric_sys as sys;

/// How far a transmit has got when it completes. The default is the provider's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionLevel {
    /// The buffer can be used again.
    #[doc(alias = "FI_INJECT_COMPLETE")]
    Injected,
    /// The peer's endpoint has the data.
    #[doc(alias = "FI_TRANSMIT_COMPLETE")]
    Transmitted,
    /// The peer can see the data.
    #[doc(alias = "FI_DELIVERY_COMPLETE")]
    Delivered,
    /// A receive has matched the message. Few providers can tell.
    #[doc(alias = "FI_MATCH_COMPLETE")]
    Matched,
    /// The data is in persistent memory. This needs [`Caps::RMA_PMEM`](crate::Caps::RMA_PMEM).
    #[doc(alias = "FI_COMMIT_COMPLETE")]
    Committed,
}

/// An operation that has not been posted.
pub(super) struct Draft<'a, B, M: Threading> {
    pub(super) port: &'a Port<M>,
    pub(super) buffer: B,
    pub(super) spec: Spec,
    pub(super) shape: Option<Shape<'a>>,
}

impl<B, M: Threading> Draft<'_, B, M> {
    #[inline(always)]
    pub(super) fn set_level(&mut self, level: CompletionLevel) {
        self.spec.flags = self.spec.flags & !LEVELS
            | match level {
                CompletionLevel::Injected => sys::FI_INJECT_COMPLETE,
                CompletionLevel::Transmitted => sys::FI_TRANSMIT_COMPLETE,
                CompletionLevel::Delivered => sys::FI_DELIVERY_COMPLETE,
                CompletionLevel::Matched => sys::FI_MATCH_COMPLETE,
                CompletionLevel::Committed => sys::FI_COMMIT_COMPLETE,
            };
    }

    /// # Safety
    /// `list` is a buffer trait's, and `RecvBuffer`'s if the verb fills the buffer. If that borrows, the caller sees
    /// to it that the operation is released before the borrow ends.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn start<T: Outcome<Buffer = B>>(
        self,
        patience: Patience,
        list: impl FnOnce(&mut B, &mut Segments<M>),
    ) -> Launch<T, M> {
        let Self { port, buffer, spec, shape } = self;
        // SAFETY: the caller's contract; the `Op` leaves the buffer untouched until release.
        unsafe {
            Op::start(
                &port.0.side(spec.verb).queue,
                buffer,
                #[inline(always)]
                |buffer| {
                    let mut segments = Segments::new();
                    list(buffer, &mut segments);
                    port.0.start(spec, shape, segments, patience)
                },
            )
        }
    }
}

impl<T: Pod, M: Threading> Draft<'_, RegionSlice<T, M>, M> {
    /// For a verb that only reads its buffer.
    pub(super) fn post_counted(self) -> Result<u64> {
        let (Self { port, buffer, spec, shape }, mut counts) = (self, 0);
        // SAFETY: the buffer is owned. An operation that has a slot gets its buffer as an orphan, and one that has
        // none has pinned the region.
        let op = unsafe {
            Op::<RegionSlice<T, M>, M>::start(&port.0.transmit.queue, buffer, |slice| {
                let mut segments = Segments::new();
                segments.region(slice);
                let counting = Counting { pin: &|| slice.pin(), parts: 0.into() };
                let manner = Manner { patience: Patience::Queue, counted: Some(&counting), answer: 0 };
                port.0.start_slowly(&spec, shape, segments, manner).inspect(|_| counts = counting.parts.get())
            })
        };
        Ok(op.posted().map(|_| counts)?)
    }
}

/// Defines a builder, with the ways to finish it and the named modifiers.
macro_rules! builder {
    ($(#[$attribute:meta])* $name:ident: $bound:ident :: $list:ident -> $outcome:ty, [$($modifier:ident),*]) => {
        $(#[$attribute])*
        #[must_use = "nothing happens until it is posted, waited for or awaited"]
        pub struct $name<'a, B, M: $crate::Threading = $crate::Shared>(Draft<'a, B, M>);

        impl<'a, B: $bound<M>, M: $crate::Threading> $name<'a, B, M> {
            $($crate::transfer::builder::modifier!($modifier);)*

            /// # Safety
            /// If the buffer borrows, the caller sees to it that the operation is released before the borrow ends.
            #[cfg_attr(not(debug_assertions), inline(always))]
            unsafe fn start(self, patience: $crate::engine::Patience) -> $crate::completion::Launch<$outcome, M> {
                // SAFETY: the caller's contract; each builder is given the buffer trait that its verbs need.
                unsafe { self.0.start(patience, |buffer, out| <B as $bound<M>>::$list(buffer, out)) }
            }

            /// Posts the operation and blocks until it is over. The buffer may be borrowed.
            ///
            /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`](crate::Op::wait_timeout).
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn wait(self) -> $crate::OpResult<$outcome> {
                // SAFETY: unless the buffer is `'static`, this returns only after release.
                let op = unsafe { self.start($crate::engine::Patience::Queue) }.posted()?;
                if <B as $bound<M>>::IS_STATIC { op.wait() } else { op.wait_for_release() }
            }

            /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in order.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn post(self) -> Result<$crate::Op<$outcome, M>, $crate::Failed<B::Owned>>
            where
                B: 'static,
            {
                // SAFETY: the buffer is `'static`.
                unsafe { self.start($crate::engine::Patience::Queue) }.posted()
            }

            /// Like [`post`](Self::post), but fails with [`WouldBlock`](crate::ErrorKind::WouldBlock) if the provider has
            /// no room. It then polls the domain, so it can be called in a loop.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn try_post(self) -> Result<$crate::Op<$outcome, M>, $crate::Failed<B::Owned>>
            where
                B: 'static,
            {
                // SAFETY: the buffer is `'static`.
                unsafe { self.start($crate::engine::Patience::Refuse) }.posted()
            }

            /// Like [`post`](Self::post), for a buffer that is borrowed until the end of a [`scope`](crate::scope).
            #[inline]
            pub fn post_in<'scope>(
                self,
                scope: &'scope $crate::Scope<'scope, '_>,
            ) -> Result<$crate::Op<$outcome, M>, $crate::Failed<B::Owned>>
            where
                B: 'scope,
            {
                // SAFETY: the buffer outlives the scope, which waits for the release of what it has on record.
                unsafe { self.start($crate::engine::Patience::Queue) }.posted().inspect(|op| scope.record(op))
            }
        }

        impl<B: $bound<M> + 'static, M: $crate::Threading> IntoFuture for $name<'_, B, M> {
            type Output = $crate::OpResult<$outcome>;
            type IntoFuture = $crate::Op<$outcome, M>;

            #[cfg_attr(not(debug_assertions), inline(always))]
            fn into_future(self) -> Self::IntoFuture {
                // SAFETY: the buffer is `'static`.
                unsafe { self.start($crate::engine::Patience::Queue) }.into_op()
            }
        }

        impl<B, M: $crate::Threading> std::fmt::Debug for $name<'_, B, M> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).field("peer", &self.0.spec.peer).finish_non_exhaustive()
            }
        }
    };
}
pub(super) use builder;

macro_rules! modifier {
    (data) => {
        /// Adds immediate data, which the peer gets beside the message, or as an [`Event`](crate::Event) for a write.
        /// Data wider than the provider carries is refused.
        #[doc(alias = "FI_REMOTE_CQ_DATA")]
        #[inline(always)]
        pub fn data(mut self, data: u64) -> Self {
            (self.0.spec.data, self.0.spec.flags) = (data, self.0.spec.flags | libfabric_sys::FI_REMOTE_CQ_DATA);
            self
        }
    };
    (more) => {
        /// Says that another operation follows at once, so that the provider can start both together. If none does,
        /// the next wait or poll starts this one.
        #[doc(alias = "FI_MORE")]
        #[inline(always)]
        pub fn more(mut self) -> Self {
            self.0.spec.flags |= libfabric_sys::FI_MORE;
            self
        }
    };
    (inject) => {
        /// Has the provider copy the buffer, so that the operation is over as soon as it is taken. The length is
        /// limited to [`Info::inject_size`](crate::Info::inject_size).
        ///
        /// The data may still need this domain to be polled before it leaves, and `flush` does not wait for it.
        #[doc(alias = "fi_inject")]
        #[inline(always)]
        pub fn inject(mut self) -> Self {
            self.0.spec.flags |= libfabric_sys::FI_INJECT;
            self
        }
    };
    (fence) => {
        /// Holds this operation, and later ones, until all earlier ones to the peer have completed. This needs
        /// [`Caps::FENCE`](crate::Caps::FENCE).
        #[doc(alias = "FI_FENCE")]
        #[inline(always)]
        pub fn fence(mut self) -> Self {
            self.0.spec.flags |= libfabric_sys::FI_FENCE;
            self
        }
    };
    (when) => {
        /// Has the provider start the operation once `counter` has reached `threshold`. This needs
        /// [`Caps::TRIGGER`](crate::Caps::TRIGGER).
        ///
        /// It cannot be taken back: until it has run, it keeps its buffer, its counter and its endpoint, even if all
        /// have been dropped. So the buffer cannot be borrowed.
        #[doc(alias("FI_TRIGGER", "fi_triggered_context"))]
        pub fn when(mut self, counter: &$crate::Counter<M>, threshold: u64) -> Self
        where
            B: 'static,
        {
            self.0.port.0.trigger(&mut self.0.spec, &mut self.0.shape, counter, threshold);
            self
        }
    };
    (completion) => {
        /// Chooses how far the operation has got when it completes.
        #[inline(always)]
        pub fn completion(mut self, level: $crate::CompletionLevel) -> Self {
            self.0.set_level(level);
            self
        }

        /// Completes only once the peer can see the data: [`CompletionLevel::Delivered`](crate::CompletionLevel::Delivered).
        #[inline(always)]
        pub fn delivered(self) -> Self {
            self.completion($crate::CompletionLevel::Delivered)
        }
    };
}
pub(super) use modifier;

//! The choices that several kinds of operation have.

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

impl CompletionLevel {
    #[inline(always)]
    pub(super) fn flag(self) -> u64 {
        match self {
            Self::Injected => sys::FI_INJECT_COMPLETE,
            Self::Transmitted => sys::FI_TRANSMIT_COMPLETE,
            Self::Delivered => sys::FI_DELIVERY_COMPLETE,
            Self::Matched => sys::FI_MATCH_COMPLETE,
            Self::Committed => sys::FI_COMMIT_COMPLETE,
        }
    }
}

/// Defines the named methods, in the `impl` of a builder.
macro_rules! modifiers {
    (data) => {
        /// Adds immediate data, which the peer gets beside the message, or as an
        /// [`Event`](crate::Event) for a write. Data wider than the provider carries is refused.
        #[doc(alias = "FI_REMOTE_CQ_DATA")]
        #[inline(always)]
        pub fn data(mut self, data: u64) -> Self {
            self.0.spec.data = data;
            self.0.spec.flags |= libfabric_sys::FI_REMOTE_CQ_DATA;
            self
        }
    };
    (more) => {
        /// Says that another operation follows at once, so that the provider can start both
        /// together. If none does, the next wait or poll starts this one.
        #[doc(alias = "FI_MORE")]
        #[inline(always)]
        pub fn more(mut self) -> Self {
            self.0.spec.flags |= libfabric_sys::FI_MORE;
            self
        }
    };
    (inject) => {
        /// Has the provider copy the buffer, so that the operation is over as soon as it is taken.
        /// The length is limited to [`Info::inject_size`](crate::Info::inject_size).
        ///
        /// The data may still need this domain to be polled before it leaves, and `flush` does not
        /// wait for it.
        #[doc(alias = "fi_inject")]
        #[inline(always)]
        pub fn inject(mut self) -> Self {
            self.0.spec.flags |= libfabric_sys::FI_INJECT;
            self
        }
    };
    (fence) => {
        /// Holds this operation, and later ones, until all earlier ones to the peer have completed.
        /// This needs [`Caps::FENCE`](crate::Caps::FENCE).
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
        /// It cannot be taken back: until it has run, it keeps its buffer, its counter and its
        /// endpoint, even if all have been dropped. So the buffer cannot be borrowed.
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
            self.0.spec.flags = self.0.spec.flags & !$crate::port::spec::LEVELS | level.flag();
            self
        }

        /// Completes only once the peer can see the data:
        /// [`CompletionLevel::Delivered`](crate::CompletionLevel::Delivered).
        #[inline(always)]
        pub fn delivered(self) -> Self {
            self.completion($crate::CompletionLevel::Delivered)
        }
    };
    ($($name:ident),+) => {
        $(modifiers!($name);)+
    };
}
pub(super) use modifiers;

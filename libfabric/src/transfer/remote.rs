//! Operations on a peer's memory.

use super::{
    builder::{Builder, Fills, Reads, Unposted, other_endings},
    modifiers::modifiers,
    persistent::Persistent,
};
use crate::{
    address::Peer,
    completion::{Op, OpResult},
    engine::WhenFull,
    error::{Failed, Result},
    ffi::request::{Arithmetic, Verb},
    memory::{Buffer, RecvBuffer, RegionSlice, RemoteRegion, SendBuffer, Window},
    port::{
        Port,
        spec::{Shape, Spec},
    },
    sync::{Shared, Threading},
};
use bytemuck::Pod;

/// A write, from [`Endpoint::write`](crate::Endpoint::write) and its kin. It yields its buffer.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let region = MemoryRegion::new(&b, &Memory::<u32>::zeroed(4)?, Access::REMOTE_WRITE)?;
/// a.write(to_b, &[1, 2], &region.remote().slice(2..)?).delivered().wait()?;
/// assert_eq!(region.memory().to_vec(..)?, [0, 0, 1, 2]);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct WriteBuilder<'a, B, M: Threading = Shared>(Builder<'a, B, M, Reads>);

impl<'a, B: SendBuffer<M>, M: Threading> WriteBuilder<'a, B, M> {
    modifiers!(data, more, inject, fence, completion, when);

    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<B> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
    /// Makes it an operation that is [started again and again](Persistent).
    pub fn persistent(self) -> Result<Persistent<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.persistent()
    }
}

other_endings!(WriteBuilder: SendBuffer -> B);

/// A read, from [`Endpoint::read`](crate::Endpoint::read) and its kin. It yields its buffer,
/// filled.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let region = MemoryRegion::new(&b, &Memory::from_vec(vec![1u32, 2, 3]), Access::REMOTE_READ)?;
/// assert_eq!(a.read(to_b, vec![0; 2], &region.remote()).wait()?, [1, 2]);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct ReadBuilder<'a, B, M: Threading = Shared>(Builder<'a, B, M, Fills>);

impl<'a, B: RecvBuffer<M>, M: Threading> ReadBuilder<'a, B, M> {
    modifiers!(more, fence, when);

    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<B> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
}

other_endings!(ReadBuilder: RecvBuffer -> B);

/// An atomic update, from [`Endpoint::atomic`](crate::Endpoint::atomic). It yields its buffer.
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct AtomicBuilder<'a, B, M: Threading = Shared>(Builder<'a, B, M, Reads>);

impl<'a, B: SendBuffer<M>, M: Threading> AtomicBuilder<'a, B, M> {
    modifiers!(data, more, inject, fence, completion, when);

    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<B> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
}

other_endings!(AtomicBuilder: SendBuffer -> B);

/// An atomic that fetches, from [`Endpoint::fetch_atomic`](crate::Endpoint::fetch_atomic) or
/// [`Endpoint::compare_atomic`](crate::Endpoint::compare_atomic). It yields its buffer, with the
/// former values.
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct FetchBuilder<'a, B, M: Threading = Shared>(Builder<'a, B, M, Fills>);

impl<'a, B: RecvBuffer<M>, M: Threading> FetchBuilder<'a, B, M> {
    modifiers!(more, fence, when);

    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<B> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
}

other_endings!(FetchBuilder: RecvBuffer -> B);

/// Which of a peer's elements a read or a write is on.
pub(crate) struct Target {
    window: Window,
    shape: Option<Shape<'static>>,
}

impl Target {
    #[inline(always)]
    pub(crate) fn one<T: Pod>(remote: &RemoteRegion<T>) -> Self {
        Self {
            window: remote.window,
            shape: None,
        }
    }

    pub(crate) fn scattered<T: Pod>(remotes: &[RemoteRegion<T>]) -> Self {
        Self {
            window: Window::default(),
            shape: Some(Shape::Scattered(
                remotes.iter().map(|each| each.window).collect(),
            )),
        }
    }

    pub(crate) fn pages<T: Pod>(
        remote: &RemoteRegion<T>,
        len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self {
        let shape = Shape::Pages {
            len: len.saturating_mul(size_of::<T>()),
            pairs: pairs.into_iter().collect(),
        };
        Self {
            window: remote.window,
            shape: Some(shape),
        }
    }

    #[inline(always)]
    fn builder<'a, B, M: Threading, U>(
        self,
        port: &'a Port<M>,
        verb: Verb,
        peer: Option<Peer>,
        buffer: B,
    ) -> Builder<'a, B, M, U> {
        Builder::new(
            port,
            buffer,
            Spec {
                verb,
                peer,
                window: self.window,
                ..Spec::default()
            },
            self.shape,
        )
    }
}

impl<'a, B: Buffer, M: Threading> WriteBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, peer: Option<Peer>, buffer: B, target: Target) -> Self {
        Self(target.builder(port, Verb::Write, peer, buffer))
    }
}

impl<'a, B: Buffer, M: Threading> ReadBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, peer: Option<Peer>, buffer: B, target: Target) -> Self {
        Self(target.builder(port, Verb::Read, peer, buffer))
    }
}

impl<'a, B: Buffer, M: Threading> AtomicBuilder<'a, B, M> {
    pub(crate) fn new(
        port: &'a Port<M>,
        peer: Option<Peer>,
        buffer: B,
        target: Target,
        arithmetic: Arithmetic,
    ) -> Self {
        let mut builder = target.builder(port, Verb::Atomic, peer, buffer);
        builder.spec.arithmetic = arithmetic;
        Self(builder)
    }
}

impl<'a, B: Buffer, M: Threading> FetchBuilder<'a, B, M> {
    pub(crate) fn new(
        port: &'a Port<M>,
        peer: Option<Peer>,
        buffer: B,
        target: Target,
        arithmetic: Arithmetic,
    ) -> Self {
        let mut builder = target.builder(port, Verb::FetchAtomic, peer, buffer);
        builder.spec.arithmetic = arithmetic;
        Self(builder)
    }

    pub(crate) fn comparing(mut self, values: &'a [B::Item]) -> Self {
        self.0.spec.verb = Verb::CompareAtomic;
        self.0.shape = Some(Shape::Compared(bytemuck::cast_slice(values)));
        self
    }
}

macro_rules! post_counted {
    ($($name:ident),*) => {$(
        impl<T: Pod, M: Threading> $name<'_, RegionSlice<T, M>, M> {
            /// Starts the operation with no [`Op`](crate::Op) and no completion entry, to be
            /// awaited by a [`Counter`](crate::Counter). A failure is an [`Event`](crate::Event).
            ///
            /// It gives what the counter will gain: 1, unless the transfer goes in parts or there
            /// is nothing to do.
            ///
            /// The endpoint needs
            /// [`selective_completion`](crate::EndpointBuilder::selective_completion). The region
            /// stays registered until the endpoint closes, since nothing else tells when it is no
            /// longer in use. Where closing must know of it, as on sockets, on older `efa`, under
            /// `FI_MR_ENDPOINT` and for atomics on rxm, the library reads an entry unseen.
            pub fn post_counted(self) -> Result<u64> {
                self.0.post_counted()
            }
        }
    )*};
}
post_counted!(WriteBuilder, AtomicBuilder);

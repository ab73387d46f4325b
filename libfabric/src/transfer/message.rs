//! Sends and receives.

use super::{
    builder::{Builder, Reads, Receives, Unposted, other_endings},
    modifiers::modifiers,
    persistent::Persistent,
};
use crate::{
    address::Peer,
    completion::{Op, OpResult, Received},
    engine::WhenFull,
    error::Failed,
    ffi::request::Verb,
    memory::{RecvBuffer, SendBuffer},
    port::{Port, spec::Spec},
    sync::{Shared, Threading},
};

/// A send, from [`Endpoint::send`](crate::Endpoint::send). It yields its buffer.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let incoming = b.recv(vec![0.0f32; 2]).tag(7).post()?;
/// let sent = a.send(to_b, vec![1.5f32, 2.5]).tag(7).data(42).delivered().post()?;
/// let buffer = sent.wait()?;
/// assert_eq!(incoming.wait()?.message(), buffer);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct SendBuilder<'a, B, M: Threading = Shared>(pub(crate) Builder<'a, B, M, Reads>);

impl<'a, B: SendBuffer<M>, M: Threading> SendBuilder<'a, B, M> {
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

other_endings!(SendBuilder: SendBuffer -> B);

/// A receive, from [`Endpoint::recv`](crate::Endpoint::recv). It yields [`Received`].
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// a.send(to_b, b"hello").tag(0x107).wait()?;
/// let mut buffer = [0u8; 64];
/// let received = b.recv(&mut buffer).tag(0x100).ignore(0xff).wait()?;
/// assert_eq!((received.tag(), received.message()), (0x107, &b"hello"[..]));
/// # Ok::<(), libfabric::Error>(())
/// ```
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct RecvBuilder<'a, B, M: Threading = Shared>(Builder<'a, B, M, Receives>);

impl<'a, B: RecvBuffer<M>, M: Threading> RecvBuilder<'a, B, M> {
    modifiers!(more);

    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<Received<B>> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
    /// Makes it an operation that is [started again and again](Persistent).
    pub fn persistent(self) -> Result<Persistent<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.persistent()
    }
}

other_endings!(RecvBuilder: RecvBuffer -> Received<B>);

impl<'a, B: SendBuffer<M>, M: Threading> SendBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, peer: Option<Peer>, buffer: B) -> Self {
        Self(Builder::new(
            port,
            buffer,
            Spec {
                verb: Verb::Send,
                peer,
                ..Spec::default()
            },
            None,
        ))
    }

    /// Makes it a tagged message, which only a receive for this tag takes. A tag that is wider than
    /// [`Info::tag_format`](crate::Info::tag_format) is refused.
    #[doc(alias = "fi_tsend")]
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        self.0.spec.verb = Verb::TaggedSend;
        self.0.spec.tag = tag;
        self
    }
}

impl<'a, B: RecvBuffer<M>, M: Threading> RecvBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, buffer: B) -> Self {
        Self(Builder::new(
            port,
            buffer,
            Spec {
                verb: Verb::Receive,
                ..Spec::default()
            },
            None,
        ))
    }

    /// Takes only a message with this tag.
    #[doc(alias = "fi_trecv")]
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        self.0.spec.verb = Verb::TaggedReceive;
        self.0.spec.tag = tag;
        self
    }

    /// Takes a tagged message whatever these bits of its tag are; `u64::MAX` takes any.
    #[inline(always)]
    pub fn ignore(mut self, bits: u64) -> Self {
        self.0.spec.verb = Verb::TaggedReceive;
        self.0.spec.ignore = bits;
        self
    }

    /// Takes only a message from `peer`. This needs
    /// [`Caps::DIRECTED_RECV`](crate::Caps::DIRECTED_RECV).
    #[inline(always)]
    pub fn source(mut self, peer: Peer) -> Self {
        self.0.spec.peer = Some(peer);
        self
    }
}

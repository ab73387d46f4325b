//! Sends and receives.
#![allow(unsafe_code)]

use super::builder::{Draft, builder};
use crate::{
    address::Peer,
    completion::Received,
    ffi::request::Verb,
    memory::{RecvBuffer, SendBuffer},
    port::{
        Port,
        spec::{Shape, Spec},
    },
    sync::Threading,
};

builder! {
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
    SendBuilder: SendBuffer::segments -> B, [data, more, inject, fence, completion, when]
}

builder! {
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
    RecvBuilder: RecvBuffer::segments_mut -> Received<B>, [more]
}

impl<'a, B: SendBuffer<M>, M: Threading> SendBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, peer: Option<Peer>, buffer: B) -> Self {
        Self(Draft { port, buffer, spec: Spec { verb: Verb::Send, peer, ..Spec::default() }, shape: None })
    }

    /// `group` is the provider's number for a group that `port` does not leave while the builder lives.
    pub(super) fn to_group(port: &'a Port<M>, group: libfabric_sys::fi_addr_t, buffer: B) -> Self {
        let spec = Spec { verb: Verb::Send, flags: libfabric_sys::FI_MULTICAST, ..Spec::default() };
        Self(Draft { port, buffer, spec, shape: Some(Shape::Group(group)) })
    }

    /// Makes it a tagged message, which only a receive for this tag takes. A tag that is wider than
    /// [`Info::tag_format`](crate::Info::tag_format) is refused.
    #[doc(alias = "fi_tsend")]
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        (self.0.spec.verb, self.0.spec.tag) = (Verb::TaggedSend, tag);
        self
    }
}

impl<'a, B: RecvBuffer<M>, M: Threading> RecvBuilder<'a, B, M> {
    #[inline(always)]
    pub(crate) fn new(port: &'a Port<M>, buffer: B) -> Self {
        Self(Draft { port, buffer, spec: Spec { verb: Verb::Receive, ..Spec::default() }, shape: None })
    }

    /// Takes only a message with this tag.
    #[doc(alias = "fi_trecv")]
    #[inline(always)]
    pub fn tag(mut self, tag: u64) -> Self {
        (self.0.spec.verb, self.0.spec.tag) = (Verb::TaggedReceive, tag);
        self
    }

    /// Takes a tagged message whatever these bits of its tag are; `u64::MAX` takes any.
    #[inline(always)]
    pub fn ignore(mut self, bits: u64) -> Self {
        (self.0.spec.verb, self.0.spec.ignore) = (Verb::TaggedReceive, bits);
        self
    }

    /// Takes only a message from `peer`. This needs [`Caps::DIRECTED_RECV`](crate::Caps::DIRECTED_RECV).
    #[inline(always)]
    pub fn source(mut self, peer: Peer) -> Self {
        self.0.spec.peer = Some(peer);
        self
    }
}

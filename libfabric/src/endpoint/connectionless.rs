//! The endpoint that talks to any peer in its address vector.

use super::{EndpointBuilder, verbs::verbs};
use crate::{
    address::{Address, AddressVector, Peer},
    collective::Group,
    discovery::EndpointType,
    domain::Domain,
    error::{Error, Result},
    memory::{RecvBuffer, RemoteRegion, SendBuffer},
    multicast::{Memberships, Multicast},
    port::Port,
    sync::{Shared, Threading},
    transfer::{ReadBuilder, RecvBuilder, SendBuilder, Target, WriteBuilder},
};
use std::{fmt, time::Duration};

/// A reliable or a datagram endpoint: it talks to any [`Peer`] in its address vector, with no
/// connection to manage.
///
/// Each operation is a builder, finished by `wait`, `post`, `post_in` or `.await`. Dropping the
/// last clone closes the endpoint, and fails what is pending with
/// [`Closed`](crate::ErrorKind::Closed).
///
/// ```
/// use libfabric::{Caps, Domain, Endpoint, Hints};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let to_b = a.insert(&b.address()?)?;
///
/// let incoming = b.recv(vec![0u8; 64]).tag(7).post()?;
/// a.send(to_b, b"hello").tag(7).wait()?;
/// assert_eq!(incoming.wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_ep")]
pub struct Endpoint<M: Threading = Shared> {
    pub(crate) port: Port<M>,
    pub(crate) vector: AddressVector<M>,
    memberships: Memberships,
}

impl<M: Threading> Endpoint<M> {
    /// Opens an endpoint with a completion queue and an address vector of its own.
    #[doc(alias = "fi_endpoint")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        Self::builder(domain).open()
    }

    /// For an endpoint with shared queues, a shared address vector, counters or options.
    pub fn builder(domain: &Domain<M>) -> EndpointBuilder<M> {
        EndpointBuilder::new(domain)
    }

    /// Makes `address` a peer; see [`AddressVector::insert`].
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        self.vector.insert(address)
    }

    /// Sends a message.
    #[doc(alias("fi_send", "fi_sendv", "fi_sendmsg", "fi_senddata"))]
    #[inline(always)]
    pub fn send<B: SendBuffer<M>>(&self, peer: Peer, buffer: B) -> SendBuilder<'_, B, M> {
        SendBuilder::new(&self.port, Some(peer), buffer)
    }

    /// Receives a message. One that is longer than the buffer is
    /// [`Truncated`](crate::ErrorKind::Truncated).
    #[doc(alias("fi_recv", "fi_recvv", "fi_recvmsg"))]
    #[inline(always)]
    pub fn recv<B: RecvBuffer<M>>(&self, buffer: B) -> RecvBuilder<'_, B, M> {
        RecvBuilder::new(&self.port, buffer)
    }

    /// Writes the buffer to the start of `remote`. Above the provider's limit, it goes in parts.
    #[doc(alias("fi_write", "fi_writev", "fi_writedata"))]
    #[inline(always)]
    pub fn write<B: SendBuffer<M>>(
        &self,
        peer: Peer,
        buffer: B,
        remote: &RemoteRegion<B::Item>,
    ) -> WriteBuilder<'_, B, M> {
        WriteBuilder::new(&self.port, Some(peer), buffer, Target::one(remote))
    }

    /// Fills the buffer from the start of `remote`. Above the provider's limit, it goes in parts.
    #[doc(alias("fi_read", "fi_readv"))]
    #[inline(always)]
    pub fn read<B: RecvBuffer<M>>(
        &self,
        peer: Peer,
        buffer: B,
        remote: &RemoteRegion<B::Item>,
    ) -> ReadBuilder<'_, B, M> {
        ReadBuilder::new(&self.port, Some(peer), buffer, Target::one(remote))
    }

    /// Joins a multicast group. This needs [`Caps::MULTICAST`](crate::Caps::MULTICAST).
    #[doc(alias = "fi_join")]
    pub fn join_multicast(&self, group: &Address) -> Result<Multicast<M>> {
        Multicast::join(&self.port, &self.memberships, group)
    }

    /// Forms a group for collectives. `members` are in rank order, and include this endpoint. Each
    /// of them calls this with the same addresses, and it blocks until all have.
    ///
    /// This needs [`Caps::COLLECTIVE`](crate::Caps::COLLECTIVE) and
    /// [`Caps::DIRECTED_RECV`](crate::Caps::DIRECTED_RECV). An endpoint joins one group at a time,
    /// and none after a join has timed out.
    #[doc(alias = "fi_join_collective")]
    pub fn join_group(&self, members: &[Peer], timeout: Duration) -> Result<Group<M>> {
        Group::join(&self.port, &self.vector, members, timeout)
    }

    /// The vector that holds this endpoint's peers.
    pub fn address_vector(&self) -> &AddressVector<M> {
        &self.vector
    }
}

verbs!(Endpoint, peer);

impl<M: Threading> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self {
            port: self.port.clone(),
            vector: self.vector.clone(),
            memberships: self.memberships.clone(),
        }
    }
}

impl<M: Threading> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("id", &self.port.0.id)
            .field("domain", self.domain())
            .finish()
    }
}

impl<M: Threading> EndpointBuilder<M> {
    /// Creates, binds and enables the endpoint.
    pub fn open(mut self) -> Result<Endpoint<M>> {
        if self.info.endpoint_type() == EndpointType::Msg {
            return Err(Error::invalid(format!(
                "{} is for connections: use `Connection` and `Listener`",
                self.info
            )));
        }
        let vector = self
            .bindings
            .vector
            .take()
            .map_or_else(|| AddressVector::open(&self.domain), Ok)?;
        self.bindings.vector = Some(vector.clone());
        Ok(Endpoint {
            port: Port::open(&self.domain, &self.info, self.bindings)?,
            vector,
            memberships: Memberships::default(),
        })
    }
}

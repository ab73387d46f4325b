//! The endpoint that talks to any peer in its address vector.

use super::{EndpointBuilder, verbs::verbs};
use crate::{
    address::{Address, AddressVector, Peer},
    domain::Domain,
    error::Result,
    port::Port,
    sync::{Shared, Threading},
    transfer::{Group, Multicast},
};
use std::{fmt, time::Duration};

/// A reliable or a datagram endpoint: it talks to any [`Peer`] in its address vector, with no connection to manage.
///
/// Each operation is a builder, finished by `wait`, `post`, `post_in` or `.await`. Dropping the last clone closes the
/// endpoint, and fails what is pending with [`Closed`](crate::ErrorKind::Closed).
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

    /// Joins a multicast group. This needs [`Caps::MULTICAST`](crate::Caps::MULTICAST).
    #[doc(alias = "fi_join")]
    pub fn join_multicast(&self, group: &Address) -> Result<Multicast<M>> {
        Multicast::join(&self.port, group)
    }

    /// Forms a group for collectives. `members` are in rank order, and include this endpoint. Each of them calls this
    /// with the same addresses, and it blocks until all have.
    ///
    /// This needs [`Caps::COLLECTIVE`](crate::Caps::COLLECTIVE) and [`Caps::DIRECTED_RECV`](crate::Caps::DIRECTED_RECV).
    /// An endpoint joins one group at a time, and none after a join has timed out.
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
        Self { port: self.port.clone(), vector: self.vector.clone() }
    }
}

impl<M: Threading> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.port.0.id).field("domain", self.domain()).finish()
    }
}

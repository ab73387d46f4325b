//! The endpoint that has several transmit and receive contexts behind one address.

use super::{Endpoint, EndpointBuilder, verbs::verbs};
use crate::{
    address::{Address, AddressVector, Peer},
    domain::Domain,
    error::Result,
    ffi::fid::Fid,
    memory::{RecvBuffer, RemoteRegion, SendBuffer},
    port::{Port, Scalable},
    sync::{Shared, Threading},
    transfer::{ReadBuilder, RecvBuilder, SendBuilder, Target, WriteBuilder},
};
use std::{fmt, sync::Arc};

/// One address with several transmit and receive contexts, so that each thread can have queues of
/// its own.
///
/// The hints say how many. The provider's objects close together, once every clone of it and its
/// contexts has gone.
///
/// ```
/// use libfabric::{Caps, Domain, Hints, ProgressModel, ScalableEndpoint};
///
/// let hints = Hints::rdm().provider("sockets").caps(Caps::MSG | Caps::NAMED_RX_CTX).loopback();
/// let hints = hints.transmit_contexts(2).receive_contexts(2).data_progress(ProgressModel::Manual);
/// let endpoint = ScalableEndpoint::open(&Domain::open(&hints.first()?)?)?;
/// let itself = endpoint.insert(&endpoint.address()?)?;
/// let second = endpoint.address_vector().receive_context(itself, 1)?;
///
/// let incoming = endpoint.receive_contexts()[1].recv(vec![0u8; 8]).post()?;
/// endpoint.transmit_contexts()[0].send(second, b"hello").wait()?;
/// assert_eq!(incoming.wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct ScalableEndpoint<M: Threading = Shared> {
    transmit: Vec<TransmitContext<M>>,
    receive: Vec<ReceiveContext<M>>,
    address: Address,
    vector: AddressVector<M>,
    fid: Arc<Fid>,
}

/// The sends, reads, writes and atomics of one lane of a [`ScalableEndpoint`].
#[doc(alias = "fi_tx_context")]
pub struct TransmitContext<M: Threading = Shared> {
    port: Port<M>,
}

/// The receives of one lane of a [`ScalableEndpoint`]. Senders name it with
/// [`AddressVector::receive_context`].
#[doc(alias = "fi_rx_context")]
pub struct ReceiveContext<M: Threading = Shared> {
    port: Port<M>,
}

impl<M: Threading> EndpointBuilder<M> {
    /// Opens a [`ScalableEndpoint`]. A queue or a counter that was given serves all the contexts of
    /// its direction; otherwise each context has a queue of its own.
    #[doc(alias = "fi_scalable_ep_bind")]
    pub fn open_scalable(self) -> Result<ScalableEndpoint<M>> {
        let Scalable {
            transmit,
            receive,
            address,
            vector,
            fid,
        } = Scalable::open(&self.domain, &self.info, &self.bindings)?;
        let transmit = transmit
            .into_iter()
            .map(|port| TransmitContext { port })
            .collect();
        let receive = receive
            .into_iter()
            .map(|port| ReceiveContext { port })
            .collect();
        Ok(ScalableEndpoint {
            transmit,
            receive,
            address,
            vector,
            fid,
        })
    }
}

impl<M: Threading> ScalableEndpoint<M> {
    /// Opens it with an address vector of its own, and a queue for each context. For other choices,
    /// finish [`Endpoint::builder`] with [`open_scalable`](EndpointBuilder::open_scalable).
    #[doc(alias = "fi_scalable_ep")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        Endpoint::builder(domain).open_scalable()
    }

    /// Its transmit contexts. Clone one to move it to a thread.
    pub fn transmit_contexts(&self) -> &[TransmitContext<M>] {
        &self.transmit
    }

    /// Its receive contexts. A peer that names none reaches the first.
    pub fn receive_contexts(&self) -> &[ReceiveContext<M>] {
        &self.receive
    }

    /// Where this endpoint is.
    pub fn address(&self) -> Result<Address> {
        self.domain().0.check().map(|()| self.address.clone())
    }

    /// The domain that the endpoint belongs to.
    pub fn domain(&self) -> &Domain<M> {
        self.vector.domain()
    }

    /// Makes `address` a peer of every context; see [`AddressVector::insert`].
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        self.vector.insert(address)
    }

    /// The vector that holds this endpoint's peers.
    pub fn address_vector(&self) -> &AddressVector<M> {
        &self.vector
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut libfabric_sys::fid_ep {
        self.fid.raw()
    }
}

impl<M: Threading> TransmitContext<M> {
    /// Sends a message.
    #[doc(alias("fi_send", "fi_sendv", "fi_sendmsg", "fi_senddata"))]
    #[inline(always)]
    pub fn send<B: SendBuffer<M>>(&self, peer: Peer, buffer: B) -> SendBuilder<'_, B, M> {
        SendBuilder::new(&self.port, Some(peer), buffer)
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
}

verbs!(TransmitContext: transmits(peer), common());
impl<M: Threading> ReceiveContext<M> {
    /// Receives a message. One that is longer than the buffer is
    /// [`Truncated`](crate::ErrorKind::Truncated).
    #[doc(alias("fi_recv", "fi_recvv", "fi_recvmsg"))]
    #[inline(always)]
    pub fn recv<B: RecvBuffer<M>>(&self, buffer: B) -> RecvBuilder<'_, B, M> {
        RecvBuilder::new(&self.port, buffer)
    }
}

verbs!(ReceiveContext: receives(), peeks(), common());

macro_rules! clone_and_debug {
    ($($type:ident),*) => {$(
        impl<M: Threading> Clone for $type<M> {
            fn clone(&self) -> Self {
                Self { port: self.port.clone() }
            }
        }

        impl<M: Threading> fmt::Debug for $type<M> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).field("id", &self.port.0.id).finish_non_exhaustive()
            }
        }
    )*};
}
clone_and_debug!(TransmitContext, ReceiveContext);

impl<M: Threading> Clone for ScalableEndpoint<M> {
    fn clone(&self) -> Self {
        let transmit = self.transmit.clone();
        let receive = self.receive.clone();
        Self {
            transmit,
            receive,
            address: self.address.clone(),
            vector: self.vector.clone(),
            fid: self.fid.clone(),
        }
    }
}

impl<M: Threading> fmt::Debug for ScalableEndpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScalableEndpoint")
            .field("address", &self.address)
            .field("transmit_contexts", &self.transmit.len())
            .field("receive_contexts", &self.receive.len())
            .finish()
    }
}

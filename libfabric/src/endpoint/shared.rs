//! Contexts that several endpoints share.

use super::{EndpointBuilder, verbs::verbs};
use crate::{
    domain::Domain,
    error::Result,
    memory::RecvBuffer,
    port::{Port, SharedReceive, SharedTransmit},
    sync::{Handle, Shared, Threading, clone_handle},
    transfer::RecvBuilder,
};
use std::fmt;

/// One pool of receives for the messages of several endpoints or connections.
///
/// Ask for it with [`Hints::shared_receive_context`](crate::Hints::shared_receive_context).
/// Dropping the last clone fails its receives with [`Closed`](crate::ErrorKind::Closed); its
/// endpoints can still transmit.
///
/// ```
/// use libfabric::{Connection, Domain, Hints, Listener, SharedReceiveContext};
/// use std::time::Duration;
///
/// let hints = Hints::msg().provider("tcp").loopback();
/// let domain = Domain::open(&hints.clone().shared_receive_context().first()?)?;
/// let (listener, receives) = (Listener::open(&domain)?, SharedReceiveContext::open(&domain)?);
///
/// let connecting = Connection::builder(&domain).info(&hints.first()?).connect(&listener.address()?, b"");
/// let request = listener.wait_request(Duration::from_secs(10))?;
/// let _server = Connection::builder(&domain).shared_receive_context(&receives).accept(request, b"").wait()?;
///
/// let client = connecting.wait()?;
/// client.send(b"hello").wait()?;
/// assert_eq!(receives.recv(vec![0u8; 8]).wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct SharedReceiveContext<M: Threading = Shared> {
    port: Port<M>,
    shared: SharedReceive<M>,
}

impl<M: Threading> SharedReceiveContext<M> {
    /// Opens it, with the receive queue and the address vector that all its endpoints will have.
    #[doc(alias = "fi_srx_context")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        SharedReceive::open(domain).map(|(port, shared)| Self { port, shared })
    }
}

impl<M: Threading> SharedReceiveContext<M> {
    /// Receives a message. One that is longer than the buffer is
    /// [`Truncated`](crate::ErrorKind::Truncated).
    #[doc(alias("fi_recv", "fi_recvv", "fi_recvmsg"))]
    #[inline(always)]
    pub fn recv<B: RecvBuffer<M>>(&self, buffer: B) -> RecvBuilder<'_, B, M> {
        RecvBuilder::new(&self.port, buffer)
    }
}

verbs!(SharedReceiveContext: receives(), common());

/// One transmit queue in the provider for several endpoints. Operations are posted on the
/// endpoints, as usual.
///
/// Ask for it with [`Hints::shared_transmit_context`](crate::Hints::shared_transmit_context).
#[doc(alias = "fid_stx")]
pub struct SharedTransmitContext<M: Threading = Shared>(Handle<SharedTransmit<M>, M>);
clone_handle!(SharedTransmitContext);

impl<M: Threading> SharedTransmitContext<M> {
    /// Opens it. On sockets it is [`Unsupported`](crate::ErrorKind::Unsupported), because a peer
    /// that goes away during a transmit would crash the process.
    #[doc(alias = "fi_stx_context")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        SharedTransmit::open(domain).map(Self)
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut libfabric_sys::fid_stx {
        self.0.fid.raw()
    }
}

impl<M: Threading> EndpointBuilder<M> {
    /// Has the endpoint's messages fill the receives of `context`. The endpoint takes no receives
    /// of its own, and has the context's receive queue and address vector.
    pub fn shared_receive_context(mut self, context: &SharedReceiveContext<M>) -> Self {
        let bindings = &mut self.bindings;
        let shared = context.shared.clone();
        bindings
            .receive_queue
            .get_or_insert_with(|| shared.queue.clone());
        bindings.vector = bindings.vector.take().or_else(|| shared.vector.clone());
        bindings.sharing.receive = Some(shared);
        self
    }

    /// Has the endpoint's transmits go through `context`.
    pub fn shared_transmit_context(mut self, context: &SharedTransmitContext<M>) -> Self {
        self.bindings.sharing.transmit = Some(context.0.clone());
        self
    }
}

impl<M: Threading> Clone for SharedReceiveContext<M> {
    fn clone(&self) -> Self {
        Self {
            port: self.port.clone(),
            shared: self.shared.clone(),
        }
    }
}

impl<M: Threading> fmt::Debug for SharedReceiveContext<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveContext")
            .field("id", &self.port.0.id)
            .field("domain", self.domain())
            .finish()
    }
}

impl<M: Threading> fmt::Debug for SharedTransmitContext<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedTransmitContext")
            .field("domain", &self.0.domain)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoint, ErrorKind, Hints, ProgressModel};
    use std::time::Duration;

    /// No other software provider has one, and its fault needs a peer that goes away.
    #[test]
    fn endpoints_transmit_through_the_shared_context_of_sockets() -> Result<()> {
        let hints = Hints::rdm()
            .provider("sockets")
            .loopback()
            .data_progress(ProgressModel::Manual);
        let domain = Domain::open(&hints.clone().shared_transmit_context().first()?)?;
        let shared = SharedTransmitContext(SharedTransmit::open_whatever_the_fault(&domain)?);
        let plain = Endpoint::builder(&domain).info(&hints.first()?);
        let open = || {
            Endpoint::builder(&domain)
                .shared_transmit_context(&shared)
                .open()
        };
        let senders = [open()?, open()?];
        let receiver = plain.open()?;

        let unasked = Endpoint::builder(&domain)
            .info(receiver.info())
            .shared_transmit_context(&shared)
            .open();
        assert_eq!(
            unasked.map(drop).map_err(|error| error.kind()),
            Err(ErrorKind::InvalidInput)
        );
        drop(shared);
        for (sender, number) in senders.iter().zip(1u8..) {
            let sent = sender
                .send(sender.insert(&receiver.address()?)?, vec![number])
                .post()?;
            let received = receiver
                .recv(vec![0u8; 8])
                .post()?
                .wait_timeout(Duration::from_secs(30))?;
            assert_eq!(
                received.message(),
                sent.wait_timeout(Duration::from_secs(30))?
            );
        }
        // The provider lets go of a finished transmit one poll later.
        domain.progress()
    }
}

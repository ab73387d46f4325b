//! The endpoint that talks to one peer.
#![allow(unsafe_code)]

use super::{
    ConnectError,
    events::{ConnectionEvents, Status},
    watchers::{Watch, try_once},
};
use crate::{
    address::Address,
    domain::Domain,
    endpoint::{EndpointBuilder, verbs::verbs},
    error::{Error, Result, check},
    memory::{RecvBuffer, RemoteRegion, SendBuffer},
    port::Port,
    sync::{Handle, Shareable, Shared, Threading},
    transfer::{ReadBuilder, RecvBuilder, SendBuilder, Target, WriteBuilder},
};
use libfabric_sys as sys;
use std::{fmt, future::poll_fn, sync::Arc, time::Duration};

/// A reliable endpoint that is connected to one peer. It has the operations of an
/// [`Endpoint`](crate::Endpoint).
///
/// Dropping the last clone shuts it down. Once the peer has gone, operations fail with
/// [`Unreachable`](crate::ErrorKind::Unreachable).
///
/// ```
/// use libfabric::{Connection, Domain, Hints, Listener};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::msg().provider("tcp").loopback().first()?)?;
/// let listener = Listener::open(&domain)?;
/// let connecting = Connection::connect(&domain, &listener.address()?, b"may I?");
///
/// let request = listener.wait_request(Duration::from_secs(10))?;
/// assert_eq!(request.private_data(), b"may I?");
/// let server = request.accept(&domain, b"welcome").wait()?;
///
/// let client = connecting.wait()?;
/// assert_eq!(client.private_data(), b"welcome");
/// client.send(b"hello").wait()?;
/// assert_eq!(server.recv(vec![0u8; 64]).wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "FI_EP_MSG")]
pub struct Connection<M: Threading = Shared> {
    pub(crate) port: Port<M>,
    link: Handle<Link<M>, M>,
}

/// What the clones share.
struct Link<M: Threading> {
    port: Port<M>,
    status: Arc<Status>,
    events: Handle<ConnectionEvents<M>, M>,
    peer: Address,
    /// On the side that accepted.
    request_data: Option<Vec<u8>>,
}

// SAFETY: it is never changed, and the events that it leads to are under locks.
unsafe impl<M: Threading> Shareable for Link<M> {}

impl<M: Threading> Connection<M> {
    /// For a connection with shared queues, counters or options. Finish with
    /// [`connect`](EndpointBuilder::connect) or [`accept`](EndpointBuilder::accept).
    pub fn builder(domain: &Domain<M>) -> EndpointBuilder<M> {
        EndpointBuilder::new(domain)
    }

    /// The result is not for users until `handshake` has succeeded.
    pub(super) fn begin(
        port: Port<M>,
        events: Handle<ConnectionEvents<M>, M>,
        peer: Address,
        request_data: Option<Vec<u8>>,
        begin: impl FnOnce(*mut sys::fid_ep) -> Result<()>,
    ) -> Result<Self> {
        let link = Handle::new(Link {
            port: port.clone(),
            status: Arc::default(),
            events,
            peer,
            request_data,
        });
        link.events.add(&port, &link.status, begin)?;
        Ok(Self { port, link })
    }

    pub(super) fn watch(&self) -> Watch {
        Watch::new(&self.domain().0, &self.link.status.watchers)
    }

    pub(super) fn handshake(&self) -> Result<Option<Result<(), ConnectError>>> {
        self.link.events.read()?;
        let explain = |ConnectError { error, data }| ConnectError {
            error: error.context(format!("no connection with {}", self.link.peer)),
            data,
        };
        Ok(self
            .link
            .status
            .handshake
            .get()
            .map(|outcome| outcome.clone().map(drop).map_err(explain)))
    }

    /// What the peer sent with its request, or with its answer. Some providers pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        let answer = self
            .link
            .status
            .handshake
            .get()
            .and_then(|outcome| outcome.as_ref().ok());
        self.link
            .request_data
            .as_ref()
            .or(answer)
            .map_or(&[], Vec::as_slice)
    }

    /// The address that was connected to, or that the request came from.
    #[doc(alias = "fi_getpeer")]
    pub fn peer_address(&self) -> &Address {
        &self.link.peer
    }

    /// Ends the connection now, in both directions and for every clone. What is pending fails with
    /// [`Closed`](crate::ErrorKind::Closed), so call [`flush`](Self::flush) first.
    #[doc(alias = "fi_shutdown")]
    pub fn shutdown(&self) -> Result<()> {
        self.domain().0.check()?;
        self.link.end()
    }

    /// Polls once, and says whether the connection still stands.
    ///
    /// The peer's shutdown may wait behind messages that it sent earlier, until those have been
    /// received.
    pub fn is_connected(&self) -> bool {
        matches!(try_once(&self.domain().0, || self.end_seen()), Ok(None))
    }

    /// Waits until either side has ended the connection; see [`is_connected`](Self::is_connected).
    #[doc(alias = "FI_SHUTDOWN")]
    pub fn wait_closed(&self, timeout: Duration) -> Result<()> {
        let ended = self
            .watch()
            .block(&self.domain().0, Some(timeout), || self.end_seen())?;
        ended.ok_or_else(|| Error::timed_out("the connection did not end", timeout))
    }

    /// Like [`wait_closed`](Self::wait_closed), as a future.
    pub async fn closed(&self) -> Result<()> {
        let watch = self.watch();
        poll_fn(|context| watch.poll(&self.domain().0, context, || self.end_seen())).await
    }

    fn end_seen(&self) -> Result<Option<()>> {
        self.link.events.read()?;
        Ok(self.link.status.ended.get().copied())
    }
}

impl<M: Threading> Connection<M> {
    /// Sends a message.
    #[doc(alias("fi_send", "fi_sendv", "fi_sendmsg", "fi_senddata"))]
    #[inline(always)]
    pub fn send<B: SendBuffer<M>>(&self, buffer: B) -> SendBuilder<'_, B, M> {
        SendBuilder::new(&self.port, None, buffer)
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
        buffer: B,
        remote: &RemoteRegion<B::Item>,
    ) -> WriteBuilder<'_, B, M> {
        WriteBuilder::new(&self.port, None, buffer, Target::one(remote))
    }

    /// Fills the buffer from the start of `remote`. Above the provider's limit, it goes in parts.
    #[doc(alias("fi_read", "fi_readv"))]
    #[inline(always)]
    pub fn read<B: RecvBuffer<M>>(
        &self,
        buffer: B,
        remote: &RemoteRegion<B::Item>,
    ) -> ReadBuilder<'_, B, M> {
        ReadBuilder::new(&self.port, None, buffer, Target::one(remote))
    }
}

verbs!(Connection);

impl<M: Threading> Link<M> {
    /// The process must be usable.
    fn end(&self) -> Result<()> {
        let port = &self.port.0;
        let status = &self.status;
        self.events.remove(&self.port, status);
        let was_up = status.ended.set(()).is_ok() && matches!(status.handshake.get(), Some(Ok(_)));
        port.shut(&Error::closed());
        port.cancel_receives();
        // Closing tells the peer too, but does not send what the provider has staged.
        let may_call = !port.info.quirks().cannot_shut_down && !port.domain.0.process.is_exiting();
        let result = match was_up && may_call && !port.is_at_risk() {
            true => port.fid.exclusively(|_| {
                // SAFETY: `exclusively` finds the endpoint open, and serializes it.
                check("fi_shutdown", unsafe {
                    sys::fi_shutdown(port.fid.raw(), 0)
                })
            }),
            false => Ok(()),
        };
        port.close();
        status.watchers.wake();
        result
    }
}

impl<M: Threading> Drop for Link<M> {
    fn drop(&mut self) {
        if self.port.0.domain.0.process.is_usable() {
            let _ = self.end();
        }
    }
}

impl<M: Threading> Clone for Connection<M> {
    fn clone(&self) -> Self {
        Self {
            port: self.port.clone(),
            link: self.link.clone(),
        }
    }
}

impl<M: Threading> fmt::Debug for Connection<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", self.peer_address())
            .field("domain", self.domain())
            .finish()
    }
}

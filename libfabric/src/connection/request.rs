//! A request to connect, which is answered exactly once.
#![allow(unsafe_code)]

use super::{
    Connecting, Connection, check_connects, check_private_data,
    events::ConnectionEvents,
    passive::{Arrival, Passive},
};
use crate::{
    address::Address,
    discovery::{Blob, Info},
    domain::Domain,
    endpoint::EndpointBuilder,
    error::{Error, Result, check},
    port::Port,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{fmt, ptr, sync::Arc};

/// A peer's request to connect. Dropping it rejects it.
///
/// It is `Send` whatever the listener's mode, so a thread with a [`Local`](crate::Local) domain can
/// accept it. It can be answered only once:
///
/// ```compile_fail,E0382
/// fn twice(request: libfabric::ConnectionRequest) {
///     let _ = request.reject(b"no");
///     let _ = request.reject(b"never");
/// }
/// ```
#[must_use = "dropping a request rejects it"]
pub struct ConnectionRequest {
    /// `None` once the handle is spent.
    arrival: Option<Arrival>,
    peer: Address,
    listener: Arc<Passive>,
}

impl ConnectionRequest {
    pub(super) fn new(listener: &Arc<Passive>, arrival: Arrival) -> Result<Self> {
        let peer = arrival.info.blob(Blob::Destination).unwrap_or_default();
        let peer = Address::from_raw_bytes(listener.address.format(), peer);
        let mut request = Self {
            arrival: Some(arrival),
            peer: listener.address.clone(),
            listener: listener.clone(),
        };
        request.peer =
            peer.map_err(|error| error.context("a request was rejected for its sender's address"))?;
        Ok(request)
    }

    /// What the peer sent with the request. Some providers pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.arrival.as_ref().map_or(&[], |arrival| &arrival.data)
    }

    /// Where the request came from.
    pub fn peer_address(&self) -> &Address {
        &self.peer
    }

    /// Accepts, with a queue of the connection's own, and answers with `data`.
    ///
    /// `domain` is the listener's, or any other on the same interface and provider. For shared
    /// queues, counters or options, use [`EndpointBuilder::accept`].
    pub fn accept<M: Threading>(self, domain: &Domain<M>, data: &[u8]) -> Connecting<M> {
        Connection::builder(domain).accept(self, data)
    }

    /// Rejects, and the peer finds `data` in its [`ConnectError`](crate::ConnectError). With too
    /// much data, it is rejected without any, and that is an error.
    #[doc(alias = "fi_reject")]
    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        self.listener.check()?;
        self.refuse(data)
    }

    fn refuse(&mut self, data: &[u8]) -> Result<()> {
        self.arrival
            .take()
            .map_or(Ok(()), |arrival| self.listener.reject(arrival, data))
    }

    /// A provider takes the handle for one of its own.
    fn check_suits<M: Threading>(&self, domain: &Domain<M>) -> Result<()> {
        fn identity(info: &Info) -> [&str; 3] {
            [info.provider(), info.fabric_name(), info.domain_name()]
        }
        self.listener.check()?;
        if identity(&self.listener.info) == identity(domain.info()) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a request to {} cannot be accepted on {domain:?}",
            self.listener.info
        )))
    }
}

impl<M: Threading> EndpointBuilder<M> {
    /// Accepts `request`, and answers with `data`. If that fails, the peer's attempt fails too.
    #[doc(alias = "fi_accept")]
    pub fn accept(self, request: ConnectionRequest, data: &[u8]) -> Connecting<M> {
        let may_be_stale = self.info.quirks().calls_stale_requests_invalid;
        let started = self.start_accepting(request, data);
        Connecting::new(started.map_err(|error| {
            match error.code() {
                Some(sys::FI_EINVAL) if may_be_stale => error
                    .with_kind(crate::ErrorKind::Unreachable)
                    .with_note("the peer has withdrawn its request"),
                _ => error,
            }
        }))
    }

    fn start_accepting(
        mut self,
        mut request: ConnectionRequest,
        data: &[u8],
    ) -> Result<Connection<M>> {
        let domain = &self.domain;
        domain.0.check()?;
        check_connects(&self.info)?;
        request.check_suits(domain)?;
        check_private_data(data, request.listener.most_data)?;
        let offered = &request
            .arrival
            .as_ref()
            .expect("only answering spends a request")
            .info;
        let info = self
            .info
            .with_addresses(offered.blob(Blob::Source), offered.blob(Blob::Destination))?;
        let handle = offered.raw().handle;
        let their_data = request.private_data().to_vec();
        let events = ConnectionEvents::of(domain, &mut self.bindings)?;
        // SAFETY: the domain is open, the handle is unspent and of its provider, and `fi_endpoint`
        // stores a new endpoint when it succeeds.
        let port = unsafe {
            Port::open_with(
                domain,
                &info,
                info.caps().with_directions(),
                self.bindings,
                "fi_endpoint",
                |raw, out| {
                    (*raw).handle = handle;
                    let code = sys::fi_endpoint(domain.as_raw(), raw, out, ptr::null_mut());
                    (*raw).handle = ptr::null_mut();
                    request
                        .arrival
                        .take_if(|_| code == 0 && !info.quirks().keeps_request_until_accepted);
                    code
                },
            )
        }?;
        Connection::begin(port, events, request.peer.clone(), Some(their_data), |ep| {
            // SAFETY: `begin` gives the new endpoint, serialized; the data is within the provider's
            // limit.
            check("fi_accept", unsafe {
                sys::fi_accept(ep, data.as_ptr().cast(), data.len())
            })?;
            request.arrival = None;
            Ok(())
        })
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        let _ = self.refuse(&[]);
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionRequest")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}

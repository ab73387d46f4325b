//! The handshake. A `Connection` exists only after it, because providers crash on a send that comes
//! earlier.
#![allow(unsafe_code)]

use super::{
    Connection, check_connects, check_private_data,
    connect_error::ConnectError,
    events::ConnectionEvents,
    watchers::{Watch, try_once},
};
use crate::{
    address::{Address, check_reachable},
    domain::Domain,
    endpoint::EndpointBuilder,
    error::{Error, Result, check},
    ffi::option::EndpointOption,
    port::Port,
    sync::{Shared, Threading},
};
use libfabric_sys as sys;
use std::{
    fmt,
    pin::Pin,
    sync::OnceLock,
    task::{Context, Poll, ready},
    time::Duration,
};

/// A connection being made, by either side. Wait for it, or await it; dropping it gives up.
#[must_use = "dropping it gives up the connection"]
pub struct Connecting<M: Threading = Shared> {
    begun: Result<(Connection<M>, Watch)>,
    /// What `is_done` has met, which another look may not meet again.
    failure: OnceLock<Error>,
}

impl<M: Threading> Unpin for Connecting<M> {}

impl<M: Threading> EndpointBuilder<M> {
    /// Asks the listener at `address` for a connection, and sends `data` with the request.
    #[doc(alias = "fi_connect")]
    pub fn connect(self, address: &Address, data: &[u8]) -> Connecting<M> {
        Connecting::new(self.start_connecting(address, data))
    }

    fn start_connecting(mut self, address: &Address, data: &[u8]) -> Result<Connection<M>> {
        self.domain.0.check()?;
        check_connects(&self.info)?;
        check_reachable(&self.info, address)?;
        // The domain's port is for its listener.
        let source = self
            .info
            .source_socket_address()
            .filter(|&own| Some(own) == self.domain.info().source_socket_address());
        let source = source.map(|mut own| {
            own.set_port(0);
            Address::from(own)
        });
        let info = self.info.with_addresses(
            source.as_ref().map(Address::as_raw_bytes),
            Some(address.as_raw_bytes()),
        )?;
        let events = ConnectionEvents::of(&self.domain, &mut self.bindings)?;
        let port = Port::open(&self.domain, &info, self.bindings)?;
        check_private_data(
            data,
            most_data(port.option(EndpointOption::CONNECTION_DATA_SIZE))?,
        )?;
        let padded = address.padded();
        Connection::begin(port, events, address.clone(), None, |ep| {
            // SAFETY: `begin` gives the new endpoint, serialized; the address and the data have
            // been checked.
            let code = unsafe {
                sys::fi_connect(ep, padded.as_ptr().cast(), data.as_ptr().cast(), data.len())
            };
            check("fi_connect", code)
                .map_err(|error| error.context(format!("no connection with {address}")))
        })
    }
}

impl<M: Threading> Connecting<M> {
    pub(super) fn new(begun: Result<Connection<M>>) -> Self {
        let begun = begun.map(|connection| {
            let watch = connection.watch();
            (connection, watch)
        });
        Self {
            begun,
            failure: OnceLock::new(),
        }
    }

    /// Blocks until the connection is made or has failed, keeping the domain moving meanwhile.
    #[doc(alias = "FI_CONNECTED")]
    pub fn wait(self) -> Result<Connection<M>, ConnectError> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), but gives up at the deadline.
    pub fn wait_timeout(self, timeout: Duration) -> Result<Connection<M>, ConnectError> {
        let (connection, watch) = self.failure.into_inner().map_or(self.begun, Err)?;
        let outcome = watch.block(&connection.domain().0, Some(timeout), || {
            connection.handshake()
        })?;
        let silent = || {
            Error::timed_out(
                &format!("{} did not answer", connection.peer_address()),
                timeout,
            )
        };
        outcome.ok_or_else(silent)?.map(|()| connection)
    }

    /// Polls once, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let (Ok((connection, _)), None) = (&self.begun, self.failure.get()) else {
            return true;
        };
        let found = try_once(&connection.domain().0, || connection.handshake());
        if let Err(error) = &found {
            let _ = self.failure.set(error.clone());
        }
        !matches!(found, Ok(None))
    }
}

impl<M: Threading> Future for Connecting<M> {
    type Output = Result<Connection<M>, ConnectError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(error) = self.failure.take() {
            self.begun = Err(error);
        }
        let outcome = match &self.begun {
            Ok((connection, watch)) => {
                ready!(watch.poll(&connection.domain().0, context, || connection.handshake()))
            }
            Err(error) => Err(error.clone()),
        };
        let begun = std::mem::replace(
            &mut self.begun,
            Err(Error::invalid("the connection has been taken already")),
        );
        outcome??;
        Poll::Ready(Ok(begun?.0))
    }
}

impl<M: Threading> fmt::Debug for Connecting<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting")
            .field(
                &self
                    .begun
                    .as_ref()
                    .map(|(connection, _)| connection.peer_address()),
            )
            .finish()
    }
}

/// A provider that does not know the option carries no private data.
pub(super) fn most_data(answer: Result<usize>) -> Result<usize> {
    answer.or_else(|error| {
        if error.kind() == crate::ErrorKind::Unsupported {
            Ok(0)
        } else {
            Err(error)
        }
    })
}

impl<M: Threading> Connection<M> {
    /// Asks the listener at `address` for a connection with a queue of its own, and sends `data`
    /// with the request.
    pub fn connect(domain: &Domain<M>, address: &Address, data: &[u8]) -> Connecting<M> {
        Self::builder(domain).connect(address, data)
    }
}

//! Why a connection was not made.

use crate::error::{Error, ErrorKind};
use std::{fmt, io};

/// Why a connection was not made. `?` turns it into an [`Error`].
#[derive(Clone)]
pub struct ConnectError {
    pub(super) error: Error,
    pub(super) data: Vec<u8>,
}

impl ConnectError {
    /// What went wrong: `Refused` if the peer rejected the request, or nothing listens there.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error, with its details.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What the peer gave to [`reject`](crate::ConnectionRequest::reject); otherwise empty.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self {
            error,
            data: Vec::new(),
        }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}

impl From<ConnectError> for io::Error {
    fn from(failure: ConnectError) -> Self {
        failure.error.into()
    }
}

impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl std::error::Error for ConnectError {}

//! An error that hands a buffer back.

use super::error::{Error, ErrorKind};
use std::{fmt, io};

/// A failed operation: the error, and the buffer unless the provider may still touch it.
///
/// `?` turns it into an [`Error`].
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::MSG).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// a.send(to_b, b"too long").wait()?;
/// let failed = b.recv(vec![0u8; 3]).wait().unwrap_err();
/// assert_eq!(failed.kind(), ErrorKind::Truncated);
/// assert!(failed.into_buffer().is_some());
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Failed<B> {
    error: Error,
    buffer: Option<B>,
}

impl<B> Failed<B> {
    /// For libraries built on this one.
    pub fn new(error: Error, buffer: Option<B>) -> Self {
        Self { error, buffer }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error, with its details.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer. It is `None` while the provider may still touch it; the library drops it once that is over.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }

    /// The error and the buffer.
    pub fn into_parts(self) -> (Error, Option<B>) {
        (self.error, self.buffer)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

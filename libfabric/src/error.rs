//! The one error type, and the form of it that hands a buffer back.

use std::{fmt, io, sync::Arc};

/// The result of most calls in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in terms that are the same on every provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, or an environment variable, is not acceptable. Nothing was done.
    InvalidInput,
    /// No provider satisfies the hints.
    NoMatch,
    /// The provider, or this version of libfabric, lacks the feature.
    Unsupported,
    /// The provider has no room for the operation now. Only `try_post` says this.
    WouldBlock,
    /// The deadline passed.
    TimedOut,
    /// The operation was cancelled.
    Cancelled,
    /// The endpoint was closed with the operation pending.
    Closed,
    /// The message was longer than the buffer.
    Truncated,
    /// The peer cannot be reached, or has gone.
    Unreachable,
    /// The peer refused the connection.
    Refused,
    /// The key, the range or the kind of access was refused.
    AccessDenied,
    /// Memory, descriptors, addresses or another resource ran out.
    Exhausted,
    /// The handle was inherited through `fork`, and belongs to the parent process.
    Forked,
    /// Anything else; see the message.
    Other,
}

/// A failure, with the libfabric call that reported it and the provider's own account.
///
/// ```
/// let error = libfabric::Error::new(libfabric::ErrorKind::TimedOut, "rank 3 did not answer");
/// let general = std::io::Error::from(error);
/// assert_eq!(general.kind(), std::io::ErrorKind::TimedOut);
/// assert_eq!(libfabric::Error::from(general).kind(), libfabric::ErrorKind::TimedOut);
/// ```
// `None` is `WouldBlock`, so that flow control by `try_post` allocates nothing.
#[derive(Clone)]
#[doc(alias("fi_cq_err_entry", "fi_strerror", "fi_cq_strerror"))]
pub struct Error(Option<Arc<Details>>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    call: Option<&'static str>,
    code: Option<i32>,
    provider_code: Option<i32>,
}

const WOULD_BLOCK: &str = "the provider has no room for the operation now";

// libfabric's own codes, fixed by its ABI; those below 256 are the system's.
const FI_ETOOSMALL: i32 = 257;
const FI_EBADFLAGS: i32 = 260;
const FI_ETRUNC: i32 = 265;
const FI_ENOKEY: i32 = 266;

impl Error {
    /// An error of this kind, for libraries built on this one.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Some(Arc::new(Details {
            kind,
            message: message.into(),
            call: None,
            code: None,
            provider_code: None,
        })))
    }

    /// The error that libfabric's function `call` reports as `code`, of either sign.
    #[cold]
    pub fn from_code(call: &'static str, code: i32) -> Self {
        let code = code.saturating_abs();
        let message = format!("{call}: {}", describe(code));
        let details = Details {
            kind: kind_of(code),
            message,
            call: Some(call),
            code: Some(code),
            provider_code: None,
        };
        Self(Some(Arc::new(details)))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0
            .as_ref()
            .map_or(ErrorKind::WouldBlock, |details| details.kind)
    }

    /// The libfabric function that failed, if one did.
    pub fn call(&self) -> Option<&'static str> {
        self.0.as_ref()?.call
    }

    /// libfabric's error code (`FI_E*`), always positive.
    pub fn code(&self) -> Option<i32> {
        self.0.as_ref()?.code
    }

    /// The provider's own error code (`prov_errno`).
    pub fn provider_code(&self) -> Option<i32> {
        self.0.as_ref()?.provider_code
    }

    /// The same error, with `context` put before its message.
    #[cold]
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{context}: {}", details.message))
    }

    pub(crate) const fn would_block() -> Self {
        Self(None)
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    #[cold]
    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the endpoint was closed")
    }

    #[cold]
    pub(crate) fn disconnected() -> Self {
        Self::new(
            ErrorKind::Unreachable,
            "the peer has closed the connection, or it has broken",
        )
    }

    #[cold]
    pub(crate) fn timed_out(what: &str, timeout: std::time::Duration) -> Self {
        Self::new(ErrorKind::TimedOut, format!("{what} within {timeout:?}"))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    /// Appends a remark: a likely cause, or what to do.
    pub(crate) fn with_note(self, note: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{}; {note}", details.message))
    }

    pub(crate) fn with_provider_text(self, code: i32, text: &str) -> Self {
        self.edit(|details| {
            details.provider_code = Some(code);
            details.message = format!("{} (provider error {code}: {text})", details.message);
        })
    }

    fn edit(self, change: impl FnOnce(&mut Details)) -> Self {
        let Some(mut details) = self.0 else {
            return Self::new(ErrorKind::WouldBlock, WOULD_BLOCK).edit(change);
        };
        change(Arc::make_mut(&mut details));
        Self(Some(details))
    }
}

/// Turns the return value of libfabric's function `call` into a result.
#[inline]
pub(crate) fn check(call: &'static str, code: i32) -> Result<()> {
    if code == 0 {
        Ok(())
    } else {
        Err(Error::from_code(call, code))
    }
}

fn kind_of(code: i32) -> ErrorKind {
    use libc::*;
    match code {
        EINVAL | EMSGSIZE | EFAULT | E2BIG | EADDRNOTAVAIL | FI_ETOOSMALL => {
            ErrorKind::InvalidInput
        }
        ENODATA => ErrorKind::NoMatch,
        ENOSYS | EOPNOTSUPP | ENOPROTOOPT | FI_EBADFLAGS => ErrorKind::Unsupported,
        ETIMEDOUT => ErrorKind::TimedOut,
        ECANCELED => ErrorKind::Cancelled,
        FI_ETRUNC => ErrorKind::Truncated,
        ENOTCONN | ECONNRESET | ECONNABORTED | EHOSTUNREACH | EHOSTDOWN | ENETUNREACH
        | ENETDOWN | ESHUTDOWN | EPIPE => ErrorKind::Unreachable,
        ECONNREFUSED => ErrorKind::Refused,
        EACCES | EPERM | EKEYREJECTED | FI_ENOKEY => ErrorKind::AccessDenied,
        // Outside the data path, "try again" means that something ran out.
        ENOMEM | ENOSPC | EMFILE | ENFILE | ENOBUFS | EAGAIN => ErrorKind::Exhausted,
        _ => ErrorKind::Other,
    }
}

/// Our own words for libfabric's codes: `fi_strerror` words them differently from one version to
/// the next.
fn describe(code: i32) -> String {
    let text = match code {
        256 => "unspecified error",
        FI_ETOOSMALL => "the buffer is too small",
        258 => "the operation is not allowed in this state",
        259 => "an error is waiting in the queue",
        FI_EBADFLAGS => "the flags are not supported",
        261 => "no event queue is bound",
        262 => "the object belongs to another domain",
        263 => "no completion queue is bound",
        264 => "checksum error",
        FI_ETRUNC => "the message is longer than the buffer",
        FI_ENOKEY => "the key is not available",
        267 => "no address vector is bound",
        268 => "the queue was overrun",
        269 => "the receiver is not ready",
        270 => "the limit on memory registrations was reached",
        271.. => return format!("libfabric error {code}"),
        _ => return io::Error::from_raw_os_error(code).to_string(),
    };
    format!("{text} (libfabric error {code})")
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            self.0
                .as_ref()
                .map_or(WOULD_BLOCK, |details| &details.message),
        )
    }
}

// `main` prints a returned error with `Debug`, so this keeps the message readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// Gives back an [`Error`] that was converted, and otherwise keeps the message.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            let kind = match (error.raw_os_error(), error.kind()) {
                (Some(code), _) => kind_of(code),
                (None, io::ErrorKind::InvalidInput) => ErrorKind::InvalidInput,
                (None, io::ErrorKind::Unsupported) => ErrorKind::Unsupported,
                (None, io::ErrorKind::TimedOut) => ErrorKind::TimedOut,
                (None, _) => ErrorKind::Other,
            };
            Self::new(kind, error.to_string())
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NoMatch => io::ErrorKind::NotFound,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::WouldBlock => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::Truncated => io::ErrorKind::InvalidData,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::AccessDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
            // Not `Interrupted`: the standard library retries that.
            ErrorKind::Cancelled | ErrorKind::Forked | ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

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

    /// The buffer. It is `None` while the provider may still touch it; the library drops it once
    /// that is over.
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

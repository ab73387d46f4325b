//! One builder for each kind of operation.

pub mod atomic;
mod draft;
mod message;
mod remote;

pub use draft::CompletionLevel;
pub use message::{RecvBuilder, SendBuilder};
pub(crate) use remote::Target;
pub use remote::{AtomicBuilder, FetchBuilder, ReadBuilder, WriteBuilder};

//! One builder for each kind of operation.

pub mod atomic;
pub(crate) mod builder;
mod message;
mod modifiers;
mod persistent;
mod remote;

pub use message::{RecvBuilder, SendBuilder};
pub use modifiers::CompletionLevel;
pub use persistent::Persistent;
pub(crate) use remote::Target;
pub use remote::{AtomicBuilder, FetchBuilder, ReadBuilder, WriteBuilder};

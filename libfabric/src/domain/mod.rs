//! Fabrics and domains.

mod admit;
mod fabric;
mod open;
mod per_thread;
mod progress;
pub(crate) mod quarantine;

pub use fabric::Fabric;
pub(crate) use open::DomainInner;
pub use open::{Domain, Waiting};
pub use per_thread::{PerThread, clear_thread_locals};
pub use progress::{ProgressThread, wait_until};

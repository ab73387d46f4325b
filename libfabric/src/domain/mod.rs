//! Fabrics and domains, and how a wait keeps a domain moving.

mod admit;
mod doze;
mod driving;
mod fabric;
mod open;
mod per_thread;
pub(crate) mod progress;
mod reactor;
pub(crate) mod sleep;
pub(crate) mod wait;

pub use fabric::Fabric;
pub use open::{Domain, Waiting};
pub(crate) use open::{DomainInner, unique_id};
pub use per_thread::{PerThread, clear_thread_locals};
pub use progress::ProgressThread;

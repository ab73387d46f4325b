//! Waiting for operations, and for what peers do.

mod awaiting;
mod counter;
mod deferred;
mod held;
mod op;
mod outcome;
mod queue;
mod scope;
mod set;

pub use counter::{Counted, Counter};
pub(crate) use held::Held;
pub(crate) use op::Launch;
pub use op::Op;
pub use outcome::{OpResult, Outcome, Received};
pub use queue::CompletionQueue;
pub use scope::{Scope, scope};
pub use set::OpSet;

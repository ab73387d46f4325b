//! Looking at a tagged message before receiving it, and reserving it.

mod builder;
mod claim;
mod preview;
mod search;

pub use builder::PeekBuilder;
pub use claim::{Claim, ClaimedRecvBuilder};
pub use preview::Preview;

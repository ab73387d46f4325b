//! One builder for each kind of operation.

pub mod atomic;
mod builder;
mod claim;
mod group;
mod inbox;
mod message;
mod multicast;
mod peek;
mod remote;

pub use builder::CompletionLevel;
pub use claim::{Claim, ClaimedRecvBuilder};
pub use group::{CollectiveBuilder, Group};
pub use inbox::{Inbox, InboxBuilder, Message};
pub use message::{RecvBuilder, SendBuilder};
pub use multicast::Multicast;
pub use peek::{PeekBuilder, Preview};
pub(crate) use remote::Target;
pub use remote::{AtomicBuilder, FetchBuilder, ReadBuilder, WriteBuilder};

//! Untagged messages as a stream, in buffers that the library keeps posted.

mod buffers;
mod fill;
mod message;
pub(crate) mod state;
mod stream;

pub use message::Message;
pub use stream::{Inbox, InboxBuilder};

//! What needs both sides to agree, on any provider of the [`libfabric`] crate.
//!
//! | To | Use |
//! |---|---|
//! | send messages of any size, with bounded memory and a heartbeat | [`Channel`] |
//! | add up, broadcast or exchange among the ranks of a job | [`Communicator`] |
//! | write over several network interfaces, and survive the loss of some | [`Failover`] |
//!
//! Each talks only to its like. Its messages carry a version, and a peer with another gets
//! [`ErrorKind::Unsupported`].
#![forbid(unsafe_code)]

mod channel;
mod collective;
mod failover;

pub use channel::{Channel, ChannelOptions, Link};
pub use collective::Communicator;
pub use failover::{Failover, FailoverPeer, Transfer};

use libfabric::{Error, ErrorKind};
use std::hash::{BuildHasher, RandomState};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn other_version(protocol: &str, theirs: u8, ours: u8) -> Error {
    let message = format!(
        "the peer speaks version {theirs} of the {protocol} protocol, and this is version {ours}"
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// Tells one life of a process from the next at the same address. It is no secret.
fn nonce() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

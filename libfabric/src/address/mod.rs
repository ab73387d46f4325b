//! Who an endpoint can talk to.

pub(crate) mod envelope;
mod name;
mod peer;
mod reuse;
mod text;
mod vector;

pub use name::Address;
pub use peer::Peer;
pub(crate) use peer::PeerTable;
pub use vector::AddressVector;
pub(crate) use vector::check_reachable;

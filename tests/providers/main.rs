//! The faults of real providers, each with the outcome that the library gives in its place.
//!
//! Each case is a test for each provider: `cargo test --test providers
//! stays_with_its_endpoint::tcp`. No case sets a variable that users do not have.

mod datagrams;
mod fixtures;
mod limits;
mod lnx;
mod lost_peers;
mod rxm;
mod shm_files;
mod shm_transfers;
mod sockets;
mod tcp;
mod upstream;

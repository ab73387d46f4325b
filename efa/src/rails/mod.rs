//! Several network interfaces, used as one.

mod arrivals;
mod group;
mod op;
mod region;
mod stored;
mod transfer;

pub use group::{Rail, RailAddress, RailPeer, Rails, RailsBuilder};
pub use op::RailOp;
pub use region::{RailRegion, RailSlice, RemoteRailRegion};
pub use transfer::{RailReadBuilder, RailWriteBuilder};

use libfabric::{Error, Info, Result};

const MOST_RAILS: usize = 64;

fn on_rail(index: usize, info: &Info, error: Error) -> Error {
    error.context(format_args!("rail {index} ({})", info.domain_name()))
}

/// Fails unless `what` covers as many rails as the group has.
fn check_count(what: &str, theirs: usize, ours: usize) -> Result<()> {
    if theirs == ours {
        return Ok(());
    }
    Err(crate::invalid(format!(
        "{what} has {theirs} rails, and this group has {ours}"
    )))
}

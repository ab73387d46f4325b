//! Collective operations, on ofi_rxm's.

mod builder;
mod group;
mod join;
mod steps;
pub(crate) mod teams;

pub use builder::CollectiveBuilder;
pub use group::Group;

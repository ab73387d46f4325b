//! A `fid_ep` with its limits and its lanes: what every kind of endpoint is made of.

mod bindings;
pub(crate) mod bounce;
mod close;
mod close_group;
pub(crate) mod events;
mod inner;
mod limits;
pub(crate) mod multi_receive;
mod open;
mod parts;
mod plan;
mod prepared;
mod remains;
mod scalable;
mod shared_contexts;
mod sharing;
mod side;
mod sink;
mod slow_path;
pub(crate) mod spec;
mod start;
mod trigger;
mod unread;
mod workarounds;

pub(crate) use bindings::{Bindings, name_of};
pub(crate) use inner::{Port, PortInner};
pub(crate) use scalable::Scalable;
pub(crate) use sharing::{SharedReceive, SharedTransmit};
pub(crate) use side::Side;
pub(crate) use start::{Manner, Started};

pub(crate) use prepared::Prepared;

//! A `fid_ep` with its limits and its lanes: what every kind of endpoint is made of.

mod close;

mod close_group;
mod file;
mod group;
mod inbox;
mod limits;
mod multicast;
mod open;

mod parts;
mod peek;

mod bounce;
mod scalable;
mod sharing;
mod sink;
pub(crate) mod spec;
mod start;
mod trigger;
mod unread;

pub(crate) use group::Call;
pub(crate) use inbox::Area;
pub(crate) use open::{Bindings, Port, PortInner, name_of};

pub(crate) use scalable::Scalable;
pub(crate) use sharing::{SharedReceive, SharedTransmit};
pub(crate) use start::Manner;

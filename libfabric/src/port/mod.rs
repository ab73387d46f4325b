//! A `fid_ep` with its limits and its lanes: what every kind of endpoint is made of.

mod close;

mod close_group;
mod file;

pub(crate) mod events;
mod limits;
pub(crate) mod multi_receive;

pub(crate) mod open;

mod parts;

pub(crate) mod bounce;
mod scalable;
mod sharing;
mod sink;
pub(crate) mod spec;
pub(crate) mod start;
mod trigger;
mod unread;

pub(crate) use open::{Bindings, Port, PortInner, name_of};

pub(crate) use scalable::Scalable;
pub(crate) use sharing::{SharedReceive, SharedTransmit};
pub(crate) use start::Manner;

//! A `fid_ep` with its limits and its lanes: what every kind of endpoint is made of.

mod borrowing;
mod close;
mod emulation;
mod family;
mod file;
mod group;
mod inbox;
mod limits;
mod multicast;
mod open;
mod option;
mod parts;
mod peek;
mod priming;
mod scalable;
mod sharing;
mod sink;
pub(crate) mod spec;
mod stand_in;
mod start;
mod trigger;
mod unread;

pub(crate) use group::Call;
pub(crate) use inbox::Area;
pub(crate) use open::{Bindings, Port, PortInner, name_of};
pub(crate) use option::Setting;
pub use option::{EndpointOption, OptionValue, PeerToPeer};
pub(crate) use scalable::Scalable;
pub(crate) use sharing::{SharedReceive, SharedTransmit};
pub(crate) use start::Manner;

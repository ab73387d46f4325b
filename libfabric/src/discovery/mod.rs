//! Finding providers: what to ask for, what is offered, and why nothing matched.

mod attributes;
mod catalog;
mod explain;
mod flags;
mod hints;
mod info;
mod limit;
mod nic;
mod owned;
mod query;
pub(crate) mod repair;
pub(crate) mod requirement;

#[cfg(feature = "serde")]
mod serialize;

mod selection;
mod spelling;
mod values;

pub use catalog::{Parameter, Provider, parameters, providers};
pub use flags::{Caps, Mode, MrMode, OpFlags, Order};
pub use hints::Hints;
pub use info::Info;
pub use limit::Limit;
pub use nic::{Nic, PciAddress};
pub(crate) use owned::{Blob, OwnedInfo};
pub use values::{
    AddressFormat, AddressVectorType, EndpointType, LinkState, ParameterType, ProgressModel,
    Protocol, ResourceManagement, ThreadingModel, TrafficClass,
};

//! Safe, zero-copy libfabric (OFI) at the speed of C.
#![deny(unsafe_code)]

mod base;
mod discovery;
#[cfg(feature = "job")]
pub mod job;

pub use base::environment::{FatalVariable, fatal_variables};
pub use base::error::{Error, ErrorKind, Result};
pub use base::logging::route_log;
pub use base::process::first_call;
pub use base::version::{Version, api_version, version};
pub use discovery::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Hints, Info, Limit, LinkState, Mode, MrMode, Nic, OpFlags,
    Order, Parameter, ParameterType, PciAddress, ProgressModel, Protocol, Provider, ResourceManagement, ThreadingModel,
    TrafficClass, parameters, providers,
};
pub use libfabric_sys as sys;

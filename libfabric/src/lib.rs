//! Safe, zero-copy libfabric (OFI) at the speed of C.
#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("this crate needs 64-bit Linux");

mod address;
mod base;
mod completion;
mod discovery;
mod domain;
mod endpoint;
mod engine;
pub mod extension;
#[cfg(feature = "job")]
pub mod job;
mod memory;
#[cfg(loom)]
mod model;
mod port;
mod transfer;

pub use address::{Address, AddressVector, Peer};
pub use base::environment::{FatalVariable, fatal_variables};
pub use base::error::{Error, ErrorKind, Result};
pub use base::failed::Failed;
pub use base::logging::route_log;
pub use base::process::first_call;
pub use base::threading::{Local, Shared, Threading};
pub use base::version::{Version, api_version, version};
pub use bytemuck;
pub use completion::{CompletionQueue, Counted, Counter, Op, OpResult, OpSet, Outcome, Received, Scope, scope};
pub use discovery::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Hints, Info, Limit, LinkState, Mode, MrMode, Nic, OpFlags,
    Order, Parameter, ParameterType, PciAddress, ProgressModel, Protocol, Provider, ResourceManagement, ThreadingModel,
    TrafficClass, parameters, providers,
};
pub use domain::{Domain, Fabric, PerThread, ProgressThread, Waiting, clear_thread_locals};
pub use endpoint::{
    ByteStream, ConnectError, Connecting, Connection, ConnectionRequest, Endpoint, EndpointBuilder, Listener,
};
pub use engine::events::Event;
pub use libfabric_sys as sys;
pub use memory::{
    Access, Buffer, Device, HasAtomic, HeapBuffer, Memory, MemoryRegion, Pool, PoolBuffer, RecvBuffer, RegionSlice,
    Registered, Registrar, RemoteRegion, Segments, SendBuffer, Vectored,
};
pub use port::{EndpointOption, OptionValue, PeerToPeer};
pub use transfer::{
    AtomicBuilder, CompletionLevel, FetchBuilder, ReadBuilder, RecvBuilder, SendBuilder, WriteBuilder, atomic,
};
pub use transfer::{Claim, ClaimedRecvBuilder, Inbox, InboxBuilder, Message, Multicast, PeekBuilder, Preview};

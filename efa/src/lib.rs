//! AWS's Elastic Fabric Adapter, over the [`libfabric`] crate.
//!
//! - [`devices`], [`hints`] and [`Domain`] find and open EFA. Endpoints, memory and operations are
//!   `libfabric`'s.
//! - [`fork_status`] tells what `fork` will do. Where it needs support, that is turned on.
//! - [`option`] has EFA's endpoint options, and [`Gda`] what a GPU needs to drive a queue itself.
//! - [`Topology`] groups the devices by GPU, and [`Rails`] uses a group as one.
//!
//! It is tested with libfabric's real provider on a simulated device. It has not run on EFA
//! hardware.
//!
//! ```
//! use libfabric::{Caps, Endpoint};
//!
//! match efa::devices() {
//!     Ok(devices) => {
//!         let info = devices[0].hints().caps(Caps::TAGGED).first()?;
//!         let domain = efa::Domain::open(&info)?;
//!         let endpoint = Endpoint::builder(&domain).option(efa::option::RNR_RETRY, 7).open()?;
//!         println!("listening at {}", efa::Address::try_from(&endpoint.address()?)?);
//!     }
//!     Err(error) => assert!(error.to_string().starts_with("no EFA device")),
//! }
//! # Ok::<(), libfabric::Error>(())
//! ```
#![deny(unsafe_code)]

mod address;
mod device;
mod domain;
mod fork;
pub mod option;
mod rails;
mod tables;
mod topology;

pub use address::Address;
pub use device::{Device, devices, direct_hints, hints};
pub use domain::Domain;
pub use fork::{ForkPolicy, known_fault};
pub use libfabric;
#[doc(inline)]
pub use libfabric::extension::{ForkStatus, Rdma, enable_fork_support, fork_status};
pub use rails::{
    Rail, RailAddress, RailOp, RailPeer, RailReadBuilder, RailRegion, RailSlice, RailWriteBuilder,
    Rails, RailsBuilder, RemoteRailRegion,
};
pub use tables::{CompletionRing, Gda, Interconnects, Route, WorkRing, WorkRings};
pub use topology::{NicGroup, Topology};

fn invalid(message: impl Into<String>) -> libfabric::Error {
    libfabric::Error::new(libfabric::ErrorKind::InvalidInput, message)
}

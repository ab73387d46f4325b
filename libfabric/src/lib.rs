//! [libfabric](https://ofiwg.github.io/libfabric/) (OFI) from safe Rust: zero-copy, non-blocking,
//! and at the speed of C.
//!
//! # A whole transfer
//!
//! ```
//! use libfabric::{Access, Caps, Domain, Endpoint, Hints, Memory, MemoryRegion, RemoteRegion};
//!
//! // Find a provider, and open two endpoints. They would usually be in two processes.
//! let info = Hints::rdm().provider("tcp").caps(Caps::MSG | Caps::RMA).loopback().first()?;
//! let domain = Domain::open(&info)?;
//! let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
//! let (to_a, to_b) = (b.insert(&a.address()?)?, a.insert(&b.address()?)?);
//!
//! // `b` opens some memory to its peers, and sends `a` the ticket.
//! let memory = Memory::<u64>::zeroed(3)?;
//! let region = MemoryRegion::new(&b, &memory, Access::REMOTE_WRITE)?;
//! let incoming = a.recv(vec![0u8; 64]).post()?;
//! b.send(to_a, region.remote().to_bytes()).wait()?;
//!
//! // `a` writes there, while `b` posts nothing.
//! let remote = RemoteRegion::<u64>::from_bytes(incoming.wait()?.message())?;
//! a.write(to_b, &[1, 2, 3], &remote).delivered().wait()?;
//! assert_eq!(memory.to_vec(..)?, [1, 2, 3]);
//! # Ok::<(), libfabric::Error>(())
//! ```
//!
//! Each operation is a builder, such as [`SendBuilder`]. `wait` blocks, and may borrow the buffer.
//! `post` and `.await` take the buffer, and give it back with the result. `post_in` borrows it
//! until the end of a [`scope`].
//!
//! | To | Start at |
//! |---|---|
//! | find a provider | [`Hints`], [`Info`] |
//! | talk to many peers, or to one | [`Endpoint`]; [`Connection`], [`Listener`], [`ByteStream`] |
//! | wait for operations | [`Op`], [`OpSet`], [`Counter`] |
//! | repeat one operation, at the least cost | [`Persistent`] |
//! | take messages as they come | [`Inbox`] |
//! | reach a peer's memory | [`MemoryRegion`], [`RemoteRegion`], [`atomic`] |
//! | let a peer fill a plain buffer | [`Loan`] |
//! | register buffers once | [`Registered`], [`Pool`] |
//! | call C | [`sys`], and each handle's `as_raw`; searching for a C name here finds its counterpart |
//!
//! # Progress and threads
//!
//! Most providers move data only while they are polled. Any wait polls its whole [`Domain`]. A
//! process that is only a target calls [`Domain::progress`], or holds a [`ProgressThread`]. For
//! futures, see [`Domain::drive`].
//!
//! Handles are cheap to clone. Those of a [`Shared`] domain, the default, are `Send` and `Sync`,
//! and take the locks that the provider needs. Those of a [`Local`] one stay on their thread, and
//! take none on the data path; [`PerThread`] keeps one for each thread. (rustdoc cannot follow the
//! mode, and lists every handle as `!Send`.)
//!
//! # Teardown
//!
//! Objects keep their parents alive, so drop them in any order. Dropping an [`Op`] cancels a
//! receive and lets a transmit go on. Dropping an endpoint's last handle fails what is pending with
//! [`ErrorKind::Closed`], so call [`Endpoint::flush`] first. In a child of `fork`, inherited
//! handles fail with [`ErrorKind::Forked`].
//!
//! None of this can corrupt memory: a buffer that the provider may still touch is leaked. That
//! promise assumes peers that follow the protocol, because libfabric authenticates nobody.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `job` | the module `job`: ranks, and the exchange of addresses under MPI's launchers, Slurm and torchrun |
//! | `tokio` | sleeping on tokio with no task to spawn, and tokio's I/O traits for [`ByteStream`]; implies `stream` |
//! | `async-io` | sleeping in smol's reactor; implies `stream` |
//! | `stream` | `Stream` for [`OpSet`] and [`Inbox`] |
//! | `serde` | serialization of addresses, tickets, flags and [`Info`] |
//!
//! The API is the same on libfabric 1.17 and every later version. What the library in use lacks is
//! [`ErrorKind::Unsupported`].
#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("this crate needs 64-bit Linux");

mod address;
mod collective;
mod completion;
mod connection;
mod discovery;
mod domain;
mod endpoint;
mod engine;
mod error;
#[doc(hidden)]
pub mod extension;
mod ffi;
mod inbox;
#[cfg(feature = "job")]
pub mod job;
mod memory;
mod multicast;
mod os;
mod peek;
mod progress;
mod sync;
mod take;

mod port;
mod provider;
mod transfer;

pub use address::{Address, AddressVector, Peer};
pub use error::{Error, ErrorKind, Failed, Result};
pub use provider::efa::fatal_variables::{FatalVariable, fatal_variables};

pub use bytemuck;
pub use collective::{CollectiveBuilder, Group};
pub use completion::{
    CompletionQueue, Counted, Counter, Op, OpResult, OpSet, Outcome, Received, Scope, scope,
};
pub use connection::{
    ByteStream, ConnectError, Connecting, Connection, ConnectionRequest, Listener,
};
pub use discovery::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Hints, Info, Limit, LinkState, Mode,
    MrMode, Nic, OpFlags, Order, Parameter, ParameterType, PciAddress, ProgressModel, Protocol,
    Provider, ResourceManagement, ThreadingModel, TrafficClass, parameters, providers,
};
pub use domain::{
    Domain, Fabric, PerThread, ProgressThread, Waiting, clear_thread_locals, wait_until,
};
pub use endpoint::{Endpoint, EndpointBuilder};
pub use endpoint::{
    ReceiveContext, ScalableEndpoint, SharedReceiveContext, SharedTransmitContext, TransmitContext,
};
pub use engine::events::Event;
pub use ffi::logging::route_log;
pub use ffi::option::{EndpointOption, OptionValue, PeerToPeer};
pub use ffi::version::{Version, api_version, version};
pub use inbox::{Inbox, InboxBuilder, Message};
pub use libfabric_sys as sys;
pub use memory::{
    Accelerator, Access, Buffer, HasAtomic, HeapBuffer, Loan, Memory, MemoryRegion, Pool,
    PoolBuffer, RecvBuffer, RegionSlice, Registered, Registrar, RemoteRegion, Segments, SendBuffer,
    Vectored,
};
pub use multicast::Multicast;
pub use os::process::first_call;
pub use peek::{Claim, ClaimedRecvBuilder, PeekBuilder, Preview};
pub use sync::{Local, Shared, Threading};
pub use transfer::{
    AtomicBuilder, CompletionLevel, FetchBuilder, Persistent, ReadBuilder, RecvBuilder,
    SendBuilder, WriteBuilder, atomic,
};

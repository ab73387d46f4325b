//! Buffers, and memory that the network may use.

mod buffer;
mod device;
mod loan;
mod pool;
mod range;
mod region;
mod registered;
pub(crate) mod registration;
mod remote;
pub(crate) mod segments;
mod shared;

pub use buffer::{Buffer, RecvBuffer, SendBuffer, Vectored};
pub use device::Accelerator;
pub use loan::Loan;
pub use pool::{Pool, PoolBuffer};
pub use region::{MemoryRegion, RegionSlice};
pub use registered::{HeapBuffer, Registered};
pub use registration::{Access, Registrar};
pub use remote::RemoteRegion;
pub(crate) use remote::Window;
pub use segments::Segments;
pub use shared::{HasAtomic, Memory};

//! How a wait keeps a domain moving: spinning, sleeping, and the task that polls for futures.

mod async_sleep;
pub(crate) mod drivers;
mod host;
mod park;
mod reactor;
pub(crate) mod sleep;
pub(crate) mod task;
pub(crate) mod wait;

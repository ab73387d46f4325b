//! Futures, on tokio, on smol, and with nothing to drive them.

mod dropping;
mod executor;
mod executors;
mod idle;
mod others;
mod stress;
mod wakers;
mod waking;

//! The `efa` crate and `ofi doctor`, with libfabric's real provider on the simulated device.

mod costs;
mod devices;
mod doctor;
mod fork;
mod guards;
mod lost_peers;
mod neighbours;
mod others;
mod rails;
mod regions;
mod simulator;
mod stored;
mod threads;
mod topology;
mod truncation;

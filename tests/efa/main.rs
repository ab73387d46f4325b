//! The `efa` crate and `ofi doctor`, with libfabric's real provider on the simulated device.

mod devices;
mod doctor;
mod fork;
mod guards;
mod neighbours;
mod rails;
mod simulator;
mod threads;
mod topology;

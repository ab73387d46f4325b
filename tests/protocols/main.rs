//! `libfabric-protocols`, on real providers.

mod channel;
mod collectives;
mod examples;
mod failover;
mod networks;

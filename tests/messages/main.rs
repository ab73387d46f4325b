//! Addresses, endpoints and messages, on real providers.

mod addresses;
mod allocation;
mod backlog;
mod batches;
mod closing;
mod duties;
mod endpoints;
mod exchange;
mod faults;
mod fixtures;
mod limits;
mod matching;
mod operations;
mod peers;
mod persistent;
mod plain;
mod programs;
mod scopes;
mod sets;

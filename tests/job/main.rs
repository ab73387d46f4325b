//! `libfabric::job`, with real processes under real launchers.

mod collectives;
mod environment;
mod examples;
mod fabric;
mod faults;
mod launch;
mod rendezvous;

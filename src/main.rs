//! `ofi`: inspect and measure libfabric networks.
#![forbid(unsafe_code)]

fn main() {}

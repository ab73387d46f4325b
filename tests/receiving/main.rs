//! Datagrams, multicast, inboxes, peeking, collectives, contexts, triggers, and who sent a message.
#![forbid(unsafe_code)]

mod collective_faults;
mod collectives;
mod datagrams;
mod inbox;
mod inbox_faults;
mod peek;
mod peers;
mod scalable;
mod shared;
mod triggers;

use libfabric::{Caps, Hints, Info, ProgressModel, Result};

const RXM: &str = "tcp;ofi_rxm";
const RXD: &str = "udp;ofi_rxd";

/// The tested providers, and the layered one that tcp does not stand for in every version.
fn reliable() -> Vec<String> {
    let mut providers = support::tested();
    if providers.iter().any(|provider| provider == "tcp")
        && support::info("tcp", Caps::MSG).provider() != RXM
    {
        providers.push(RXM.into());
    }
    providers
}

fn manual_sockets(caps: Caps) -> Result<Info> {
    support::hints("sockets")
        .caps(caps)
        .data_progress(ProgressModel::Manual)
        .first()
}

fn udp(caps: Caps) -> Result<Info> {
    Hints::dgram().provider("udp").caps(caps).loopback().first()
}

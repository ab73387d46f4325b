//! ofi_rxd: reliable endpoints, made of another provider's datagrams.

use super::{Identity, Quirks, ip_probe};

/// A request to send (type 9) in version 0 of the protocol, which `rxd_handle_rts` turns down without an answer.
const HARMLESS_PACKET: [u8; 88] = {
    let mut packet = [0; _];
    packet[1] = 9;
    packet
};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    if provider.core == "udp" {
        // It sends to a dead peer again and again, and reports nothing. All versions; `lost_peers::*`.
        quirks.probe = Some(|address| ip_probe::udp(address, &HARMLESS_PACKET));
        quirks.learns_of_peers_by_contact = true;
    }
    quirks.misreports_sources = true;
    quirks.most_peers = Some(1024);
    quirks.has_no_descriptor = true;
    quirks.mishandles_truncation = true;
    quirks.drops_transmits_when_full = true;
    quirks.has_no_data_on_atomics = true;
    quirks.breaks_on_fetching_atomics = provider.before(2, 6);
    quirks.loses_empty_reads = true;
    quirks.multi_receive_fault = Some("it writes past the end of a buffer that a message does not fit");
    quirks.claim_fault = Some("it fails unless the buffer fits exactly, and crashes with several claims");
}

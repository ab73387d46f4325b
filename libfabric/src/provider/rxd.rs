//! ofi_rxd: reliable endpoints, made of another provider's datagrams.

use super::{Identity, Quirks};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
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

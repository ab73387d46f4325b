//! shm: endpoints of one host, each a file in `/dev/shm`.

use super::{Identity, Quirks};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.set_software();
    describe_transport(quirks, provider);
    quirks.is_unusable = provider.core == "sm2";
    quirks.host_only = true;
    quirks.unchecked_virtual_addresses = true;
    quirks.has_progress_thread = false;
    quirks.unifies_control_progress = provider.since(2, 0);
    quirks.takes_signals = true;
    quirks.blames_first_peer = provider.before(1, 22);
    quirks.needs_live_peers = true;
    quirks.names_files = true;
    quirks.has_no_descriptor = true;
    quirks.injects_at_once = true;
    quirks.mishandles_truncation = true;
    quirks.full_is_out_of_memory = provider.before(1, 22);
    quirks.mixes_up_masks = provider.before(1, 22);
    quirks.has_no_data_on_atomics = true;
    quirks.breaks_on_delivered_atomics = provider.before(2, 6);
    quirks.loses_empty_deliveries = provider.before(1, 22);
    quirks.overruns_multi_receive = true;
    quirks.sets_multi_receive_once_enabled = provider.before(2, 0);
    quirks.peek_fault = provider.before(1, 22).then_some("before 1.22 it reports no miss, and hangs on a long message");
}

/// The quirks that efa shares, when it hands its neighbours' traffic to shm.
pub(super) fn describe_transport(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.mislocates_neighbours = provider.since(2, 4);
    quirks.discards_into_sender = provider.since(1, 21) && provider.before(2, 5);
    quirks.lends_mappings = true;
    quirks.uses_closed_regions_above = provider.since(1, 22).then_some(32 << 10);
    quirks.cannot_close_on_transmit = true;
    quirks.cannot_close_on_receive = true;
}

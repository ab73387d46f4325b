//! shm: endpoints of one host, each a file in `/dev/shm`, with a table of the peers whose files it has mapped.
//!
//! | Symptom | Cause | Versions | Test, in `providers` |
//! |---|---|---|---|
//! | `SIGBUS` or `SIGXFSZ` under a limit | `smr_create` makes a sparse file | all | `limits` |
//! | A leftover file makes an endpoint fail | `smr_retry_map` trusts a pid | all | `files_of_the_killed_…` |
//! | A crash on the greeting of a peer that has closed | `smr_progress_connreq` uses no mapping | before 2.x | `a_peer_that_goes_during_first_contact_…` |
//! | A crash or deadlock when a peer restarts | it also uses the one it has unmapped, or locks twice | all | `a_server_that_restarts_…` |
//! | The 257th greeter takes another's place | `smr_map_add` only asserts | all | `clients_that_were_never_inserted_…` |
//! | A number cannot be reused | `smr_av_remove` leaves the handshake, and unread messages, behind | all | `client_after_client` |
//! | A stranger matches any receive, under any source | `smr_match_id`, `smr_peer_cq_write` | 1.17 | `a_stranger_…` |
//!
//! No call of libfabric sees a greeting or lists unread messages, so the last five are mended by choosing each peer's
//! slot for the provider. That takes its layout. Where that is not known, the provider keeps its table.

mod creation;
mod endpoint;
mod file;
pub(crate) mod keys;
mod layout;
mod name_probe;
pub(crate) mod names;
pub(crate) mod neighbours;
mod peer_map;
mod place;
mod provider_map;
mod region;
pub(crate) mod signals;
mod slots;
mod space;
mod transfers;
pub(crate) mod unread;

pub(crate) use creation::Creation;

pub(crate) use peer_map::PeerMap;
pub(crate) use space::{make_room_for_discovery, why_absent};
pub(crate) use transfers::Transfers;

use super::{Identity, quirks::Quirks};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.set_software();
    describe_transport(quirks, provider);
    quirks.refusal = (provider.core == "sm2").then_some("crashes in plain use; ask for shm");
    quirks.host_only = true;
    quirks.unchecked_virtual_addresses = true;
    quirks.has_progress_thread = false;
    quirks.unifies_control_progress = provider.since(2, 0);
    quirks.takes_signals = true;
    quirks.blames_first_peer = provider.before(1, 22);
    // Nothing in the provider looks at a peer's process, so what awaits a dead one waits for ever. All versions;
    // `a_peer_that_closes_is_unreachable`, `a_peer_is_watched_where_the_provider_keeps_its_table`.
    quirks.probe = Some(name_probe::probe);
    quirks.needs_live_peers = true;
    quirks.names_files = true;
    // `ofi_shm_p2p_copy` on the memory of the dead, and `Returns::patrol`. Test: `transmits_to_the_dead_…`.
    quirks.lost_peer_is_io_error = true;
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
    // A use after free: `smr_progress_sar` keeps the `ofi_mr`, which `ofi_mr_close` frees. From 1.22.
    // Tests: `a_dropped_region_is_out_of_reach`, and `a_region_may_go_while_it_is_read_in_segments`.
    quirks.uses_closed_regions_above = provider.since(1, 22).then_some(32 << 10);
    quirks.cannot_close_on_transmit = true;
    quirks.cannot_close_on_receive = true;
}

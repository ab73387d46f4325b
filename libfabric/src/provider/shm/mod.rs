//! shm: endpoints of one host, each a file in `/dev/shm`, with a table of the peers whose files it
//! has mapped.
//!
//! | Symptom | Cause | Versions | Test, in `providers` |
//! |---|---|---|---|
//! | `SIGBUS` or `SIGXFSZ` under a limit | `smr_create` makes a sparse file | all | `limits` |
//! | A leftover file makes an endpoint fail | `smr_retry_map` trusts a pid | all | `files_of_the_killed_…` |
//! | A crash on the greeting of a peer that has closed | `smr_progress_connreq` uses no mapping | before 2.0 | `a_peer_that_goes_during_first_contact_…` |
//! | A crash or deadlock when a peer restarts | it also uses the one it has unmapped, or locks twice | all | `a_server_that_restarts_…` |
//! | The 257th greeter takes another's place | `smr_map_add` only asserts | all | `clients_that_were_never_inserted_…` |
//! | A number cannot be reused | `smr_av_remove` leaves the handshake, and unread messages, behind | all | `client_after_client` |
//! | A stranger matches any receive, under any source | `smr_match_id`, `smr_peer_cq_write` | 1.17 | `a_stranger_…` |
//!
//! No call of libfabric sees a greeting or lists unread messages, so the last five are mended by
//! choosing each peer's slot for the provider. That takes its layout. Where that is not known, the
//! provider keeps its table.

mod creation;
mod endpoint;
mod file;
pub(crate) mod keys;
mod layout;
mod lending;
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
    // `sm2_progress_recv`. Test: `sm2_is_refused_where_it_exists`.
    quirks.refusal = (provider.core == "sm2").then_some("crashes in plain use; ask for shm");
    // `smr_create`. Test: `loopback_keeps_to_this_host_whatever_the_interface_variables_say`.
    quirks.host_only = true;
    // `smr_rma_fast`. Test: `shm_is_never_put_in_the_mode_in_which_it_checks_nothing`.
    quirks.unchecked_virtual_addresses = true;
    quirks.has_progress_thread = false;
    quirks.unifies_control_progress = provider.since(2, 0);
    quirks.unifies_only_bindings = provider.since(2, 0);
    // `smr_reg_sig_handler`. Test: `process::signals`.
    quirks.takes_signals = true;
    // `smr_complete_rx`. Test: `a_source_is_the_true_sender_or_none`.
    quirks.blames_first_peer = provider.before(1, 22);
    // Nothing in the provider looks at a peer's process, so what awaits a dead one waits for ever.
    // All versions; `a_peer_that_closes_is_unreachable`,
    // `a_peer_is_watched_where_the_provider_keeps_its_table`.
    quirks.probe = Some(name_probe::probe);
    // `smr_map_to_region`. Test: `a_file_that_is_no_endpoint_is_neither_inserted_nor_replaced`.
    quirks.needs_live_peers = true;
    // `smr_create`. Test: `an_endpoint_whose_file_cannot_be_made_is_refused`.
    quirks.names_files = true;
    // `ofi_shm_p2p_copy` on the memory of the dead, and `Returns::patrol`. Test:
    // `transmits_to_the_dead_…`.
    quirks.lost_peer_is_io_error = true;
    // `smr_cq_open`. Test: `a_queue_without_a_descriptor_can_be_waited_on`.
    quirks.has_no_descriptor = true;
    // `smr_do_inject`. Test: `posting_and_waiting_allocate_nothing`.
    quirks.injects_at_once = true;
    // `smr_progress_iov`. Test: `a_message_longer_than_its_buffer_spoils_nothing_else`.
    quirks.mishandles_truncation = true;
    // `smr_get_recv_entry`. Test: `more_than_the_provider_holds_arrives_in_order`.
    quirks.full_is_out_of_memory = provider.before(1, 22);
    // `smr_match_tagged`. Test: `messages::matching`.
    quirks.mixes_up_masks = provider.before(1, 22);
    // `smr_generic_atomic`. Test: `the_immediate_data_of_an_atomic_arrives_or_is_refused`.
    quirks.has_no_data_on_atomics = true;
    // `smr_progress_cmd_atomic`. Test: `confirming_delivery_spoils_no_later_transfer`.
    quirks.breaks_on_delivered_atomics = provider.before(2, 6);
    // `smr_select_proto`. Test: `transfers_of_nothing_complete`.
    quirks.loses_empty_deliveries = provider.before(1, 22);
    // `smr_start_common`. Test: `an_overlong_message_is_one_error_and_harms_no_other`.
    quirks.overruns_multi_receive = true;
    // `smr_ep_setopt`. Test: `receiving::inbox`.
    quirks.sets_multi_receive_once_enabled = provider.before(2, 0);
    // `smr_trecvmsg`. Test: `a_peek_shows_a_message_and_leaves_it`.
    quirks.peek_fault = provider
        .before(1, 22)
        .then_some("before 1.22 it reports no miss, and hangs on a long message");
}

/// The quirks that efa shares, when it hands its neighbours' traffic to shm.
pub(super) fn describe_transport(quirks: &mut Quirks, provider: Identity<'_>) {
    // `smr_progress_connreq`. Test: `a_long_reply_reaches_the_endpoint_that_spoke_first`.
    quirks.mislocates_neighbours = provider.since(2, 4);
    // `smr_discard`. Test: `neighbours_close_in_any_order_over_unread_messages`.
    quirks.discards_into_sender = provider.since(1, 21) && provider.before(2, 5);
    // `smr_map_to_region`. Test: `a_neighbour_may_close_with_its_messages_unread`.
    quirks.lends_mappings = true;
    // A use after free: `smr_progress_sar` keeps the `ofi_mr`, which `ofi_mr_close` frees. From
    // 1.22.
    // Tests: `a_dropped_region_is_out_of_reach`, and
    // `a_region_may_go_while_it_is_read_in_segments`.
    quirks.uses_closed_regions_above = provider.since(1, 22).then_some(32 << 10);
    // `smr_do_iov`. Test: `a_buffer_that_another_process_can_still_read_is_withheld`.
    quirks.cannot_close_on_transmit = true;
    // `smr_do_iov`. Test:
    // `a_buffer_that_comes_back_from_a_closed_endpoint_is_out_of_the_peers_reach`.
    quirks.cannot_close_on_receive = true;
}

//! tcp, by itself or under a layer.

pub(crate) mod half_requests;

use super::{Identity, Quirks, ip_probe, parameters::Parameter};
use crate::ffi::version::Version;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// tcp saves early tagged messages in one list for the domain, from which any endpoint's receive
/// takes them (`xnet_search_saved`), and frees one twice if its connection breaks halfway
/// (`xnet_ep_flush_all_queues`). So it is told to save none, and `engine::early` keeps them. From
/// 1.18; `tcp::a_message_stays_with_its_endpoint` and `tcp::a_sender_killed_halfway_does_no_harm`.
const MAX_SAVED: Parameter = ("FI_TCP_MAX_SAVED", "0");

static SAVES_NOTHING: AtomicBool = AtomicBool::new(false);

pub(super) fn parameters(version: Version) -> Vec<Parameter> {
    Vec::from_iter((version >= Version::new(1, 18)).then_some(MAX_SAVED))
}

/// Notes what the provider reads, or has read if other code initialised it.
pub(super) fn note_parameters() {
    let (name, none) = MAX_SAVED;
    SAVES_NOTHING.fetch_or(
        std::env::var_os(name).is_some_and(|value| value == none),
        Relaxed,
    );
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.set_software();
    // A transmit to a dead peer gets `FI_EAGAIN` for ever, as if it were still connecting
    // (`xnet_get_conn`, `rxm_get_conn`), and a receive from one stays posted. All versions;
    // `lost_peers::*`.
    quirks.probe = Some(ip_probe::tcp);
    quirks.learns_of_peers_by_contact = true;
    // `xnet_report_success`. Test: `counts_that_would_be_wrong_are_refused`.
    quirks.miscounts_remote_access = true;
    // `xnet_handle_truncate`. Test: `a_message_longer_than_its_buffer_spoils_nothing_else`.
    quirks.mishandles_truncation = true;
    // `xnet_handle_tag`. Test: `tags_work_or_are_refused_and_never_crash_the_peer`.
    quirks.has_no_tags_on_connections = true;
    // `xnet_endpoint`. Test: `a_failure_at_any_step_of_accepting_tells_the_peer_and_leaks_nothing`.
    quirks.keeps_request_until_accepted = true;
    // It reads a request from a blocking socket (`xnet_handle_cm_msg`, on 1.17 `rx_cm_data`). All
    // versions; `rxm::stray_traffic_stops_nothing`.
    quirks.waits_for_half_requests = true;
    // `rxm_handle_seg_data`. Test: `rxm_claims_only_where_it_sends_no_segments`.
    quirks.claims_on_plain_domains =
        provider.before(1, 18) && std::env::var_os("FI_OFI_RXM_ENABLE_DYN_RBUF").is_none();
    if provider.before(1, 22) {
        // `tcpx_ep_flush_all_queues`. Test:
        // `multi_receive_is_used_where_it_works_and_refused_with_the_reason_elsewhere`.
        quirks.multi_receive_fault = Some(
            "it does not say when a message is arriving in one, and before 1.22 closing then crashes",
        );
        // `tcpx_ep_flush_all_queues`. Test:
        // `a_receiver_closes_over_a_message_that_has_stopped_halfway`.
        quirks.cannot_close_on_receive = true;
    }
    if provider.has_rxm() {
        return;
    }
    quirks.has_progress_thread = false;
    // `xnet_domain_mplex_open`. Test:
    // `queues_can_be_polled_before_they_are_bound_under_each_threading_model`.
    quirks.splits_completion_domains = provider.since(2, 0);
    // `xnet_alloc_tx`. Test: `try_post_pushes_back_on_a_flood_that_nobody_receives`.
    quirks.is_never_full = true;
    // `xnet_srx_recv`. Test: `messages::matching`.
    quirks.ignores_untagged_source = true;
    // An untagged message that no receive awaits blocks all that follows it from that peer
    // (`xnet_handle_msg`), and so does a tagged one that is not saved (`xnet_handle_tag`). From
    // 1.18; `tcp::the_last_early_message_*`.
    quirks.blocks_on_early_messages = true;
    quirks.shares_early_messages = !SAVES_NOTHING.load(Relaxed);
    // `xnet_ep_flush_all_queues`. Test:
    // `a_long_message_with_a_tag_is_not_cut_by_dropping_its_sender`.
    quirks.cannot_close_on_long_tagged_send = true;
}

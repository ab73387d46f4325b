//! sockets: the old provider over TCP, with threads of its own.

mod descriptors;
mod early;
mod gate;
mod greeting;
mod roster;

pub(crate) use {
    early::complete_early_reports,
    gate::{guard_endpoint, guard_listener},
    roster::Roster,
};

use super::{Identity, Quirks, ip_probe, parameters::Parameter};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Only the first fabric reads them.
fn parameters() -> Vec<Parameter> {
    static ARE_READ: AtomicBool = AtomicBool::new(false);
    if ARE_READ.swap(true, Relaxed) {
        return Vec::new();
    }
    vec![
        // A transmit waits this many milliseconds for its connection, 15 s by default, and then
        // goes on without it (`sock_ep_connect`, 1.17 to 2.6). Test:
        // `a_peer_that_accepts_nothing_holds_up_nobody`.
        ("FI_SOCKETS_CONN_TIMEOUT", "2"),
        // After this many connections, 1024 by default, records are moved or used again while peers
        // still lead to them, so a message can reach another peer (`sock_conn_map_insert`, 1.17 to
        // 2.6). Unused room costs no memory.
        ("FI_SOCKETS_DEF_CONN_MAP_SZ", "65536"),
    ]
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.set_software();
    quirks.fabric_parameters = Some(parameters);
    // A receive from a dead peer stays posted. Each connection uses up a place in the peer's table
    // (`sock_conn_map_insert`), so the probe makes only one. All versions; `lost_peers::*`.
    quirks.probe = Some(ip_probe::tcp_with_one_connection);
    quirks.learns_of_peers_by_contact = true;
    // `sock_conn_start_listener_thread` takes only a negative result of `pthread_create` for a
    // failure. Test: `no_locked_memory_and_no_threads`.
    quirks.overlooks_failed_threads = true;
    // `sock_ep_get_conn`, in 1.17 to 2.6. Test: `a_client_may_start_before_its_server`.
    quirks.fails_before_server = true;
    // `sock_pe_progress_tx_entry`. Test: `providers::lost_peers`.
    quirks.lost_peer_is_io_error = true;
    // `sock_pep_reject`. Test: `a_rejection_carries_its_data_though_the_listener_has_gone`.
    quirks.rejects_later = true;
    // `sock_ep_cm_shutdown`. Test: `shutdown_leaves_other_descriptors_alone`.
    quirks.cannot_shut_down = true;
    // `sock_ep_cm_shutdown_handler`. Test:
    // `what_was_sent_before_the_peer_went_can_still_be_received`.
    quirks.keeps_messages_after_shutdown = true;
    // `sock_pe_process_rx_send`. Test: `an_overlong_message_is_one_error_and_harms_no_other`.
    quirks.overruns_multi_receive = true;
    // `sock_rx_ctx_cancel`. Test:
    // `multi_receive_is_used_where_it_works_and_refused_with_the_reason_elsewhere`.
    quirks.multi_receive_needs_manual_progress = true;
    // `sock_ep_close`. Test: `a_context_outlives_the_others_and_the_last_gives_every_buffer_back`.
    quirks.contexts_close_together = true;
    // `sock_ctx_bind`. Test: `a_shared_receive_context_opens_where_it_takes_no_queue`.
    quirks.shared_receive_has_no_queue = true;
    // `sock_pe_progress_tx_entry`. Test:
    // `a_shared_context_that_is_missing_or_faulty_is_unsupported`.
    quirks.shared_transmit_fault = Some("it crashes if a peer goes away during a transmit");
    // `sock_queue_msg_op`. Test: `a_trigger_that_cannot_work_is_refused`.
    quirks.largest_threshold = Some(i32::MAX as u64);
    // `sock_cntr_check_trigger_list`. Test: `a_trigger_that_cannot_work_is_refused`.
    quirks.deadlocks_on_own_sends = true;
    // `sock_pe_handle_ack`. Test: `sockets_does_not_close_under_an_acknowledgement`.
    quirks.closing_races_with_thread = true;
    // `sock_pe_progress_buffered_rx`, `sock_rx_peek_recv` and `sock_rx_claim_recv` leave out
    // `FI_REMOTE_CQ_DATA`, in 1.17 to 2.6. Later structures have not been read. Test:
    // `early_data_is_kept`.
    quirks.misreports_early_messages = provider.before(2, 7);
    // An unknown header ends `sock_pe_progress_thread`, and half a request blocks
    // `sock_ep_cm_thread`, in 1.17 to 2.6.
    // Tests: `stray_connections_do_no_harm`, `stray_connections_do_not_stop_a_listener`.
    quirks.trusts_connections = true;
    // `sock_rx_get_entry` takes `FI_ADDR_NOTAVAIL` for `FI_ADDR_UNSPEC`, in 1.17 to 2.6.
    // Test: `a_receive_from_one_peer_takes_no_other`.
    quirks.strangers_match_any_source = true;
    // `sock_pe_progress_tx_ctx` starts nothing while its table is full, in 1.17 to 2.6.
    // Test: `stopped_peers_hold_up_nobody`.
    quirks.transmits_per_domain = Some(128);
}

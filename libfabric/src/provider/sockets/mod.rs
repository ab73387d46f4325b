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
        // A transmit waits this many milliseconds for its connection, 15 s by default, and then goes on without it
        // (`sock_ep_connect`, 1.17 to 2.6). Test: `a_peer_that_accepts_nothing_holds_up_nobody`.
        ("FI_SOCKETS_CONN_TIMEOUT", "2"),
        // After this many connections, 1024 by default, records are moved or used again while peers still lead to them,
        // so a message can reach another peer (`sock_conn_map_insert`, 1.17 to 2.6). Unused room costs no memory.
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
    // `sock_ep_get_conn`, in 1.17 to 2.6. Test: `a_client_may_start_before_its_server`.
    quirks.fails_before_server = true;
    quirks.lost_peer_is_io_error = true;
    quirks.rejects_later = true;
    quirks.cannot_shut_down = true;
    quirks.keeps_messages_after_shutdown = true;
    quirks.overruns_multi_receive = true;
    quirks.multi_receive_needs_manual_progress = true;
    quirks.contexts_close_together = true;
    quirks.shared_receive_has_no_queue = true;
    quirks.shared_transmit_fault = Some("it crashes if a peer goes away during a transmit");
    quirks.largest_threshold = Some(i32::MAX as u64);
    quirks.deadlocks_on_own_sends = true;
    quirks.closing_races_with_thread = true;
    // `sock_pe_progress_buffered_rx`, `sock_rx_peek_recv` and `sock_rx_claim_recv` leave out `FI_REMOTE_CQ_DATA`, in
    // 1.17 to 2.6. Later structures have not been read. Test: `early_data_is_kept`.
    quirks.misreports_early_messages = provider.before(2, 7);
    // An unknown header ends `sock_pe_progress_thread`, and half a request blocks `sock_ep_cm_thread`, in 1.17 to 2.6.
    // Tests: `stray_connections_do_no_harm`, `stray_connections_do_not_stop_a_listener`.
    quirks.trusts_connections = true;
    // `sock_rx_get_entry` takes `FI_ADDR_NOTAVAIL` for `FI_ADDR_UNSPEC`, in 1.17 to 2.6.
    // Test: `a_receive_from_one_peer_takes_no_other`.
    quirks.strangers_match_any_source = true;
    // `sock_pe_progress_tx_ctx` starts nothing while its table is full, in 1.17 to 2.6.
    // Test: `stopped_peers_hold_up_nobody`.
    quirks.transmits_per_domain = Some(128);
}

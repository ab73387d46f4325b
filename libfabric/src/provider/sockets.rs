//! sockets: the old provider over TCP, with threads of its own.

use super::{Quirks, ip_probe};

pub(super) fn describe(quirks: &mut Quirks) {
    quirks.set_software();
    // A receive from a dead peer stays posted. Each connection uses up a place in the peer's table
    // (`sock_conn_map_insert`), so the probe makes only one. All versions; `lost_peers::*`.
    quirks.probe = Some(ip_probe::tcp_with_one_connection);
    quirks.learns_of_peers_by_contact = true;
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
}

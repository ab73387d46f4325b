//! ofi_rxd: reliable endpoints, made of another provider's datagrams.

mod mirror;
mod peers;
mod refusals;
mod repairs;
mod sessions;

pub(crate) use {refusals::REFUSED, repairs::Repairs};

use super::{Identity, Quirks, ip_probe};

/// A request to send in version 0 of the protocol, which `rxd_handle_rts` turns down without an
/// answer. It is as short as any packet, so answering with it amplifies nothing.
const IGNORED_RTS: [u8; size_of::<mirror::Header>()] = ignored_rts();

/// The same but longer, and from an endpoint's own port. It asks whether the other side has a
/// session with that port, and one that has none answers with `IGNORED_RTS`.
const INQUIRY: [u8; IGNORED_RTS.len() + 1] = ignored_rts();

const fn ignored_rts<const LEN: usize>() -> [u8; LEN] {
    let mut packet = [0; LEN];
    packet[1] = mirror::kind::RTS;
    packet
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    if provider.core == "udp" {
        // It sends to a dead peer again and again, and reports nothing. All versions;
        // `lost_peers::*`.
        quirks.probe = Some(|address| ip_probe::udp(address, &IGNORED_RTS));
        quirks.learns_of_peers_by_contact = true;
    }
    // `rxd_complete_rx`. Test: `a_source_is_the_true_sender_or_none`.
    quirks.misreports_sources = true;
    // `rxd_av_close`. Test: `a_full_vector_says_so_and_keeps_its_peers`.
    quirks.most_peers = Some(1024);
    // `rxd_cq_open`. Test: `a_queue_without_a_descriptor_can_be_waited_on`.
    quirks.has_no_descriptor = true;
    // `rxd_progress_op`. Test: `truncation_reads_the_same_everywhere_and_stays_in_the_buffer`.
    quirks.mishandles_truncation = true;
    // `rxd_generic_atomic`. Test: `the_immediate_data_of_an_atomic_arrives_or_is_refused`.
    quirks.has_no_data_on_atomics = true;
    // `rxd_generic_atomic`. Test:
    // `rxd_takes_more_atomics_than_its_queue_holds_and_fetches_only_where_it_can`.
    quirks.breaks_on_fetching_atomics = provider.before(2, 6);
    // `rxd_generic_rma`. Test: `transfers_of_nothing_complete`.
    quirks.loses_empty_reads = true;
    // `rxd_progress_multi_recv`. Test:
    // `multi_receive_is_used_where_it_works_and_refused_with_the_reason_elsewhere`.
    quirks.multi_receive_fault =
        Some("it writes past the end of a buffer that a message does not fit");
    // `rxd_peek_recv`. Test: `rxd_peeks_and_is_refused_a_claim`.
    quirks.claim_fault =
        Some("it fails unless the buffer fits exactly, and crashes with several claims");
    // It cancels in its own lists, whatever is beneath.
    quirks.cannot_cancel = false;
    // `rxd_get_tx_entry` has one pool for all peers, in 1.17 to 2.6. Test:
    // `stopped_peers_hold_up_nobody`.
    quirks.drops_transmits_when_full = true;
    // All in 1.17 to 2.6; later structures have not been read.
    // - `rxd_handle_recv_comp` trusts any datagram. Test: `stray_datagrams_do_no_harm`.
    // - `rxd_handle_op` never gets past an access that it refuses. Test: `a_refusal_is_an_error`.
    // - `rxd_progress_unexp_msg` mixes two messages. Test:
    //   `an_early_message_does_not_divert_a_long_one`.
    // - `rxd_progress_tx_list` lets sends overtake. Test: `messages_stay_in_order_around_reads`.
    // - `rxd_tx_entry_init_atomic` leaves a fetch the count of segments of an earlier transfer.
    //   Test: `chaos`.
    // - `rxd_handle_rts` keeps the session of a peer that has restarted. Test:
    //   `a_restarted_peer_starts_afresh`.
    // - `rxd_peer_timeout` never ends a receive. Tests:
    //   `a_message_that_is_cut_short_fails_its_receive`,
    //   `a_message_fails_if_its_sender_is_replaced_halfway`.
    quirks.needs_repairs = provider.core == "udp" && provider.before(2, 7);
}

//! ofi_rxm: reliable unconnected endpoints, made of another provider's connections.
//!
//! rxm is sound while its connections last. When one ends, it frees what early messages still point
//! to, answers through the closed endpoint, and forgets the requests that were waiting. Nothing
//! that an application can call avoids this. So a *guard* stands between rxm and the core provider
//! under it, in the public function tables of the core's objects. It shows rxm only what rxm
//! handles well, and changes nothing that a peer must understand.
//!
//! | File | Job |
//! |---|---|
//! | `fabric`, `domain` | find the core's objects as rxm opens them |
//! | `guard`, `proxy` | take rxm's calls on the core's queues and endpoints |
//! | `state` | pass on completions |
//! | `links` | keep a connection's end from rxm |
//! | `outgoing`, `incoming` | follow each request to its end |

mod conn;
mod domain;
mod fabric;
mod guard;
mod incoming;
mod links;
mod outgoing;
mod placement;
mod proxy;
mod state;
mod wire;

pub(crate) use fabric::watch;
pub(crate) use guard::Guard;
pub(crate) use incoming::means_lost_sender;

use super::{Identity, Quirks};
use crate::ffi::variables::{boolean, integer};
use std::env;

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    // `rxm_ep_close`. Test: `a_wait_can_sleep_on_a_queue_that_has_lost_an_endpoint`.
    quirks.stays_in_wait_sets = true;
    // `rxm_handle_remote_write`. Test: `counts_that_would_be_wrong_are_refused`.
    quirks.miscounts_remote_access = true;
    // `rxm_process_seg_data`. Test: `a_message_longer_than_its_buffer_spoils_nothing_else`.
    quirks.mishandles_truncation = true;
    // Every version: `rxm_process_shutdown` frees a connection under its early messages, and fails
    // no request that awaits its answer; `rxm_send_eager` drops `FI_DELIVERY_COMPLETE`. From 1.22,
    // `rxm_close_conn` crashes or hangs on a message of which only some segments have arrived.
    // Tests: all of `providers::rxm`.
    quirks.needs_guard = (provider.is_tcp() || provider.core == "verbs") && has_usual_protocol();
    // `rxm_rndv_xfer`. Test: `a_long_message_whose_sender_has_died_fails_its_receive`.
    quirks.lost_sender_is_other_error = true;
    // `rxm_ep_generic_atomic_writemsg`. Test:
    // `the_immediate_data_of_an_atomic_arrives_or_is_refused`.
    quirks.has_no_data_on_atomics = true;
    // `rxm_mr_add_map_entry`. Test: `memory::modes`.
    quirks.confuses_local_regions = provider.is_tcp() && provider.since(2, 0);
    // `rxm_get_addr`. Test: `episodes::careless_use_breaks_nothing`.
    quirks.must_note_senders = provider.since(2, 0) && provider.before(2, 5);
    // `coll_join_collective`. Test: `receiving::collectives`.
    quirks.has_software_collectives = true;
    // `rxm_handle_eager`. Test: `an_overlong_message_is_one_error_and_harms_no_other`.
    quirks.overruns_multi_receive |= provider.is_tcp();
    // `rxm_handle_seg_data`. Test: `rxm_claims_only_where_it_sends_no_segments`.
    quirks.claim_fault = provider
        .before(2, 0)
        .then_some("before 2.0 it claims only the first segment of a message, and then crashes");
    // `rxm_atomic_send_resp`. Test: `closing_in_the_middle_of_a_message_is_survived_by_both_ends`.
    quirks.cannot_close_on_request = true;
    // rxm hangs or crashes on a message of which only some segments have arrived.
    // `rxm_close_conn`. Test: `a_receiver_closes_over_a_message_that_has_stopped_halfway`.
    quirks.cannot_close_on_receive |= provider.since(1, 22);
}

/// The longest message that ofi_rxm sends in one packet, or less. No call reports it.
pub(crate) fn packet_size() -> usize {
    env::var("FI_OFI_RXM_BUFFER_SIZE").map_or(16 << 10, |value| integer(&value).max(64) as usize)
}

/// Whether rxm has packets of its own, and moves long messages by reads.
fn has_usual_protocol() -> bool {
    let is_on = |name| env::var(name).is_ok_and(|value| boolean(&value) == Some(true));
    !is_on("FI_OFI_RXM_ENABLE_PASSTHRU") && !is_on("FI_OFI_RXM_USE_RNDV_WRITE")
}

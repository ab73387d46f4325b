//! efa: AWS's device, as the fabrics `efa` and `efa-direct`.

pub(crate) mod borrowing;
pub(crate) mod early_packet;
pub(crate) mod emulation;

pub(crate) mod fatal_variables;
pub(crate) mod fork;
pub(crate) mod inner_endpoint;
pub(crate) mod key_map;
pub(crate) mod priming;
mod probe;
mod queue_pair;
pub(crate) mod shm_file;
mod shm_vector;
pub(crate) mod stale_links;

pub(crate) use probe::liveness;
pub(crate) use shm_vector::{ShmVector, check_is_no_neighbour, check_needs_no_shm};

use super::{Identity, Quirks, ibverbs, parameters::Parameter};
use crate::ffi::{
    interposer::is_interposed,
    variables::integer,
    version::{Version, api_version},
};
use libfabric_sys as sys;
use std::env;

/// None is set on a machine without EFA.
pub(super) fn parameters(version: Version) -> Vec<Parameter> {
    // `efa_rdm_ep_create_pke_pool` avoids huge pages, which fork support cannot cover, only if a
    // variable asked for that support. From 1.19; test `efa::fork::handlers`.
    let is_needed = version >= Version::new(1, 19) && fork::is_left_to_library();
    Vec::from_iter(is_needed.then_some(("FI_EFA_USE_HUGE_PAGE", "0")))
}

/// Those that it reads again for each query and each endpoint.
pub(super) fn lasting_parameters() -> Vec<Parameter> {
    // Only the device can refuse a read or a write, and `efa_rdm_get_use_device_rdma` leaves it
    // unused for older interfaces. Test `efa::regions`.
    let has_rdma = |devices: &[ibverbs::Device]| {
        !devices.is_empty() && devices.iter().all(|device| device.rdma.read)
    };
    let is_needed = api_version() < Version::new(1, 18) && has_rdma(ibverbs::efa_devices());
    Vec::from_iter(is_needed.then_some(("FI_EFA_USE_DEVICE_RDMA", "1")))
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    let is_direct = provider.fabric == "efa-direct";
    // `efa_getinfo`. Test: `efa::devices`.
    quirks.second_choice = is_direct;
    // `rxr_getinfo`. Test: `efa::guards::queries`.
    quirks.is_undone_by_a_miss = provider.before(1, 18);
    quirks.has_progress_thread = false;
    quirks.unifies_control_progress = provider.since(2, 0);
    // `efa_fork_support_install_fork_handler`. Test: `efa::fork`.
    quirks.handles_fork = true;
    // `smr_reg_sig_handler`. Test: `process::signals`.
    quirks.takes_signals = true;
    // `efa_base_ep_write_eq_error`. Test: `efa::guards::aborts`.
    quirks.needs_event_queue = true;
    // `efa_rdm_cq_progress`. Test: `efa::guards::completions`.
    quirks.primes_queues_once = provider.since(1, 22) && provider.before(2, 0);
    // `efa_rdm_pke_sendv`. Test: `efa::guards::batches`.
    quirks.strands_batches = true;
    quirks.loses_overlong_batches = is_direct;
    // `efa_rdm_atomic_generic_efa`. Test: `the_immediate_data_of_an_atomic_arrives_or_is_refused`.
    quirks.has_no_data_on_atomics = true;
    // `efa_rdm_txe_construct`. Test: `efa::guards::completions`.
    quirks.ignores_default_completion = true;
    // `efa_rdm_ope_try_fill_desc`. Test: `every_kind_of_buffer_serves`.
    quirks.registers_badly = true;
    // No such queue pair, an unresponsive peer, one that does not know us, and no route.
    quirks.unreachable_codes = &[9, 13, 14, 15];
    // `to_fi_errno` makes it `FI_EINVAL`, and 1.17 `FI_EIO`. Test `efa::regions`.
    quirks.refusal_code = Some(7);
    quirks.unreachable_hint = Some(
        "on EFA, the usual cause is a security group that does not allow all traffic to and from itself",
    );
    // `util_srx_close`. Test: `efa::guards::teardown`.
    quirks.cannot_close_on_claim = provider.since(1, 22);
    // `efa_ep_base_ops` has no `cancel`, in 1.17 to 2.6. Test:
    // `a_receive_that_ends_swallows_nothing`.
    quirks.cannot_cancel = is_direct;
    quirks.cannot_cancel_datagrams = true;
    if is_direct {
        return;
    }
    describe_shm(quirks, provider);
    // `efa_rdm_get_use_device_rdma`. Test: `efa::guards::aborts`.
    quirks.assumes_rdma_of_newer_parts = provider.since(1, 18);
    // `efa_rdm_cq_configure_wait`. Test: `efa::devices::sleeping`.
    quirks.has_no_descriptor = provider.before(2, 6) || uses_shm();
    // A message that the receiver fetches by RDMA ends neither side if it is longer than its
    // buffer: `efa_rdm_ope_prepare_to_post_read` gives up, and tells the sender nothing. Every
    // version; test `efa::truncation`.
    quirks.mishandles_truncation = true;
    quirks.registers_sink_itself = true;
    // Up to 64 KiB, which the library copies itself, it would register a send, and from here the
    // receiver reads. Its cache of registrations is no alternative: that misses
    // memory that is unmapped without libc, and patches libc while other threads run. Test:
    // `efa::costs`.
    // `FI_MR_LOCAL` calls for descriptors, so only the versions that are known to do without get none,
    // and a library that stands in between always has them.
    if provider.before(2, 7) && !is_interposed() {
        quirks.copies_messages_below = 1 << 20;
    }
    // `efa_rdm_txe_handle_error`. Test: `efa::guards::errors`.
    quirks.errors_precede_release = true;
    // Only a packet to a peer can fail, so what waits for one from it waits for ever. Every
    // version; test `efa::lost_peers`.
    quirks.is_probed_by_device = true;
    // `rxr_msg_handle_unexp_match` overwrites the flags. In 1.17; test `efa::guards::completions`.
    quirks.unflags_early_data = provider.before(1, 22);
    // `efa_rdm_pke_handle_rma_completion` counts nothing that has no completion. In 2.6; test
    // `efa::guards::completions`.
    quirks.miscounts_injected_writes = provider.since(2, 0);
    // `rxr_ep_progress_post_internal_rx_pkts` posts the first buffers, and until then a peer cannot
    // close, as it has a handshake to deliver. In 1.17, and 1.22 is primed; test
    // `efa::guards::teardown`.
    quirks.receives_once_polled = provider.before(2, 6);
    // `rxr_ep_release_device_cq` runs after the close of `rdm_ep`. In 1.17; test
    // `efa::guards::teardown`.
    quirks.reads_freed_endpoint = provider.before(1, 18);
    // `efa_rdm_rma_verified_copy_iov` crashes on a key that it does not know; see `key_map`. Every
    // version; test `efa::regions`.
    quirks.cannot_close_reachable_regions = true;
    // `efa_rdm_srx_start`, from 1.19 to 2.0; test `chaos`.
    quirks.frees_early_packets_twice = provider.since(1, 19) && provider.before(2, 1);
    if provider.before(2, 6) {
        // Tests: `efa::lost_peers`, `efa::guards::teardown`.
        quirks.leaves_stale_links = true;

        // `efa_rdm_ep_close` frees the record of a failed receive after the pool that it points
        // into. Test `chaos`.
        quirks.cannot_close_on_failed_receive = provider.since(1, 19) && provider.before(2, 1);
        // `efa_rdm_ep_wait_send`. Test: `efa::guards::teardown`.
        quirks.closes_after_every_packet = provider.before(2, 3);
        quirks.cannot_close_on_transmit = true;
        quirks.cannot_close_on_inject = true;
        quirks.cannot_close_on_receive |= provider.since(1, 22);
    }
}

/// What is left of shm's faults once it only carries the traffic of neighbours that do not use this
/// library.
fn describe_shm(quirks: &mut Quirks, provider: Identity<'_>) {
    let has_shm = uses_shm();
    // `efa_conn_rdm_init` gives every neighbour to shm, on 1.17 even with shm off; see
    // `shm_vector`. Every version; test `efa::neighbours`.
    quirks.borrows_shm = has_shm || provider.before(1, 18);
    quirks.cannot_close_on_receive = has_shm;
    if has_shm && provider.version < shm_vector::SEPARATE_PROTOCOLS {
        quirks.transmits_to_foreign_shm = true;
        quirks.longest_atomic = Some(4096);
        quirks.breaks_on_delivered_atomics = true;
    }
}

/// For a provider that `unflags_early_data`. The data of a message that has none is 0.
pub(crate) fn flag_data(entry: &mut sys::fi_cq_data_entry) {
    if entry.flags & sys::FI_RECV != 0 && entry.data != 0 {
        entry.flags |= sys::FI_REMOTE_CQ_DATA;
    }
}

/// Whether the EFA provider hands the traffic within this host to shm.
fn uses_shm() -> bool {
    env::var("FI_EFA_ENABLE_SHM_TRANSFER").map_or(true, |value| integer(&value) != 0)
}

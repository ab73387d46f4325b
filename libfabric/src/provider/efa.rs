//! efa: AWS's device, as the fabrics `efa` and `efa-direct`.

use super::{Identity, Quirks, shm};
use crate::base::environment;

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    let is_direct = provider.fabric == "efa-direct";
    let has_shm = !is_direct && environment::efa_uses_shm();
    if has_shm {
        shm::describe_transport(quirks, provider);
        quirks.longest_atomic = Some(4096);
    }
    quirks.second_choice = is_direct;
    quirks.is_undone_by_a_miss = provider.before(1, 18);
    quirks.has_progress_thread = false;
    quirks.unifies_control_progress = provider.since(2, 0);
    quirks.handles_fork = true;
    quirks.takes_signals = true;
    quirks.borrows_shm = has_shm || provider.before(1, 18);
    quirks.needs_event_queue = true;
    quirks.primes_queues_once = provider.since(1, 22) && provider.before(2, 0);
    quirks.strands_batches = true;
    quirks.has_no_data_on_atomics = true;
    // efa hands a neighbour's atomics to shm.
    quirks.breaks_on_delivered_atomics = provider.before(2, 6);
    quirks.ignores_default_completion = true;
    quirks.registers_badly = true;
    // No such queue pair, an unresponsive peer, one that does not know us, and no route.
    quirks.unreachable_codes = &[9, 13, 14, 15];
    quirks.unreachable_hint =
        Some("on EFA, the usual cause is a security group that does not allow all traffic to and from itself");
    quirks.cannot_close_on_claim = provider.since(1, 22);
    // `efa_ep_base_ops` has no `cancel`, in 1.17 to 2.6. Test: `a_receive_that_ends_swallows_nothing`.
    quirks.cannot_cancel = is_direct;
    quirks.cannot_cancel_datagrams = true;
    if is_direct {
        return;
    }
    quirks.assumes_rdma_of_newer_parts = provider.since(1, 18);
    quirks.has_no_descriptor = true;
    quirks.errors_precede_release = true;
    quirks.cannot_close_reachable_regions = true;
    if provider.before(2, 6) {
        quirks.closes_after_every_packet = true;
        quirks.cannot_close_on_transmit = true;
        quirks.cannot_close_on_inject = true;
        quirks.cannot_close_on_receive |= provider.since(1, 22);
    }
}

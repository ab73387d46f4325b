//! verbs: InfiniBand, RoCE and iWARP, by itself or under a layer.

use super::{Identity, Quirks, ibverbs, parameters::Parameter};

/// `OFI_MR_NOCACHE`, with which a registration is neither taken from the cache nor left in it. It
/// is the same in 1.17 to 2.6.
const NO_CACHE: u64 = 1 << 60;

/// rxm asks for a queue with room for 128 sends and 128 receives of each of so many peers, 1024 by
/// default, and a small device refuses that (`rxm_ep_msg_cq_open`). Test: any, under
/// `scripts/test-verbs`.
pub(super) fn parameters() -> Vec<Parameter> {
    const PER_PEER: usize = 256;
    let size = match ibverbs::shortest_queue().map(|completions| completions / PER_PEER) {
        Some(255..1024) => "255",
        Some(127..255) => "127",
        Some(15..127) => "15",
        _ => return Vec::new(),
    };
    vec![("FI_UNIVERSE_SIZE", size)]
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    // `vrb_ep_base_ops` has no `cancel`. Test: `a_receive_that_the_provider_cannot_cancel…`.
    quirks.cannot_cancel = provider.layer.is_empty();
    // `vrb_ep_enable`. Test: `an_attempt_ends_at_its_deadline_and_the_listener_goes_on`.
    quirks.calls_stale_requests_invalid = true;
    if provider.has_rxm() {
        // rxm tries to connect to a dead peer for ever (`rxm_get_conn`), and a receive from one
        // stays posted. Test: `chaos`.
        quirks.probe = Some(super::cm_probe::open);
        quirks.learns_of_peers_by_contact = true;
    }
    // `vrb_mr_cache_reg`. Test: `verbs::regions_have_keys_of_their_own_until_they_are_dropped`.
    quirks.uncached_flag = NO_CACHE;
}

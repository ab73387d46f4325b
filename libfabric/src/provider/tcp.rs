//! tcp, by itself or under a layer.

use super::{Identity, Quirks, ip_probe, parameters::Parameter};
use crate::base::version::Version;

pub(super) fn parameters(_version: Version) -> Vec<Parameter> {
    Vec::new()
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.set_software();
    // A transmit to a dead peer gets `FI_EAGAIN` for ever, as if it were still connecting (`xnet_get_conn`,
    // `rxm_get_conn`), and a receive from one stays posted. All versions; `lost_peers::*`.
    quirks.probe = Some(ip_probe::tcp);
    quirks.learns_of_peers_by_contact = true;
    quirks.lets_go_of_lost_peers = provider.has_rxm();
    quirks.miscounts_remote_access = true;
    quirks.mishandles_truncation = true;
    quirks.has_no_tags_on_connections = true;
    quirks.keeps_request_until_accepted = true;
    quirks.claims_on_plain_domains = provider.before(1, 18) && std::env::var_os("FI_OFI_RXM_ENABLE_DYN_RBUF").is_none();
    if provider.before(1, 22) {
        quirks.multi_receive_fault =
            Some("it does not say when a message is arriving in one, and before 1.22 closing then crashes");
        quirks.cannot_close_on_receive = true;
    }
    if provider.has_rxm() {
        return;
    }
    quirks.has_progress_thread = false;
    quirks.splits_completion_domains = provider.since(2, 0);
    quirks.is_never_full = true;
    quirks.ignores_untagged_source = true;
    quirks.shares_early_messages = true;
    quirks.cannot_close_on_long_tagged_send = true;
}

//! ofi_rxm: reliable unconnected endpoints, made of another provider's connections.

use super::{Identity, Quirks};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.stays_in_wait_sets = true;
    quirks.miscounts_remote_access = true;
    quirks.mishandles_truncation = true;
    quirks.frees_connection_table = provider.is_tcp();
    quirks.lost_sender_is_other_error = true;
    quirks.has_no_data_on_atomics = true;
    quirks.confuses_local_regions = provider.is_tcp() && provider.since(2, 0);
    quirks.has_software_collectives = true;
    quirks.overruns_multi_receive |= provider.is_tcp();
    quirks.claim_fault =
        provider.before(2, 0).then_some("before 2.0 it claims only the first segment of a message, and then crashes");
    quirks.cannot_close_on_request = true;
    // rxm hangs or crashes on a message of which only some segments have arrived.
    quirks.cannot_close_on_receive |= provider.since(1, 22);
}

//! The providers that need little. Only psm3 has run; the others are known from their source.

use super::{Identity, Quirks, parameters::Parameter};
use std::path::Path;

/// Without this, cxi has no `fi_writedata` (`cxip_ep_enable`).
pub(super) fn parameters() -> Vec<Parameter> {
    let has_cxi = Path::new("/sys/class/cxi").exists();
    Vec::from_iter(has_cxi.then_some(("FI_CXI_ENABLE_WRITEDATA", "1")))
}

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.has_no_descriptor = matches!(provider.core, "psm2" | "psm3");
    // `psmx3_init_prov_info`.
    quirks.lists_dataless_first = provider.core == "psm3";
    // `cxip_rma_writemsg` does not allow `FI_REMOTE_CQ_DATA`.
    quirks.writes_data_only_plainly = provider.core == "cxi";
    quirks.reports_on_receive_queue = provider.core == "opx";
    quirks.ignores_match_complete = !matches!(provider.core, "cxi" | "ucx");
    quirks.has_no_discard = matches!(provider.core, "cxi" | "opx");
}

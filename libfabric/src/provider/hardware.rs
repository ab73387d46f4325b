//! The providers that have never run here. What is said of them is read from their source.

use super::{Identity, Quirks};

pub(super) fn describe(quirks: &mut Quirks, provider: Identity<'_>) {
    quirks.has_no_descriptor = matches!(provider.core, "psm2" | "psm3");
    // `psmx3_init_prov_info`.
    quirks.lists_dataless_first = provider.core == "psm3";
    quirks.reports_on_receive_queue = provider.core == "opx";
    quirks.ignores_match_complete = !matches!(provider.core, "cxi" | "ucx");
    quirks.has_no_discard = matches!(provider.core, "cxi" | "opx");
}

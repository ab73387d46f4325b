//! udp: unreliable datagrams.

use super::Quirks;

pub(super) fn describe(quirks: &mut Quirks) {
    quirks.set_software();
    quirks.has_progress_thread = false;
    // `udpx_ep_progress`. Test: `truncation_reads_the_same_everywhere_and_stays_in_the_buffer`.
    quirks.mishandles_truncation = true;
    // `udpx_ep_ops` has no `cancel`, in 1.17 to 2.6. Test: `a_receive_that_ends_swallows_nothing`.
    // The loom models complete the receive itself, so they must not get a landing.
    quirks.cannot_cancel = !cfg!(loom);
}

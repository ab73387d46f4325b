//! udp: unreliable datagrams.

use super::Quirks;

pub(super) fn describe(quirks: &mut Quirks) {
    quirks.set_software();
    quirks.has_progress_thread = false;
    quirks.mishandles_truncation = true;
}

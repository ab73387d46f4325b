//! Somewhere for the excess of a message to go.
//!
//! Several providers hang, or lose later messages, when one is longer than its buffer. So each
//! receive ends in this mapping, which is never read, and the library itself reports the
//! truncation.

use crate::os::{
    pages::{Mapping, MmapAdvise},
    process::PerProcess,
};
use std::sync::OnceLock;

/// `None` if the system grants no such mapping.
pub(super) fn sink() -> Option<&'static Mapping> {
    static SINK: PerProcess<OnceLock<Option<Mapping>>> = PerProcess::new();
    let map = || {
        [4 << 30, 256 << 20, 16 << 20]
            .into_iter()
            .find_map(|len| Mapping::unreserved(len).ok())
    };
    let map_out_of_core_dumps = || map().inspect(|sink| _ = sink.advise(MmapAdvise::MADV_DONTDUMP));
    SINK.get().ok()?.get_or_init(map_out_of_core_dumps).as_ref()
}

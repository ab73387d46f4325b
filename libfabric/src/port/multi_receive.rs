//! Preparing an endpoint for multi-receive buffers.
//!
//! Given a message that is longer than the rest of a multi-receive buffer, most providers write
//! past its end, at once or with the next message. So each buffer is followed by unreserved
//! addresses for the longest message that can be sent, and the provider is told to release the
//! buffer once it reaches those.
#![allow(unsafe_code)]

use crate::{
    discovery::{Caps, EndpointType, Info, Mode, MrMode},
    ffi::{option::EndpointOption, version::Version},
};
use libfabric_sys as sys;

/// Also the longest untagged message that is sent on a provider that would overrun a buffer.
pub(crate) const TAIL: usize = 16 << 30;

// SAFETY: `fi_endpoint(3)` gives the option this type, and only inboxes post multi-receive buffers.
pub(crate) const MIN_MULTI_RECV: EndpointOption<usize> = unsafe {
    EndpointOption::new(
        sys::FI_OPT_MIN_MULTI_RECV,
        "FI_OPT_MIN_MULTI_RECV",
        Version::new(1, 0),
    )
};

/// Why endpoints of this kind get no multi-receive buffers.
pub(crate) fn obstacle(info: &Info) -> Option<&'static str> {
    let is_plain = info.endpoint_type() == EndpointType::Rdm && info.receive_contexts().is_some();
    match () {
        () if !info.caps().contains(Caps::MULTI_RECV) => {
            Some("it lacks FI_MULTI_RECV; ask for that in the hints")
        }
        () if info.quirks().multi_receive_fault.is_some() => info.quirks().multi_receive_fault,
        () if !is_plain => Some("it is not a reliable endpoint with a receive context of its own"),
        () if info.mr_mode().contains(MrMode::LOCAL) => {
            Some("the room for an overlong message cannot be registered")
        }
        () if info.mode().contains(Mode::RX_CQ_DATA) => {
            Some("a write's immediate data would use up a whole buffer")
        }
        () => None,
    }
}

/// Call it before and after `fi_enable`: providers differ in when they take the option. The outcome
/// is read back later.
///
/// # Safety
/// `ep` is a new endpoint from `fi_endpoint`, made from `info`, and is serialized.
pub(super) unsafe fn ask_for_tails(ep: *mut sys::fid, info: &Info, is_enabled: bool) {
    if obstacle(info).is_none() && (is_enabled || !info.quirks().sets_multi_receive_once_enabled) {
        // SAFETY: the caller's contract, and the quirk table says that the provider takes the
        // option now.
        let _ = unsafe { MIN_MULTI_RECV.with(TAIL).apply(ep) };
    }
}

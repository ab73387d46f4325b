//! What a port holds once it is open.
#![allow(unsafe_code)]

use super::{bindings::name_of, limits::Limits, remains::Remains, side::Side};
use crate::{
    address::{Address, PeerTable},
    discovery::Info,
    domain::Domain,
    error::Result,
    ffi::{
        fid::Fid,
        option::{EndpointOption, OptionValue},
        request::Verb,
    },
    memory::registration::Site,
    os::process::Process,
    sync::{Handle, Shareable, Threading, clone_handle},
};
use libc::iovec;
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::sync::Arc;

/// The last handle closes the endpoint. Operations and regions do not hold one.
pub(crate) struct Port<M: Threading>(pub(crate) Handle<PortInner<M>, M>);

clone_handle!(Port);

pub(crate) struct PortInner<M: Threading> {
    pub(crate) ep: *mut sys::fid_ep,
    pub(super) process: Process,
    /// What a registration must have been made on; see `Registration::scope`.
    pub(super) scope: u64,
    /// Of no length if receives need none.
    pub(super) sink: iovec,
    pub(super) peers: Arc<PeerTable>,
    pub(crate) limits: Limits,
    pub(crate) transmit: Side<M>,
    pub(crate) receive: Side<M>,
    pub(super) is_selective: bool,
    /// Each transmit must carry `FI_COMPLETION` itself.
    pub(super) asks_for_completions: bool,
    /// It can close over any operation; see `provider::rxm`.
    pub(super) is_guarded: bool,
    pub(crate) has_counters: bool,
    pub(super) send_counter: Option<Arc<Fid>>,
    pub(super) remains: Mutex<Option<Handle<Remains<M>, M>>>,

    pub(crate) own_events: Option<Arc<Fid>>,
    pub(crate) id: u64,
    pub(crate) fid: Arc<Fid>,
    pub(crate) info: Info,
    pub(crate) domain: Domain<M>,
}

// SAFETY: `ep` is used only under a queue's lock, and the sink is never read.
unsafe impl<M: Threading> Shareable for PortInner<M> {}

impl<M: Threading> Port<M> {
    #[doc(alias = "fi_getname")]
    pub(crate) fn name(&self) -> Result<Address> {
        self.0.domain.0.check()?;
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        self.0
            .fid
            .exclusively(|_| unsafe { name_of(&self.0.fid, &self.0.info) })
    }

    pub(crate) fn option<T: OptionValue>(&self, option: EndpointOption<T>) -> Result<T> {
        self.0.domain.0.check()?;
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        self.0
            .fid
            .exclusively(|_| unsafe { option.get(self.0.fid.raw()) })
    }
}

impl<M: Threading> PortInner<M> {
    pub(crate) fn sides(&self) -> [&Side<M>; 2] {
        [&self.transmit, &self.receive]
    }

    #[inline(always)]
    pub(crate) fn side(&self, verb: Verb) -> &Side<M> {
        if verb.is_receive() {
            &self.receive
        } else {
            &self.transmit
        }
    }

    pub(crate) fn site(&self) -> Site<'_> {
        Site {
            domain: &self.domain.0,
            endpoint: Some((self.id, &self.fid)),
        }
    }
}

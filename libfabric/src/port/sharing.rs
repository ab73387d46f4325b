//! What an endpoint shares with others: a transmit context, a receive context, or the scalable endpoint that it is in.
#![allow(unsafe_code)]

use super::{
    close_group::{Family, Kinship},
    open::{Bindings, Port, check_belongs},
};
use crate::{
    address::AddressVector,
    completion::CompletionQueue,
    discovery::{Caps, EndpointType, Info, ProgressModel},
    domain::Domain,
    error::{Error, Result, check},
    ffi::fid::{Fid, Locking},
    sync::{Handle, Shareable, Threading, WeakHandle, lock::Guarded},
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Endpoint,
    Transmit,
    Receive,
    SharedReceive,
}

/// The part of `Bindings` that concerns contexts.
pub(crate) struct Sharing<M: Threading> {
    pub(super) part: Part,
    pub(super) kinship: Option<Kinship<M>>,
    pub(crate) transmit: Option<Handle<SharedTransmit<M>, M>>,
    pub(crate) receive: Option<SharedReceive<M>>,
}

impl<M: Threading> Default for Sharing<M> {
    fn default() -> Self {
        Self { part: Part::Endpoint, kinship: None, transmit: None, receive: None }
    }
}

pub(crate) struct SharedTransmit<M: Threading> {
    /// Its endpoints share their lock through this.
    pub(super) lock: Guarded<(), M>,
    pub(crate) fid: Arc<Fid>,
    pub(crate) domain: Domain<M>,
}

// SAFETY: only its endpoints use the context, under `lock`.
unsafe impl<M: Threading> Shareable for SharedTransmit<M> {}

/// What the endpoints of a shared receive context need of it.
pub(crate) struct SharedReceive<M: Threading> {
    fid: Arc<Fid>,
    family: WeakHandle<Family<M>, M>,
    /// A receive completes in the queue of the endpoint that its message came through, and names a peer of that one.
    pub(crate) queue: CompletionQueue<M>,
    pub(crate) vector: Option<AddressVector<M>>,
}

impl<M: Threading> Clone for SharedReceive<M> {
    fn clone(&self) -> Self {
        let Self { fid, family, queue, vector } = self;
        Self { fid: fid.clone(), family: family.clone(), queue: queue.clone(), vector: vector.clone() }
    }
}

/// Opens a family's ports only where they can be closed.
pub(super) fn check_can_close(domain: &Info, what: &str) -> Result<()> {
    if domain.quirks().contexts_close_together && domain.data_progress() != Some(ProgressModel::Manual) {
        return Err(Error::unsupported(format!(
            "the progress thread of {} would use {what} while it closes; ask for `ProgressModel::Manual` in the hints",
            domain.provider()
        )));
    }
    Ok(())
}

fn not_asked_for(info: &Info, direction: &str) -> Error {
    Error::unsupported(format!(
        "{info} has no shared {direction} context; ask with `Hints::shared_{direction}_context`"
    ))
}

impl<M: Threading> SharedTransmit<M> {
    pub(crate) fn open(domain: &Domain<M>) -> Result<Handle<Self, M>> {
        let info = domain.info();
        domain.0.check()?;
        if info.transmit_contexts().is_some() {
            return Err(not_asked_for(info, "transmit"));
        }
        if let Some(fault) = info.quirks().shared_transmit_fault {
            return Err(Error::unsupported(format!("{} cannot share a transmit context: {fault}", info.provider())));
        }
        Self::open_whatever_the_fault(domain)
    }

    pub(crate) fn open_whatever_the_fault(domain: &Domain<M>) -> Result<Handle<Self, M>> {
        let copy = Bindings::default().prepare(domain, domain.info())?;
        // SAFETY: the domain is open, the copy is ours, and `fi_stx_context` stores a new context when it succeeds.
        let fid = unsafe {
            let mut attributes = *copy.tx_attr();
            let open = |out| sys::fi_stx_context(domain.as_raw(), &mut attributes, out, ptr::null_mut());
            domain.0.fid.open("fi_stx_context", Locking::Exclusive, open)
        }?;
        Ok(Handle::new(Self { lock: Guarded::new(fid.locks(), ()), fid: Arc::new(fid), domain: domain.clone() }))
    }
}

impl<M: Threading> SharedReceive<M> {
    pub(crate) fn open(domain: &Domain<M>) -> Result<(Port<M>, Self)> {
        let (info, family) = (domain.info(), Family::new());
        let is_connected = info.endpoint_type() == EndpointType::Msg;
        if info.receive_contexts().is_some() {
            return Err(not_asked_for(info, "receive"));
        }
        if is_connected && info.quirks().contexts_close_together {
            let provider = info.provider();
            return Err(Error::unsupported(format!("{provider} could not close one connection of a shared context")));
        }
        check_can_close(info, "a shared receive context")?;
        let queue = CompletionQueue::open(domain)?;
        let vector = (!is_connected).then(|| AddressVector::open(domain)).transpose()?;
        let kinship = Some(Kinship::new(&family, true));
        let sharing = Sharing { part: Part::SharedReceive, kinship, ..Sharing::default() };
        let bindings =
            Bindings { receive_queue: Some(queue.clone()), vector: vector.clone(), sharing, ..Bindings::default() };
        // SAFETY: the domain is open, and `fi_srx_context` stores a new context of it when it succeeds.
        let port = unsafe {
            Port::open_with(domain, info, info.caps().with_directions(), bindings, "fi_srx_context", |raw, out| {
                sys::fi_srx_context(domain.as_raw(), (*raw).rx_attr, out, ptr::null_mut())
            })
        }?;
        let shared = Self { fid: port.0.fid.clone(), family: family.downgrade(), queue, vector };
        Ok((port, shared))
    }
}

impl<M: Threading> Bindings<M> {
    /// Checks that `info` and the contexts agree, and gives those of `caps` that the port will have.
    pub(super) fn admit(&mut self, domain: &Domain<M>, info: &Info, caps: Caps) -> Result<Caps> {
        check_belongs(info, domain)?;
        let of_endpoints = Caps::MULTICAST | Caps::COLLECTIVE;
        match self.sharing.part {
            Part::Endpoint => {}
            Part::Transmit => return Ok(caps - of_endpoints - Caps::RECV),
            _ => return Ok(caps - of_endpoints - Caps::SEND - Caps::READ - Caps::WRITE),
        }
        if info.is_scalable() {
            return Err(Error::invalid(format!("the hints asked {info} for several contexts: use `ScalableEndpoint`")));
        }
        for (direction, is_needed, is_given) in [
            ("transmit", info.transmit_contexts().is_none(), self.sharing.transmit.is_some()),
            ("receive", info.receive_contexts().is_none(), self.sharing.receive.is_some()),
        ] {
            if is_needed != is_given {
                let problem = if is_needed { "needs" } else { "takes no" };
                return Err(Error::invalid(format!(
                    "as the hints asked, {info} {problem} `EndpointBuilder::shared_{direction}_context`"
                )));
            }
        }
        if let Some(shared) = &self.sharing.transmit {
            domain.0.check_owns("shared transmit context", &shared.domain.0)?;
        }
        let Some(shared) = &self.sharing.receive else { return Ok(caps) };
        domain.0.check_owns("shared receive context", &shared.queue.0.domain.0)?;
        let id = |vector: &Option<AddressVector<M>>| vector.as_ref().map(|vector| vector.0.id);
        let has_its_queue = self.receive_queue.as_ref().is_some_and(|queue| queue.0.is(&shared.queue.0));
        if !has_its_queue || id(&self.vector) != id(&shared.vector) {
            return Err(Error::invalid(
                "an endpoint has the receive queue and the address vector of its shared context",
            ));
        }
        let family = shared.family.upgrade().ok_or_else(Error::closed)?;
        self.sharing.kinship = Some(Kinship::new(&family, info.quirks().contexts_close_together));
        Ok(caps - Caps::RECV)
    }
}

impl<M: Threading> Sharing<M> {
    /// The shared contexts that an endpoint is bound to.
    pub(super) fn contexts(&self) -> impl Iterator<Item = &Arc<Fid>> {
        self.transmit.iter().map(|shared| &shared.fid).chain(self.receive.iter().map(|shared| &shared.fid))
    }
}

impl<M: Threading> Bindings<M> {
    /// `enable`, for a context: it has one direction, and the rest belongs to its endpoint.
    ///
    /// # Safety
    /// As `enable`.
    pub(super) unsafe fn enable_context(&self, fid: &Fid, queue: &CompletionQueue<M>) -> Result<()> {
        let bind = |object: &Arc<Fid>, flags| {
            fid.keep(object.clone());
            // SAFETY: the caller's contract.
            check("fi_ep_bind", unsafe { sys::fi_ep_bind(fid.raw(), object.raw(), flags) })
        };
        match self.sharing.part {
            Part::SharedReceive if queue.0.domain.0.quirks().shared_receive_has_no_queue => return Ok(()),
            // tcp needs this binding, but the manual has none, and nor has verbs.
            Part::SharedReceive => {
                return match bind(&queue.0.fid, sys::FI_RECV) {
                    Err(error) if error.code() == Some(libc::ENOSYS) => Ok(()),
                    bound => bound,
                };
            }
            Part::Transmit if self.is_selective => bind(&queue.0.fid, sys::FI_TRANSMIT | sys::FI_SELECTIVE_COMPLETION),
            Part::Transmit => bind(&queue.0.fid, sys::FI_TRANSMIT),
            Part::Receive | Part::Endpoint => bind(&queue.0.fid, sys::FI_RECV),
        }?;
        self.counters.iter().try_for_each(|(counter, events)| bind(&counter.0.fid, events.bits()))?;
        // SAFETY: the caller's contract.
        check("fi_enable", unsafe { sys::fi_enable(fid.raw()) })
    }
}

//! Opening the contexts that several endpoints share.
#![allow(unsafe_code)]

use super::{
    bindings::Bindings,
    close_group::{CloseGroup, GroupMember},
    inner::Port,
    sharing::{Part, SharedReceive, SharedTransmit, Sharing, check_can_close},
};
use crate::{
    address::AddressVector,
    completion::CompletionQueue,
    discovery::{EndpointType, Info},
    domain::Domain,
    error::{Error, Result},
    ffi::fid::Locking,
    sync::{Handle, Threading, lock::Guarded},
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};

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
            return Err(Error::unsupported(format!(
                "{} cannot share a transmit context: {fault}",
                info.provider()
            )));
        }
        Self::open_whatever_the_fault(domain)
    }

    pub(crate) fn open_whatever_the_fault(domain: &Domain<M>) -> Result<Handle<Self, M>> {
        let copy = Bindings::default().prepare(domain, domain.info())?;
        // SAFETY: the domain is open, the copy is ours, and `fi_stx_context` stores a new context
        // when it succeeds.
        let fid = unsafe {
            let mut attributes = *copy.tx_attr();
            let open =
                |out| sys::fi_stx_context(domain.as_raw(), &mut attributes, out, ptr::null_mut());
            domain
                .0
                .fid
                .open("fi_stx_context", Locking::Exclusive, open)
        }?;
        Ok(Handle::new(Self {
            lock: Guarded::new(fid.locks(), ()),
            fid: Arc::new(fid),
            domain: domain.clone(),
        }))
    }
}

impl<M: Threading> SharedReceive<M> {
    pub(crate) fn open(domain: &Domain<M>) -> Result<(Port<M>, Self)> {
        let info = domain.info();
        let group = CloseGroup::new();
        let is_connected = info.endpoint_type() == EndpointType::Msg;
        if info.receive_contexts().is_some() {
            return Err(not_asked_for(info, "receive"));
        }
        if is_connected && info.quirks().contexts_close_together {
            let provider = info.provider();
            return Err(Error::unsupported(format!(
                "{provider} could not close one connection of a shared context"
            )));
        }
        check_can_close(info, "a shared receive context")?;
        let queue = CompletionQueue::open(domain)?;
        let vector = (!is_connected)
            .then(|| AddressVector::open(domain))
            .transpose()?;
        let member_of = Some(GroupMember::new(&group, true));
        let sharing = Sharing {
            part: Part::SharedReceive,
            member_of,
            ..Sharing::default()
        };
        let bindings = Bindings {
            receive_queue: Some(queue.clone()),
            vector: vector.clone(),
            sharing,
            ..Bindings::default()
        };
        // SAFETY: the domain is open, and `fi_srx_context` stores a new context of it when it
        // succeeds.
        let port = unsafe {
            Port::open_with(
                domain,
                info,
                info.caps().with_directions(),
                bindings,
                "fi_srx_context",
                |raw, out| {
                    sys::fi_srx_context(domain.as_raw(), (*raw).rx_attr, out, ptr::null_mut())
                },
            )
        }?;
        let shared = Self {
            fid: port.0.fid.clone(),
            group: group.downgrade(),
            queue,
            vector,
        };
        Ok((port, shared))
    }
}

//! Opening a scalable endpoint with all its contexts.
#![allow(unsafe_code)]

use super::{
    bindings::{Bindings, check_belongs, name_of},
    close_group::{CloseGroup, GroupMember},
    inner::Port,
    sharing::{Part, Sharing, check_can_close},
};
use crate::{
    address::{Address, AddressVector},
    completion::Counted,
    discovery::{EndpointType, Info, Limit},
    domain::Domain,
    error::{Error, Result, check},
    ffi::fid::{Fid, Locking},
    sync::Threading,
};
use libfabric_sys as sys;
use std::{ptr, sync::Arc};

pub(crate) struct Scalable<M: Threading> {
    pub(crate) transmit: Vec<Port<M>>,
    pub(crate) receive: Vec<Port<M>>,
    pub(crate) address: Address,
    pub(crate) vector: AddressVector<M>,
    pub(crate) fid: Arc<Fid>,
}

/// How many transmit and receive contexts it will have.
fn check_scalable<M: Threading>(
    domain: &Domain<M>,
    info: &Info,
    given: &Bindings<M>,
) -> Result<[usize; 2]> {
    check_belongs(info, domain)?;
    let most = info
        .limit(Limit::ScalableTransmitContexts)
        .max(info.limit(Limit::ScalableReceiveContexts));
    if most < 2 || info.endpoint_type() == EndpointType::Msg {
        return Err(Error::unsupported(format!(
            "{info} has no scalable endpoints"
        )));
    }
    check_can_close(domain.info(), "a scalable endpoint")?;
    match (
        info.transmit_contexts(),
        info.receive_contexts(),
        given.sharing.contexts().next(),
    ) {
        (Some(transmit), Some(receive), None) => Ok([transmit.max(1), receive.max(1)]),
        _ => Err(Error::invalid(
            "a scalable endpoint has contexts of its own, and shares none",
        )),
    }
}

impl<M: Threading> Scalable<M> {
    pub(crate) fn open(domain: &Domain<M>, info: &Info, given: &Bindings<M>) -> Result<Self> {
        domain.0.check()?;
        let [transmits, receives] = check_scalable(domain, info, given)?;
        given
            .counters
            .iter()
            .try_for_each(|(_, events)| events.check(info))?;
        let vector = given
            .vector
            .clone()
            .map_or_else(|| AddressVector::open(domain), Ok)?;
        domain.0.check_owns("address vector", &vector.0.domain.0)?;

        let mut copy = given.prepare(domain, info)?;
        // SAFETY: the domain is open, the copy describes it, and `fi_scalable_ep` stores a new
        // endpoint on success.
        let fid = Arc::new(unsafe {
            let open =
                |out| sys::fi_scalable_ep(domain.as_raw(), copy.as_mut_ptr(), out, ptr::null_mut());
            domain
                .0
                .fid
                .open("fi_scalable_ep", Locking::Exclusive, open)
        }?);
        fid.keep(Arc::new(info.with_raw(copy)));
        fid.keep(vector.0.fid.clone());
        // SAFETY: the endpoint is new, the vector is of its domain, and `set_up` keeps other
        // threads out.
        fid.set_up(|| unsafe {
            check(
                "fi_scalable_ep_bind",
                sys::fi_scalable_ep_bind(fid.raw(), vector.0.fid.raw(), 0),
            )?;
            given
                .settings
                .iter()
                .try_for_each(|setting| setting.apply(fid.raw()))
        })?;

        let group = CloseGroup::new();
        let open = |part, index: usize| {
            let sharing = Sharing {
                part,
                member_of: Some(GroupMember::new(&group, true)),
                ..Sharing::default()
            };
            let bindings = Bindings {
                vector: Some(vector.clone()),
                sharing,
                ..given.of_one(part)
            };
            let call = if part == Part::Transmit {
                "fi_tx_context"
            } else {
                "fi_rx_context"
            };
            // SAFETY: the endpoint is open and has this index, and both calls store a new context
            // when they succeed.
            let port = unsafe {
                Port::open_with(
                    domain,
                    info,
                    info.caps().with_directions(),
                    bindings,
                    call,
                    |_, out| match part {
                        Part::Transmit => sys::fi_tx_context(
                            fid.raw(),
                            index as _,
                            ptr::null_mut(),
                            out,
                            ptr::null_mut(),
                        ),
                        _ => sys::fi_rx_context(
                            fid.raw(),
                            index as _,
                            ptr::null_mut(),
                            out,
                            ptr::null_mut(),
                        ),
                    },
                )
            }?;
            port.0.fid.keep(fid.clone());
            Ok(port)
        };
        let transmit = (0..transmits)
            .map(|index| open(Part::Transmit, index))
            .collect::<Result<_>>()?;
        let receive = (0..receives)
            .map(|index| open(Part::Receive, index))
            .collect::<Result<_>>()?;
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        let address = fid.exclusively(|_| unsafe {
            check("fi_enable", sys::fi_enable(fid.raw()))?;
            name_of(&fid, info)
        })?;
        if let Some(name) = address
            .socket_address()
            .filter(|_| info.quirks().trusts_connections)
        {
            // SAFETY: the endpoint is enabled, and nothing else can close it yet.
            unsafe {
                crate::provider::sockets::guard_endpoint(&fid, name, vector.0.roster.clone())
            };
        }
        Ok(Self {
            transmit,
            receive,
            address,
            vector,
            fid,
        })
    }
}

impl<M: Threading> Bindings<M> {
    /// What concerns a context of one direction.
    fn of_one(&self, part: Part) -> Self {
        let is_transmit = part == Part::Transmit;
        let transmits = Counted::SEND | Counted::READ | Counted::WRITE;
        let (queue, own) = match is_transmit {
            true => (&self.transmit_queue, transmits),
            false => (&self.receive_queue, !transmits),
        };
        let counters = self
            .counters
            .iter()
            .filter(|(_, events)| events.intersects(own));
        Self {
            transmit_queue: queue.clone(),
            counters: counters
                .map(|(counter, events)| (counter.clone(), *events & own))
                .collect(),
            is_selective: self.is_selective && is_transmit,
            traffic_class: self.traffic_class,
            ..Self::default()
        }
    }
}

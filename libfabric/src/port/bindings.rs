//! What an endpoint is bound to, and binding it.
#![allow(unsafe_code)]

use super::{
    close_group::GroupMember,
    sharing::{Part, Sharing},
    spec::LEVELS,
};
use crate::{
    address::{Address, AddressVector},
    completion::{CompletionQueue, Counted, Counter},
    discovery::{Caps, EndpointType, Info, OwnedInfo, TrafficClass},
    domain::Domain,
    error::{Error, Result, check},
    ffi::{fid::Fid, option::Setting},
    os::shortage,
    provider::shm::neighbours::{self, Confinement, Member},
    sync::Threading,
};
use libfabric_sys as sys;
use std::sync::Arc;

/// What an endpoint is given before it is enabled. Without queues, it gets one of its own.
pub(crate) struct Bindings<M: Threading> {
    pub(crate) transmit_queue: Option<CompletionQueue<M>>,
    pub(crate) receive_queue: Option<CompletionQueue<M>>,
    pub(crate) vector: Option<AddressVector<M>>,
    pub(crate) counters: Vec<(Counter<M>, Counted)>,
    /// Whoever gives one reads it.
    pub(crate) event_queue: Option<Arc<Fid>>,
    pub(crate) is_selective: bool,
    pub(crate) settings: Vec<Setting>,
    pub(crate) traffic_class: Option<TrafficClass>,
    pub(crate) sharing: Sharing<M>,
}

impl<M: Threading> Default for Bindings<M> {
    fn default() -> Self {
        Self {
            transmit_queue: None,
            receive_queue: None,
            vector: None,
            counters: Vec::new(),
            event_queue: None,
            is_selective: false,
            settings: Vec::new(),
            traffic_class: None,
            sharing: Sharing::default(),
        }
    }
}

impl<M: Threading> Bindings<M> {
    /// Checks what was given, and gives the queues for transmits and for receives, under the locks
    /// that they need.
    pub(super) fn join(&self, domain: &Domain<M>, info: &Info) -> Result<[CompletionQueue<M>; 2]> {
        let own = &*domain.0;
        let given = [&self.transmit_queue, &self.receive_queue];
        given
            .into_iter()
            .flatten()
            .try_for_each(|queue| own.check_owns("completion queue", &queue.0.domain.0))?;
        self.vector
            .iter()
            .try_for_each(|vector| own.check_owns("address vector", &vector.0.domain.0))?;
        let mut counted = Counted::empty();
        for (counter, events) in &self.counters {
            own.check_owns("counter", &counter.0.domain.0)?;
            events.check(info)?;
            if counted.intersects(*events) {
                return Err(Error::invalid(format!(
                    "two counters cannot both count {:?}",
                    counted & *events
                )));
            }
            counted |= *events;
        }
        let first = given
            .into_iter()
            .flatten()
            .next()
            .cloned()
            .map_or_else(|| CompletionQueue::open(domain), Ok)?;
        let queues = given.map(|queue| queue.clone().unwrap_or_else(|| first.clone()));
        if info.caps().contains(Caps::TAGGED) && !queues[1].0.has_tags {
            return Err(Error::invalid(
                "the endpoint has FI_TAGGED, so its domain must have that too",
            ));
        }
        let is_remote = info.caps().intersects(Caps::RMA | Caps::ATOMIC);
        if is_remote && info.quirks().reports_on_receive_queue && !queues[0].0.is(&queues[1].0) {
            let provider = info.provider();
            return Err(Error::unsupported(format!(
                "with FI_RMA or FI_ATOMIC, {provider} needs one queue, not two"
            )));
        }
        let counters = self
            .counters
            .iter()
            .map(|(counter, _)| counter.0.lock.group());
        let counters = counters.chain(
            self.sharing
                .transmit
                .iter()
                .map(|shared| shared.lock.group()),
        );
        if !own.fid.locks().join(
            &queues
                .iter()
                .map(|queue| queue.0.group())
                .chain(counters)
                .collect::<Vec<_>>(),
        ) {
            return Err(Error::invalid(format!(
                "under {}, queues and counters that other endpoints use apart cannot be joined by this one",
                info.threading()
            )));
        }
        Ok(queues)
    }

    /// The copy of `info` that the provider is given.
    pub(super) fn prepare(&self, domain: &Domain<M>, info: &Info) -> Result<OwnedInfo> {
        let mut copy = info.duplicate()?;
        info.source_bytes()
            .and_then(neighbours::source_after_fork)
            .map_or(Ok(()), |own| copy.set_source(&own))?;
        // SAFETY: the copy is ours, and has all its attribute structures.
        let (transmit, receive, attributes) = unsafe {
            let raw = &*copy.as_mut_ptr();
            (&mut *raw.tx_attr, &mut *raw.rx_attr, &mut *raw.domain_attr)
        };
        // Any other default would change what the plain calls do with their buffers.
        // Not every provider accepts `FI_COMPLETION` where it has no meaning.
        let completion = if self.is_selective {
            sys::FI_COMPLETION
        } else {
            0
        };
        transmit.op_flags = transmit.op_flags & LEVELS | completion;
        receive.op_flags = 0;
        transmit.tclass = self
            .traffic_class
            .map_or(transmit.tclass, TrafficClass::as_raw);
        let granted = domain.info().owned().domain_attr();
        attributes.threading = granted.threading;
        attributes.control_progress = granted.control_progress;
        copy.set_data_progress(domain.info().owned().data_progress());
        Ok(copy)
    }

    /// # Safety
    /// `fid` is a new endpoint in the domain of everything here, and no other thread is inside
    /// that.
    pub(super) unsafe fn enable(
        &self,
        fid: &Fid,
        info: &Info,
        queues: &[CompletionQueue<M>; 2],
        events: Option<&Arc<Fid>>,
    ) -> Result<()> {
        if self.sharing.part != Part::Endpoint {
            // SAFETY: the caller's contract.
            return unsafe { self.enable_context(fid, &queues[0]) };
        }
        let bind = |object: &Arc<Fid>, flags| {
            fid.keep(object.clone());
            // SAFETY: the caller's contract.
            check("fi_ep_bind", unsafe {
                sys::fi_ep_bind(fid.raw(), object.raw(), flags)
            })
        };
        // Before anything that can fail: some providers crash when they close an endpoint that has
        // none.
        self.vector
            .iter()
            .try_for_each(|vector| bind(&vector.0.fid, 0))
            .map_err(explain_unshared_vector)?;
        self.settings
            .iter()
            // SAFETY: the caller's contract.
            .try_for_each(|setting| unsafe { setting.apply(fid.raw()) })?;
        events.into_iter().try_for_each(|events| bind(events, 0))?;
        self.sharing
            .contexts()
            .try_for_each(|context| bind(context, 0))?;
        // Both directions, whatever the capabilities: some providers crash without.
        let [transmit, receive] = queues.each_ref().map(|queue| &queue.0.fid);
        if Arc::ptr_eq(transmit, receive) && !self.is_selective {
            bind(transmit, sys::FI_TRANSMIT | sys::FI_RECV)?;
        } else {
            bind(
                transmit,
                sys::FI_TRANSMIT
                    | if self.is_selective {
                        sys::FI_SELECTIVE_COMPLETION
                    } else {
                        0
                    },
            )?;
            bind(receive, sys::FI_RECV)?;
        }
        let counted_here = if keeps_early_messages(info) {
            Counted::RECV
        } else {
            Counted::empty()
        };
        for (counter, events) in self
            .counters
            .iter()
            .filter(|(_, events)| *events != counted_here)
        {
            bind(&counter.0.fid, (*events - counted_here).bits())?;
        }
        // SAFETY: the caller's contract.
        check("fi_enable", unsafe { sys::fi_enable(fid.raw()) }).map_err(shortage::explain)
    }

    pub(super) fn member(
        &self,
        domain: &Domain<M>,
        name: &Address,
        queues: &[CompletionQueue<M>; 2],
    ) -> Option<Member> {
        let tether = domain.0.tether.as_ref()?;
        let vector = self.vector.as_ref()?.0.id;
        let drivers = queues
            .iter()
            .map(|queue| &queue.0.tether)
            .chain(self.counters.iter().map(|(each, _)| &each.0.tether));
        Some(Member {
            name: name.as_raw_bytes().into(),
            vector,
            drivers: drivers.flatten().map(Arc::downgrade).collect(),
            confinement: (!M::SHARED).then(|| Confinement::to_this_thread(tether)),
            final_poll: None,
        })
    }

    /// Checks that `info` and the contexts agree, and gives those of `caps` that the port will
    /// have.
    pub(super) fn admit(&mut self, domain: &Domain<M>, info: &Info, caps: Caps) -> Result<Caps> {
        check_belongs(info, domain)?;
        let of_endpoints = Caps::MULTICAST | Caps::COLLECTIVE;
        match self.sharing.part {
            Part::Endpoint => {}
            Part::Transmit => return Ok(caps - of_endpoints - Caps::RECV),
            _ => return Ok(caps - of_endpoints - Caps::SEND - Caps::READ - Caps::WRITE),
        }
        if info.is_scalable() {
            return Err(Error::invalid(format!(
                "the hints asked {info} for several contexts: use `ScalableEndpoint`"
            )));
        }
        for (direction, is_needed, is_given) in [
            (
                "transmit",
                info.transmit_contexts().is_none(),
                self.sharing.transmit.is_some(),
            ),
            (
                "receive",
                info.receive_contexts().is_none(),
                self.sharing.receive.is_some(),
            ),
        ] {
            if is_needed != is_given {
                let problem = if is_needed { "needs" } else { "takes no" };
                return Err(Error::invalid(format!(
                    "as the hints asked, {info} {problem} `EndpointBuilder::shared_{direction}_context`"
                )));
            }
        }
        if let Some(shared) = &self.sharing.transmit {
            domain
                .0
                .check_owns("shared transmit context", &shared.domain.0)?;
        }
        let Some(shared) = &self.sharing.receive else {
            return Ok(caps);
        };
        domain
            .0
            .check_owns("shared receive context", &shared.queue.0.domain.0)?;
        let id = |vector: &Option<AddressVector<M>>| vector.as_ref().map(|vector| vector.0.id);
        let has_its_queue = self
            .receive_queue
            .as_ref()
            .is_some_and(|queue| queue.0.is(&shared.queue.0));
        if !has_its_queue || id(&self.vector) != id(&shared.vector) {
            return Err(Error::invalid(
                "an endpoint has the receive queue and the address vector of its shared context",
            ));
        }
        let group = shared.group.upgrade().ok_or_else(Error::closed)?;
        self.sharing.member_of = Some(GroupMember::new(
            &group,
            info.quirks().contexts_close_together,
        ));
        Ok(caps - Caps::RECV)
    }

    /// `enable`, for a context: it has one direction, and the rest belongs to its endpoint.
    ///
    /// # Safety
    /// As `enable`.
    unsafe fn enable_context(&self, fid: &Fid, queue: &CompletionQueue<M>) -> Result<()> {
        let bind = |object: &Arc<Fid>, flags| {
            fid.keep(object.clone());
            // SAFETY: the caller's contract.
            check("fi_ep_bind", unsafe {
                sys::fi_ep_bind(fid.raw(), object.raw(), flags)
            })
        };
        match self.sharing.part {
            Part::SharedReceive if queue.0.domain.0.quirks().shared_receive_has_no_queue => {
                return Ok(());
            }
            // tcp needs this binding, but the manual has none, and nor has verbs.
            Part::SharedReceive => {
                return match bind(&queue.0.fid, sys::FI_RECV) {
                    Err(error) if error.code() == Some(libc::ENOSYS) => Ok(()),
                    bound => bound,
                };
            }
            Part::Transmit if self.is_selective => bind(
                &queue.0.fid,
                sys::FI_TRANSMIT | sys::FI_SELECTIVE_COMPLETION,
            ),
            Part::Transmit => bind(&queue.0.fid, sys::FI_TRANSMIT),
            Part::Receive | Part::Endpoint => bind(&queue.0.fid, sys::FI_RECV),
        }?;
        self.counters
            .iter()
            .try_for_each(|(counter, events)| bind(&counter.0.fid, events.bits()))?;
        // SAFETY: the caller's contract.
        check("fi_enable", unsafe { sys::fi_enable(fid.raw()) })
    }
}

/// # Safety
/// As `Fid::name`.
pub(crate) unsafe fn name_of(fid: &Fid, info: &Info) -> Result<Address> {
    // SAFETY: the caller's contract.
    Address::from_raw_bytes(info.address_format(), &unsafe { fid.name() }?)
}

/// `FI_ENOSYS` is all that a provider says when a vector has been bound before.
fn explain_unshared_vector(error: Error) -> Error {
    if error.code() != Some(libc::ENOSYS) {
        return error;
    }
    error.context("this provider cannot share an address vector, so give each endpoint a new one")
}

/// Providers trust an `fi_info` to describe the domain that it is used on.
pub(super) fn check_belongs<M: Threading>(info: &Info, domain: &Domain<M>) -> Result<()> {
    let identity = |info: &Info| {
        let names = [info.provider(), info.fabric_name(), info.domain_name()].map(str::to_owned);
        (
            names,
            info.endpoint_type() == EndpointType::Rdm,
            info.mr_mode(),
            info.address_format().is_ip(),
        )
    };
    // A domain and its queues are made for its own capabilities: without `FI_SOURCE`, say, they
    // have no room for one.
    let extra =
        info.caps().with_directions() - domain.info().caps().with_directions() - Caps::NAMED_RX_CTX;
    let is_alike = identity(info) == identity(domain.info());
    if is_alike && !extra.is_empty() {
        return Err(Error::invalid(format!(
            "the endpoint has {extra}, so its domain must have that too"
        )));
    }
    if !is_alike || info.protocol() != domain.info().protocol() {
        return Err(Error::invalid(format!(
            "{info} does not describe an endpoint of {domain:?}"
        )));
    }
    Ok(())
}

pub(super) fn keeps_early_messages(info: &Info) -> bool {
    info.quirks().blocks_on_early_messages && info.endpoint_type() == EndpointType::Rdm
}

//! Creating, binding and enabling an endpoint, as one step: providers crash on one that is half made.
#![allow(unsafe_code)]

use super::{
    close::Remains,
    events::open_event_queue,
    limits::Limits,
    multi_receive::ask_for_tails,
    sharing::{Part, Sharing},
    sink::sink,
    spec::LEVELS,
};
use crate::{
    address::{Address, AddressVector, PeerTable},
    completion::{CompletionQueue, Counted, Counter},
    discovery::{Caps, EndpointType, Info, Limit, Mode, MrMode, OwnedInfo, TrafficClass},
    domain::Domain,
    engine::{Queue, early, lane::LaneSetup, stashes::Early},
    error::{Error, Result, check},
    ffi::{
        fid::{Fid, Locking},
        option::{EndpointOption, OptionValue, Setting},
        request::Verb,
    },
    memory::registration::Site,
    os::{process::Process, shortage},
    provider::{
        efa::{self, borrowing::Prohibitions},
        places::Places,
        rxd::Repairs,
        rxm::Guard,
        shm::{
            neighbours::{self, Confinement, Member},
            signals,
        },
        sockets,
        tcp::half_requests,
    },
    sync::{Handle, Shareable, Threading, clone_handle, contain, unique_id},
};
use libc::iovec;
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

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

/// One direction's queue, and the lane into it.
pub(crate) struct Side<M: Threading> {
    pub(crate) queue: Handle<Queue<M>, M>,
    pub(crate) lane: u32,
}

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
    /// Checks what was given, and gives the queues for transmits and for receives, under the locks that they need.
    fn join(&self, domain: &Domain<M>, info: &Info) -> Result<[CompletionQueue<M>; 2]> {
        let own = &*domain.0;
        let given = [&self.transmit_queue, &self.receive_queue];
        given.into_iter().flatten().try_for_each(|queue| own.check_owns("completion queue", &queue.0.domain.0))?;
        self.vector.iter().try_for_each(|vector| own.check_owns("address vector", &vector.0.domain.0))?;
        let mut counted = Counted::empty();
        for (counter, events) in &self.counters {
            own.check_owns("counter", &counter.0.domain.0)?;
            events.check(info)?;
            if counted.intersects(*events) {
                return Err(Error::invalid(format!("two counters cannot both count {:?}", counted & *events)));
            }
            counted |= *events;
        }
        let first = given.into_iter().flatten().next().cloned().map_or_else(|| CompletionQueue::open(domain), Ok)?;
        let queues = given.map(|queue| queue.clone().unwrap_or_else(|| first.clone()));
        if info.caps().contains(Caps::TAGGED) && !queues[1].0.has_tags {
            return Err(Error::invalid("the endpoint has FI_TAGGED, so its domain must have that too"));
        }
        let is_remote = info.caps().intersects(Caps::RMA | Caps::ATOMIC);
        if is_remote && info.quirks().reports_on_receive_queue && !queues[0].0.is(&queues[1].0) {
            let provider = info.provider();
            return Err(Error::unsupported(format!("with FI_RMA or FI_ATOMIC, {provider} needs one queue, not two")));
        }
        let counters = self.counters.iter().map(|(counter, _)| counter.0.lock.group());
        let counters = counters.chain(self.sharing.transmit.iter().map(|shared| shared.lock.group()));
        if !own.fid.locks().join(&queues.iter().map(|queue| queue.0.group()).chain(counters).collect::<Vec<_>>()) {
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
        info.source_bytes().and_then(neighbours::source_after_fork).map_or(Ok(()), |own| copy.set_source(&own))?;
        // SAFETY: the copy is ours, and has all its attribute structures.
        let (transmit, receive, attributes) = unsafe {
            let raw = &*copy.as_mut_ptr();
            (&mut *raw.tx_attr, &mut *raw.rx_attr, &mut *raw.domain_attr)
        };
        // Any other default would change what the plain calls do with their buffers.
        // Not every provider accepts `FI_COMPLETION` where it has no meaning.
        let completion = if self.is_selective { sys::FI_COMPLETION } else { 0 };
        (transmit.op_flags, receive.op_flags) = (transmit.op_flags & LEVELS | completion, 0);
        transmit.tclass = self.traffic_class.map_or(transmit.tclass, TrafficClass::as_raw);
        let granted = domain.info().owned().domain_attr();
        (attributes.threading, attributes.control_progress) = (granted.threading, granted.control_progress);
        copy.set_data_progress(domain.info().owned().data_progress());
        Ok(copy)
    }

    /// # Safety
    /// `fid` is a new endpoint in the domain of everything here, and no other thread is inside that.
    unsafe fn enable(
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
            check("fi_ep_bind", unsafe { sys::fi_ep_bind(fid.raw(), object.raw(), flags) })
        };
        // Before anything that can fail: some providers crash when they close an endpoint that has none.
        self.vector.iter().try_for_each(|vector| bind(&vector.0.fid, 0)).map_err(explain_unshared_vector)?;
        // SAFETY: the caller's contract.
        self.settings.iter().try_for_each(|setting| unsafe { setting.apply(fid.raw()) })?;
        events.into_iter().try_for_each(|events| bind(events, 0))?;
        self.sharing.contexts().try_for_each(|context| bind(context, 0))?;
        // Both directions, whatever the capabilities: some providers crash without.
        let [transmit, receive] = queues.each_ref().map(|queue| &queue.0.fid);
        if Arc::ptr_eq(transmit, receive) && !self.is_selective {
            bind(transmit, sys::FI_TRANSMIT | sys::FI_RECV)?;
        } else {
            bind(transmit, sys::FI_TRANSMIT | if self.is_selective { sys::FI_SELECTIVE_COMPLETION } else { 0 })?;
            bind(receive, sys::FI_RECV)?;
        }
        let counted_here = if keeps_early_messages(info) { Counted::RECV } else { Counted::empty() };
        for (counter, events) in self.counters.iter().filter(|(_, events)| *events != counted_here) {
            bind(&counter.0.fid, (*events - counted_here).bits())?;
        }
        // SAFETY: the caller's contract.
        check("fi_enable", unsafe { sys::fi_enable(fid.raw()) }).map_err(shortage::explain)
    }

    fn member(&self, domain: &Domain<M>, name: &Address, queues: &[CompletionQueue<M>; 2]) -> Option<Member> {
        let (tether, vector) = (domain.0.tether.as_ref()?, self.vector.as_ref()?.0.id);
        let drivers =
            queues.iter().map(|queue| &queue.0.tether).chain(self.counters.iter().map(|(each, _)| &each.0.tether));
        Some(Member {
            name: name.as_raw_bytes().into(),
            vector,
            drivers: drivers.flatten().map(Arc::downgrade).collect(),
            confinement: (!M::SHARED).then(|| Confinement::to_this_thread(tether)),
            final_poll: None,
        })
    }
}

impl<M: Threading> Port<M> {
    /// Opens an endpoint with `fi_endpoint`.
    pub(crate) fn open(domain: &Domain<M>, info: &Info, bindings: Bindings<M>) -> Result<Self> {
        // SAFETY: the domain is open, and `fi_endpoint` stores a new endpoint of it.
        unsafe {
            let create = |info, out| sys::fi_endpoint(domain.as_raw(), info, out, ptr::null_mut());
            Self::open_with(domain, info, info.caps().with_directions(), bindings, "fi_endpoint", create)
        }
    }

    /// `caps` are those of `info` that the endpoint will have, with their directions.
    ///
    /// # Safety
    /// If `create` returns 0, it has stored a new endpoint of `domain`, made from the `fi_info` that it was given.
    pub(crate) unsafe fn open_with(
        domain: &Domain<M>,
        info: &Info,
        caps: Caps,
        mut bindings: Bindings<M>,
        call: &'static str,
        create: impl FnOnce(*mut sys::fi_info, *mut *mut sys::fid_ep) -> i32,
    ) -> Result<Self> {
        domain.0.check()?;
        // As one call, so that `exit` finds the endpoint's file on record.
        let _call = domain.0.process.control_call_or_pause()?;
        let caps = bindings.admit(domain, info, caps)?;
        let creation = super::file::begin(info)?;
        let queues = bindings.join(domain, info)?;
        let needs_events = info.quirks().needs_event_queue || caps.intersects(Caps::MULTICAST | Caps::COLLECTIVE);
        let own_events =
            (bindings.event_queue.is_none() && needs_events).then(|| open_event_queue(domain)).transpose()?;

        let borrows_shm = info.quirks().borrows_shm && info.endpoint_type() == EndpointType::Rdm;
        let prohibitions = borrows_shm.then(|| Prohibitions::take(&mut bindings.settings));

        let mut copy = bindings.prepare(domain, info)?;
        let guard = info.quirks().needs_guard.then(|| Guard::new(copy.tx_attr().op_flags, caps.contains(Caps::HMEM)));
        // SAFETY: the caller's contract.
        let open = || unsafe { domain.0.fid.open(call, Locking::Exclusive, |out| create(copy.as_mut_ptr(), out)) };
        // SAFETY: this opens one endpoint, whose `fid` keeps the guard.
        let open = || unsafe { Guard::attach(guard.as_ref(), open) };
        let fid = Arc::new(if info.quirks().takes_signals { signals::preserved(open) } else { open() }?);
        let info = info.with_raw(copy);
        fid.keep(Arc::new(info.clone()));
        guard.iter().for_each(|guard| fid.keep(guard.clone()));
        fid.keep(Arc::new(domain.0.quarantine.reach()));

        let mut transfers = None;
        // SAFETY: the endpoint is new, `join` checked the domain of the rest, and this runs exclusively.
        let set_up = || unsafe {
            let ask_for_tails =
                |is_enabled| (call == "fi_endpoint").then(|| ask_for_tails(fid.raw(), &info, is_enabled));
            ask_for_tails(false);
            let enable =
                || bindings.enable(&fid, &info, &queues, bindings.event_queue.as_ref().or(own_events.as_ref()));
            let enable = || enable().inspect_err(|_| guard.iter().for_each(|guard| guard.note_failure_to_enable()));
            let shm = bindings.vector.as_ref().and_then(|vector| vector.0.shm.as_ref());
            let enable = || {
                prohibitions
                    .as_ref()
                    .map_or_else(enable, |own| own.around(&fid, info.caps().contains(Caps::HMEM), shm, enable))
            };
            super::file::create(creation, &fid, &info, bindings.vector.as_ref(), enable)?;
            ask_for_tails(true);
            let has_one_driver = queues[0].0.is(&queues[1].0) && bindings.counters.is_empty();
            transfers = super::file::attach(&fid, &info, bindings.vector.as_ref(), has_one_driver)?;
            // The first progress also uses what a query undoes, which a `Local` domain cannot keep out later. This
            // takes no entry.
            if info.quirks().receives_once_polled {
                sys::fi_cq_read(queues[1].0.fid.raw(), ptr::null_mut(), 0);
            }
            if info.quirks().reads_freed_endpoint && info.endpoint_type() == EndpointType::Rdm {
                efa::inner_endpoint::guard_close(&fid);
            }
            if info.quirks().frees_early_packets_twice && info.endpoint_type() == EndpointType::Rdm {
                efa::early_packet::guard(&fid);
            }
            if info.quirks().primes_queues_once && info.endpoint_type() == EndpointType::Rdm {
                crate::provider::efa::priming::prime(domain.as_raw(), fid.raw())?;
            }
            if info.quirks().waits_for_half_requests && info.endpoint_type() == EndpointType::Rdm {
                name_of(&fid, &info)?.socket_address().into_iter().for_each(half_requests::limit_wait);
            }
            if info.quirks().cannot_close_reachable_regions
                && crate::provider::efa::emulation::emulates_remote_access(fid.raw(), caps.contains(Caps::ATOMIC))
            {
                domain.0.quarantine.keep_keys();
            }
            let name = domain.0.tether.as_ref().map(|_| name_of(&fid, &info)).transpose()?;
            let member = name.and_then(|name| bindings.member(domain, &name, &queues));
            let repairs = info.quirks().needs_repairs.then(|| Repairs::install(&fid)).flatten();
            Ok((Limits::of(fid.raw(), &info, caps), member, repairs))
        };
        let give_up = |_: &Error| queues.iter().for_each(|queue| queue.0.prepare_for_close());
        let set_up = || set_up().inspect_err(give_up);
        let (mut limits, mut member, repairs) = match &bindings.sharing.kinship {
            Some(kinship) if bindings.sharing.part != Part::Endpoint => {
                fid.exclusively(|_| set_up()).inspect_err(|_| kinship.adopt(&fid))?
            }
            _ => fid.set_up(set_up)?,
        };
        member.iter().try_for_each(neighbours::add_endpoint)?;
        count_sharer(domain, &info);
        if let Some(transfers) = &transfers {
            limits.defer_to(transfers, &info);
        }
        let has_port = info.quirks().trusts_connections && bindings.sharing.part == Part::Endpoint;
        if let Some(vector) = bindings.vector.as_ref().filter(|_| has_port)
            // SAFETY: `exclusively` finds the endpoint open, and serializes it.
            && let Some(name) = fid.exclusively(|_| unsafe { name_of(&fid, &info) })?.socket_address()
        {
            // SAFETY: the endpoint is enabled, and nothing else can close it yet.
            unsafe { sockets::guard_endpoint(&fid, name, vector.0.roster.clone()) };
        }
        let own_places = info.quirks().drops_transmits_when_full.then(|| info.limit(Limit::TransmitQueueSize));
        let places = own_places.map(Places::new).or(domain.0.places.clone());

        // The list that ends in the sink is on the stack.
        let takes_list = info.limit(Limit::ReceiveIovLimit) > 1 && !info.mode().contains(Mode::ASYNC_IOV);
        let registers_sink = info.quirks().registers_sink_itself && info.endpoint_type() == EndpointType::Rdm;
        let has_room = takes_list && (!limits.needs_registration || registers_sink);
        let mapping = (info.quirks().mishandles_truncation && has_room).then(sink).flatten();
        if let Some(member) = member.as_mut().filter(|_| info.quirks().discards_into_sender) {
            member.final_poll = Some(super::unread::final_poll(&fid, &queues[1].0.fid, &limits, mapping));
        }
        let sink = iovec {
            iov_base: mapping.map_or(ptr::null_mut(), |sink| sink.start().cast()),
            iov_len: mapping.map_or(0, |sink| sink.len().min(info.max_message_size())),
        };
        let peers = bindings.vector.as_ref().map(|vector| vector.0.peers.clone());
        let lane = |queue: &CompletionQueue<M>, event_queue, transfers| {
            let setup = LaneSetup {
                ep: fid.raw(),
                info: info.clone(),
                sink: mapping,
                peers: peers.clone(),
                reports_sources: caps.contains(Caps::SOURCE) && peers.is_some() && !info.quirks().misreports_sources,
                needs_real_contexts: limits.needs_real_contexts,
                immediates_use_receives: info.mode().contains(Mode::RX_CQ_DATA),
                event_queue,
                transfers,
                places: places.clone(),
                repairs: repairs.clone(),
            };
            Side { queue: queue.0.clone(), lane: queue.0.briefly(|state| state.add_lane(setup, sink)) }
        };
        let (transmit, receive, id) =
            (lane(&queues[0], None, transfers), lane(&queues[1], own_events.clone(), None), unique_id());
        if keeps_early_messages(&info) {
            let counter = bindings.counters.iter().find(|(_, events)| events.contains(Counted::RECV));
            let takes_tagged = caps.contains(Caps::TAGGED | Caps::RECV) && !info.quirks().shares_early_messages;
            let is_directed = caps.contains(Caps::DIRECTED_RECV);
            let early = Early::new(domain.as_raw(), takes_tagged, is_directed, counter.map(|(it, _)| it.0.fid.clone()));
            receive.queue.briefly(|state| early::keep(state, receive.lane, early));
        }
        let asks_for_completions = bindings.is_selective && info.quirks().ignores_default_completion;
        let has_counters = !bindings.counters.is_empty();
        let miscounts = has_counters && info.quirks().miscounts_injected_writes;
        let limits = if miscounts { limits.without_injected_writes() } else { limits };
        let send_counter = bindings.counters.iter().find(|(_, events)| events.contains(Counted::SEND));
        let port = Self(Handle::new(PortInner {
            ep: fid.raw(),
            process: domain.0.process,
            scope: if domain.0.has_mr_mode(MrMode::ENDPOINT) { id } else { domain.0.id },
            sink,
            peers: peers.unwrap_or_default(),
            limits: if asks_for_completions { limits.without_short_transmits() } else { limits },
            is_selective: bindings.is_selective,
            asks_for_completions,
            is_guarded: guard.is_some_and(|guard| guard.is_attached()),
            has_counters,
            send_counter: send_counter.map(|(counter, _)| counter.0.fid.clone()),
            remains: Mutex::new(Some(Remains::new(&fid, [&transmit, &receive], member, bindings))),

            own_events,
            transmit,
            receive,
            id,
            fid,
            info,
            domain: domain.clone(),
        }));
        port.lend_closer();
        Ok(port)
    }

    #[doc(alias = "fi_getname")]
    pub(crate) fn name(&self) -> Result<Address> {
        self.0.domain.0.check()?;
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        self.0.fid.exclusively(|_| unsafe { name_of(&self.0.fid, &self.0.info) })
    }

    pub(crate) fn option<T: OptionValue>(&self, option: EndpointOption<T>) -> Result<T> {
        self.0.domain.0.check()?;
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        self.0.fid.exclusively(|_| unsafe { option.get(self.0.fid.raw()) })
    }
}

impl<M: Threading> PortInner<M> {
    #[inline(always)]
    pub(crate) fn side(&self, verb: Verb) -> &Side<M> {
        if verb.is_receive() { &self.receive } else { &self.transmit }
    }

    pub(crate) fn site(&self) -> Site<'_> {
        Site { domain: &self.domain.0, endpoint: Some((self.id, &self.fid)) }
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
        (names, info.endpoint_type() == EndpointType::Rdm, info.mr_mode(), info.address_format().is_ip())
    };
    // A domain and its queues are made for its own capabilities: without `FI_SOURCE`, say, they have no room for one.
    let extra = info.caps().with_directions() - domain.info().caps().with_directions() - Caps::NAMED_RX_CTX;
    let is_alike = identity(info) == identity(domain.info());
    if is_alike && !extra.is_empty() {
        return Err(Error::invalid(format!("the endpoint has {extra}, so its domain must have that too")));
    }
    if !is_alike || info.protocol() != domain.info().protocol() {
        return Err(Error::invalid(format!("{info} does not describe an endpoint of {domain:?}")));
    }
    Ok(())
}

fn keeps_early_messages(info: &Info) -> bool {
    info.quirks().blocks_on_early_messages && info.endpoint_type() == EndpointType::Rdm
}

fn count_sharer<M: Threading>(domain: &Domain<M>, info: &Info) {
    let is_tagged = info.endpoint_type() == EndpointType::Rdm && info.caps().contains(Caps::TAGGED);
    if is_tagged && info.quirks().shares_early_messages && domain.0.sharers.fetch_add(1, Relaxed) == 1 {
        contain(|| {
            log::warn!(
                "{domain:?} has several tagged endpoints, and a receive on one can take a message that reached another \
                 early; leave FI_TCP_MAX_SAVED unset, or set it to 0 if other code initialises libfabric first"
            );
        });
    }
}

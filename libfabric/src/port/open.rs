//! Creating, binding and enabling an endpoint, as one step: providers crash on one that is half
//! made.
#![allow(unsafe_code)]

use super::{
    bindings::{Bindings, keeps_early_messages, name_of},
    events::open_event_queue,
    inner::{Port, PortInner},
    limits::Limits,
    multi_receive::ask_for_tails,
    remains::Remains,
    sharing::Part,
    side::Side,
    sink::sink,
    unread::receive_verbs,
    workarounds::{self, count_sharer},
};
use crate::{
    completion::{CompletionQueue, Counted},
    discovery::{Caps, EndpointType, Info, Limit, Mode, MrMode},
    domain::Domain,
    engine::{early, lane::LaneSetup, stashes::Early},
    error::{Error, Result},
    ffi::fid::Locking,
    provider::{
        efa::borrowing::Prohibitions,
        places::Places,
        rxd::Repairs,
        rxm::Guard,
        shm::{neighbours, signals, unread::final_poll},
        sockets,
    },
    sync::{Handle, Threading, debug, unique_id},
};
use libc::iovec;
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{ptr, sync::Arc};

impl<M: Threading> Port<M> {
    /// Opens an endpoint with `fi_endpoint`.
    pub(crate) fn open(domain: &Domain<M>, info: &Info, bindings: Bindings<M>) -> Result<Self> {
        // SAFETY: the domain is open, and `fi_endpoint` stores a new endpoint of it.
        unsafe {
            let create = |info, out| sys::fi_endpoint(domain.as_raw(), info, out, ptr::null_mut());
            Self::open_with(
                domain,
                info,
                info.caps().with_directions(),
                bindings,
                "fi_endpoint",
                create,
            )
        }
    }

    /// `caps` are those of `info` that the endpoint will have, with their directions.
    ///
    /// # Safety
    /// If `create` returns 0, it has stored a new endpoint of `domain`, made from the `fi_info`
    /// that it was given.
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
        let creation = workarounds::begin_file(info)?;
        let queues = bindings.join(domain, info)?;
        let needs_events =
            info.quirks().needs_event_queue || caps.intersects(Caps::MULTICAST | Caps::COLLECTIVE);
        let own_events = (bindings.event_queue.is_none() && needs_events)
            .then(|| open_event_queue(domain))
            .transpose()?;

        let borrows_shm = info.quirks().borrows_shm && info.endpoint_type() == EndpointType::Rdm;
        let prohibitions = borrows_shm.then(|| Prohibitions::take(&mut bindings.settings));

        let mut copy = bindings.prepare(domain, info)?;
        let guard = info
            .quirks()
            .needs_guard
            .then(|| Guard::new(copy.tx_attr().op_flags, caps.contains(Caps::HMEM)));
        // SAFETY: the caller's contract.
        let open = || unsafe {
            domain.0.fid.open(call, Locking::Exclusive, |out| {
                workarounds::create_endpoint(info, copy.as_mut_ptr(), |raw| create(raw, out))
            })
        };
        // SAFETY: this opens one endpoint, whose `fid` keeps the guard.
        let open = || unsafe { Guard::attach(guard.as_ref(), open) };
        let fid = Arc::new(if info.quirks().takes_signals {
            signals::preserved(open)
        } else {
            open()
        }?);
        let info = info.with_raw(copy);
        fid.keep(Arc::new(info.clone()));
        for guard in guard.iter() {
            fid.keep(guard.clone());
        }
        fid.keep(Arc::new(domain.0.quarantine.reach()));

        let mut transfers = None;
        let mut closes_after_failures = false;
        // SAFETY: the endpoint is new, `join` checked the domain of the rest, and this runs
        // exclusively.
        let set_up = || unsafe {
            let ask_for_tails = |is_enabled| {
                (call == "fi_endpoint").then(|| ask_for_tails(fid.raw(), &info, is_enabled))
            };
            ask_for_tails(false);
            let enable = || {
                bindings.enable(
                    &fid,
                    &info,
                    &queues,
                    bindings.event_queue.as_ref().or(own_events.as_ref()),
                )
            };
            let enable = || {
                enable().inspect_err(|_| {
                    guard
                        .iter()
                        .for_each(|guard| guard.note_failure_to_enable())
                })
            };
            let shm = bindings
                .vector
                .as_ref()
                .and_then(|vector| vector.0.shm.as_ref());
            let enable = || {
                prohibitions.as_ref().map_or_else(enable, |own| {
                    own.around(&fid, info.caps().contains(Caps::HMEM), shm, enable)
                })
            };
            workarounds::create_file(creation, &fid, &info, bindings.vector.as_ref(), enable)?;
            ask_for_tails(true);
            let has_one_driver = queues[0].0.is(&queues[1].0) && bindings.counters.is_empty();
            transfers =
                workarounds::attach_file(&fid, &info, bindings.vector.as_ref(), has_one_driver)?;
            workarounds::after_enabling(&fid, &info, caps, &queues[1])?;
            closes_after_failures = workarounds::guard_links(&fid, &info);
            let name = domain
                .0
                .tether
                .as_ref()
                .map(|_| name_of(&fid, &info))
                .transpose()?;
            let member = name.and_then(|name| bindings.member(domain, &name, &queues));
            let repairs = info
                .quirks()
                .needs_repairs
                .then(|| Repairs::install(&fid))
                .flatten();
            Ok((Limits::of(fid.raw(), &info, caps), member, repairs))
        };
        let give_up = |_: &Error| queues.iter().for_each(|queue| queue.0.prepare_for_close());
        let set_up = || set_up().inspect_err(give_up);
        let (mut limits, mut member, repairs) = match &bindings.sharing.member_of {
            Some(member_of) if bindings.sharing.part != Part::Endpoint => fid
                .exclusively(|_| set_up())
                .inspect_err(|_| member_of.adopt(&fid))?,
            _ => fid.set_up(set_up)?,
        };
        member.iter().try_for_each(neighbours::add_endpoint)?;
        count_sharer(domain, &info);
        if let Some(transfers) = &transfers {
            limits.defer_to(transfers, &info);
        }
        let has_port = info.quirks().trusts_connections && bindings.sharing.part == Part::Endpoint;
        if let Some(vector) = bindings.vector.as_ref().filter(|_| has_port) {
            // SAFETY: `exclusively` finds the endpoint open, and serializes it.
            let name = fid.exclusively(|_| unsafe { name_of(&fid, &info) })?;
            if let Some(name) = name.socket_address() {
                // SAFETY: the endpoint is enabled, and nothing else can close it yet.
                unsafe { sockets::guard_endpoint(&fid, name, vector.0.roster.clone()) };
            }
        }
        let own_places = info
            .quirks()
            .drops_transmits_when_full
            .then(|| info.limit(Limit::TransmitQueueSize));
        let places = own_places.map(Places::new).or(domain.0.places.clone());

        // The list that ends in the sink is on the stack.
        let takes_list =
            info.limit(Limit::ReceiveIovLimit) > 1 && !info.mode().contains(Mode::ASYNC_IOV);
        let registers_sink =
            info.quirks().registers_sink_itself && info.endpoint_type() == EndpointType::Rdm;
        let has_room = takes_list && (!limits.needs_registration || registers_sink);
        let mapping = (info.quirks().mishandles_truncation && has_room)
            .then(sink)
            .flatten();
        if let Some(member) = member
            .as_mut()
            .filter(|_| info.quirks().discards_into_sender)
        {
            let verbs = receive_verbs(&limits).collect();
            let sink = mapping.filter(|_| !limits.needs_real_contexts);
            // SAFETY: the limits and the queue are this endpoint's.
            member.final_poll =
                Some(unsafe { final_poll(fid.clone(), queues[1].0.fid.clone(), verbs, sink) });
        }
        let sink = iovec {
            iov_base: mapping.map_or(ptr::null_mut(), |sink| sink.start().cast()),
            iov_len: mapping.map_or(0, |sink| sink.len().min(info.max_message_size())),
        };
        let peers = bindings
            .vector
            .as_ref()
            .map(|vector| vector.0.peers.clone());
        let lane = |queue: &CompletionQueue<M>, event_queue, transfers| {
            let setup = LaneSetup {
                ep: fid.raw(),
                info: info.clone(),
                sink: mapping,
                peers: peers.clone(),
                reports_sources: caps.contains(Caps::SOURCE)
                    && peers.is_some()
                    && !info.quirks().misreports_sources,
                needs_real_contexts: limits.needs_real_contexts,
                immediates_use_receives: info.mode().contains(Mode::RX_CQ_DATA),
                event_queue,
                closes_after_failures,
                transfers,
                places: places.clone(),
                repairs: repairs.clone(),
            };
            Side {
                queue: queue.0.clone(),
                lane: queue.0.briefly(|state| state.add_lane(setup, sink)),
            }
        };
        let transmit = lane(&queues[0], None, transfers);
        let receive = lane(&queues[1], own_events.clone(), None);
        let id = unique_id();
        if keeps_early_messages(&info) {
            let counter = bindings
                .counters
                .iter()
                .find(|(_, events)| events.contains(Counted::RECV));
            let takes_tagged =
                caps.contains(Caps::TAGGED | Caps::RECV) && !info.quirks().shares_early_messages;
            let is_directed = caps.contains(Caps::DIRECTED_RECV);
            let early = Early::new(
                domain.as_raw(),
                takes_tagged,
                is_directed,
                counter.map(|(it, _)| it.0.fid.clone()),
            );
            receive
                .queue
                .briefly(|state| early::keep(state, receive.lane, early));
        }
        let asks_for_completions =
            bindings.is_selective && info.quirks().ignores_default_completion;
        let has_counters = !bindings.counters.is_empty();
        let miscounts = has_counters && info.quirks().miscounts_injected_writes;
        let limits = if miscounts {
            limits.without_injected_writes()
        } else {
            limits
        };
        let send_counter = bindings
            .counters
            .iter()
            .find(|(_, events)| events.contains(Counted::SEND));
        let port = Self(Handle::new(PortInner {
            ep: fid.raw(),
            process: domain.0.process,
            scope: if domain.0.has_mr_mode(MrMode::ENDPOINT) {
                id
            } else {
                domain.0.id
            },
            sink,
            peers: peers.unwrap_or_default(),
            limits: if asks_for_completions {
                limits.without_fast_transmits()
            } else {
                limits
            },
            is_selective: bindings.is_selective,
            asks_for_completions,
            is_guarded: guard.is_some_and(|guard| guard.is_attached()),
            has_counters,
            send_counter: send_counter.map(|(counter, _)| counter.0.fid.clone()),
            remains: Mutex::new(Some(Remains::new(
                &fid,
                [&transmit, &receive],
                member,
                bindings,
            ))),

            own_events,
            transmit,
            receive,
            id,
            fid,
            info,
            domain: domain.clone(),
        }));
        port.lend_closer();
        debug!("opened endpoint #{id} on {domain:?}");
        Ok(port)
    }
}

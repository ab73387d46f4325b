//! Joining a group for collectives.
#![allow(unsafe_code)]

use super::{steps::Seat, teams::teams};
use crate::{
    address::{AddressVector, Peer},
    discovery::{Caps, MrMode, ProgressModel, ThreadingModel},
    engine::State,
    error::{Error, ErrorKind, Result, check},
    ffi::fid::{Fid, Locking},
    port::{PortInner, events::has_joined},
    progress::wait::Wait,
    provider::rxm::packet_size,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{collections::HashSet, ptr, sync::Arc, time::Duration};

/// The provider never takes a group's number back, and writes past its table of them when it runs
/// out.
const HIGHEST_NUMBER: u64 = 255;
/// So that every count fits the `int` that the provider keeps it in.
const LONGEST_PACKET: usize = 1 << 20;

/// Gives the seat, and the highest number among the earlier groups. No other join starts until
/// `end_join`.
pub(super) fn join_group<M: Threading>(
    port: &PortInner<M>,
    vector: &AddressVector<M>,
    members: &[Peer],
    rank: usize,
    timeout: Duration,
) -> Result<(Seat, u64)> {
    let events = events_for_groups(port)?;
    let size = members.len();
    let packet = packet_size().min(LONGEST_PACKET);
    if size > packet {
        return Err(Error::invalid(format!(
            "a group has at most {packet} members, not {size}"
        )));
    }
    let set = Arc::new(open_set(vector, members)?);
    let number = port
        .transmit
        .queue
        .briefly(|state| begin_join(port, state))?;
    // SAFETY: the endpoint is enabled, has the capability and an event queue, and is in the set,
    // which is of its vector. The join runs among the set itself: the default is absent, or has
    // every peer of the vector.
    let (member, raw) = unsafe {
        let join = |out| {
            let mut among = 0;
            match sys::fi_av_set_addr(set.raw(), &mut among) {
                0 if port.fid.is_open() => {
                    sys::fi_join_collective(port.ep, among, set.raw(), 0, out, ptr::null_mut())
                }
                0 => -libc::ESHUTDOWN,
                code => code,
            }
        };
        let member = set.open("fi_join_collective", Locking::Exclusive, join)?;
        let raw = sys::fi_mc_addr(member.raw());
        (member, raw)
    };
    // Nothing cancels the join or a collective, and both use the membership and the set.
    port.fid.keep(Arc::new(member));

    let mut wait = Wait::on_timer(Some(timeout));
    // SAFETY: the endpoint keeps the event queue open, and its locks keep the queue's other reader
    // out.
    while !port.fid.exclusively(|_| unsafe { has_joined(events) })? {
        let moved = port.transmit.queue.with(State::poll);
        if !wait.idle(moved, [(&*port.domain.0.drivers, None)]) {
            return Err(Error::timed_out(
                "a member did not join the group, or gave another list; it was not formed",
                timeout,
            ));
        }
    }
    let raws = members
        .iter()
        .map(|&member| vector.raw_peer(member))
        .collect::<Result<_>>()?;
    let team = port
        .transmit
        .queue
        .briefly(|state| teams(state, port.transmit.lane).add(raws));
    Ok((
        Seat {
            team,
            raw,
            rank,
            size,
            packet,
        },
        number,
    ))
}

fn begin_join<M: Threading>(port: &PortInner<M>, state: &mut State) -> Result<u64> {
    state.lane(port.transmit.lane).usable_endpoint()?;
    let teams = teams(state, port.transmit.lane);
    if teams.highest_number >= HIGHEST_NUMBER {
        let message =
            format!("the provider has numbers for {HIGHEST_NUMBER} groups, and they are used up");
        return Err(Error::new(ErrorKind::Exhausted, message));
    }
    // All joins use the same tags, so that one would take another's messages.
    if std::mem::replace(&mut teams.is_joining, true) {
        return Err(Error::invalid(
            "an earlier join of this endpoint has failed, or is still under way",
        ));
    }
    Ok(teams.highest_number)
}

/// `highest` is the highest number that `join_group` gave any member. The new group's is at most
/// the next.
pub(super) fn end_join<M: Threading>(port: &PortInner<M>, highest: u64) {
    port.transmit.queue.briefly(|state| {
        let teams = teams(state, port.transmit.lane);
        teams.is_joining = false;
        teams.highest_number = highest.max(teams.highest_number).saturating_add(1);
    });
}

pub(super) fn events_for_groups<M: Threading>(port: &PortInner<M>) -> Result<&Fid> {
    let infos = [&port.info, port.domain.info()];
    let has_two_queues = !Arc::ptr_eq(&port.transmit.queue.fid, &port.receive.queue.fid);
    let problem = match port.own_events.as_deref() {
        _ if !port.info.quirks().has_software_collectives => "only ofi_rxm's are supported",
        // Without the second, a join takes the messages of another group's.
        _ if !infos
            .iter()
            .all(|info| info.caps().contains(Caps::COLLECTIVE | Caps::DIRECTED_RECV)) =>
        {
            "they need FI_COLLECTIVE and FI_DIRECTED_RECV; ask for them in the hints"
        }
        _ if infos
            .iter()
            .any(|info| info.data_progress() == Some(ProgressModel::Auto)) =>
        {
            "they take no locks, so they cannot be used with automatic progress"
        }
        // Each queue and counter then has a lock of its own, and polling any of them runs the
        // collectives.
        _ if port.domain.info().threading() == ThreadingModel::Safe
            && (has_two_queues || port.has_counters) =>
        {
            "they take no locks, so under FI_THREAD_SAFE they need one queue for both directions, and no counter"
        }
        Some(events) if !port.info.mr_mode().contains(MrMode::COLLECTIVE) => return Ok(events),
        _ => "they would need registered memory, or an event queue of their own",
    };
    Err(Error::unsupported(format!(
        "this {} endpoint has no collectives: {problem}",
        port.info.provider()
    )))
}

fn open_set<M: Threading>(vector: &AddressVector<M>, members: &[Peer]) -> Result<Fid> {
    let raws = members
        .iter()
        .map(|&member| vector.raw_peer(member))
        .collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    if let Some(rank) = raws.iter().position(|raw| !seen.insert(raw)) {
        return Err(Error::invalid(format!(
            "{:?} is among the members twice",
            members[rank]
        )));
    }
    // An empty range: 1.17 reads out of bounds for the manual's way to ask for an empty set.
    let mut attributes = sys::fi_av_set_attr {
        count: raws.len(),
        start_addr: 1,
        end_addr: 0,
        stride: 1,
        ..Default::default()
    };
    // SAFETY: the vector is open, and its domain has collectives; `fi_av_set` stores a new set when
    // it succeeds.
    let set = unsafe {
        let open = |out| sys::fi_av_set(vector.as_raw(), &mut attributes, out, ptr::null_mut());
        vector.0.fid.open("fi_av_set", Locking::Exclusive, open)
    }?;
    let insert = |&raw| {
        // SAFETY: `exclusively` finds the set open, and serializes it; it has room for these
        // entries of its vector.
        check("fi_av_set_insert", unsafe {
            sys::fi_av_set_insert(set.raw(), raw)
        })
    };
    set.exclusively(|_| raws.iter().try_for_each(insert))?;
    Ok(set)
}

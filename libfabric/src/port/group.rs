//! Joining a group for collectives, and the checks that come before each of them.
#![allow(unsafe_code)]

use super::{multicast::has_joined, open::PortInner, start::Started};
use crate::{
    address::{AddressVector, Peer},
    discovery::{Caps, MrMode, ProgressModel, ThreadingModel},
    engine::{
        Patience, State,
        collective::{Collective, Kind, Seat},
    },
    error::{Error, ErrorKind, Result, check},
    ffi::{
        fid::{Fid, Locking},
        request::Arithmetic,
    },
    memory::Segments,
    progress::wait::Wait,
    provider::rxm::packet_size,
    sync::Threading,
};
use libc::iovec;
use libfabric_sys as sys;
use std::{collections::HashSet, ptr, sync::Arc, time::Duration};

/// The provider never takes a group's number back, and writes past its table of them when it runs out.
const HIGHEST_NUMBER: u64 = 255;
/// So that every count fits the `int` that the provider keeps it in.
const LONGEST_PACKET: usize = 1 << 20;

/// A collective as its builder describes it.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    pub(crate) seat: Seat,
    /// The size of the buffer's elements.
    pub(crate) element: usize,
}

impl<M: Threading> PortInner<M> {
    /// Gives the seat, and the highest number among the earlier groups. No other join starts until `end_join`.
    pub(crate) fn join_group(
        &self,
        vector: &AddressVector<M>,
        members: &[Peer],
        rank: usize,
        timeout: Duration,
    ) -> Result<(Seat, u64)> {
        let (events, size, packet) = (self.events_for_groups()?, members.len(), packet_size().min(LONGEST_PACKET));
        if size > packet {
            return Err(Error::invalid(format!("a group has at most {packet} members, not {size}")));
        }
        let set = Arc::new(open_set(vector, members)?);
        let number = self.transmit.queue.briefly(|state| self.begin_join(state))?;
        // SAFETY: the endpoint is enabled, has the capability and an event queue, and is in the set, which is of its
        // vector. The join runs among the set itself: the default is absent, or has every peer of the vector.
        let (member, raw) = unsafe {
            let join = |out| {
                let mut among = 0;
                match sys::fi_av_set_addr(set.raw(), &mut among) {
                    0 if self.fid.is_open() => {
                        sys::fi_join_collective(self.ep, among, set.raw(), 0, out, ptr::null_mut())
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
        self.fid.keep(Arc::new(member));

        let mut wait = Wait::on_timer(Some(timeout));
        // SAFETY: the endpoint keeps the event queue open, and its locks keep the queue's other reader out.
        while !self.fid.exclusively(|_| unsafe { has_joined(events) })? {
            let moved = self.transmit.queue.with(State::poll);
            if !wait.idle(moved, [(&*self.domain.0.drivers, None)]) {
                return Err(Error::timed_out(
                    "a member did not join the group, or gave another list; it was not formed",
                    timeout,
                ));
            }
        }
        let raws = members.iter().map(|&member| vector.raw_peer(member)).collect::<Result<_>>()?;
        let team = self.transmit.queue.briefly(|state| state.lane(self.transmit.lane).teams.add(raws));
        Ok((Seat { team, raw, rank, size, packet }, number))
    }

    fn begin_join(&self, state: &mut State) -> Result<u64> {
        let lane = state.lane(self.transmit.lane);
        lane.usable_endpoint()?;
        if lane.teams.highest_number >= HIGHEST_NUMBER {
            let message = format!("the provider has numbers for {HIGHEST_NUMBER} groups, and they are used up");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        // All joins use the same tags, so that one would take another's messages.
        if std::mem::replace(&mut lane.teams.is_joining, true) {
            return Err(Error::invalid("an earlier join of this endpoint has failed, or is still under way"));
        }
        Ok(lane.teams.highest_number)
    }

    /// `highest` is the highest number that `join_group` gave any member. The new group's is at most the next.
    pub(crate) fn end_join(&self, highest: u64) {
        self.transmit.queue.briefly(|state| {
            let teams = &mut state.lane(self.transmit.lane).teams;
            (teams.is_joining, teams.highest_number) = (false, highest.max(teams.highest_number).saturating_add(1));
        });
    }

    pub(crate) fn events_for_groups(&self) -> Result<&Fid> {
        let infos = [&self.info, self.domain.info()];
        let has_two_queues = !Arc::ptr_eq(&self.transmit.queue.fid, &self.receive.queue.fid);
        let problem = match self.own_events.as_deref() {
            _ if !self.info.quirks().has_software_collectives => "only ofi_rxm's are supported",
            // Without the second, a join takes the messages of another group's.
            _ if !infos.iter().all(|info| info.caps().contains(Caps::COLLECTIVE | Caps::DIRECTED_RECV)) => {
                "they need FI_COLLECTIVE and FI_DIRECTED_RECV; ask for them in the hints"
            }
            _ if infos.iter().any(|info| info.data_progress() == Some(ProgressModel::Auto)) => {
                "they take no locks, so they cannot be used with automatic progress"
            }
            // Each queue and counter then has a lock of its own, and polling any of them runs the collectives.
            _ if self.domain.info().threading() == ThreadingModel::Safe && (has_two_queues || self.has_counters) => {
                "they take no locks, so under FI_THREAD_SAFE they need one queue for both directions, and no counter"
            }
            Some(events) if !self.info.mr_mode().contains(MrMode::COLLECTIVE) => return Ok(events),
            _ => "they would need registered memory, or an event queue of their own",
        };
        Err(Error::unsupported(format!("this {} endpoint has no collectives: {problem}", self.info.provider())))
    }

    /// Call it under the transmit queue's lock, on an endpoint that has joined a group.
    pub(crate) fn can_reduce(&self, _: &mut State, how: Arithmetic) -> bool {
        let (op, datatype) = (how.op.into(), how.datatype.into());
        let mut attributes = sys::fi_collective_attr { op, datatype, ..Default::default() };
        // SAFETY: the domain is open and has collectives; the query changes nothing in it.
        unsafe { sys::fi_query_collective(self.domain.as_raw(), sys::FI_ALLREDUCE, &mut attributes, 0) == 0 }
    }

    /// # Safety
    /// As `start`; the segments are writable, and the seat is this port's.
    pub(super) unsafe fn start_collective(&self, call: Call, segments: &Segments<M>, patience: Patience) -> Started {
        let (Call { kind, seat, element }, len) = (call, segments.byte_len());
        if let Some(root) = kind.root().filter(|&root| root >= seat.size) {
            return Err(Error::invalid(format!("the root is rank {root}, and the group has {} members", seat.size)));
        }
        let parts = kind.parts(seat);
        if !len.is_multiple_of(parts) || !(len / parts).is_multiple_of(element) {
            let count = len / element.max(1);
            return Err(Error::invalid(format!("a buffer of {count} elements does not have {parts} equal parts")));
        }
        // SAFETY: the caller's contract.
        if segments.iter().any(|segment| unsafe { segment.registration() }.is_some_and(|own| own.is_on_device)) {
            return Err(Error::unsupported("a collective would have the host copy an accelerator's memory"));
        }
        let buffer = segments.iter().map(|each| iovec { iov_base: each.start.cast(), iov_len: each.len }).collect();
        let (lane, collective) = (self.transmit.lane, Collective::new(kind, seat, buffer, len / parts));
        let started = self.transmit.queue.with(|state| {
            state.lane(lane).usable_endpoint()?;
            if let Some(how) = kind.arithmetic().filter(|&how| !self.can_reduce(state, how)) {
                let (provider, size) = (self.info.provider(), how.size);
                return Err(Error::unsupported(format!(
                    "{provider} lacks this reduction on this type of {size} bytes"
                )));
            }
            let has_work = len > 0 || matches!(kind, Kind::Barrier);
            // SAFETY: the caller's contract.
            has_work.then(|| unsafe { state.post_collective((lane, seat.team), collective, patience) }).transpose()
        });
        if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.domain.0.drivers.progress_all();
        }
        started
    }
}

fn open_set<M: Threading>(vector: &AddressVector<M>, members: &[Peer]) -> Result<Fid> {
    let raws = members.iter().map(|&member| vector.raw_peer(member)).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    if let Some(rank) = raws.iter().position(|raw| !seen.insert(raw)) {
        return Err(Error::invalid(format!("{:?} is among the members twice", members[rank])));
    }
    // An empty range: 1.17 reads out of bounds for the manual's way to ask for an empty set.
    let mut attributes =
        sys::fi_av_set_attr { count: raws.len(), start_addr: 1, end_addr: 0, stride: 1, ..Default::default() };
    // SAFETY: the vector is open, and its domain has collectives; `fi_av_set` stores a new set when it succeeds.
    let set = unsafe {
        let open = |out| sys::fi_av_set(vector.as_raw(), &mut attributes, out, ptr::null_mut());
        vector.0.fid.open("fi_av_set", Locking::Exclusive, open)
    }?;
    // SAFETY: `exclusively` finds the set open, and serializes it; it has room for these entries of its vector.
    let insert = |&raw| check("fi_av_set_insert", unsafe { sys::fi_av_set_insert(set.raw(), raw) });
    set.exclusively(|_| raws.iter().try_for_each(insert))?;
    Ok(set)
}

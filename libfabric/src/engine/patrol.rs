//! Finding the peers that have gone, and ending the operations that wait for them.
//!
//! A patrol comes by a few times a second while anyone waits. A peer is probed only if one of its operations has stood
//! since the last patrol, so the data path pays nothing.

use super::{
    Deferred, State,
    lane::Lane,
    slot::{Marks, Phase, Token},
};
use crate::{
    discovery::EndpointType,
    error::{Error, ErrorKind},
    os::shortage,
    provider::Presence,
};
use libfabric_sys::{FI_ADDR_UNSPEC, fi_addr_t};
use rustc_hash::FxHashMap;

/// Providers only stall when they cannot connect or grow a pool. A shortage is sought after so many patrols, about 2 s.
const PATROLS_BEFORE_SHORTAGE: u32 = 10;

/// A peer that an operation was waiting for at the last patrol.
pub(super) struct Suspect {
    witness: Token,
    /// The peer was absent then. It gets until the next patrol for what it had sent to arrive.
    is_absent: bool,
    patrols: u32,
}

impl State {
    pub(super) fn patrol(&mut self) {
        if self.is_unbound() {
            return;
        }
        self.sweep_on_patrol();
        for (lane, waiting) in (0..).zip(self.waiting_by_peer()) {
            if self.lanes[lane as usize].as_ref().is_some_and(|lane| !lane.is_dead) {
                self.lane(lane).follow_restarts();
                self.lane(lane).setup.transfers.as_deref().inspect(|transfers| transfers.patrol());
                self.patrol_lane(lane, waiting);
            }
        }
    }

    /// See `Progress::peers_in_use`.
    pub(super) fn peers_in_use(&mut self, table: usize) -> Vec<fi_addr_t> {
        let has_table = |lane: &Option<Lane>| {
            let peers = lane.as_ref().and_then(|lane| lane.setup.peers.as_ref());
            peers.is_some_and(|peers| std::sync::Arc::as_ptr(peers).addr() == table)
        };
        if self.reports_sources && self.lanes.iter().any(has_table) {
            self.drain();
        }
        let unfinished = self.slots.iter().filter(|slot| is_waiting(slot.phase));
        unfinished.filter(|slot| has_table(&self.lanes[slot.lane as usize])).filter_map(|slot| slot.peer()).collect()
    }

    /// For each lane, the operations that wait for each peer.
    fn waiting_by_peer(&self) -> Vec<FxHashMap<u64, Vec<Token>>> {
        let mut lanes: Vec<FxHashMap<u64, Vec<Token>>> = self.lanes.iter().map(|_| FxHashMap::default()).collect();
        for slot in self.slots.iter().filter(|slot| is_waiting(slot.phase) && !slot.marks.contains(Marks::WHOLE)) {
            let has_trigger = slot.extra.as_ref().is_some_and(|extra| extra.trigger.is_some());
            if !has_trigger {
                let peer = slot.peer().unwrap_or(FI_ADDR_UNSPEC);
                lanes[slot.lane as usize].entry(peer).or_default().push(slot.token);
            }
        }
        for (lane, token, members) in self.running_collectives() {
            for &member in members {
                lanes[lane as usize].entry(member).or_default().push(token);
            }
        }
        lanes
    }

    fn patrol_lane(&mut self, lane: u32, waiting: FxHashMap<u64, Vec<Token>>) {
        self.lane(lane).patrol_repairs(None);
        let mut former = std::mem::take(&mut self.lane(lane).suspects);
        for (peer, tokens) in waiting {
            let standing = former.remove(&peer).filter(|suspect| is_waiting(self.phase(suspect.witness)));
            let Some(mut suspect) = standing else {
                self.lane(lane).suspects.insert(peer, Suspect { witness: tokens[0], is_absent: false, patrols: 0 });
                continue;
            };
            let presence = self.lane(lane).liveness(peer).map_or(Presence::Unknown, |peer| peer.presence());
            if presence == Presence::Absent && suspect.is_absent {
                self.give_up_on(lane, peer, &tokens);
            }
            suspect.patrols = suspect.patrols.saturating_add(1);
            if suspect.patrols == PATROLS_BEFORE_SHORTAGE {
                self.report_shortage(lane, &tokens);
            }
            if presence != Presence::Unknown {
                suspect.is_absent = presence == Presence::Absent;
            }
            self.lane(lane).suspects.insert(peer, suspect);
        }
        for peer in former.into_keys() {
            self.lane(lane).liveness(peer).inspect(|peer| peer.rest());
        }
    }

    /// A completion has shown that `peer` was alive.
    pub(super) fn note_contact(&mut self, lane: u32, peer: fi_addr_t) {
        let Some(lane) = &mut self.lanes[lane as usize] else { return };
        if std::mem::replace(&mut lane.last_contact, peer) != peer {
            lane.liveness(peer).inspect(|peer| peer.note_contact());
        }
    }

    fn give_up_on(&mut self, lane: u32, peer: fi_addr_t, tokens: &[Token]) {
        // What the peer sent before it went still counts.
        self.drain();
        self.lane(lane).patrol_repairs(Some(peer));
        self.drain();
        let error = self.lane(lane).loss_of(peer);
        let is_released = self.lane(lane).setup.info.quirks().lets_go_of_lost_peers;
        self.defer(Deferred::Debug(format!("giving up {} operations: {error}", tokens.len())));
        for &token in tokens {
            let index = token.index();
            match self.phase(token) {
                Phase::Queued => self.fail_queued(token, &error),
                Phase::Submitted | Phase::Lingering => {
                    let slot = self.slot(index);
                    // The provider ends a receive that has no message yet. One that has is ended at the next patrol.
                    if slot.verb.is_receive() && !slot.marks.contains(Marks::LOST) {
                        slot.marks |= Marks::LOST;
                        self.ask_to_cancel(index);
                    } else if is_released {
                        self.settle(index, Phase::Released, Some(error.clone()));
                    } else if slot.phase == Phase::Submitted {
                        self.lane(lane).has_failed_receive |= self.is_receive(token);
                        self.settle(index, Phase::Ended, Some(error.clone()));
                    }
                }
                _ => {}
            }
        }
    }

    /// Fails what a shortage may be holding up. A posted receive may only be idle, so its queue gets the error instead.
    fn report_shortage(&mut self, lane: u32, tokens: &[Token]) {
        let info = &self.lane(lane).setup.info;
        let makes_connections = info.address_format().is_ip() && info.endpoint_type() == EndpointType::Rdm;
        let Some(error) = shortage::behind_stall(makes_connections) else { return };
        for &token in tokens {
            match self.phase(token) {
                Phase::Queued => self.fail_queued(token, &error),
                Phase::Submitted if !self.is_receive(token) => {
                    self.settle(token.index(), Phase::Ended, Some(error.clone()));
                }
                _ => {}
            }
        }
        self.defer(Deferred::Warn(error.to_string()));
        self.events.push_once(error);
        self.wake_sleepers();
    }

    /// The error of an operation that is marked as lost.
    pub(super) fn loss(&mut self, index: u32) -> Error {
        let slot = self.slot(index);
        let lane = slot.lane;
        let peer = slot.peer().unwrap_or(FI_ADDR_UNSPEC);
        self.lane(lane).loss_of(peer)
    }

    fn fail_queued(&mut self, token: Token, error: &Error) {
        let lane = self.slot(token.index()).lane;
        // The operation before it was promised another call.
        self.release_held(lane, false);
        if self.phase(token) == Phase::Queued && !self.fail_team_of(token, error) {
            self.settle(token.index(), Phase::Released, Some(error.clone()));
        }
    }
}

impl Lane {
    fn loss_of(&self, peer: fi_addr_t) -> Error {
        Error::new(ErrorKind::Unreachable, format!("{} has closed, or its process has ended", self.describe(peer)))
    }
}

fn is_waiting(phase: Phase) -> bool {
    matches!(phase, Phase::Queued | Phase::Submitted | Phase::Lingering)
}

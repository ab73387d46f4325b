//! Finding the peers that have gone, and ending the operations that wait for them.
//!
//! A patrol comes by a few times a second while anyone waits. A peer is probed only if one of its
//! operations has stood since the last patrol, so the data path pays nothing.

use super::{
    Deferred, State,
    lane::{Lane, Suspect},
    slot::{Marks, Phase, Token},
    sweep,
};
use crate::{discovery::EndpointType, error::Error, os::shortage, provider::Presence};
use libfabric_sys::{FI_ADDR_UNSPEC, fi_addr_t};
use rustc_hash::FxHashMap;

/// Providers only stall when they cannot connect or grow a pool. A shortage is sought after so many
/// patrols, about 2 s.
const PATROLS_BEFORE_SHORTAGE: u32 = 10;

pub(super) fn run(state: &mut State) {
    if state.is_unbound() {
        return;
    }
    sweep::on_patrol(state);
    for (lane, waiting) in (0..).zip(waiting_by_peer(state)) {
        if state.lanes[lane as usize]
            .as_ref()
            .is_some_and(|lane| !lane.is_dead)
        {
            state.lane(lane).follow_restarts();
            state
                .lane(lane)
                .setup
                .transfers
                .as_deref()
                .inspect(|transfers| transfers.patrol());
            patrol_lane(state, lane, waiting);
        }
    }
}

/// See `Progress::peers_in_use`.
pub(super) fn peers_in_use(state: &mut State, table: usize) -> Vec<fi_addr_t> {
    let has_table = |lane: &Option<Lane>| {
        let peers = lane.as_ref().and_then(|lane| lane.setup.peers.as_ref());
        peers.is_some_and(|peers| std::sync::Arc::as_ptr(peers).addr() == table)
    };
    if state.reports_sources && state.lanes.iter().any(has_table) {
        state.drain();
    }
    let unfinished = state.slots.iter().filter(|slot| is_waiting(slot.phase));
    unfinished
        .filter(|slot| has_table(&state.lanes[slot.lane as usize]))
        .filter_map(|slot| slot.peer())
        .collect()
}

/// For each lane, the operations that wait for each peer.
fn waiting_by_peer(state: &State) -> Vec<FxHashMap<u64, Vec<Token>>> {
    let mut lanes: Vec<FxHashMap<u64, Vec<Token>>> =
        state.lanes.iter().map(|_| FxHashMap::default()).collect();
    for slot in state
        .slots
        .iter()
        .filter(|slot| is_waiting(slot.phase) && !slot.marks.contains(Marks::WHOLE))
    {
        if slot.has_trigger() {
            continue;
        }
        let others = slot
            .extra
            .iter()
            .flat_map(|extra| extra.peers.as_deref().unwrap_or_default());
        for &peer in others.chain([&slot.peer().unwrap_or(FI_ADDR_UNSPEC)]) {
            lanes[slot.lane as usize]
                .entry(peer)
                .or_default()
                .push(slot.token);
        }
    }
    lanes
}

fn patrol_lane(state: &mut State, lane: u32, waiting: FxHashMap<u64, Vec<Token>>) {
    state.lane(lane).patrol_repairs(None);
    let mut former = std::mem::take(&mut state.lane(lane).suspects);
    for (peer, tokens) in waiting {
        let standing = former
            .remove(&peer)
            .filter(|suspect| is_waiting(state.phase(suspect.witness)));
        let Some(mut suspect) = standing else {
            state.lane(lane).suspects.insert(
                peer,
                Suspect {
                    witness: tokens[0],
                    is_absent: false,
                    patrols: 0,
                },
            );
            continue;
        };
        let presence = state
            .lane(lane)
            .liveness(peer)
            .map_or(Presence::Unknown, |peer| peer.presence());
        if presence == Presence::Absent && suspect.is_absent {
            give_up_on(state, lane, peer, &tokens);
        }
        suspect.patrols = suspect.patrols.saturating_add(1);
        if suspect.patrols == PATROLS_BEFORE_SHORTAGE {
            report_shortage(state, lane, &tokens);
        }
        if presence != Presence::Unknown {
            suspect.is_absent = presence == Presence::Absent;
        }
        state.lane(lane).suspects.insert(peer, suspect);
    }
    for peer in former.into_keys() {
        state.lane(lane).liveness(peer).inspect(|peer| peer.rest());
    }
}

fn give_up_on(state: &mut State, lane: u32, peer: fi_addr_t, tokens: &[Token]) {
    // What the peer sent before it went still counts.
    state.drain();
    state.lane(lane).patrol_repairs(Some(peer));
    state.drain();
    let error = state.lane(lane).loss_of(peer);
    let is_released = state.lane(lane).setup.info.quirks().lets_go_of_lost_peers;
    state
        .waiters
        .debug(|| format!("giving up {} operations: {error}", tokens.len()));
    for &token in tokens {
        let index = token.index();
        match state.phase(token) {
            Phase::Queued => fail_queued(state, token, &error),
            Phase::Submitted | Phase::Lingering => {
                let slot = state.slot(index);
                // The provider ends a receive that has no message yet. One that has is ended at the
                // next patrol.
                if slot.verb.is_receive() && !slot.marks.contains(Marks::LOST) {
                    slot.marks |= Marks::LOST;
                    state.ask_to_cancel(index);
                } else if is_released {
                    state.settle(index, Phase::Released, Some(error.clone()));
                } else if slot.phase == Phase::Submitted {
                    state.lane(lane).has_failed_receive |= state.is_receive(token);
                    state.settle(index, Phase::Ended, Some(error.clone()));
                }
            }
            _ => {}
        }
    }
}

/// Fails what a shortage may be holding up. A posted receive may only be idle, so its queue gets
/// the error instead.
fn report_shortage(state: &mut State, lane: u32, tokens: &[Token]) {
    let info = &state.lane(lane).setup.info;
    let makes_connections =
        info.address_format().is_ip() && info.endpoint_type() == EndpointType::Rdm;
    let Some(error) = shortage::behind_stall(makes_connections) else {
        return;
    };
    for &token in tokens {
        match state.phase(token) {
            Phase::Queued => fail_queued(state, token, &error),
            Phase::Submitted if !state.is_receive(token) => {
                state.settle(token.index(), Phase::Ended, Some(error.clone()));
            }
            _ => {}
        }
    }
    state.waiters.defer(Deferred::Warn(error.to_string()));
    state.events.push_once(error);
    state.waiters.wake_sleepers();
}

fn fail_queued(state: &mut State, token: Token, error: &Error) {
    let lane = state.slot(token.index()).lane;
    // The operation before it was promised another call.
    state.release_held(lane, false);
    if state.phase(token) == Phase::Queued {
        state.settle(token.index(), Phase::Released, Some(error.clone()));
    }
}

fn is_waiting(phase: Phase) -> bool {
    matches!(phase, Phase::Queued | Phase::Submitted | Phase::Lingering)
}

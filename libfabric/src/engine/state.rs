//! Everything under a queue's lock, and the tables of slots and lanes in it.

use super::{
    contexts::Contexts,
    early::Sweeper,
    events::Events,
    lane::{Lane, LaneSetup},
    mailbox::Mailbox,
    sets::Sets,
    slot::{Extra, Marks, NONE, Phase, Slot, Token, Waiter},
};
use crate::{
    error::{Error, ErrorKind, Result},
    ffi::fid::Fid,
    sync::contain,
};
use libc::iovec;
use libfabric_sys as sys;
use std::{any::Any, collections::VecDeque, sync::Arc, task::Waker};

const MOST_SLOTS: usize = 1 << 30;
const MOST_SPARE_EXTRAS: usize = 1024;

pub(crate) struct State {
    pub(super) cq: *mut sys::fid_cq,
    /// Of one completion entry, in bytes.
    pub(super) entry_size: usize,
    pub(super) reports_sources: bool,
    /// Completions need more than recording: their sources, or a note of their peers.
    pub(super) reads_closely: bool,
    pub(super) notes_contacts: bool,
    pub(super) restores_data_flags: bool,
    /// How many reasons there are to leave the short way: backlogs, open batches, lanes that refuse, and never having
    /// had a lane.
    pub(super) detours: usize,
    pub(super) slots: Vec<Slot>,
    pub(super) first_free: u32,
    pub(super) deferred: Vec<Deferred>,
    /// Woken by any news.
    pub(super) sleepers: Vec<Waker>,
    pub(super) lanes: Vec<Option<Lane>>,
    /// Each lane and peer that has a backlog, in the order of their next turn.
    pub(super) stalled: VecDeque<(u32, u64)>,
    /// Lanes that may hold an operation back.
    pub(super) holding: Vec<u32>,
    /// Each lane and team that has collectives waiting; each is a detour.
    pub(super) busy_teams: Vec<(u32, usize)>,
    /// Counts operations left to the library, so that a program that never waits still polls.
    pub(super) unattended: u8,
    pub(super) sets: Sets,
    pub(super) mailboxes: Vec<Option<Mailbox>>,
    pub(crate) events: Events,
    pub(super) contexts: Contexts,
    pub(super) sweeper: Sweeper,
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    spare_extras: Vec<Box<Extra>>,
    pub(super) fid: Arc<Fid>,
}

/// Work that may run users' code, or take a lock.
pub(crate) enum Deferred {
    Wake(Waker),
    Forget(Waker),
    Drop(Box<dyn Any>),
    Warn(String),
    Debug(String),
}

impl Deferred {
    pub(super) fn run(self) {
        contain(|| match self {
            Self::Wake(waker) => waker.wake(),
            Self::Forget(waker) => drop(waker),
            Self::Drop(value) => drop(value),
            Self::Warn(message) => log::warn!("{message}"),
            Self::Debug(message) => log::debug!("{message}"),
        });
    }
}

impl State {
    pub(super) fn new(fid: Arc<Fid>, entry_size: usize) -> Self {
        Self {
            cq: fid.raw(),
            entry_size,
            reports_sources: false,
            reads_closely: false,
            notes_contacts: false,
            restores_data_flags: false,
            detours: 1,
            slots: Vec::new(),
            first_free: NONE,
            deferred: Vec::new(),
            sleepers: Vec::new(),
            lanes: Vec::new(),
            stalled: VecDeque::new(),
            holding: Vec::new(),
            busy_teams: Vec::new(),
            unattended: 0,
            sets: Sets::default(),
            mailboxes: Vec::new(),
            events: Events::default(),
            contexts: Contexts::default(),
            sweeper: Sweeper::default(),
            spare_extras: Vec::new(),
            fid,
        }
    }

    pub(crate) fn defer(&mut self, work: Deferred) {
        self.deferred.push(work);
    }

    /// Has `waker` woken by the next completion or event.
    pub(crate) fn add_sleeper(&mut self, waker: Waker) {
        match self.sleepers.iter().any(|sleeper| sleeper.will_wake(&waker)) {
            true => self.defer(Deferred::Forget(waker)),
            false => self.sleepers.push(waker),
        }
    }

    #[inline(always)]
    pub(super) fn wake_sleepers(&mut self) {
        #[cold]
        fn wake(state: &mut State) {
            state.deferred.extend(state.sleepers.drain(..).map(Deferred::Wake));
        }
        if !self.sleepers.is_empty() {
            wake(self);
        }
    }

    pub(crate) fn add_lane(&mut self, setup: LaneSetup, sink: iovec) -> u32 {
        self.reports_sources |= setup.reports_sources;
        self.notes_contacts |= setup.info.quirks().learns_of_peers_by_contact && setup.peers.is_some();
        self.restores_data_flags |= setup.info.quirks().unflags_early_data;
        self.reads_closely |= self.reports_sources || self.notes_contacts || self.restores_data_flags;
        self.detours -= usize::from(self.is_unbound());
        let index = self.lanes.iter().position(Option::is_none).unwrap_or(self.lanes.len());
        self.lanes.resize_with(self.lanes.len().max(index + 1), || None);
        self.lanes[index] = Some(Lane::new(setup, sink));
        index as u32
    }

    /// The manual forbids reading such a queue, and opx crashes on it.
    #[inline(always)]
    pub(super) fn is_unbound(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(crate) fn lane(&mut self, index: u32) -> &mut Lane {
        self.lanes[index as usize].as_mut().expect("a lane outlives its port and its unreleased operations")
    }

    #[inline(always)]
    pub(super) fn slot(&mut self, index: u32) -> &mut Slot {
        &mut self.slots[index as usize]
    }

    /// The phase of the operation that had `token`: `Free` once it has gone.
    pub(crate) fn phase(&self, token: Token) -> Phase {
        self.slots.get(token.index() as usize).filter(|slot| slot.token == token).map_or(Phase::Free, |slot| slot.phase)
    }

    pub(super) fn take_slot(&mut self) -> Result<u32> {
        if self.first_free == NONE {
            if self.slots.len() == MOST_SLOTS {
                return Err(Error::new(ErrorKind::Exhausted, "too many operations are outstanding on one queue"));
            }
            self.first_free = self.slots.len() as u32;
            self.slots.push(Slot::new(self.first_free));
        }
        let index = self.first_free;
        self.first_free = self.slot(index).link;
        Ok(index)
    }

    /// For a slot with no marks and no waiter.
    #[inline(always)]
    pub(super) fn free_plain_slot(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        (slot.token, slot.phase, slot.link) = (slot.token.next(), Phase::Free, self.first_free);
        self.first_free = index;
    }

    /// For a slot that is released.
    pub(super) fn free_slot(&mut self, index: u32) {
        self.set_waiter(index, Waiter::Nobody);
        let slot = self.slot(index);
        slot.marks = Marks::empty();
        if let Some(extra) = slot.extra.take() {
            self.recycle(extra);
        }
        self.free_plain_slot(index);
    }

    pub(super) fn set_waiter(&mut self, index: u32, waiter: Waiter) {
        if let Waiter::Task(waker) = std::mem::replace(&mut self.slot(index).waiter, waiter) {
            self.defer(Deferred::Forget(waker));
        }
    }

    pub(crate) fn spare_extra(&mut self) -> Box<Extra> {
        self.spare_extras.pop().unwrap_or_default()
    }

    fn recycle(&mut self, mut extra: Box<Extra>) {
        if !extra.clear() {
            self.defer(Deferred::Drop(extra));
        } else if self.spare_extras.len() < MOST_SPARE_EXTRAS {
            self.spare_extras.push(extra);
        }
    }

    /// Takes back what was prepared for an operation that never got a slot.
    pub(crate) fn discard(&mut self, lane: u32, extra: Option<Box<Extra>>) {
        if let Some(mut extra) = extra {
            self.lane(lane).take_back(extra.block.take());
            self.recycle(extra);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // What is left belongs to endpoints that never closed, or to `Op`s that were forgotten.
        std::mem::forget(self.lanes.drain(..).flatten().collect::<Vec<_>>());
        self.mailboxes.drain(..).for_each(std::mem::forget);
        self.slots.iter_mut().filter_map(|slot| slot.extra.take()).for_each(std::mem::forget);
    }
}

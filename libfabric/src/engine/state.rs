//! Everything under a queue's lock.

use super::{
    backlog::Backlog,
    contexts::Contexts,
    events::Events,
    lane::{Lane, LaneSetup},
    slot::{Extra, Marks, Phase, Slot, Token, Waiter},
    slots::Slots,
    stashes::{Early, Sweeper},
    waiters::{Deferred, Waiters},
};
use crate::{ffi::fid::Fid, sync::Extensions};
use libc::iovec;
use libfabric_sys as sys;
use std::sync::Arc;

pub(crate) struct State {
    pub(super) cq: *mut sys::fid_cq,
    /// Of one completion entry, in bytes.
    pub(super) entry_size: usize,
    pub(super) reports_sources: bool,
    /// A completion needs more than recording: its source, a repair or a count.
    pub(super) reads_closely: bool,
    /// It must see each batch before that is recorded: for that, for a note of its peers, or for
    /// the library's own receives.
    pub(super) screens: bool,
    pub(super) notes_contacts: bool,
    pub(super) restores_data_flags: bool,
    /// How many reasons there are to leave the fast path: backlogs, open batches, lanes that
    /// refuse, and never having had a lane.
    pub(super) detours: usize,
    pub(crate) slots: Slots,
    pub(crate) waiters: Waiters,
    pub(super) lanes: Vec<Option<Lane>>,
    pub(super) backlog: Backlog,
    pub(crate) events: Events,
    pub(crate) extensions: Extensions,
    /// How many things are under way whose progress shows on no descriptor.
    pub(crate) unsignalled: usize,
    /// Counts operations left to the library, so that a program that never waits still polls.
    pub(super) unattended: u8,
    pub(super) contexts: Contexts,
    pub(super) sweeper: Sweeper,
    pub(super) fid: Arc<Fid>,
}

impl State {
    pub(super) fn new(fid: Arc<Fid>, entry_size: usize) -> Self {
        Self {
            cq: fid.raw(),
            entry_size,
            reports_sources: false,
            reads_closely: false,
            screens: false,
            notes_contacts: false,
            restores_data_flags: false,
            detours: 1,
            slots: Slots::new(),
            waiters: Waiters::default(),
            lanes: Vec::new(),
            backlog: Backlog::default(),
            events: Events::default(),
            extensions: Extensions::default(),
            unsignalled: 0,
            unattended: 0,
            contexts: Contexts::default(),
            sweeper: Sweeper::default(),
            fid,
        }
    }

    pub(crate) fn add_lane(&mut self, setup: LaneSetup, sink: iovec) -> u32 {
        self.reports_sources |= setup.reports_sources;
        self.notes_contacts |=
            setup.info.quirks().learns_of_peers_by_contact && setup.peers.is_some();
        self.restores_data_flags |= setup.info.quirks().unflags_early_data;
        self.reads_closely |= self.reports_sources || self.restores_data_flags;
        self.screens |= self.reads_closely || self.notes_contacts;
        self.detours -= usize::from(self.is_unbound());
        let index = self
            .lanes
            .iter()
            .position(Option::is_none)
            .unwrap_or(self.lanes.len());
        self.lanes
            .resize_with(self.lanes.len().max(index + 1), || None);
        self.lanes[index] = Some(Lane::new(setup, sink));
        index as u32
    }

    /// The manual forbids reading such a queue, and opx crashes on it.
    #[inline(always)]
    pub(super) fn is_unbound(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn early(&mut self, lane: u32) -> &mut Early {
        self.lane(lane)
            .early
            .as_mut()
            .expect("the lane keeps early messages")
    }

    pub(crate) fn lane(&mut self, index: u32) -> &mut Lane {
        self.lanes[index as usize]
            .as_mut()
            .expect("a lane outlives its port and its unreleased operations")
    }

    #[inline(always)]
    pub(crate) fn slot(&mut self, index: u32) -> &mut Slot {
        &mut self.slots[index as usize]
    }

    /// The phase of the operation that had `token`: `Free` once it has gone.
    pub(crate) fn phase(&self, token: Token) -> Phase {
        self.slots.phase(token)
    }

    /// For a slot that is released.
    pub(crate) fn free_slot(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        self.waiters.replace(&mut slot.waiter, Waiter::Nobody);
        slot.marks = Marks::empty();
        if let Some(extra) = slot.extra.take() {
            self.recycle(extra);
        }
        self.slots.free(index);
    }

    pub(super) fn set_waiter(&mut self, index: u32, waiter: Waiter) {
        self.waiters
            .replace(&mut self.slots[index as usize].waiter, waiter);
    }

    fn recycle(&mut self, extra: Box<Extra>) {
        if let Some(extra) = self.slots.recycle(extra) {
            self.waiters.defer(Deferred::Drop(extra));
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
        // What is left belongs to endpoints that never closed.
        for lane in self.lanes.drain(..) {
            std::mem::forget(lane);
        }
    }
}

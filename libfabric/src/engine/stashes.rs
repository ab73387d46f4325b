//! The early messages that a lane and a queue keep; see `early`.

use super::{
    slot::Token,
    stash::{Message, Stash},
};
use crate::{
    ffi::{fid::Fid, request::Request},
    os::pages::Mapping,
};
use libfabric_sys as sys;
use std::{collections::VecDeque, sync::Arc};

/// The early messages of one endpoint.
pub(crate) struct Early {
    pub(super) domain: *mut sys::fid_domain,
    /// The provider keeps no tagged message itself.
    pub(super) takes_tagged: bool,
    pub(super) is_directed: bool,
    /// Counts receives. It is not bound to the endpoint, where it would count a message as it
    /// enters the stash.
    pub(super) counter: Option<Arc<Fid>>,
    pub(super) tagged: Kind,
    pub(super) untagged: Kind,
    /// By the context of their claim.
    pub(super) claimed: Vec<(usize, Message)>,
    /// The place, among the peers, of the last one whose connection was blocked.
    pub(super) last_sender: usize,
    pub(super) is_detour: bool,
}

/// Tagged and untagged messages never match each other's receives.
#[derive(Default)]
pub(super) struct Kind {
    pub(super) stash: Stash,
    /// Messages on their way into the stash.
    pub(super) drains: Vec<Drain>,
    /// Receives that were posted meanwhile. The provider would give one the message after the one
    /// that is its due.
    pub(super) parked: VecDeque<(Token, Request)>,
}

/// What a queue needs for the early messages of its endpoints.
#[derive(Default)]
pub(crate) struct Sweeper {
    pub(crate) lanes: Vec<u32>,
    /// One of those has a counter.
    pub(super) counts: bool,
    /// The completions of receives that a stash has served, with their sources. Any is a detour.
    pub(super) served: VecDeque<(sys::fi_cq_tagged_entry, sys::fi_addr_t)>,
    /// The idle polls between sweeps, and those until the next.
    pub(super) interval: u32,
    pub(super) countdown: u32,
    pub(super) question: Question,
}

impl Early {
    pub(crate) fn new(
        domain: *mut sys::fid_domain,
        takes_tagged: bool,
        is_directed: bool,
        counter: Option<Arc<Fid>>,
    ) -> Self {
        let (tagged, untagged, claimed) = Default::default();
        Self {
            domain,
            takes_tagged,
            is_directed,
            counter,
            tagged,
            untagged,
            claimed,
            last_sender: 0,
            is_detour: false,
        }
    }

    pub(super) fn kind(&mut self, is_tagged: bool) -> &mut Kind {
        if is_tagged {
            &mut self.tagged
        } else {
            &mut self.untagged
        }
    }
}

impl Kind {
    pub(super) fn is_empty(&self) -> bool {
        self.stash.is_empty() && self.drains.is_empty() && self.parked.is_empty()
    }
}

impl Sweeper {
    pub(crate) fn has_served(&self) -> bool {
        !self.served.is_empty()
    }
}

pub(super) struct Drain {
    pub(super) context: usize,
    pub(super) pages: Mapping,
}

/// The peek or drain whose outcome a sweep is waiting for.
#[derive(Default)]
pub(super) struct Question {
    pub(super) context: usize,
    /// The length of the message, or `None` if there was none.
    pub(super) answer: Option<Option<usize>>,
    pub(super) is_open: bool,
    /// How many the sweep has asked.
    pub(super) count: u32,
}

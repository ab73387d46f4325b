//! One direction of one endpoint, as its completion queue knows it.
#![allow(unsafe_code)]

use super::{
    landings::Landings,
    slot::{Block, Token},
    stashes::Early,
};
use crate::{
    address::{Peer, PeerTable},
    discovery::Info,
    error::{Error, ErrorKind, Result},
    ffi::{
        fid::{Fid, Kept},
        request::Request,
    },
    provider::{Liveness, places::Places, rxd::Repairs, shm::Transfers},
    sync::Extensions,
};
use libc::iovec;
use libfabric_sys as sys;
use rustc_hash::FxHashMap;
use std::{any::Any, collections::VecDeque, net::SocketAddr, sync::Arc};

/// What a lane is told when its endpoint opens.
pub(crate) struct LaneSetup {
    pub(crate) ep: *mut sys::fid_ep,
    pub(crate) info: Info,
    /// Takes what a receive's buffer has no room for.
    pub(crate) sink: Option<&'static crate::os::pages::Mapping>,
    pub(crate) peers: Option<Arc<PeerTable>>,
    pub(crate) reports_sources: bool,
    pub(crate) needs_real_contexts: bool,
    pub(crate) immediates_use_receives: bool,
    /// Read only for errors that belong to no operation.
    pub(crate) event_queue: Option<Arc<Fid>>,
    /// For the transmits of shm.
    pub(crate) transfers: Option<Arc<Transfers>>,
    pub(crate) places: Option<Arc<Places>>,
    pub(crate) repairs: Option<Arc<Repairs>>,
    /// A guard lets it close after `has_given_up` and `has_failed_receive`.
    pub(crate) closes_after_failures: bool,
}

pub(crate) struct Lane {
    pub(crate) setup: LaneSetup,
    pub(super) sink: iovec,
    /// Why nothing more can be posted.
    pub(crate) refusal: Option<Error>,
    /// The provider's endpoint has closed, or may be closed at any moment: no call is made on it.
    pub(super) is_dead: bool,
    /// A transmit has ended without the provider taking it.
    pub(super) has_given_up: bool,
    /// A receive has failed in the middle of its message.
    pub(super) has_failed_receive: bool,
    /// The provider has said that it lacks `fi_cancel`.
    pub(crate) cannot_cancel: bool,
    /// It has started a transmit that has no completion, and so no slot.
    pub(super) has_injected: bool,
    /// What comes before the operation that is held back; see `batch`.
    pub(super) batch: Vec<(Token, Request)>,
    pub(super) landings: Landings,
    /// Messages that have been claimed, and for which the provider has taken no receive or discard.
    pub(crate) claimed: usize,

    /// The transmits that count towards a limit which the provider does not keep itself. Some may
    /// be over.
    pub(super) tried: VecDeque<Token>,

    /// Dropped only after the endpoint has closed.
    pub(crate) extensions: Extensions,
    pub(super) early: Option<Box<Early>>,
    /// By the provider's number.
    pub(super) suspects: FxHashMap<u64, Suspect>,
    /// The peer of the latest completion, which is known to have lived.
    pub(super) last_contact: sys::fi_addr_t,
    /// The free ones, by class.
    pub(crate) blocks: [Vec<Block>; Block::SIZES.len()],
    /// By address: the memory of `blocks`, and regions that operations without a completion may be
    /// reading.
    pub(crate) pinned: FxHashMap<u64, Kept>,
    /// Contexts that failed, and may be reported again.
    pub(super) retired: Vec<u32>,
    /// Closes the endpoint for a wait that cannot end otherwise.
    pub(crate) closer: Option<Arc<dyn Fn()>>,
    pub(super) lingering: usize,
    /// Keeps the endpoint open while operations linger.
    pub(super) remains: Option<Box<dyn Any>>,
    /// Its port and its endpoint: it is removed when both have gone.
    pub(super) owners: u8,
}

impl Lane {
    pub(super) fn new(setup: LaneSetup, sink: iovec) -> Self {
        Self {
            setup,
            sink,
            refusal: None,
            is_dead: false,
            has_given_up: false,
            has_failed_receive: false,
            cannot_cancel: false,
            has_injected: false,
            batch: Vec::new(),
            landings: Landings::default(),
            claimed: 0,

            tried: VecDeque::new(),

            extensions: Extensions::default(),
            early: None,
            suspects: FxHashMap::default(),
            last_contact: sys::FI_ADDR_UNSPEC,
            blocks: Default::default(),
            pinned: FxHashMap::default(),
            retired: Vec::new(),
            closer: None,
            lingering: 0,
            remains: None,
            owners: 2,
        }
    }

    pub(super) fn take_back(&mut self, block: Option<Block>) {
        if let Some(block) = block {
            self.blocks[block.class].push(block);
        }
    }

    /// The endpoint, unless nothing may be posted on it.
    pub(crate) fn usable_endpoint(&self) -> Result<*mut sys::fid_ep> {
        self.refusal.clone().map_or(Ok(self.setup.ep), Err)
    }

    /// The provider's number for `peer`.
    pub(crate) fn route(&self, peer: Option<Peer>) -> Result<sys::fi_addr_t> {
        match (peer, &self.setup.peers) {
            (None, _) => Ok(sys::FI_ADDR_UNSPEC),
            // SAFETY: a lane is reached only under its queue's lock, which is one of the table's
            // domain.
            (Some(peer), Some(peers)) => unsafe { peers.read() }.checked_route(peer),
            (Some(_), None) => Err(Error::invalid("a connected endpoint takes no peer")),
        }
    }

    pub(super) fn source(&self, raw: sys::fi_addr_t) -> Option<Peer> {
        self.setup.reports_sources.then(|| self.sender(raw))?
    }

    /// Like `source`, also where the program is not told.
    pub(super) fn sender(&self, raw: sys::fi_addr_t) -> Option<Peer> {
        // SAFETY: as in `route`.
        unsafe { self.setup.peers.as_ref()?.read() }.peer_at(raw)
    }

    pub(super) fn peer_count(&self) -> usize {
        // SAFETY: as in `route`.
        self.setup
            .peers
            .as_ref()
            .map_or(0, |peers| unsafe { peers.read() }.known())
    }

    /// The provider's number for the peer at `place`, which is below `peer_count`, unless it has
    /// been removed.
    pub(super) fn raw_peer(&self, place: usize) -> Option<sys::fi_addr_t> {
        // SAFETY: as in `route`.
        unsafe { self.setup.peers.as_ref()?.read() }.route_at(place)
    }

    pub(super) fn liveness(&self, raw: sys::fi_addr_t) -> Option<&Liveness> {
        // SAFETY: as in `route`.
        unsafe { self.setup.peers.as_ref()?.read() }.liveness_at(raw)
    }

    /// The lane must not be dead.
    pub(super) fn follow_restarts(&self) {
        // SAFETY: as in `route`.
        self.setup
            .peers
            .as_ref()
            .and_then(|peers| unsafe { peers.read() }.slots.as_ref())
            .inspect(|slots| slots.patrol());
    }

    /// Whether a refused connection means only that the peer has yet to start.
    pub(super) fn awaits_server(&self, raw: sys::fi_addr_t) -> bool {
        self.setup.info.quirks().fails_before_server
            && self.liveness(raw).is_some_and(|peer| !peer.has_lived())
    }

    pub(super) fn socket_address(&self, raw: sys::fi_addr_t) -> Option<SocketAddr> {
        // SAFETY: as in `route`.
        unsafe { self.setup.peers.as_ref()?.read() }
            .address_at(raw)?
            .socket_address()
    }

    /// Lets rxd's repairs end what is under way with peers that have gone, such as `lost`.
    pub(super) fn patrol_repairs(&self, lost: Option<sys::fi_addr_t>) {
        if let Some(repairs) = self.setup.repairs.as_ref().filter(|_| !self.is_dead) {
            // SAFETY: the endpoint is open, and a lane is reached only under the lock that
            // serializes it.
            unsafe { repairs.patrol(lost.and_then(|raw| self.socket_address(raw))) };
        }
    }

    pub(super) fn describe(&self, raw: sys::fi_addr_t) -> String {
        // SAFETY: as in `route`.
        let address = self
            .setup
            .peers
            .as_ref()
            .and_then(|peers| unsafe { peers.read() }.address_at(raw));
        address.map_or("this endpoint's queue".into(), ToString::to_string)
    }

    pub(super) fn loss_of(&self, peer: sys::fi_addr_t) -> Error {
        Error::new(
            ErrorKind::Unreachable,
            format!(
                "{} has closed, or its process has ended",
                self.describe(peer)
            ),
        )
    }
}

/// A peer that an operation was waiting for at the last patrol.
pub(super) struct Suspect {
    pub(super) witness: Token,
    /// The peer was absent then. It gets until the next patrol for what it had sent to arrive.
    pub(super) is_absent: bool,
    pub(super) patrols: u32,
}

impl Lane {
    /// A completion has shown that `peer` was alive.
    pub(super) fn note_contact(&mut self, peer: sys::fi_addr_t) {
        if std::mem::replace(&mut self.last_contact, peer) != peer {
            self.liveness(peer).inspect(|peer| peer.note_contact());
        }
    }
}

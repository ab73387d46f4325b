//! Which peer has which slot, and when a slot can go to another.
#![allow(unsafe_code)]

use super::{
    file::{EndpointFile, Owner},
    layout::{Protocol, SLOTS},
    lending::{self, OwnFile},
    names::file_of,
    provider_map::ProviderMap,
    region::{Region, SlotField},
};
use crate::{
    error::{Error, ErrorKind, Result},
    os::process,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The search for peers that have gone may take one part of the time in so many.
const SEARCH_SHARE: u32 = 10;
/// A search that was preempted says little about the next.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Slots {
    pub(super) map: ProviderMap,
    occupants: Vec<Option<Occupant>>,
    /// Slots are given out in turn, so that each rests for as long as it can.
    turn: usize,
    next_search: Instant,
    has_freed: bool,
}

pub(super) struct Occupant {
    /// Its file. Empty once a later endpoint has that name.
    name: Box<[u8]>,
    owner: Owner,
    pub(super) region: Region,
    /// The slot that its messages are said to come from.
    source: usize,
    /// Whose `region` is, unless it was mapped for this slot.
    lender: Option<Arc<OwnFile>>,
    /// The address vector has given the slot out as a `Peer`.
    pub(super) is_held: bool,
    /// How often a probe must still call it absent, because transmits to its predecessor are
    /// unfinished.
    pub(super) absences_owed: u8,
}

impl Occupant {
    /// Whether its name is one that a program chose, not one made of a process id.
    pub(super) fn may_restart(&self) -> bool {
        !self.name.is_empty()
            && !self
                .name
                .starts_with(format!("{}:", self.owner.pid).as_bytes())
    }

    /// For one that has ended. A C program's successor takes over the very file, and must not be
    /// refused.
    pub(super) fn refuse_commands(&self) {
        if self.region.pid() == self.owner.pid {
            self.region.refuse_commands();
        }
    }
}

/// What other threads may be doing in the provider meanwhile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Company {
    None,
    /// They may be sending to held slots.
    Senders,
    /// They may also be changing the endpoints' lists.
    Any,
}

impl Slots {
    pub(super) fn new(map: ProviderMap) -> Self {
        let occupants = std::iter::repeat_with(|| None).take(SLOTS).collect();
        Self {
            map,
            occupants,
            turn: 0,
            next_search: Instant::now(),
            has_freed: false,
        }
    }

    pub(super) fn occupant(&mut self, slot: usize) -> Option<&mut Occupant> {
        // `fi_av_remove`, called through the raw handle, has unmapped it.
        self.occupants
            .get_mut(slot)?
            .take_if(|_| !self.map.is_assigned(slot));
        self.occupants[slot].as_mut()
    }

    /// Whether any slot may have had an earlier occupant.
    pub(super) fn has_freed(&self) -> bool {
        self.has_freed
    }

    pub(super) fn find(&mut self, name: &[u8]) -> Option<usize> {
        (0..SLOTS).find(|&slot| {
            self.occupant(slot)
                .is_some_and(|occupant| *occupant.name == *file_of(name))
        })
    }

    pub(super) fn vacancy(&mut self) -> Option<usize> {
        let turn = self.turn;
        (turn..SLOTS)
            .chain(0..turn)
            .find(|&slot| self.occupant(slot).is_none())
    }

    /// The slot of the endpoint that has `file`, which is given one if need be.
    pub(super) fn admit(
        &mut self,
        name: &[u8],
        file: &EndpointFile,
        company: Company,
    ) -> Result<usize> {
        if file.layout.protocol != self.map.layout.protocol {
            return Err(Error::unsupported(
                "it belongs to another version of libfabric, with another protocol",
            ));
        }
        let namesake = self.find(name);
        if let Some(slot) = namesake.filter(|&slot| {
            self.occupant(slot)
                .is_some_and(|own| own.owner == file.owner)
        }) {
            return Ok(slot);
        }
        let inherited = namesake.filter(|&slot| {
            company == Company::None
                && self.occupant(slot).is_some_and(|own| own.is_held)
                && self.has_ended(slot)
        });
        if company != Company::Any {
            self.free_the_departed();
        }
        let must_move = inherited.is_some_and(|slot| !self.references_to(slot).is_empty());
        let vacancy = match inherited {
            Some(slot) if !must_move => slot,
            _ => self.vacancy().ok_or_else(full)?,
        };
        let lender = lending::borrow(file.owner);
        let region = lender
            .as_ref()
            .map_or_else(|| Region::map(file), |lender| Ok(lender.region))?;
        if let Some(predecessor) = namesake.and_then(|slot| self.occupant(slot)) {
            predecessor.name = Box::default();
        }
        let mut transmits = self
            .map
            .endpoints()
            .flat_map(|endpoint| endpoint.region.transmits());
        let absences_owed =
            if inherited.is_some() && transmits.any(|field| field.get() == inherited) {
                2
            } else {
                0
            };
        drop(transmits);
        match inherited {
            Some(slot) if must_move => self.relocate(slot, vacancy),
            Some(slot) => self.free(slot),
            None => self.turn = (vacancy + 1) % SLOTS,
        }
        let slot = inherited.unwrap_or(vacancy);
        let name = file_of(name).into();
        let is_held = inherited.is_some();
        let owner = file.owner;
        self.occupy(
            slot,
            Occupant {
                name,
                owner,
                region,
                source: slot,
                lender,
                is_held,
                absences_owed,
            },
        );
        for endpoint in self.map.endpoints() {
            endpoint.region.reset(slot, region);
            endpoint.region.agree_on_cma(region);
        }
        Ok(slot)
    }

    pub(super) fn has_ended(&mut self, slot: usize) -> bool {
        self.occupant(slot)
            .is_none_or(|occupant| occupant.owner.has_ended(&occupant.name))
    }

    /// Gives the slot of an endpoint that has ended to the one that has its name now, if there is
    /// one.
    pub(super) fn pass_on(&mut self, slot: usize) -> bool {
        let name = self
            .occupant(slot)
            .map(|occupant| occupant.name.clone())
            .unwrap_or_default();
        let successor = EndpointFile::open(&name)
            .ok()
            .flatten()
            .filter(|file| !file.is_abandoned());
        successor.is_some_and(|file| {
            self.admit(&name, &file, Company::None)
                .is_ok_and(|given| given == slot)
        })
    }

    fn occupy(&mut self, slot: usize, occupant: Occupant) {
        let pid = occupant.owner.pid as u32;
        let is_neighbour =
            pid == std::process::id() || process::ancestors().any(|ancestor| ancestor == pid);
        let name = match &occupant.lender {
            Some(lender) => lender.name.to_vec(),
            // By its own name, the provider would take the mapping for one that is lent, and keep it.
            None if is_neighbour => [b"/", &*occupant.name].concat(),
            None => occupant.name.to_vec(),
        };
        self.map
            .assign(slot, &name, occupant.region, occupant.source);
        if occupant.lender.is_some() && self.map.layout.protocol == Protocol::V4 {
            occupant.region.agree_on_cma_with_itself();
        }
        self.occupants[slot] = Some(occupant);
        self.count();
    }

    fn count(&self) {
        let count = self.occupants.iter().flatten().count();
        self.map.set_count(count);
        for endpoint in self.map.endpoints() {
            endpoint.region.share_segments(count);
        }
    }

    fn references(&self) -> impl Iterator<Item = SlotField> {
        self.map
            .endpoints()
            .flat_map(|endpoint| endpoint.references())
    }

    fn references_to(&self, slot: usize) -> Vec<SlotField> {
        self.references()
            .filter(|field| field.get() == Some(slot))
            .collect()
    }

    /// Moves an endpoint that has ended, with its unread messages and the transmits that it never
    /// answered.
    fn relocate(&mut self, from: usize, to: usize) {
        for field in self.references_to(from) {
            field.set(to);
        }
        for endpoint in self.map.endpoints() {
            endpoint.region.copy_peer_data(from, to);
        }
        if let Some(occupant) = self.occupants[from].take() {
            self.occupy(
                to,
                Occupant {
                    is_held: false,
                    ..occupant
                },
            );
        }
    }

    /// Frees each slot that is not held, that nothing in the provider names, and whose peer cannot
    /// use it again. Until then, its mapping also keeps the peer's file from giving its memory
    /// back.
    pub(super) fn free_the_departed(&mut self) {
        let start = Instant::now();
        if start < self.next_search && self.vacancy().is_some() {
            return;
        }
        let mut departed = Vec::new();
        for slot in 0..SLOTS {
            if self.occupant(slot).is_some_and(|own| !own.is_held)
                && (!self.has_met(slot) || self.has_ended(slot))
            {
                departed.push(slot);
            }
        }
        if !departed.is_empty() {
            // Only now: a peer may have sent until it ended.
            let mut is_named = [false; SLOTS];
            for slot in self.references().filter_map(SlotField::get) {
                is_named[slot] = true;
                is_named[self.occupants[slot]
                    .as_ref()
                    .map_or(slot, |occupant| occupant.source)] = true;
            }
            for slot in departed.into_iter().filter(|&slot| !is_named[slot]) {
                self.free(slot);
            }
        }
        self.next_search = Instant::now() + LONGEST_PAUSE.min(start.elapsed() * SEARCH_SHARE);
    }

    /// Lets `slot` go to another peer, once its own has closed.
    pub(super) fn release(&mut self, slot: usize) {
        if let Some(occupant) = self.occupant(slot) {
            occupant.is_held = false;
        }
        // The memory of its file comes back now, not with the next peer.
        if self.has_ended(slot) {
            self.next_search = Instant::now();
        }
        self.free_the_departed();
    }

    /// Whether a search is due, for callers that peers can make ask again and again.
    pub(super) fn may_search(&self) -> bool {
        Instant::now() >= self.next_search
    }

    fn has_met(&self, slot: usize) -> bool {
        let mut regions = self.map.endpoints().map(|endpoint| endpoint.region);
        regions.any(|region| region.has_greeted(slot) || region.remote_slot(slot).is_some())
    }

    /// For a vector that is about to close. 2.0 would unmap what is lent, and keep the rest.
    pub(super) fn free_all(&mut self) {
        for slot in 0..SLOTS {
            if self.occupant(slot).is_some() {
                self.free(slot);
            }
        }
    }

    fn free(&mut self, slot: usize) {
        let Some(occupant) = self.occupants[slot].take() else {
            return;
        };
        self.map.unassign(slot);
        self.has_freed = true;
        self.count();
        if occupant.lender.is_none() {
            // SAFETY: the provider reaches the mapping only through the slot, and the callers found
            // nothing that names it.
            unsafe { occupant.region.unmap() };
        }
    }
}

fn full() -> Error {
    let message = format!(
        "shm takes {SLOTS} peers in an address vector. One that was removed, or never inserted, counts until it has \
         closed and its messages have been received"
    );
    Error::new(ErrorKind::Exhausted, message)
}

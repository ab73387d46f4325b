//! Peers, and the table that turns them into the provider's numbers and back.

use super::Address;
use crate::{
    error::{Error, Result},
    provider::{Liveness, shm::PeerMap},
    sync::{lock::ReadMostly, unique_id},
    take::take_all_if,
};
use libfabric_sys::fi_addr_t;
use rustc_hash::FxHashMap;
use std::{collections::HashMap, fmt, num::NonZeroU64, sync::Arc};

/// An address that was inserted into an address vector. It is checked at each use: with another
/// vector, or after its removal, it gives an error.
#[doc(alias = "fi_addr_t")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
// A stamp that differs with each insertion, over the index. A stamp recurs after 2^32 insertions,
// but the index is checked too, so a stale peer that is mistaken then still names an entry of the
// vector.
pub struct Peer(NonZeroU64);

impl Peer {
    fn new(index: u32) -> Self {
        Self(
            NonZeroU64::new(unique_id() << 32 | u64::from(index))
                .unwrap_or_else(|| Self::new(index).0),
        )
    }

    /// How many different addresses were inserted before this one: its rank, if they were inserted
    /// in rank order. A receive context that has been named counts as an address.
    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as u32 as usize
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.index())
    }
}

pub(crate) type PeerTable = ReadMostly<Peers>;

#[derive(Default)]
pub(crate) struct Peers {
    routes: Vec<Route>,
    records: Vec<Record>,
    by_raw: FxHashMap<u64, u32>,
    by_address: HashMap<Address, u32>,
    /// The entries that stand for receive contexts, by the entry of their endpoint.
    contexts: FxHashMap<u64, Vec<u32>>,
    /// Where the library chooses the provider's numbers, and so can use one again.
    pub(crate) slots: Option<Arc<PeerMap>>,
    /// Numbers that no peer has any more, and that an operation may still name.
    retiring: Vec<fi_addr_t>,
}

/// The part of an entry that each operation reads.
struct Route {
    /// `None` once it has been removed.
    peer: Option<Peer>,
    raw: fi_addr_t,
}

#[derive(Clone)]
struct Record {
    address: Address,
    insertions: usize,
    liveness: Option<Arc<Liveness>>,
}

impl Peers {
    pub(super) fn table(slots: Option<Arc<PeerMap>>) -> PeerTable {
        ReadMostly::new(Self {
            slots,
            ..Self::default()
        })
    }

    #[inline(always)]
    pub(crate) fn route(&self, peer: Peer) -> Option<fi_addr_t> {
        self.routes
            .get(peer.index())
            .filter(|route| route.peer.map_or(0, |own| own.0.get()) == peer.0.get())
            .map(|route| route.raw)
    }

    pub(crate) fn checked_route(&self, peer: Peer) -> Result<fi_addr_t> {
        let stranger = || {
            Error::invalid(format!(
                "{peer:?} belongs to another address vector, or has been removed"
            ))
        };
        self.route(peer).ok_or_else(stranger)
    }

    pub(crate) fn route_at(&self, index: usize) -> Option<fi_addr_t> {
        self.routes
            .get(index)
            .filter(|route| route.peer.is_some())
            .map(|route| route.raw)
    }

    pub(crate) fn peer_at(&self, raw: fi_addr_t) -> Option<Peer> {
        self.routes[*self.by_raw.get(&raw)? as usize].peer
    }

    pub(crate) fn address_at(&self, raw: fi_addr_t) -> Option<&Address> {
        self.by_raw
            .get(&raw)
            .map(|&index| &self.records[index as usize].address)
    }

    pub(crate) fn liveness_at(&self, raw: fi_addr_t) -> Option<&Liveness> {
        self.records[*self.by_raw.get(&raw)? as usize]
            .liveness
            .as_deref()
    }

    /// Begins to watch a peer, unless it was one already.
    pub(super) fn watch(&mut self, peer: Peer, liveness: impl FnOnce() -> Option<Liveness>) {
        let record = &mut self.records[peer.index()];
        if record.insertions == 1 {
            record.liveness = liveness().map(Arc::new);
        }
    }

    pub(super) fn address(&self, peer: Peer) -> Result<&Address> {
        self.checked_route(peer)
            .map(|_| &self.records[peer.index()].address)
    }

    /// How many addresses the provider has been given.
    pub(crate) fn known(&self) -> usize {
        self.routes.len()
    }

    /// Calls `announce` only for an address that the provider has not been given.
    pub(super) fn insert(
        &mut self,
        address: &Address,
        announce: impl FnOnce() -> Result<fi_addr_t>,
    ) -> Result<Peer> {
        let index = match self.by_address.get(address) {
            Some(&index) => index,
            None => {
                let index = u32::try_from(self.known())
                    .map_err(|_| Error::from_code("fi_av_insert", libc::ENOSPC))?;
                let raw = announce()?;
                self.routes.push(Route { peer: None, raw });
                self.records.push(Record {
                    address: address.clone(),
                    insertions: 0,
                    liveness: None,
                });
                self.by_raw.insert(raw, index);
                self.by_address.insert(address.clone(), index);
                index
            }
        };
        self.records[index as usize].insertions += 1;
        Ok(*self.routes[index as usize]
            .peer
            .get_or_insert_with(|| Peer::new(index)))
    }

    /// The provider's number for `address`, unless that has been retired.
    pub(super) fn number_of(&self, address: &Address) -> Option<fi_addr_t> {
        let index = *self.by_address.get(address)?;
        Some(self.routes[index as usize].raw).filter(|raw| self.by_raw.get(raw) == Some(&index))
    }

    /// Inserts `address` under this number, which need not be the one that it has had.
    pub(super) fn insert_at(&mut self, address: &Address, raw: fi_addr_t) -> Result<Peer> {
        // shm ignores a name's scheme, so one endpoint can have several.
        let address = &self.address_at(raw).unwrap_or(address).clone();
        let former = self.number_of(address);
        let peer = self.insert(address, || Ok(raw))?;
        self.routes[peer.index()].raw = raw;
        self.by_raw.insert(raw, peer.index() as u32);
        self.retiring.retain(|&other| other != raw);
        self.retiring.extend(former.filter(|&former| former != raw));
        if let Some(slots) = &self.slots {
            self.records[peer.index()].liveness = Some(Arc::new(slots.liveness(raw)));
        }
        Ok(peer)
    }

    pub(super) fn retiring(&self) -> &[fi_addr_t] {
        &self.retiring
    }

    /// Forgets whose number `raw` was. False if that has been inserted again.
    pub(super) fn retire(&mut self, raw: fi_addr_t) -> bool {
        let was_retiring = !take_all_if(&mut self.retiring, |other| *other == raw).is_empty();
        if let Some(index) = was_retiring.then(|| self.by_raw.remove(&raw)).flatten() {
            self.records[index as usize]
                .liveness
                .take_if(|_| self.routes[index as usize].raw == raw);
        }
        was_retiring
    }

    /// The entry of the address itself, which is also that of its first receive context.
    fn endpoint_of(&self, peer: Peer) -> Result<u32> {
        Ok(self.by_address[self.address(peer)?])
    }

    /// `number` turns the provider's number for an endpoint into that for one of its receive
    /// contexts.
    pub(super) fn context(
        &mut self,
        peer: Peer,
        number: impl FnOnce(fi_addr_t) -> fi_addr_t,
    ) -> Result<Peer> {
        let endpoint = self.endpoint_of(peer)?;
        let raw = number(self.routes[endpoint as usize].raw);
        let index = match self.by_raw.get(&raw) {
            Some(&index) => index,
            None => {
                let index = u32::try_from(self.known())
                    .map_err(|_| Error::from_code("fi_rx_addr", libc::ENOSPC))?;
                self.routes.push(Route { peer: None, raw });
                self.records.push(Record {
                    insertions: 0,
                    ..self.records[endpoint as usize].clone()
                });
                self.by_raw.insert(raw, index);
                self.contexts
                    .entry(endpoint.into())
                    .or_default()
                    .push(index);
                index
            }
        };
        Ok(*self.routes[index as usize]
            .peer
            .get_or_insert_with(|| Peer::new(index)))
    }

    pub(super) fn remove(&mut self, peer: Peer) -> Result<()> {
        if self.endpoint_of(peer)? as usize != peer.index() {
            return Err(Error::invalid(format!(
                "{peer:?} is a receive context, and is removed with its endpoint"
            )));
        }
        let record = &mut self.records[peer.index()];
        record.insertions -= 1;
        if record.insertions == 0 {
            self.routes[peer.index()].peer = None;
            if self.slots.is_some() {
                self.retiring.push(self.routes[peer.index()].raw);
            }
            let contexts = self
                .contexts
                .get(&(peer.index() as u64))
                .into_iter()
                .flatten();
            for &index in contexts {
                self.routes[index as usize].peer = None;
            }
        }
        Ok(())
    }
}

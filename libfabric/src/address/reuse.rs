//! Inserting and removing where the provider has few numbers, so that one peer's must go to
//! another.
//!
//! A number is reused only once no operation and no unread completion has it. The provider's own
//! records are `PeerMap`'s concern.

use super::{Address, AddressVector, Peer, vector::not_open};
use crate::{
    error::Result,
    provider::shm::{PeerMap, neighbours},
    sync::Threading,
};

impl<M: Threading> AddressVector<M> {
    pub(super) fn insert_in_slot(&self, slots: &PeerMap, address: &Address) -> Result<Peer> {
        let name = address.as_raw_bytes();
        self.release_slots(slots)?;
        let hold = |peers: &mut super::peer::Peers| {
            let raw = slots.hold(name).map_err(|error| error.context(address))?;
            raw.or(peers.number_of(address))
                .ok_or_else(|| not_open(address))
        };
        if slots.has_reused_numbers()
            && self.edit(|peers| Ok(Some(hold(peers)?) != peers.number_of(address)))?
        {
            // What is still in a queue came from the number's last owner.
            self.0.domain.0.drivers.peers_in_use(&self.0.peers);
        }
        neighbours::inserting(self.0.id, name, |_| {
            self.edit(|peers| hold(peers).and_then(|raw| peers.insert_at(address, raw)))
        })
    }

    /// Gives up the numbers of removed peers, but for those that an operation names.
    pub(super) fn release_slots(&self, slots: &PeerMap) -> Result<()> {
        // Read first: no operation can come to name one of these.
        let retiring = self.read(|peers| Ok(peers.retiring().to_vec()))?;
        if retiring.is_empty() {
            return Ok(());
        }
        let in_use = self.0.domain.0.drivers.peers_in_use(&self.0.peers);
        self.edit(|peers| {
            for raw in retiring {
                if !in_use.contains(&raw) && peers.retire(raw) {
                    slots.release(raw);
                }
            }
            Ok(())
        })
    }
}

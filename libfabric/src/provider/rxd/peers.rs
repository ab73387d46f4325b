//! Reaching rxd's records of its peers, and resetting that of one which has gone.
#![allow(unsafe_code)]

use super::mirror::{Endpoint, MOST_RETRIES, NOBODY, PEERS_PER_CHUNK, Peer, Transfer, kind};
use crate::provider::dlist::Link;
use std::{ffi::c_void, mem::offset_of, ptr};

/// The default of `FI_OFI_RXD_MAX_UNACKED`. The next packet each way brings the true value.
const FIRST_WINDOW: u16 = 128;

pub(super) struct Peers {
    endpoint: *mut Endpoint,
    /// rxd frees transfers and packets only for a peer that it gives up on, and then never serves
    /// that one again. So they are moved to this peer, which it is made to give up on.
    scapegoat: *mut Peer,
    /// The contexts of the receives that must be cancelled.
    pub(super) broken: Vec<*mut c_void>,
}

impl Peers {
    /// # Safety
    /// The endpoint is open and serialized whenever a method runs, and closes before this is
    /// dropped.
    pub(super) unsafe fn new(endpoint: *mut Endpoint) -> Self {
        // SAFETY: zero is valid for each field, and the lists are then given their heads.
        unsafe {
            let scapegoat = Box::into_raw(Box::new(std::mem::zeroed::<Peer>()));
            (*scapegoat).retries = MOST_RETRIES + 1;
            Link::clear(&raw mut (*scapegoat).transmits);
            Link::clear(&raw mut (*scapegoat).receives);
            Link::clear(&raw mut (*scapegoat).reads);
            Link::clear(&raw mut (*scapegoat).unacknowledged);
            Self {
                endpoint,
                scapegoat,
                broken: Vec::new(),
            }
        }
    }

    /// It stays valid until the endpoint closes.
    pub(super) fn get(&self, number: u64) -> Option<*mut Peer> {
        let number = usize::try_from(number).ok()?;
        // SAFETY: `new`'s contract, and a chunk is null or whole.
        unsafe {
            let chunk = *(*self.endpoint)
                .peers
                .get(number / PEERS_PER_CHUNK)
                .filter(|chunk| !chunk.is_null())?;
            Some(*chunk.add(number % PEERS_PER_CHUNK)).filter(|peer| !peer.is_null())
        }
    }

    /// The receive or the write of which the peer has sent only a part. Not every version has it in
    /// a list.
    fn unfinished(&self, peer: *mut Peer, number: u64) -> Option<*mut Transfer> {
        // SAFETY: `new`'s contract. The pool keeps its regions, and a free record has a kind of its
        // own.
        unsafe {
            let pool = &*(*self.endpoint).receive_pool.entries;
            let index = usize::from((*peer).current_receive);
            let region =
                (index < pool.count).then(|| *pool.regions.add(index / pool.per_region))?;
            let transfer = (*region)
                .start
                .byte_add(index % pool.per_region * pool.size);
            let has_parts = matches!(
                (*transfer).kind as u8,
                kind::MESSAGE | kind::TAGGED | kind::WRITE
            );
            (has_parts && (*transfer).peer == number && (*transfer).next_segment > 0)
                .then_some(transfer)
        }
    }

    /// If anything waits for the peer, a value that changes as that gets on.
    pub(super) fn progress(&self, number: u64) -> Option<[u64; 2]> {
        let peer = self.get(number)?;
        // SAFETY: `new`'s contract.
        unsafe {
            let is_awaited = (*peer).unacknowledged_count > 0
                || !Link::is_empty(&raw mut (*peer).reads)
                || !(*peer).early.is_null()
                || self.unfinished(peer, number).is_some();
            (is_awaited && (*peer).is_active)
                .then(|| [(*peer).next_received, (*peer).acknowledged[0]])
        }
    }

    /// Fails what is under way with the peer. The next transmit to it starts with a handshake.
    pub(super) fn reset(&mut self, number: u64) {
        let Some(peer) = self.get(number) else { return };
        // SAFETY: `new`'s contract. Each record leaves one list for another from which rxd frees
        // it.
        unsafe {
            let transfers = &raw mut (*self.scapegoat).transmits;
            let packets = &raw mut (*self.scapegoat).unacknowledged;
            if let Some(transfer) = self.unfinished(peer, number) {
                (*transfer).next_segment = 0;
                if (*transfer).kind == kind::WRITE.into() {
                    self.disown(transfer);
                    Link::move_to_front(&raw mut (*transfer).link, transfers);
                } else {
                    // `fi_cancel` finds it there, and no message matches it meanwhile.
                    (*transfer).peer = u64::MAX;
                    Link::move_to_front(
                        &raw mut (*transfer).link,
                        &raw mut (*self.endpoint).receives,
                    );
                    self.broken.push((*transfer).completion.op_context);
                }
            }
            let early = ptr::replace(&raw mut (*peer).early, ptr::null_mut());
            if !early.is_null() {
                Link::remove(&raw mut (*early).link);
                Link::push_front(&raw mut (*(*early).first).link, packets);
                Link::move_all(&raw mut (*early).rest, packets);
                libc::free(early.cast());
            }
            for transfer in
                Link::members::<Transfer>(&raw mut (*peer).transmits, offset_of!(Transfer, link))
            {
                if !(*transfer).unsent.is_null() {
                    Link::push_front(&raw mut (*(*transfer).unsent).link, packets);
                }
                if (*transfer).kind == kind::READ_DATA.into() {
                    self.disown(transfer);
                }
            }
            Link::move_all(&raw mut (*peer).transmits, transfers);
            Link::move_all(&raw mut (*peer).reads, transfers);
            Link::move_all(&raw mut (*peer).unacknowledged, packets);

            let lists = [
                &raw mut (*self.endpoint).active_peers,
                &raw mut (*self.endpoint).greeted_peers,
            ];
            if lists
                .into_iter()
                .any(|list| Link::members(list, 0).any(|member| member == peer))
            {
                Link::remove(&raw mut (*peer).link);
            }
            let peer = &mut *peer;
            peer.our_number = NOBODY;
            peer.is_active = false;
            peer.retries = 0;
            peer.unacknowledged_count = 0;
            peer.next_sent = 0;
            peer.next_received = 0;
            peer.acknowledged = [0, 0];
            peer.receive_window = FIRST_WINDOW;
            peer.transmit_window = FIRST_WINDOW;
        }
    }

    /// Readies a peer's access to be freed as if it were a transmit.
    ///
    /// # Safety
    /// The endpoint is open and serialized.
    unsafe fn disown(&self, transfer: *mut Transfer) {
        // SAFETY: `new`'s contract, and the caller has a live record.
        unsafe {
            // Its error names no operation, and is not that of an inject.
            (*transfer).completion.op_context = self.scapegoat.cast();
            (*self.endpoint).peer_accesses_left += 1;
            (*self.endpoint).accesses_left = (*self.endpoint).accesses_left.saturating_sub(1);
        }
    }

    /// Has rxd free what `reset` took from peers.
    ///
    /// # Safety
    /// rxd has had the completion of every packet that it sent, and looks at its timers next.
    pub(super) unsafe fn hand_back(&self) {
        // SAFETY: `new`'s contract. rxd takes the peer out of the list as it empties it.
        unsafe {
            let scapegoat = self.scapegoat;
            let list = &raw mut (*self.endpoint).greeted_peers;
            let is_idle = Link::is_empty(&raw mut (*scapegoat).transmits)
                && Link::is_empty(&raw mut (*scapegoat).unacknowledged);
            if !is_idle && Link::members(list, 0).all(|member| member != scapegoat) {
                Link::push_front(&raw mut (*scapegoat).link, list);
            }
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // SAFETY: it is from a box, and the endpoint has closed.
        drop(unsafe { Box::from_raw(self.scapegoat) });
    }
}

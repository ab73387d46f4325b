//! Ending an access that its target has refused.
//!
//! The protocol has no word for a refusal: the target closes its window, and asks for the same
//! packet for ever. So that packet becomes a write to nowhere, which any target accepts.
#![allow(unsafe_code)]

use super::mirror::{EmptyWrite, Extended, Header, Packet, Peer, Transfer, kind};
use crate::provider::dlist::Link;
use std::mem::offset_of;

/// Among the flags of a completion: the peer refused the access. libfabric leaves this bit to
/// providers.
pub(crate) const REFUSED: u64 = 1 << 62;

/// # Safety
/// `peer` is live, and its endpoint is serialized.
pub(super) unsafe fn withdraw(peer: *mut Peer, sequence: u64) -> Option<()> {
    // SAFETY: the endpoint is serialized, and udp keeps no hold on a packet that it has sent.
    unsafe {
        let is_access = |kind| {
            matches!(
                kind,
                kind::READ | kind::WRITE | kind::ATOMIC..=kind::COMPARE
            )
        };
        let packet =
            Link::members::<Packet>(&raw mut (*peer).unacknowledged, 0).find(|&packet| {
                is_access((*(*packet).header).kind) && (*(*packet).header).sequence == sequence
            })?;
        let header = *(*packet).header;
        let has_reply = !matches!(header.kind, kind::WRITE | kind::ATOMIC);
        let list = if has_reply {
            &raw mut (*peer).reads
        } else {
            &raw mut (*peer).transmits
        };
        let transfer =
            Link::members::<Transfer>(list, offset_of!(Transfer, link)).find(|&transfer| {
                let has_started = (*transfer).unsent.is_null() && is_access((*transfer).kind as u8);
                has_started && (*transfer).first_sequence == sequence
            })?;
        if has_reply {
            // Among the transmits, and with nothing left to move, it completes once its packet is
            // acknowledged.
            Link::move_to_front(&raw mut (*transfer).link, &raw mut (*peer).transmits);
            (*transfer).kind = kind::READ.into();
            (*transfer).segments = 1;
            (*transfer).done = (*transfer).completion.len;
        }
        (*transfer).completion.flags |= REFUSED;
        (*packet).len = size_of::<EmptyWrite>();
        (*packet).header.cast::<EmptyWrite>().write(EmptyWrite {
            header: Header {
                kind: kind::WRITE,
                flags: 0,
                ..header
            },
            len: 0,
            segments: (*transfer).segments,
            transmit_id: (*transfer).transmit_id.into(),
            pieces: 0,
        });
        Some(())
    }
}

/// A target that was only short of records may serve a read that has been withdrawn. The reply is
/// counted as received, so that rxd takes it for a repeat.
///
/// # Safety
/// As `withdraw`, and `reply` is a whole packet.
pub(super) unsafe fn skip_if_withdrawn(peer: *mut Peer, reply: *mut Extended) {
    // SAFETY: the endpoint is serialized.
    unsafe {
        let mut reads =
            Link::members::<Transfer>(&raw mut (*peer).reads, offset_of!(Transfer, link));
        let is_next = (*reply).header.sequence == (*peer).next_received;
        if is_next && !reads.any(|read| u32::from((*read).transmit_id) == (*reply).transmit_id) {
            (*peer).next_received += 1;
        }
    }
}

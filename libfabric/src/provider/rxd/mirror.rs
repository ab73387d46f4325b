//! The structures of `rxd.h` and `udpx.h`, which are the same in 1.17, 1.22 and 2.6, and those of
//! rxd's packets.

use crate::provider::{
    dlist::{Link, are_empty_lists},
    inspect::{self, WORD},
};
use libfabric_sys as sys;
use nix::sys::socket::{SockaddrStorage, getsockname};
use std::{mem::offset_of, os::fd::RawFd};

pub(super) const VERSION: u8 = 2;
/// The number that no peer has.
pub(super) const NOBODY: u64 = 0;
/// After this many retransmissions, rxd fails a peer's transmits and frees its packets.
pub(super) const MOST_RETRIES: i32 = 50;
pub(super) const PEERS_PER_CHUNK: usize = 1024;

/// The kinds of packet, and of transfer.
pub(super) mod kind {
    pub(crate) const MESSAGE: u8 = 0;
    pub(crate) const TAGGED: u8 = 1;
    pub(crate) const READ: u8 = 2;
    pub(crate) const WRITE: u8 = 4;
    pub(crate) const ATOMIC: u8 = 6;
    pub(crate) const COMPARE: u8 = 8;
    pub(crate) const RTS: u8 = 9;
    pub(crate) const CTS: u8 = 10;
    pub(crate) const ACK: u8 = 11;
    pub(crate) const READ_DATA: u8 = 13;
}

/// `rxd_base_hdr`, with which every packet starts.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) version: u8,
    pub(super) kind: u8,
    pub(super) flags: u16,
    /// The receiver's number for the sender. A handshake leaves it unset.
    pub(super) peer: u32,
    pub(super) sequence: u64,
}

/// `rxd_ack_pkt`, and the start of `rxd_data_pkt`.
#[repr(C)]
pub(super) struct Extended {
    pub(super) header: Header,
    pub(super) transmit_id: u32,
    /// In an acknowledgement.
    pub(super) window: u32,
    _segment: u64,
}

/// `rxd_cts_pkt`, and the start of `rxd_rts_pkt`.
#[repr(C)]
pub(super) struct Handshake {
    _header: Header,
    /// The number that the sender of the RTS has for the other side.
    pub(super) number: u64,
    _rest: u64,
}

/// The length of `rxd_rts_pkt`.
pub(super) const RTS_LEN: usize = 88;

/// A header and an `rxd_sar_hdr`, with no remote memory after them.
#[repr(C)]
pub(super) struct EmptyWrite {
    pub(super) header: Header,
    pub(super) len: u64,
    pub(super) segments: u64,
    pub(super) transmit_id: u32,
    pub(super) pieces: u32,
}

/// `rxd_pkt_entry`.
#[repr(C)]
pub(super) struct Packet {
    pub(super) link: Link,
    /// Its place among the posted ones.
    pub(super) posted: usize,
    _flags: u8,
    pub(super) len: usize,
    _timestamp: u64,
    pub(super) context: [usize; 4],
    _registration: [usize; 2],
    pub(super) peer: u64,
    pub(super) header: *mut Header,
}

/// `rxd_x_entry`.
#[repr(C)]
pub(super) struct Transfer {
    pub(super) peer: u64,
    pub(super) transmit_id: u16,
    pub(super) done: usize,
    pub(super) next_segment: u64,
    pub(super) first_sequence: u64,
    _offset: u64,
    pub(super) segments: u64,
    pub(super) kind: u32,
    _buffers: [u64; 18],
    pub(super) completion: sys::fi_cq_tagged_entry,
    /// Its first packet, until that is sent.
    pub(super) unsent: *mut Packet,
    pub(super) link: Link,
}

/// The start of `rxd_unexp_msg`, which is from `calloc`.
#[repr(C)]
pub(super) struct EarlyMessage {
    pub(super) link: Link,
    pub(super) first: *mut Packet,
    pub(super) rest: Link,
}

/// `rxd_peer`.
#[repr(C)]
pub(super) struct Peer {
    pub(super) link: Link,
    /// Its number for this endpoint; `NOBODY` until the handshake.
    pub(super) our_number: u64,
    pub(super) next_sent: u64,
    pub(super) next_received: u64,
    /// The latest sequence numbers that it has acknowledged, and that this endpoint has.
    pub(super) acknowledged: [u64; 2],
    pub(super) receive_window: u16,
    pub(super) transmit_window: u16,
    pub(super) retries: i32,
    pub(super) unacknowledged_count: u16,
    pub(super) is_active: bool,
    /// The receive that its data packets go to, unless `early` is set.
    pub(super) current_receive: u16,
    /// An early message of which only a part has arrived.
    pub(super) early: *mut EarlyMessage,
    /// With the replies to its reads.
    pub(super) transmits: Link,
    pub(super) receives: Link,
    pub(super) reads: Link,
    pub(super) unacknowledged: Link,
    _out_of_order: Link,
}

/// `rxd_buf_pool`.
#[repr(C)]
pub(super) struct Pool {
    _kind: usize,
    pub(super) entries: *mut Entries,
    endpoint: *mut sys::fid_ep,
}

/// The start of `ofi_bufpool`.
#[repr(C)]
pub(super) struct Entries {
    _free: Link,
    pub(super) size: usize,
    pub(super) count: usize,
    pub(super) regions: *mut *mut Region,
    _sizes: [usize; 6],
    pub(super) per_region: usize,
}

/// The start of `ofi_bufpool_region`.
#[repr(C)]
pub(super) struct Region {
    _lists_and_allocation: [usize; 5],
    pub(super) start: *mut Transfer,
}

/// `rxd_ep`, from after its `util_ep`, whose size depends on the version and the build.
#[repr(C)]
pub(super) struct Endpoint {
    pub(super) udp: *mut sys::fid_ep,
    pub(super) queue: *mut sys::fid_cq,
    receive_size: usize,
    _transmit_size: usize,
    prefixes: [usize; 2],
    _settings: [usize; 4],
    /// How many more transfers it will make records for.
    pub(super) sends_left: usize,
    _receives_left: usize,
    pub(super) accesses_left: usize,
    pub(super) peer_accesses_left: usize,
    _packet_pools: [Pool; 2],
    /// The `posted` field of the oldest packet that udp has been given to fill, or null.
    pub(super) first_posted: *mut usize,
    _last_posted: usize,
    transmit_pool: Pool,
    pub(super) receive_pool: Pool,
    early_messages: [Link; 2],
    pub(super) receives: Link,
    _tagged_receives: Link,
    pub(super) active_peers: Link,
    /// Those that have not answered an RTS.
    pub(super) greeted_peers: Link,
    _control_packets: Link,
    pub(super) peers: [*mut *mut Peer; 1024],
}

/// `udpx_ep`, from after its `util_ep`.
#[repr(C)]
pub(super) struct Udp {
    _reports: [usize; 2],
    pub(super) receives: *mut Ring,
    pub(super) socket: RawFd,
}

/// The start of a circular queue.
#[repr(C)]
pub(super) struct Ring {
    _sizes: [usize; 2],
    pub(super) taken: usize,
    pub(super) added: usize,
}

/// The mirrored parts of a new endpoint and of the one beneath it, if they are as expected.
pub(super) fn locate(ep: *mut sys::fid_ep) -> Option<(*mut Endpoint, *mut Udp)> {
    /// Longer than any `util_ep`.
    const MOST_WORDS: usize = 512;
    let lists = offset_of!(Endpoint, early_messages) / WORD..offset_of!(Endpoint, peers) / WORD;
    let pools = [
        offset_of!(Endpoint, transmit_pool),
        offset_of!(Endpoint, receive_pool),
    ];
    let words = inspect::words(ep.addr(), MOST_WORDS);
    let (at, own) = words.windows(lists.end).enumerate().find(|&(at, own)| {
        pools
            .iter()
            .all(|pool| own[(pool + offset_of!(Pool, endpoint)) / WORD] == ep.addr())
            && are_empty_lists(&own[lists.clone()], ep.addr() + (at + lists.start) * WORD)
            && own[offset_of!(Endpoint, prefixes) / WORD..].starts_with(&[0, 0])
    })?;

    let udp = own[offset_of!(Endpoint, udp) / WORD] + at * WORD;
    let [_, _, ring, socket] = inspect::words(udp, 4)[..] else {
        return None;
    };
    let [size, mask, 0, posted] = inspect::words(ring, 4)[..] else {
        return None;
    };
    let is_udp = size == mask.wrapping_add(1)
        && posted == own[offset_of!(Endpoint, receive_size) / WORD].min(size);
    let is_udp = is_udp && getsockname::<SockaddrStorage>(socket as RawFd).is_ok();
    is_udp.then(|| {
        (
            ep.wrapping_byte_add(at * WORD).cast(),
            std::ptr::with_exposed_provenance_mut(udp),
        )
    })
}

//! Mending an endpoint of rxd from within, since no call or parameter keeps it off its faulty
//! paths.
//!
//! Datagrams are read here in udp's place, so that each is screened, with its source, before rxd
//! sees it. All of this runs within the provider's calls or right beside them, and so under the
//! lock of the endpoint's queues.
#![allow(unsafe_code)]

use super::{
    IGNORED_RTS, INQUIRY,
    mirror::{EmptyWrite, Endpoint, Packet, Peer, Transfer, kind, locate},
    peers::Peers,
    sessions::{Sessions, Verdict},
};
use crate::{
    ffi::fid::Fid,
    provider::{dlist::Link, ip_probe::ip_address},
};
use libfabric_sys as sys;
use nix::sys::socket::{MsgFlags, SockaddrStorage, recvfrom, sendto};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    ffi::c_void,
    mem::offset_of,
    net::SocketAddr,
    os::fd::RawFd,
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

/// Half of what a pool of records can hold. A target loses one to each refusal.
const RECORDS: usize = 32_000;
/// What rxd posts for a datagram is at least this long, as is the longest that udp sends.
const DATAGRAM_LEN: usize = 1472;
/// So that a flood of foreign datagrams does not keep a poll from returning.
const MOST_IGNORED: usize = 64;
/// Both of an endpoint's lanes pass on each of the engine's patrols.
const BETWEEN_PATROLS: Duration = Duration::from_millis(100);

#[repr(C)]
pub(crate) struct Repairs {
    /// The table of udp's queue. It comes first, so that the queue leads here.
    queue_calls: sys::fi_ops_cq,
    message_calls: sys::fi_ops_msg,
    read: unsafe extern "C" fn(*mut sys::fid_cq, *mut c_void, usize) -> isize,
    ep: *mut sys::fid_ep,
    endpoint: *mut Endpoint,
    socket: RawFd,
    /// Never held across a call into the provider.
    sessions: Mutex<Sessions>,
    last_patrol: Mutex<Instant>,
}

// SAFETY: what its pointers lead to is reached only under the lock of the endpoint's queues.
unsafe impl Send for Repairs {}
// SAFETY: as for `Send`.
unsafe impl Sync for Repairs {}

impl Repairs {
    /// `None` if the endpoint is not laid out as expected, and is left alone.
    ///
    /// # Safety
    /// `fid` is an endpoint of rxd over udp that has just been enabled, and is serialized.
    pub(crate) unsafe fn install(fid: &Fid) -> Option<Arc<Self>> {
        let (endpoint, udp) = locate(fid.raw())?;
        // SAFETY: `locate` checked the layout; the endpoint keeps the tables until it has closed
        // what uses them.
        unsafe {
            let queue = (*endpoint).queue;
            let ep = (*endpoint).udp;
            let repairs = Arc::new(Self {
                queue_calls: sys::fi_ops_cq {
                    read: Some(read_completion),
                    ..*(*queue).ops
                },
                message_calls: sys::fi_ops_msg {
                    recv: Some(post_nothing),
                    ..*(*ep).msg
                },
                read: (*(*queue).ops).read?,
                ep: fid.raw(),
                endpoint,
                socket: (*udp).socket,
                sessions: Mutex::new(Sessions::new(Peers::new(endpoint))),
                last_patrol: Mutex::new(Instant::now()),
            });
            fid.keep(repairs.clone());
            (*queue).ops = Arc::as_ptr(&repairs).cast_mut().cast();
            (*ep).msg = (&raw const repairs.message_calls).cast_mut();
            // With no buffers, udp leaves its socket alone.
            (*(*udp).receives).taken = (*(*udp).receives).added;
            (*endpoint).sends_left = RECORDS;
            (*endpoint).accesses_left = RECORDS;
            (*endpoint).peer_accesses_left = RECORDS;
            Some(repairs)
        }
    }

    /// Runs `post`, which gives the provider a receive that is no peek.
    ///
    /// # Safety
    /// The endpoint is open and serialized.
    pub(crate) unsafe fn around_receive(&self, post: impl FnOnce() -> isize) -> isize {
        // SAFETY: the caller's contract; posting a receive neither adds nor removes a peer.
        unsafe {
            let mut current = SmallVec::<[_; 16]>::new();
            for peer in Link::members::<Peer>(&raw mut (*self.endpoint).active_peers, 0) {
                // A refusal leaves the window at 0, by which taking an early message would divide.
                (*peer).receive_window = (*peer).receive_window.max(1);
                if (*peer).early.is_null() {
                    current.push((peer, (*peer).current_receive));
                }
            }
            let code = post();
            // Taking an early message would send the rest of the transfer that is now arriving to
            // the same buffer.
            for (peer, receive) in current {
                (*peer).current_receive = receive;
            }
            code
        }
    }

    /// Runs `post`, which gives the provider an atomic to `address` that fetches.
    ///
    /// # Safety
    /// The endpoint is open and serialized.
    pub(crate) unsafe fn around_fetch(
        &self,
        address: Option<SocketAddr>,
        post: impl FnOnce() -> isize,
    ) -> isize {
        let peer = || address.and_then(|address| self.sessions.lock().peer_at(address));
        // SAFETY: the caller's contract. A transfer that is not sent has its packet, which begins
        // as an `EmptyWrite`.
        unsafe {
            // With the window closed it is only queued, so that its count of segments can be set
            // first.
            let window = peer().map(|peer| (peer, std::mem::take(&mut (*peer).transmit_window)));
            let code = self.around_transmit(address, post);
            if let Some(peer) = peer().filter(|_| code == 0) {
                if let Some(fetch) =
                    Link::last::<Transfer>(&raw mut (*peer).transmits, offset_of!(Transfer, link))
                {
                    if !(*fetch).unsent.is_null() {
                        (*fetch).segments = 1;
                        (*(*(*fetch).unsent).header.cast::<EmptyWrite>()).segments = 1;
                    }
                }
            }
            if let Some((peer, window)) = window {
                (*peer).transmit_window = window;
            }
            code
        }
    }

    /// Runs `post`, which gives the provider a transmit to `address`.
    ///
    /// # Safety
    /// The endpoint is open and serialized.
    pub(crate) unsafe fn around_transmit(
        &self,
        address: Option<SocketAddr>,
        post: impl FnOnce() -> isize,
    ) -> isize {
        // SAFETY: the caller's contract; a peer that awaits an answer to its RTS has that packet.
        unsafe {
            let mut window = None;
            if let Some(peer) = address.and_then(|address| self.sessions.lock().peer_at(address)) {
                if let Some(last) =
                    Link::last::<Transfer>(&raw mut (*peer).transmits, offset_of!(Transfer, link))
                {
                    if (!(*last).unsent.is_null() || (*last).done < (*last).completion.len)
                        && (*peer).is_active
                    {
                        // It would overtake one that waits.
                        window = Some((peer, std::mem::take(&mut (*peer).transmit_window)));
                    }
                }
            }
            let last_greeted = || Link::last::<Peer>(&raw mut (*self.endpoint).greeted_peers, 0);
            let before = last_greeted();
            let code = post();
            if let Some(peer) = last_greeted().filter(|&peer| Some(peer) != before) {
                if let Some((rts, address)) =
                    Link::last::<Packet>(&raw mut (*peer).unacknowledged, 0).zip(address)
                {
                    self.sessions.lock().record((*rts).peer, address);
                }
            }
            if let Some((peer, window)) = window {
                (*peer).transmit_window = window;
            }
            code
        }
    }

    /// Fails what is under way with peers that have gone, of which `lost` is known to be one.
    ///
    /// # Safety
    /// The endpoint is open and serialized.
    pub(crate) unsafe fn patrol(&self, lost: Option<SocketAddr>) {
        let mut sessions = self.sessions.lock();
        if let Some(address) = lost {
            sessions.end(address);
        }
        if self.last_patrol.lock().elapsed() > BETWEEN_PATROLS {
            *self.last_patrol.lock() = Instant::now();
            sessions.patrol(|address| self.tell(&address.into(), &INQUIRY));
        }
        let broken = std::mem::take(&mut sessions.peers.broken);
        drop(sessions);
        for context in broken {
            // SAFETY: the caller's contract.
            unsafe { sys::fi_cancel(self.ep.cast(), context) };
        }
    }

    /// Sends a datagram of our own, which may be lost like any other.
    fn tell(&self, address: &SockaddrStorage, datagram: &[u8]) {
        let _ = sendto(self.socket, datagram, address, MsgFlags::MSG_DONTWAIT);
    }

    /// Fills the oldest posted buffer with the next datagram that rxd may see.
    ///
    /// # Safety
    /// rxd is making progress, and has had the completion of every packet that it sent.
    unsafe fn receive(&self) -> Option<sys::fi_cq_msg_entry> {
        // SAFETY: the caller's contract; a posted packet has an aligned buffer that nothing else
        // uses.
        unsafe {
            let posted = Some((*self.endpoint).first_posted).filter(|posted| !posted.is_null())?;
            let packet = posted.byte_sub(offset_of!(Packet, posted)).cast::<Packet>();
            for _ in 0..MOST_IGNORED {
                let buffer = slice::from_raw_parts_mut((*packet).header.cast(), DATAGRAM_LEN);
                let (len, source) = recvfrom::<SockaddrStorage>(self.socket, buffer).ok()?;
                let source = source?;
                match self
                    .sessions
                    .lock()
                    .screen((*packet).header, len, ip_address(source)?)
                {
                    Verdict::Admit => {
                        let op_context = (&raw mut (*packet).context).cast();
                        return Some(sys::fi_cq_msg_entry {
                            op_context,
                            flags: sys::FI_RECV,
                            len,
                        });
                    }
                    Verdict::Ignore => {}
                    Verdict::Disown => self.tell(&source, &IGNORED_RTS),
                }
            }
            None
        }
    }
}

/// Stands for `fi_recv` on udp. rxd keeps a list of the buffers itself.
extern "C" fn post_nothing(
    _: *mut sys::fid_ep,
    _: *mut c_void,
    _: usize,
    _: *mut c_void,
    _: u64,
    _: *mut c_void,
) -> isize {
    0
}

/// Stands for `fi_cq_read` on udp's queue, of which rxd asks for one entry at a time.
///
/// # Safety
/// The provider calls it, as it would the function that it replaces.
unsafe extern "C" fn read_completion(
    queue: *mut sys::fid_cq,
    entry: *mut c_void,
    count: usize,
) -> isize {
    // SAFETY: the queue's table is the start of a `Repairs`, and each context is within a `Packet`.
    // udp completes a send as it is posted, so with its queue empty rxd has had them all.
    unsafe {
        let repairs = &*(*queue).ops.cast::<Repairs>();
        let entry = entry.cast::<sys::fi_cq_msg_entry>();
        let found = (repairs.read)(queue, entry.cast(), count);
        if found == 1 {
            let sent = (*entry)
                .op_context
                .byte_sub(offset_of!(Packet, context))
                .cast::<Packet>();
            if (*(*sent).header).kind == kind::CTS {
                repairs.sessions.lock().record_caller((*sent).peer);
            }
        } else if found == -sys::FI_EAGAIN as isize {
            if let Some(received) = repairs.receive() {
                entry.write(received);
                return 1;
            }
            repairs.sessions.lock().peers.hand_back();
        }
        found
    }
}

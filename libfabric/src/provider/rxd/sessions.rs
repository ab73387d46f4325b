//! Who is at the other end of each of rxd's peer numbers.
//!
//! rxd believes the number in a packet, and never ends a session. So it takes what was meant for an
//! earlier owner of its port as some peer's, and acknowledges the messages of a restarted peer as
//! repeats. Here a packet must come from where its handshake did, and a session ends when its peer
//! has gone or begins another.
#![allow(unsafe_code)]

use super::{
    IGNORED_RTS, INQUIRY,
    mirror::{Extended, Handshake, Header, MOST_RETRIES, NOBODY, Peer, RTS_LEN, VERSION, kind},
    peers::Peers,
    refusals::{skip_if_withdrawn, withdraw},
};
use crate::provider::{
    ip_probe,
    liveness::{Presence, Probe},
};
use rustc_hash::FxHashMap;
use std::{collections::HashMap, net::SocketAddr};

/// rxd waits 2 to the power of its count of retries, in milliseconds.
const RETRIES_WHILE_PRESENT: i32 = 7;
/// About 2 s.
const PATROLS_BETWEEN_INQUIRIES: u8 = 10;

pub(super) enum Verdict {
    Admit,
    Ignore,
    /// Its sender has a session that this endpoint has not, and is told so by `IGNORED_RTS`.
    Disown,
}

pub(super) struct Sessions {
    pub(super) peers: Peers,
    by_number: FxHashMap<u64, Session>,
    numbers: HashMap<SocketAddr, u64>,
    /// Where the latest RTS came from.
    caller: Option<SocketAddr>,
}

struct Session {
    address: SocketAddr,
    /// While it is awaited: how far it had got at the last patrol.
    progress: Option<[u64; 2]>,
    probe: Option<Box<dyn Probe>>,
    is_absent: bool,
    /// Patrols since it was last sent `INQUIRY`.
    uninquired: u8,
}

impl Sessions {
    pub(super) fn new(peers: Peers) -> Self {
        Self {
            peers,
            by_number: FxHashMap::default(),
            numbers: HashMap::new(),
            caller: None,
        }
    }

    pub(super) fn record(&mut self, number: u64, address: SocketAddr) {
        self.by_number.insert(
            number,
            Session {
                address,
                progress: None,
                probe: None,
                is_absent: false,
                uninquired: 0,
            },
        );
        self.numbers.insert(address, number);
    }

    /// rxd has answered the latest RTS, whose sender it calls `number`.
    pub(super) fn record_caller(&mut self, number: u64) {
        if let Some(address) = self.caller.take() {
            self.record(number, address);
        }
    }

    pub(super) fn peer_at(&self, address: SocketAddr) -> Option<*mut Peer> {
        self.peers.get(*self.numbers.get(&address)?)
    }

    pub(super) fn end(&mut self, address: SocketAddr) {
        if let Some(&number) = self.numbers.get(&address) {
            self.peers.reset(number);
        }
    }

    /// Whether rxd may see a datagram, since it trusts every length, kind and number.
    ///
    /// # Safety
    /// `packet` is aligned and has `len` bytes.
    pub(super) unsafe fn screen(
        &mut self,
        packet: *mut Header,
        len: usize,
        source: SocketAddr,
    ) -> Verdict {
        let admit_if = |is_sound| {
            if is_sound {
                Verdict::Admit
            } else {
                Verdict::Ignore
            }
        };
        if len < size_of::<Header>() {
            return Verdict::Ignore;
        }
        // SAFETY: the caller's contract, each cast is to what `len` has room for, and `Peers` gives
        // live peers.
        unsafe {
            let header = *packet;
            let known = self.peer_at(source);
            let established = known.filter(|&peer| (*peer).our_number != NOBODY);
            let disown_unless_known = || match known {
                // A handshake that is under way will tell it.
                Some(peer) if (*peer).is_active || (*peer).unacknowledged_count > 0 => {
                    Verdict::Ignore
                }
                _ => Verdict::Disown,
            };
            match (header.version, header.kind) {
                (0, kind::RTS) if established.is_some() && len == IGNORED_RTS.len() => {
                    self.end(source);
                    Verdict::Ignore
                }
                (0, kind::RTS) if len == INQUIRY.len() => disown_unless_known(),
                (VERSION, kind::RTS) if len == RTS_LEN => {
                    // A peer repeats its RTS only until it is answered, and sends nothing else
                    // before.
                    if let Some(peer) = established {
                        if ((*peer).next_received, (*peer).acknowledged[0]) != (0, 0)
                            || (*peer).our_number != (*packet.cast::<Handshake>()).number
                        {
                            self.end(source);
                        }
                    }
                    self.caller = Some(source);
                    Verdict::Admit
                }
                (VERSION, kind::CTS) if len == size_of::<Handshake>() => {
                    let number = (*packet.cast::<Handshake>()).number;
                    let is_awaited =
                        |peer: *mut Peer| !(*peer).is_active && (*peer).unacknowledged_count > 0;
                    let is_awaited = self.peers.get(number).is_some_and(is_awaited);
                    is_awaited.then(|| self.record(number, source));
                    admit_if(is_awaited)
                }
                (
                    VERSION,
                    kind::MESSAGE..=kind::READ | kind::WRITE | kind::ATOMIC..=kind::COMPARE,
                )
                | (VERSION, kind::ACK..=kind::READ_DATA) => {
                    let is_own = self
                        .by_number
                        .get(&header.peer.into())
                        .is_some_and(|own| own.address == source);
                    let peer = self
                        .peers
                        .get(header.peer.into())
                        .filter(|&peer| is_own && (*peer).is_active);
                    let Some(peer) = peer else {
                        return disown_unless_known();
                    };
                    let is_whole = header.kind < kind::ACK || len >= size_of::<Extended>();
                    match header.kind {
                        kind::ACK if is_whole && (*packet.cast::<Extended>()).window == 0 => {
                            withdraw(peer, header.sequence);
                        }
                        kind::READ_DATA if is_whole => skip_if_withdrawn(peer, packet.cast()),
                        _ => {}
                    }
                    admit_if(is_whole)
                }
                _ => Verdict::Ignore,
            }
        }
    }

    /// Ends the sessions that are stuck on a peer that has gone. No operation need name that peer:
    /// it may have been halfway through a message for a receive from anyone.
    ///
    /// A probe cannot tell a peer from the next owner of its port, so `inquire` sends `INQUIRY`.
    pub(super) fn patrol(&mut self, inquire: impl Fn(SocketAddr)) {
        for (&number, session) in &mut self.by_number {
            let progress = self.peers.progress(number);
            let stands = std::mem::replace(&mut session.progress, progress) == progress
                && progress.is_some();
            let Some(peer) = self.peers.get(number).filter(|_| stands) else {
                session.probe = None;
                session.is_absent = false;
                session.uninquired = 0;
                continue;
            };
            if session.uninquired == 0 {
                inquire(session.address);
            }
            session.uninquired = (session.uninquired + 1) % PATROLS_BETWEEN_INQUIRIES;
            let presence = session
                .probe
                .get_or_insert_with(|| ip_probe::udp_at(session.address, &IGNORED_RTS))
                .look();
            // SAFETY: `Peers` gives live peers.
            let retries = unsafe { &mut (*peer).retries };
            match presence {
                Presence::Present => {
                    session.is_absent = false;
                    *retries = RETRIES_WHILE_PRESENT.min(*retries);
                }
                // It gets until the next patrol for what it had sent to arrive.
                Presence::Absent if !std::mem::replace(&mut session.is_absent, true) => {}
                // On another host, silence is all that there is to go by. This comes after a minute
                // and a half.
                Presence::Unknown if *retries < MOST_RETRIES - 4 => {}
                _ => self.peers.reset(number),
            }
        }
    }
}

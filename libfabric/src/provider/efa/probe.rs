//! Asks a peer's device whether its endpoint is still open.
//!
//! The device acknowledges a packet, or says that there is no such queue pair, whatever the peer's
//! process is doing. The packet goes from a queue pair of the library's own, so that no endpoint
//! counts it or waits for it, and the peer's provider drops it as a stranger's.

use super::queue_pair::{Destination, QueuePair};
use crate::{
    os::process::PerProcess,
    provider::liveness::{Liveness, Presence, Probe},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

/// Between the packets to a peer that is present. Each takes one of its receive buffers until it
/// polls.
const INTERVAL: Duration = Duration::from_secs(1);

/// Version 4 of an eager write to no place, which is how the provider itself asks for a handshake.
const EMPTY_WRITE: [u8; 8] = [70, 4, 1 << 4, 0, 0, 0, 0, 0];

/// By device; `None` where none could be opened.
static SENDERS: PerProcess<Mutex<HashMap<String, Option<Sender>>>> = PerProcess::new();

type Answer = Arc<OnceLock<Presence>>;

struct Sender {
    pair: QueuePair,
    sent: u64,
    unanswered: FxHashMap<u64, Answer>,
}

struct DeviceProbe {
    device: String,
    peer: Destination,
    awaited: Option<Answer>,
    last_seen: Option<Instant>,
}

/// For a peer of the domain called `domain`. An address has a random part, so its endpoint has been
/// open.
pub(crate) fn liveness(domain: &str, address: &[u8]) -> Option<Liveness> {
    let device = domain.strip_suffix("-rdm")?.into();
    let probe = DeviceProbe {
        device,
        peer: Destination::of(address)?,
        awaited: None,
        last_seen: None,
    };
    Some(Liveness::with(Box::new(probe), true))
}

impl Sender {
    fn open(device: &str) -> Option<Self> {
        Some(Self {
            pair: QueuePair::open(device)?,
            sent: 0,
            unanswered: FxHashMap::default(),
        })
    }

    fn ask(&mut self, peer: Destination) -> Option<Answer> {
        self.sent += 1;
        self.pair.send(peer, &EMPTY_WRITE, self.sent)?;
        Some(self.unanswered.entry(self.sent).or_default().clone())
    }

    fn collect_answers(&mut self) {
        while let Some((id, code)) = self.pair.poll() {
            let presence = match code {
                // Taken, or refused for want of a buffer.
                0 | 10 => Presence::Present,
                // No such queue pair, a host that has stopped answering, and one that never has.
                9 | 13 | 15 => Presence::Absent,
                _ => Presence::Unknown,
            };
            self.unanswered
                .remove(&id)
                .inspect(|answer| _ = answer.set(presence));
        }
    }
}

impl Probe for DeviceProbe {
    fn look(&mut self) -> Presence {
        if self.last_seen.is_some_and(|time| time.elapsed() < INTERVAL) {
            return Presence::Present;
        }
        let Ok(mut senders) = SENDERS.get().map(Mutex::lock) else {
            return Presence::Unknown;
        };
        let Some(sender) = senders
            .entry(self.device.clone())
            .or_insert_with_key(|device| Sender::open(device))
        else {
            return Presence::Unknown;
        };
        if self.awaited.is_none() {
            self.awaited = sender.ask(self.peer);
        }
        sender.collect_answers();
        let Some(&presence) = self.awaited.as_ref().and_then(|answer| answer.get()) else {
            return Presence::Unknown;
        };
        self.awaited = None;
        self.last_seen = (presence != Presence::Absent).then(Instant::now);
        presence
    }

    fn rest(&mut self) {
        self.awaited = None;
    }
}

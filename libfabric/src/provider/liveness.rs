//! Learning that a peer has gone, which most providers never say.

use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether an endpoint is open at some address. One whose process is stopped, or does not poll, is
/// present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    Absent,
    Unknown,
}

/// Looks for one peer, without its help. It never blocks, and keeps its own pace: it may be asked
/// at any rate.
pub(crate) trait Probe: Send {
    fn look(&mut self) -> Presence;

    /// Nobody wants the answer to a question that is under way.
    fn rest(&mut self) {}
}

/// Makes the probe for an address in the provider's own form, and says whether the endpoint is
/// known to have opened. It sends nothing to another host.
pub(crate) type MakeProbe = fn(&[u8]) -> Option<(Box<dyn Probe>, bool)>;

/// What is known of one peer's life.
pub(crate) struct Liveness {
    /// Until then, an absent peer may be a server that has yet to start.
    has_lived: AtomicBool,
    probe: Mutex<Box<dyn Probe>>,
}

impl Liveness {
    pub(crate) fn new(make: MakeProbe, address: &[u8]) -> Option<Self> {
        let (probe, has_lived) = make(address)?;
        Some(Self::with(probe, has_lived))
    }

    pub(super) fn with(probe: Box<dyn Probe>, has_lived: bool) -> Self {
        Self {
            has_lived: has_lived.into(),
            probe: Mutex::new(probe),
        }
    }

    pub(crate) fn note_contact(&self) {
        self.has_lived.store(true, Relaxed);
    }

    pub(crate) fn has_lived(&self) -> bool {
        self.has_lived.load(Relaxed)
    }

    pub(crate) fn rest(&self) {
        self.probe.lock().rest();
    }

    /// `Absent` only for a peer that was there, and has gone.
    pub(crate) fn presence(&self) -> Presence {
        match self.probe.lock().look() {
            Presence::Present => {
                self.note_contact();
                Presence::Present
            }
            Presence::Absent if self.has_lived.load(Relaxed) => Presence::Absent,
            _ => Presence::Unknown,
        }
    }
}

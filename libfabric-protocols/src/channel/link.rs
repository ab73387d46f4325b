//! One conversation with one peer.

use super::{
    frame::{self, Body, HEADER_LEN, Header, Terms, VERSION},
    ring::FRAME_LEN,
};
use libfabric::{
    Access, Endpoint, Error, ErrorKind, Loan, Op, OpSet, Peer, Persistent, RemoteRegion, Result,
};
use parking_lot::Mutex;
use std::{collections::VecDeque, sync::Arc, time::Duration};

/// What each frame takes of the window, beside its bytes.
const OVERHEAD: u64 = 256;
const PART_LEN: usize = FRAME_LEN - HEADER_LEN;
/// A longer message is read by its receiver.
const LONGEST_COPY: usize = 64 << 10;
pub(super) const LEAST_WINDOW: usize = 4 * LONGEST_COPY;
/// Heartbeats can be stuck behind a long message, so its peer is given this long for each byte.
const NANOSECONDS_PER_BYTE: u64 = 10;

/// A conversation of a [`Channel`](super::Channel) with one peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Link(pub(super) u64);

impl Link {
    pub(super) fn place(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Where a long message's buffer comes back.
pub(super) type Returned = Arc<Mutex<Option<Result<Vec<u8>>>>>;

/// What links send through.
pub(super) struct Wire {
    pub(super) endpoint: Endpoint,
    /// Frames that were posted while their link's own buffer was in use.
    pub(super) others: OpSet<Vec<u8>, Link>,
}

pub(super) enum Arrival {
    Whole(Vec<u8>),
    Offered(RemoteRegion),
    Reading(Op<Vec<u8>>, usize),
}

pub(super) struct LinkState {
    pub(super) id: Link,
    pub(super) peer: Peer,
    /// With no window until the peer has answered.
    pub(super) theirs: Terms,
    /// Why it has ended.
    pub(super) failure: Option<Error>,

    frame: Persistent<Vec<u8>>,
    sent: u32,
    /// How much of the peer's window has ever been taken, and freed.
    spent: u64,
    pub(super) credited: u64,
    pub(super) loans: VecDeque<(Loan<Vec<u8>>, Returned)>,
    pub(super) is_closing: bool,
    has_said_bye: bool,

    pub(super) received: u32,
    /// The same of our window, and how much the peer knows to be free.
    pub(super) charged: u64,
    pub(super) freed: u64,
    reported: u64,
    pub(super) partial: Vec<u8>,
    /// A long message that has yet to be read, and what came after it.
    pub(super) arrivals: VecDeque<Arrival>,

    pub(super) was_heard: bool,
    silence: Duration,
    since_heartbeat: Duration,
}

/// What a message of `len` bytes takes of a window. One that would fill half of that is read only
/// when it is asked for, and takes no room until then.
#[inline]
pub(super) fn charge(len: usize, window: u64) -> u64 {
    match len {
        0..=PART_LEN => len as u64 + OVERHEAD,
        _ if len <= LONGEST_COPY => len as u64 + OVERHEAD * len.div_ceil(PART_LEN) as u64,
        _ if is_oversize(len, window) => OVERHEAD,
        _ => len as u64 + OVERHEAD,
    }
}

pub(super) fn is_oversize(len: usize, window: u64) -> bool {
    len as u64 > window / 2
}

impl LinkState {
    pub(super) fn new(endpoint: &Endpoint, id: Link, peer: Peer) -> Result<Self> {
        Ok(Self {
            id,
            peer,
            theirs: Terms {
                link: 0,
                window: 0,
                timeout_ms: u64::MAX,
            },
            failure: None,
            frame: endpoint.send(peer, Vec::new()).persistent()?,
            sent: 0,
            spent: 0,
            credited: 0,
            loans: VecDeque::new(),
            is_closing: false,
            has_said_bye: false,
            received: 0,
            charged: 0,
            freed: 0,
            reported: 0,
            partial: Vec::new(),
            arrivals: VecDeque::new(),
            was_heard: false,
            silence: Duration::ZERO,
            since_heartbeat: Duration::ZERO,
        })
    }

    /// Never blocks.
    #[inline(always)]
    pub(super) fn transmit(&mut self, wire: &mut Wire, body: Body<'_>) -> Result<()> {
        let header = Header {
            version: VERSION,
            sequence: self.sent,
            link: self.theirs.link,
        };
        self.sent = self.sent.wrapping_add(1);
        match self.frame.try_wait()? {
            Some(buffer) => {
                frame::write(buffer, header, body);
                self.frame.start()
            }
            None => wire.transmit(self.id, self.peer, header, body),
        }
    }

    /// Takes room for a message in the peer's window, if there is any.
    #[inline]
    pub(super) fn take_room(&mut self, len: usize) -> bool {
        let spent = self.spent + charge(len, self.theirs.window);
        let has_room = spent.saturating_sub(self.credited) <= self.theirs.window;
        if has_room {
            self.spent = spent;
        }
        has_room
    }

    /// Sends a message that is short enough to be copied. False if it is not.
    #[inline]
    pub(super) fn send_copy(&mut self, wire: &mut Wire, message: &[u8]) -> Result<bool> {
        match message.len() {
            0..=PART_LEN => self.transmit(wire, Body::Last(message)).map(|()| true),
            len if len <= LONGEST_COPY => self.send_parts(wire, message).map(|()| true),
            _ => Ok(false),
        }
    }

    #[inline(never)]
    fn send_parts(&mut self, wire: &mut Wire, message: &[u8]) -> Result<()> {
        let mut rest = message;
        while let Some((part, after)) = rest
            .split_at_checked(PART_LEN)
            .filter(|(_, after)| !after.is_empty())
        {
            self.control(wire, Body::Part(part))?;
            rest = after;
        }
        self.control(wire, Body::Last(rest))
    }

    pub(super) fn offer(&mut self, wire: &mut Wire, message: Vec<u8>) -> Result<Returned> {
        let loan = Loan::new(&wire.endpoint, message, Access::REMOTE_READ)?;
        self.control(wire, Body::Offer(&loan.remote().to_bytes()))?;
        let returned = Returned::default();
        self.loans.push_back((loan, returned.clone()));
        Ok(returned)
    }

    /// `transmit`, off the fast path.
    #[inline(never)]
    pub(super) fn control(&mut self, wire: &mut Wire, body: Body<'_>) -> Result<()> {
        self.transmit(wire, body)
    }

    /// Frees the room of a message that the program has taken.
    #[inline(always)]
    pub(super) fn free(&mut self, wire: &mut Wire, len: usize, window: u64) -> Result<()> {
        self.freed += charge(len, window);
        // With less than a quarter untold, any message fits once the rest has been taken.
        if self.freed - self.reported < window / 4 {
            Ok(())
        } else {
            self.credit(wire)
        }
    }

    fn credit(&mut self, wire: &mut Wire) -> Result<()> {
        self.reported = self.freed;
        self.since_heartbeat = Duration::ZERO;
        self.control(wire, Body::Credit(self.freed))
    }

    /// Once the link is closing, and every long message has been read.
    pub(super) fn say_bye_if_due(&mut self, wire: &mut Wire) -> Result<()> {
        let is_due = self.is_closing
            && self.loans.is_empty()
            && !std::mem::replace(&mut self.has_said_bye, true);
        if is_due {
            self.control(wire, Body::Bye)
        } else {
            Ok(())
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.loans.is_empty() || matches!(self.arrivals.front(), Some(Arrival::Reading(..)))
    }

    /// Sends a heartbeat if one is due, and fails if the peer has been silent for `timeout`.
    pub(super) fn pass_time(
        &mut self,
        wire: &mut Wire,
        elapsed: Duration,
        timeout: Duration,
    ) -> Result<()> {
        // A long gap is this process's own stop, and no fault of the peer's.
        let silence = self.silence + elapsed.min(timeout / 4);
        self.silence = if std::mem::take(&mut self.was_heard) {
            Duration::ZERO
        } else {
            silence
        };
        let lent = self
            .loans
            .front()
            .map_or(0, |(loan, _)| loan.remote().len());
        let read = if let Some(&Arrival::Reading(_, len)) = self.arrivals.front() {
            len
        } else {
            0
        };
        let allowance =
            Duration::from_nanos((lent.max(read) as u64).saturating_mul(NANOSECONDS_PER_BYTE));
        if self.silence >= timeout.saturating_add(allowance) {
            return Err(Error::new(
                ErrorKind::TimedOut,
                format!("the peer has been silent for {timeout:?}"),
            ));
        }
        self.since_heartbeat += elapsed;
        let is_due = self.since_heartbeat >= Duration::from_millis(self.theirs.timeout_ms / 4);
        if is_due && !self.has_said_bye {
            self.credit(wire)
        } else {
            self.frame.try_wait().map(drop)
        }
    }
}

impl Wire {
    #[cold]
    pub(super) fn transmit(
        &mut self,
        link: Link,
        peer: Peer,
        header: Header,
        body: Body<'_>,
    ) -> Result<()> {
        let mut buffer = Vec::new();
        frame::write(&mut buffer, header, body);
        self.others
            .insert(link, self.endpoint.send(peer, buffer).post()?);
        Ok(())
    }
}

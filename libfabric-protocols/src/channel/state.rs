//! Everything under a channel's lock: its links, and what each frame does to them.

use super::{
    frame::{self, Body, Header, Terms, VERSION},
    link::{Arrival, LEAST_WINDOW, Link, LinkState, Returned, Wire, charge, is_oversize},
    ring::Ring,
};
use crate::{nonce, other_version};
use libfabric::{Address, Endpoint, Error, ErrorKind, OpSet, RemoteRegion, Result};
use std::{
    collections::VecDeque,
    mem,
    task::Waker,
    time::{Duration, Instant},
};

/// How often time is looked at.
pub(super) const TICK: Duration = Duration::from_millis(10);
/// So that a flood does not keep the lock.
const FRAMES_PER_TURN: usize = 256;

/// A message, or the end of its link.
pub(super) type Next = (Link, Result<Vec<u8>>);

/// A message on its way out.
pub(super) enum Sending {
    Unsent(Vec<u8>),
    Lent(Returned),
}

pub(super) struct State {
    ring: Ring,
    links: Links,
    last_tick: Instant,
    pub(super) wakers: Vec<Waker>,
    /// The program has polled since the channel's thread last looked.
    pub(super) is_attended: bool,
    pub(super) is_dropped: bool,
}

struct Links {
    all: Vec<Option<LinkState>>,
    vacant: Vec<u32>,
    next_stamp: u32,
    wire: Wire,
    window: u64,
    timeout: Duration,
    ready: VecDeque<Next>,
    /// Those that have `arrivals`.
    reading: Vec<Link>,
    /// Something has happened that a waiter may care for.
    has_news: bool,
}

fn broken(what: &str) -> Error {
    Error::new(ErrorKind::Other, format!("the link is broken: {what}"))
}

fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the link has ended")
}

#[inline]
fn find(all: &mut [Option<LinkState>], link: Link) -> Option<&mut LinkState> {
    all.get_mut(link.place())?
        .as_mut()
        .filter(|state| state.id == link)
}

#[inline]
fn find_live(all: &mut [Option<LinkState>], link: Link) -> Option<&mut LinkState> {
    find(all, link).filter(|state| state.failure.is_none())
}

impl State {
    pub(super) fn new(endpoint: Endpoint, window: usize, timeout: Duration) -> Result<Self> {
        Ok(Self {
            ring: Ring::new(&endpoint)?,
            links: Links {
                all: Vec::new(),
                vacant: Vec::new(),
                next_stamp: nonce() as u32,
                wire: Wire {
                    endpoint,
                    others: OpSet::new(),
                },
                window: window as u64,
                timeout,
                ready: VecDeque::new(),
                reading: Vec::new(),
                has_news: false,
            },
            last_tick: Instant::now(),
            wakers: Vec::new(),
            is_attended: false,
            is_dropped: false,
        })
    }

    pub(super) fn connect(&mut self, address: &Address) -> Result<Link> {
        let own = self.links.wire.endpoint.address()?.to_bytes();
        let link = self.links.open(address)?;
        let hello = Body::Hello(self.links.terms(link), &own);
        self.links
            .on(link, |state, wire| state.control(wire, hello));
        Ok(link)
    }

    /// The message's buffer, once that is free again.
    #[inline]
    pub(super) fn try_send(
        &mut self,
        link: Link,
        sending: &mut Sending,
    ) -> Option<Result<Vec<u8>>> {
        let message = match sending {
            Sending::Unsent(message) => message,
            Sending::Lent(returned) => return returned.lock().take(),
        };
        let Links { all, wire, .. } = &mut self.links;
        let Some(state) = find_live(all, link).filter(|state| !state.is_closing) else {
            return Some(Err(find(all, link)
                .and_then(|state| state.failure.clone())
                .unwrap_or_else(ended)));
        };
        if !state.take_room(message.len()) {
            return None;
        }
        let lent = match state.send_copy(wire, message) {
            Ok(true) => return Some(Ok(mem::take(message))),
            Ok(false) => state.offer(wire, mem::take(message)),
            Err(error) => Err(error),
        };
        match lent {
            Ok(returned) => *sending = Sending::Lent(returned),
            Err(error) => {
                self.links.fail(link, error.clone());
                return Some(Err(error));
            }
        }
        None
    }

    /// The next message, in `buffer` where that saves allocating.
    #[inline]
    pub(super) fn try_recv(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Next>> {
        self.is_attended = true;
        let links = &mut self.links;
        if links.ready.is_empty() {
            match self
                .ring
                .next(|bytes| links.take_frame(bytes, Some(buffer)))?
            {
                Some(Some(link)) => return Ok(Some((link, Ok(mem::take(buffer))))),
                Some(None) => {}
                None => links.poll_transmits(),
            }
            links.read(Some(buffer));
        }
        Ok(links.take_ready())
    }

    /// Takes in what has come. True if anything had.
    pub(super) fn poll(&mut self) -> Result<bool> {
        let mut frames = 0;
        while frames < FRAMES_PER_TURN
            && self
                .ring
                .next(|bytes| self.links.take_frame(bytes, None))?
                .is_some()
        {
            frames += 1;
        }
        self.links.poll_transmits();
        self.links.read(None);
        Ok(frames > 0)
    }

    pub(super) fn pass_time(&mut self) -> Result<()> {
        let elapsed = self.last_tick.elapsed();
        if elapsed < TICK {
            return Ok(());
        }
        self.last_tick += elapsed;
        let timeout = self.links.timeout;
        for link in self.live() {
            self.links
                .on(link, |state, wire| state.pass_time(wire, elapsed, timeout));
        }
        let queue = self.links.wire.endpoint.transmit_queue();
        for event in std::iter::from_fn(|| queue.try_event()).take(FRAMES_PER_TURN) {
            log::debug!("a channel has no use for {event:?}");
        }
        self.ring.unblock()
    }

    /// Whether a transfer would stand still if nobody polled.
    pub(super) fn has_work(&self) -> bool {
        !self.links.wire.others.is_empty()
            || self.links.all.iter().flatten().any(LinkState::has_work)
    }

    pub(super) fn live(&self) -> Vec<Link> {
        let all = self.links.all.iter().flatten();
        all.filter(|state| state.failure.is_none())
            .map(|state| state.id)
            .collect()
    }

    pub(super) fn close(&mut self, link: Link) {
        self.links.has_news = true;
        self.links.on(link, |state, wire| {
            state.is_closing = true;
            if state.theirs.window == 0 {
                Err(ended())
            } else {
                state.say_bye_if_due(wire)
            }
        });
    }

    /// The tasks to wake, once the lock is free.
    #[inline]
    pub(super) fn take_wakers(&mut self) -> Option<Vec<Waker>> {
        (!self.wakers.is_empty() && mem::take(&mut self.links.has_news))
            .then(|| mem::take(&mut self.wakers))
    }
}

impl Links {
    fn terms(&self, link: Link) -> Terms {
        let timeout_ms = u64::try_from(self.timeout.as_millis()).unwrap_or(u64::MAX);
        Terms {
            link: link.0,
            window: self.window,
            timeout_ms,
        }
    }

    fn open(&mut self, address: &Address) -> Result<Link> {
        let peer = self.wire.endpoint.insert(address)?;
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() as u32 - 1
        });
        self.next_stamp = self.next_stamp.wrapping_add(1);
        let link = Link(u64::from(self.next_stamp) << 32 | u64::from(place));
        self.all[link.place()] = Some(LinkState::new(&self.wire.endpoint, link, peer)?);
        Ok(link)
    }

    /// Runs `work` on a link that is live, and ends that if it fails.
    #[inline]
    fn on(&mut self, link: Link, work: impl FnOnce(&mut LinkState, &mut Wire) -> Result<()>) {
        if let Some(Err(error)) =
            find_live(&mut self.all, link).map(|state| work(state, &mut self.wire))
        {
            self.fail(link, error);
        }
    }

    #[cold]
    fn fail(&mut self, link: Link, error: Error) {
        let Some(state) = find_live(&mut self.all, link) else {
            return;
        };

        for (_, returned) in state.loans.drain(..) {
            *returned.lock() = Some(Err(error.clone()));
        }
        // So that a peer that can still hear need not wait for its timeout.
        state.is_closing = state.theirs.window > 0;
        let _ = state.say_bye_if_due(&mut self.wire);
        state.arrivals.clear();
        state.partial = Vec::new();
        state.failure = Some(error.clone());
        let _ = self.wire.endpoint.address_vector().remove(state.peer);
        self.ready.push_back((link, Err(error)));
        self.has_news = true;
    }

    fn take_ready(&mut self) -> Option<Next> {
        let (link, result) = self.ready.pop_front()?;
        let window = self.window;
        match &result {
            Ok(message) => self.on(link, |state, wire| state.free(wire, message.len(), window)),
            Err(_) => {
                self.all[link.place()] = None;
                self.vacant.push(link.place() as u32);
            }
        }
        Some((link, result))
    }

    fn poll_transmits(&mut self) {
        while let Some((link, result)) = (!self.wire.others.is_empty())
            .then(|| self.wire.others.try_next())
            .flatten()
        {
            if let Err(failed) = result {
                self.fail(link, failed.into());
            }
        }
    }

    /// A whole message goes straight into `buffer`, if there is one; then this gives its link.
    #[inline]
    fn take_frame(&mut self, bytes: &[u8], buffer: Option<&mut Vec<u8>>) -> Option<Link> {
        let (header, body) = frame::parse(bytes)?;
        let link = Link(header.link);
        if let (Some(Body::Last(message)), Some(buffer)) = (body, buffer) {
            if let Some(state) = find_live(&mut self.all, link) {
                if (header.version, header.sequence) == (VERSION, state.received)
                    && state.partial.is_empty()
                    && state.arrivals.is_empty()
                {
                    state.received = state.received.wrapping_add(1);
                    state.was_heard = true;
                    state.charged += charge(message.len(), self.window);
                    buffer.clear();
                    buffer.extend_from_slice(message);
                    if let Err(error) = state.free(&mut self.wire, message.len(), self.window) {
                        self.fail(link, error);
                    }
                    return Some(link);
                }
            }
        }
        self.take_other(header, body);
        None
    }

    #[inline(never)]
    fn take_other(&mut self, header: Header, body: Option<Body<'_>>) {
        self.has_news = true;
        if let Some(Body::Hello(theirs, address)) = body {
            if let Err(error) = self.accept(header.version, theirs, address) {
                log::warn!("a channel has refused a link: {error}");
            }
        } else if let Err(error) = self.follow(header, body) {
            self.fail(Link(header.link), error);
        }
    }

    fn accept(&mut self, version: u8, theirs: Terms, address: &[u8]) -> Result<()> {
        let address = Address::from_bytes(address)?;
        if version != VERSION {
            let peer = self.wire.endpoint.insert(&address)?;
            let header = Header {
                version: VERSION,
                sequence: 0,
                link: theirs.link,
            };
            self.wire
                .transmit(Link(u64::MAX), peer, header, Body::Bye)?;
            self.wire.endpoint.address_vector().remove(peer)?;
            return Err(other_version("channel", version, VERSION));
        }
        check(theirs)?;
        let link = self.open(&address)?;
        let welcome = Body::Welcome(self.terms(link));
        self.on(link, |state, wire| {
            state.theirs = theirs;
            state.received = 1;
            state.control(wire, welcome)
        });
        Ok(())
    }

    fn follow(&mut self, header: Header, body: Option<Body<'_>>) -> Result<()> {
        let link = Link(header.link);
        let Some(state) = find_live(&mut self.all, link) else {
            return Ok(());
        };
        if header.version != VERSION {
            return Err(other_version("channel", header.version, VERSION));
        }
        if header.sequence != state.received {
            return Err(broken("a frame was lost"));
        }
        state.received = state.received.wrapping_add(1);
        state.was_heard = true;
        let (arrival, len) = match body {
            Some(Body::Welcome(theirs)) if header.sequence == 0 => {
                return check(theirs).map(|()| state.theirs = theirs);
            }
            Some(Body::Credit(freed)) => {
                state.credited = freed;
                return Ok(());
            }
            Some(Body::Taken) => {
                let (loan, returned) = state
                    .loans
                    .pop_front()
                    .ok_or_else(|| broken("nothing was offered"))?;
                *returned.lock() = Some(Ok(loan.end()));
                return state.say_bye_if_due(&mut self.wire);
            }
            Some(Body::Bye) => {
                return Err(Error::new(ErrorKind::Closed, "the link has been closed"));
            }
            Some(Body::Part(part)) if state.partial.len() < LEAST_WINDOW => {
                state.partial.extend_from_slice(part);
                return Ok(());
            }
            Some(Body::Last(last)) => {
                let message = [&mem::take(&mut state.partial), last].concat();
                let len = message.len();
                (Arrival::Whole(message), len)
            }
            Some(Body::Offer(ticket)) => {
                let remote = RemoteRegion::from_bytes(ticket)?;
                let len = remote.len();
                (Arrival::Offered(remote), len)
            }
            _ => return Err(broken("a frame is malformed")),
        };
        state.charged += charge(len, self.window);
        if state.charged - state.freed > self.window {
            return Err(broken("the peer has overrun the window"));
        }
        match arrival {
            Arrival::Whole(message) if state.arrivals.is_empty() => {
                self.ready.push_back((link, Ok(message)))
            }
            arrival => {
                self.reading
                    .extend(state.arrivals.is_empty().then_some(link));
                state.arrivals.push_back(arrival);
            }
        }
        Ok(())
    }

    /// Moves long messages on. `wanted` is the buffer of a caller that waits for a message.
    #[inline]
    fn read(&mut self, mut wanted: Option<&mut Vec<u8>>) {
        if self.reading.is_empty() {
            return;
        }
        let mut reading = mem::take(&mut self.reading);
        // What takes no room in a window is read one at a time.
        let mut may_oversize = reading.iter().all(|&link| {
            let front = find(&mut self.all, link).and_then(|state| state.arrivals.front());
            !matches!(front, Some(&Arrival::Reading(_, len)) if is_oversize(len, self.window))
        });
        reading.retain(|&link| {
            self.advance(link, &mut wanted, &mut may_oversize)
                .unwrap_or_else(|error| {
                    self.fail(link, error);
                    false
                })
        });
        self.reading = reading;
    }

    /// True if the link still has `arrivals`.
    fn advance(
        &mut self,
        link: Link,
        wanted: &mut Option<&mut Vec<u8>>,
        may_oversize: &mut bool,
    ) -> Result<bool> {
        let Some(state) = find_live(&mut self.all, link) else {
            return Ok(false);
        };
        while let Some(arrival) = state.arrivals.pop_front() {
            let message = match arrival {
                Arrival::Whole(message) => message,
                Arrival::Reading(read, _) if read.is_done() => {
                    let message = read.wait()?;
                    state.control(&mut self.wire, Body::Taken)?;
                    message
                }
                Arrival::Offered(remote)
                    if !is_oversize(remote.len(), self.window)
                        || (wanted.is_some()
                            && self.ready.is_empty()
                            && mem::take(may_oversize)) =>
                {
                    let len = remote.len();
                    let mut buffer = wanted.take().map(mem::take).unwrap_or_default();
                    buffer
                        .try_reserve_exact(len.saturating_sub(buffer.len()))
                        .map_err(|_| {
                            Error::new(
                                ErrorKind::Exhausted,
                                format!("there is no memory for a message of {len} bytes"),
                            )
                        })?;
                    buffer.resize(len, 0);
                    let read = self
                        .wire
                        .endpoint
                        .read(state.peer, buffer, &remote)
                        .post()?;
                    state.arrivals.push_front(Arrival::Reading(read, len));
                    return Ok(true);
                }
                waiting => {
                    state.arrivals.push_front(waiting);
                    return Ok(true);
                }
            };
            self.ready.push_back((link, Ok(message)));
            self.has_news = true;
        }
        Ok(false)
    }
}

fn check(theirs: Terms) -> Result<()> {
    (theirs.window >= LEAST_WINDOW as u64)
        .then_some(())
        .ok_or_else(|| broken("the peer's window is too small"))
}

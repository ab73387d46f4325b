//! The side of every rank but 0: find rank 0, then for each collective send one frame and await
//! one.

use super::{
    Master, PATIENCE,
    dial::{dial, hello},
    frame::{Frame, MAX_FAILURE_LEN, MAX_INTRODUCTION_LEN},
    relay::{self, Relay, Uplink},
};
use crate::{
    Error, ErrorKind, Result,
    job::{
        Exchange, Place,
        link::{Link, Next, Parsed},
        membership::timed_out,
        table,
        wait::Wait,
    },
};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const FIRST_RETRY: Duration = Duration::from_millis(5);

pub(super) struct Client {
    link: Link,
    job: u64,
    place: Place,
    /// Its parent could not be reached before, and is not tried again.
    is_cut_off: bool,
}

impl Client {
    pub(super) fn connect(
        master: &Master,
        addresses: &[IpAddr],
        place: Place,
        wait: &mut Wait<'_>,
    ) -> Result<Self> {
        let mut link = find_rank_0(master, addresses, wait)?;
        link.send(hello(master.job, place).encode());
        Ok(Self {
            link,
            job: master.job,
            place,
            is_cut_off: false,
        })
    }

    fn parser(&self) -> impl Fn(&[u8]) -> Parsed<Frame> + use<> {
        let limit = table::max_len(self.place.size).max(MAX_FAILURE_LEN);
        move |bytes| Frame::parse(bytes, limit).map_err(|error| error.context("rank 0"))
    }

    /// Sends `arrival`, and gives the answer. It serves `relay` meanwhile.
    fn ask(
        &mut self,
        arrival: &Frame,
        relay: &mut Option<Relay>,
        wait: &mut Wait<'_>,
    ) -> Result<Frame> {
        self.link.send(arrival.encode());
        let mut answer = self.next(relay, wait, wait.deadline())?;
        if matches!(answer, Next::NotYet) {
            let waited_ms = wait.deadline().as_millis() as u64;
            self.link.send(Frame::Overdue { waited_ms }.encode());
            answer = self.next(relay, wait, wait.end_of_grace())?;
        }
        unless_failure(answer, wait)
    }

    fn next(
        &mut self,
        relay: &mut Option<Relay>,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<Next<Frame>> {
        let parse = self.parser();
        let Some(relay) = relay else {
            return self.link.next(parse, wait, until);
        };
        loop {
            match self.link.try_next(&parse)? {
                Next::NotYet if wait.now() < until => {
                    relay.serve(vec![self.link.watch(true)], wait, until)?
                }
                next => return Ok(next),
            }
        }
    }

    /// `None` if the table must come from rank 0 after all.
    fn fetch(
        &mut self,
        parent: SocketAddr,
        relay: &mut Option<Relay>,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Vec<u8>>> {
        let Some(mut uplink) = (!self.is_cut_off)
            .then(|| Uplink::dial(parent, wait))
            .flatten()
        else {
            return Ok(None);
        };
        while !wait.expired() {
            match uplink.try_table(self.job, self.place, wait) {
                Next::Message(table) => return Ok(Some(table)),
                Next::Closed => break,
                Next::NotYet => {}
            }
            // Rank 0 speaks now only of a failure.
            match self.link.try_next(self.parser())? {
                Next::NotYet => {}
                news => {
                    return Err(
                        unless_failure(news, wait).map_or_else(|error| error, |_| out_of_turn())
                    );
                }
            }
            let (watch, due) = uplink.watch();
            let (mut watches, until) =
                (vec![watch, self.link.watch(true)], due.min(wait.deadline()));
            match relay {
                Some(relay) => relay.serve(watches, wait, until)?,
                None => wait.poll(&mut watches, until)?,
            }
        }
        Ok(None)
    }

    fn relayed_gather(&mut self, entry: &Frame, wait: &mut Wait<'_>) -> Result<Vec<u8>> {
        let opened = self
            .link
            .local_host()
            .and_then(|host| Relay::open(host, self.job, self.place));
        let mut relay = opened.map(|(relay, address)| {
            self.link.send(Frame::Relay(address).encode());
            relay
        });
        let table = match self.ask(entry, &mut relay, wait)? {
            Frame::Relay(parent) => match self.fetch(parent, &mut relay, wait)? {
                Some(table) => table,
                None => {
                    self.is_cut_off = true;
                    table_of(self.ask(&Frame::Missed, &mut relay, wait)?)?
                }
            },
            answer => table_of(answer)?,
        };
        if let Some(relay) = &mut relay {
            relay.offer(Frame::Table(table.clone()).encode());
        }
        self.ask(&Frame::Barrier, &mut relay, wait)
            .and_then(table_of)
            .map(|_| table)
    }
}

fn unless_failure(answer: Next<Frame>, wait: &Wait<'_>) -> Result<Frame> {
    match answer {
        Next::Message(Frame::Failure { kind, message }) => Err(Error::new(kind, message)),
        Next::Message(frame) => Ok(frame),
        Next::NotYet => Err(timed_out(&[0], wait.deadline())),
        Next::Closed => Err(Error::new(ErrorKind::Unreachable, "rank 0 has gone")),
    }
}

fn table_of(answer: Frame) -> Result<Vec<u8>> {
    if let Frame::Table(table) = answer {
        Ok(table)
    } else {
        Err(out_of_turn())
    }
}

fn out_of_turn() -> Error {
    Error::new(ErrorKind::Other, "rank 0 sent a frame out of turn")
}

impl Exchange for Client {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.ask(&Frame::Barrier, &mut None, wait)
            .and_then(table_of)
            .map(drop)
    }

    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        let entry = Frame::Entry(bytes.to_vec());
        let table = match relay::is_used(self.place.size) {
            true => self.relayed_gather(&entry, wait)?,
            false => table_of(self.ask(&entry, &mut None, wait)?)?,
        };
        table::unpack(&table, self.place.size)
    }
}

/// Keeps a connection to each place where rank 0 may be, until one of them sends this job's
/// greeting.
fn find_rank_0(master: &Master, addresses: &[IpAddr], wait: &mut Wait<'_>) -> Result<Link> {
    let ports = master.ports();
    let places = ports.iter().flat_map(|&port| {
        addresses
            .iter()
            .map(move |&address| SocketAddr::new(address, port))
    });
    let mut calls: Vec<(SocketAddr, Option<Link>)> =
        places.map(|address| (address, None)).collect();
    let spare_from = wait.after(PATIENCE);
    let mut pause = FIRST_RETRY;
    while !wait.expired() {
        for (address, call) in &mut calls {
            if call.is_none() && (address.port() == ports[0] || wait.now() >= spare_from) {
                *call = dial(*address, wait).ok();
            }
        }
        let redial = wait.after(pause);
        pause = PATIENCE.min(pause * 2);
        loop {
            let mut watches: Vec<_> = calls
                .iter()
                .filter_map(|(_, call)| Some(call.as_ref()?.watch(true)))
                .collect();
            wait.poll(&mut watches, redial)?;
            if let Some(link) = calls
                .iter_mut()
                .find_map(|(_, call)| take_if_greeted(call, master.job))
            {
                return link;
            }
            if wait.now() >= redial {
                break;
            }
        }
    }
    let tried: Vec<_> = calls
        .iter()
        .map(|(address, _)| address.to_string())
        .collect();
    Err(timed_out(&[0], wait.deadline())
        .with_note(format!("it is not taking ranks at {}", tried.join(" or "))))
}

/// Hangs up on anything else that speaks.
fn take_if_greeted(call: &mut Option<Link>, expected: u64) -> Option<Result<Link>> {
    match call
        .as_mut()?
        .try_next(|bytes| Frame::parse(bytes, MAX_INTRODUCTION_LEN))
    {
        Ok(Next::NotYet) => None,
        Ok(Next::Message(Frame::Greeting { job })) if job == expected => call.take().map(Ok),
        Ok(Next::Message(Frame::Foreign { version, job })) if job == expected => {
            let version = version.escape_ascii();
            Some(Err(Error::unsupported(format!(
                "rank 0 meets by version {version} of the protocol, and this rank by version 2"
            ))))
        }
        _ => call.take().and(None),
    }
}

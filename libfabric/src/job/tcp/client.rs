//! The side of every rank but 0: find rank 0, then for each collective send one frame and await
//! one.

use super::{
    Master, PATIENCE,
    frame::{Frame, MAX_FAILURE_LEN, MAX_INTRODUCTION_LEN},
};
use crate::{
    Error, ErrorKind, Result,
    job::{
        Exchange, Place,
        link::{Link, Next},
        membership::timed_out,
        table,
        wait::Wait,
    },
};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::{io, time::Duration};

const FIRST_RETRY: Duration = Duration::from_millis(5);
/// Long enough for one lost SYN, short enough to get to a host's other addresses.
const DIAL_TIME: Duration = Duration::from_secs(2);

pub(super) struct Client {
    link: Link,
    size: usize,
}

impl Client {
    pub(super) fn connect(
        master: &Master,
        addresses: &[IpAddr],
        place: Place,
        wait: &mut Wait<'_>,
    ) -> Result<Self> {
        let mut link = find_rank_0(master, addresses, wait)?;
        link.send(hello(master, place).encode());
        Ok(Self {
            link,
            size: place.size,
        })
    }

    fn collective(&mut self, arrival: &Frame, wait: &mut Wait<'_>) -> Result<Vec<u8>> {
        let limit = table::max_len(self.size).max(MAX_FAILURE_LEN);
        let parse =
            |bytes: &[u8]| Frame::parse(bytes, limit).map_err(|error| error.context("rank 0"));
        self.link.send(arrival.encode());
        let mut answer = self.link.next(parse, wait, wait.deadline())?;
        if matches!(answer, Next::NotYet) {
            self.link.send(
                Frame::Overdue {
                    waited_ms: wait.deadline().as_millis() as u64,
                }
                .encode(),
            );
            answer = self.link.next(parse, wait, wait.end_of_grace())?;
        }
        match answer {
            Next::Message(Frame::Table(table)) => Ok(table),
            Next::Message(Frame::Failure { kind, message }) => Err(Error::new(kind, message)),
            Next::Message(_) => Err(Error::new(
                ErrorKind::Other,
                "rank 0 sent a frame out of turn",
            )),
            Next::NotYet => Err(timed_out(&[0], wait.deadline())),
            Next::Closed => Err(Error::new(ErrorKind::Unreachable, "rank 0 has gone")),
        }
    }
}

impl Exchange for Client {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.collective(&Frame::Barrier, wait).map(drop)
    }

    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        table::unpack(
            &self.collective(&Frame::Entry(bytes.to_vec()), wait)?,
            self.size,
        )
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
                return Ok(link);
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
fn take_if_greeted(call: &mut Option<Link>, expected: u64) -> Option<Link> {
    match call
        .as_mut()?
        .try_next(|bytes| Frame::parse(bytes, MAX_INTRODUCTION_LEN))
    {
        Ok(Next::NotYet) => None,
        Ok(Next::Message(Frame::Greeting { job })) if job == expected => call.take(),
        _ => call.take().and(None),
    }
}

pub(super) fn dial(address: SocketAddr, wait: &Wait<'_>) -> io::Result<Link> {
    let stream =
        TcpStream::connect_timeout(&address, wait.after(DIAL_TIME).saturating_sub(wait.now()))?;
    // Dialling a free port of this host can connect a socket to itself, which would keep rank 0 off
    // that port.
    if stream.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(super::link(stream))
}

pub(super) fn hello(master: &Master, place: Place) -> Frame {
    Frame::Hello {
        job: master.job,
        rank: place.rank as u32,
        size: place.size as u32,
    }
}

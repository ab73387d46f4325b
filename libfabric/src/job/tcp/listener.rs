//! A rank's listening socket, and the connections that have yet to say who they are.

use super::{
    Master, PATIENCE, dial,
    frame::{Frame, MAX_INTRODUCTION_LEN},
};
use crate::{
    Error, ErrorKind, Result,
    job::{
        Place,
        link::{Link, Next},
        os::{self, Watch},
        wait::Wait,
    },
    take::TakeIf,
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};
use std::{collections::VecDeque, io, os::fd::AsFd};

/// How many silent connections are kept, beyond one for each rank.
const MAX_STRAYS: usize = 256;

/// A connection that has been silent for this long is closed if its place is needed.
const INTRODUCTION_TIME: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    listener: TcpListener,
    job: u64,
    size: usize,
    /// Oldest first.
    strangers: VecDeque<(Link, Instant)>,
    /// The last connection had to be left in the listener's queue.
    full: bool,
}

impl Listener {
    pub(super) fn open(
        master: &Master,
        addresses: &[IpAddr],
        place: Place,
        wait: &mut Wait<'_>,
    ) -> Result<Self> {
        let mut reasons = Vec::new();
        for port in master.ports() {
            match listen(master, addresses, port) {
                Ok(listener) => return Ok(Self::new(listener, master.job, place.size)),
                Err(error) => {
                    if error.kind() == io::ErrorKind::AddrInUse {
                        refuse_second_rank_0(master, addresses, port, place, wait)?;
                    }
                    reasons.push(format!("port {port}: {error}"));
                }
            }
        }
        let message = format!(
            "rank 0 cannot listen at {} ({})",
            master.host,
            reasons.join("; ")
        );
        Err(Error::new(ErrorKind::Other, message).with_note("choose another MASTER_PORT"))
    }

    pub(super) fn on_any_port(host: IpAddr, job: u64, size: usize) -> Option<(Self, SocketAddr)> {
        let listener = TcpListener::bind((host, 0)).ok()?;
        listener.set_nonblocking(true).ok()?;
        let address = listener.local_addr().ok()?;
        Some((Self::new(listener, job, size), address))
    }

    fn new(listener: TcpListener, job: u64, size: usize) -> Self {
        Self {
            listener,
            job,
            size,
            strangers: VecDeque::new(),
            full: false,
        }
    }

    /// The listener's, then each stranger's.
    pub(super) fn watches(&self) -> impl Iterator<Item = Watch> {
        let listener = Watch::new(self.listener.as_fd(), !self.full, false);
        [listener]
            .into_iter()
            .chain(self.strangers.iter().map(|(link, _)| link.watch(true)))
    }

    /// How soon `admit` must be called even if nothing is ready.
    pub(super) fn recheck(&self) -> Duration {
        if self.full {
            INTRODUCTION_TIME / 10
        } else {
            Duration::MAX
        }
    }

    /// The ranks that have introduced themselves since the last call, given the result of polling
    /// `watches`.
    pub(super) fn admit(&mut self, polled: &[Watch]) -> Result<Vec<(usize, Link)>> {
        let mut ranks = Vec::new();
        for ((mut link, since), watch) in std::mem::take(&mut self.strangers)
            .into_iter()
            .zip(&polled[1..])
        {
            let parse = |bytes: &[u8]| Frame::parse(bytes, MAX_INTRODUCTION_LEN);
            match if watch.is_ready() {
                link.try_next(parse)
            } else {
                Ok(Next::NotYet)
            } {
                Ok(Next::NotYet) => self.strangers.push_back((link, since)),
                Ok(Next::Message(Frame::Hello { job, rank, size })) if job == self.job => {
                    if size as usize == self.size && rank < size {
                        ranks.push((rank as usize, link));
                    } else {
                        let message = format!(
                            "rank {rank} has WORLD_SIZE={size}, but rank 0 has {}",
                            self.size
                        );
                        log::warn!("{message}");
                        link.send(Frame::failure(&Error::invalid(message)).encode());
                    }
                }
                _ => log::debug!("closed a stray connection to the job's port"),
            }
        }
        self.accept()?;
        Ok(ranks)
    }

    fn accept(&mut self) -> Result<()> {
        self.full = false;
        // In batches, so that a flood of connections cannot keep us from the deadline.
        for _ in 0..MAX_STRAYS {
            if self.strangers.len() >= self.size + MAX_STRAYS && !self.make_room() {
                break;
            }
            match self.listener.accept() {
                Ok((stream, _)) => {
                    let mut link = super::link(stream);
                    link.send(Frame::Greeting { job: self.job }.encode());
                    self.strangers.push_back((link, Instant::now()));
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    if self.strangers.is_empty() && self.has_caller()? {
                        let message = format!(
                            "rank 0 needs a descriptor for each of {} ranks: {error}",
                            self.size
                        );
                        return Err(Error::new(ErrorKind::Exhausted, message)
                            .with_note("raise `ulimit -n`"));
                    }
                    if !self.make_room() {
                        break;
                    }
                }
                // Nobody is waiting, or whoever was has gone.
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// `accept` reports a lack of descriptors even when nobody is waiting.
    fn has_caller(&self) -> Result<bool> {
        let mut watch = [Watch::new(self.listener.as_fd(), true, false)];
        os::poll(&mut watch, Duration::ZERO).map(|()| watch[0].is_ready())
    }

    fn make_room(&mut self) -> bool {
        self.full = self
            .strangers
            .take_next_if(|(_, since)| since.elapsed() >= INTRODUCTION_TIME)
            .is_none();
        !self.full
    }

    /// Tells those who have been greeted, and may be ranks, why the job is over.
    pub(super) fn dismiss(self, failure: &Frame) {
        for (mut link, _) in self.strangers {
            link.send(failure.encode());
        }
    }
}

/// Listens on `MASTER_ADDR` alone where the other ranks can reach that, and otherwise on every
/// interface.
fn listen(master: &Master, addresses: &[IpAddr], port: u16) -> io::Result<TcpListener> {
    // Debian gives a host's own name a loopback address, which other hosts do not see.
    let means_loopback =
        master.one_host || master.host == "localhost" || master.host.parse::<IpAddr>().is_ok();
    let named = addresses
        .iter()
        .copied()
        .filter(|address| means_loopback || !address.is_loopback());
    // A Kubernetes service's address belongs to no interface.
    let stays_here = means_loopback && addresses.iter().all(IpAddr::is_loopback);
    let any = addresses
        .iter()
        .filter(|_| !stays_here)
        .map(|address| match address {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in named.chain(any) {
        match TcpListener::bind((address, port)) {
            Ok(listener) => {
                listener.set_nonblocking(true)?;
                return os::widen_backlog(&listener).map(|()| listener);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// If the port is taken by this same job's rank 0, both processes must hear of it.
fn refuse_second_rank_0(
    master: &Master,
    addresses: &[IpAddr],
    port: u16,
    place: Place,
    wait: &mut Wait<'_>,
) -> Result<()> {
    let Some(mut link) = addresses
        .iter()
        .find_map(|&address| dial::dial(SocketAddr::new(address, port), wait).ok())
    else {
        return Ok(());
    };
    match link.next(
        |bytes| Frame::parse(bytes, MAX_INTRODUCTION_LEN),
        wait,
        wait.after(2 * PATIENCE),
    ) {
        Ok(Next::Message(Frame::Greeting { job })) if job == master.job => {
            link.send(dial::hello(master.job, place).encode());
            Err(duplicate(0))
        }
        _ => Ok(()),
    }
}

pub(super) fn duplicate(rank: usize) -> Error {
    Error::invalid(format!("two processes claim to be rank {rank}"))
}

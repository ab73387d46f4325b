//! Rank 0's side of a collective: hear from every rank, then answer them all.

use super::{
    frame::{Frame, MAX_ENTRY_LEN},
    listener::{Listener, duplicate},
    relay,
};
use crate::{
    Error, ErrorKind, Result,
    job::{
        Exchange,
        link::{Link, Next},
        membership::{name_ranks, timed_out},
        os::ReadSet,
        table,
        wait::Wait,
    },
};
use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

pub(super) struct Server {
    /// Open until the first collective is over; then the port is free for others.
    listener: Option<Listener>,
    links: BTreeMap<usize, Link>,
    readable: ReadSet,

    size: usize,
}

/// Who has arrived at one collective.
struct Round {
    is_gather: bool,
    entries: Vec<Option<Vec<u8>>>,
    arrived: usize,
    /// The timeout of a rank that has stopped waiting.
    overdue: Option<Duration>,
    /// Where ranks await their children.
    relays: BTreeMap<usize, SocketAddr>,
    /// The table that is being relayed, for a rank that has missed it.
    table: Option<Arc<[u8]>>,
    /// The ranks that are being sent that.
    sending: Vec<usize>,
}

impl Round {
    /// Takes in all that `rank` has sent.
    fn hear(&mut self, rank: usize, link: &mut Link) -> Result<()> {
        // In one round a rank sends at most a late `Overdue`, a `Relay` or a `Missed`, its arrival,
        // and an `Overdue`.
        for _ in 0..5 {
            let next = link.try_next(|bytes| Frame::parse(bytes, MAX_ENTRY_LEN));
            let arrived = self.entries[rank].is_some();
            let entry = match next.map_err(|error| error.context(format!("rank {rank}")))? {
                Next::NotYet => return Ok(()),
                Next::Closed => {
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        format!("rank {rank} has gone"),
                    ));
                }
                Next::Message(Frame::Overdue { waited_ms }) => {
                    // Before its arrival, this crossed our answer to the round before.
                    if arrived {
                        self.overdue = Some(Duration::from_millis(waited_ms));
                    }
                    continue;
                }
                Next::Message(Frame::Relay(address)) if !arrived && self.is_gather => {
                    self.relays.insert(rank, address);
                    continue;
                }
                Next::Message(Frame::Missed) if !arrived && !link.is_sending() => {
                    let Some(table) = &self.table else { break };
                    link.send(table.clone());
                    self.sending.push(rank);
                    continue;
                }
                Next::Message(Frame::Barrier) if !arrived && !self.is_gather => Vec::new(),
                Next::Message(Frame::Entry(bytes)) if !arrived && self.is_gather => bytes,
                Next::Message(_) => break,
            };
            self.entries[rank] = Some(entry);
            self.arrived += 1;
        }
        Err(Error::invalid(format!(
            "rank {rank} is not in the same collective as rank 0"
        )))
    }

    fn missing(&self) -> Vec<usize> {
        (0..self.entries.len())
            .filter(|&rank| self.entries[rank].is_none())
            .collect()
    }
}

impl Server {
    pub(super) fn open(listener: Listener, size: usize) -> Result<Self> {
        Ok(Self {
            listener: Some(listener),
            links: BTreeMap::new(),
            readable: ReadSet::new()?,
            size,
        })
    }

    /// A barrier has no entry.
    fn collective(&mut self, entry: Option<&[u8]>, wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        let round = self
            .collect(entry, None, wait)
            .inspect_err(|error| self.announce(error))?;
        self.listener = None;
        let entries: Vec<_> = round.entries.into_iter().flatten().collect();
        let mut answer = Frame::Table(entry.map_or(Vec::new(), |_| table::pack(&entries))).encode();
        if entry.is_some() && relay::is_used(self.size) {
            for (&rank, link) in &mut self.links {
                let parent = round.relays.get(&relay::parent(rank));
                link.send(parent.map_or(answer.clone(), |&address| Frame::Relay(address).encode()));
            }
            self.flush(wait)?;
            // Parents serve their children until every rank has the table.
            self.collect(None, Some(answer), wait)
                .inspect_err(|error| self.announce(error))?;
            answer = Frame::Table(Vec::new()).encode();
        }
        for link in self.links.values_mut() {
            link.send(answer.clone());
        }
        self.flush(wait).map(|()| entries)
    }

    fn collect(
        &mut self,
        entry: Option<&[u8]>,
        table: Option<Arc<[u8]>>,
        wait: &mut Wait<'_>,
    ) -> Result<Round> {
        let mut round = Round {
            is_gather: entry.is_some(),
            entries: vec![None; self.size],
            arrived: 1,
            overdue: None,
            relays: BTreeMap::new(),
            table,
            sending: Vec::new(),
        };
        round.entries[0] = Some(entry.unwrap_or_default().to_vec());
        for (&rank, link) in self
            .links
            .iter_mut()
            .filter(|(_, link)| link.has_unparsed())
        {
            round.hear(rank, link)?;
        }
        while round.arrived < self.size {
            let expired = wait.expired();
            self.listen(&mut round, wait)?;
            if let Some(timeout) = round.overdue.or(expired.then_some(wait.deadline())) {
                if round.arrived < self.size {
                    return Err(timed_out(&round.missing(), timeout));
                }
            }
        }
        Ok(round)
    }

    /// Waits for something to happen, and deals with it.
    fn listen(&mut self, round: &mut Round, wait: &mut Wait<'_>) -> Result<()> {
        let sending = round
            .sending
            .iter()
            .map(|rank| self.links[rank].watch(false));
        let mut watches: Vec<_> = sending.chain([self.readable.watch()]).collect();
        let count = watches.len();

        watches.extend(self.listener.iter().flat_map(Listener::watches));
        wait.poll(
            &mut watches,
            wait.after(
                self.listener
                    .as_ref()
                    .map_or(Duration::MAX, Listener::recheck),
            ),
        )?;

        round.sending.retain(|rank| {
            self.links.get_mut(rank).is_some_and(|link| {
                link.flush();
                link.is_sending()
            })
        });
        for rank in self.readable.ready() {
            if let Some(link) = self.links.get_mut(&rank) {
                round.hear(rank, link)?;
            }
        }
        let Some(listener) = &mut self.listener else {
            return Ok(());
        };
        // Everyone is let in before an error is returned, so that everyone is told of it.
        let mut outcome = Ok(());
        for (rank, mut link) in listener.admit(&watches[count..])? {
            if rank == 0 || self.links.contains_key(&rank) {
                link.send(Frame::failure(&duplicate(rank)).encode());
                outcome = Err(duplicate(rank));
            } else {
                outcome = outcome
                    .and_then(|()| self.readable.add(link.as_fd(), rank))
                    .and_then(|()| round.hear(rank, &mut link));
                self.links.insert(rank, link);
            }
        }
        outcome
    }

    fn flush(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        loop {
            let mut sending: Vec<_> = self
                .links
                .iter_mut()
                .filter(|(_, link)| link.is_sending())
                .collect();
            if sending.is_empty() {
                return Ok(());
            }
            if wait.now() >= wait.end_of_grace() {
                let ranks = name_ranks(&sending.iter().map(|(rank, _)| **rank).collect::<Vec<_>>());
                let message = format!(
                    "{ranks} did not take the result within {:?}",
                    wait.deadline()
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            let mut watches: Vec<_> = sending.iter().map(|(_, link)| link.watch(false)).collect();
            wait.poll(&mut watches, wait.end_of_grace())?;
            for ((_, link), _) in sending
                .iter_mut()
                .zip(watches)
                .filter(|(_, watch)| watch.is_ready())
            {
                link.flush();
            }
        }
    }

    /// The frame is short and follows a complete flush, so each socket takes it at once.
    fn announce(&mut self, error: &Error) {
        let failure = Frame::failure(error);
        for link in self.links.values_mut() {
            link.send(failure.encode());
        }
        if let Some(listener) = self.listener.take() {
            listener.dismiss(&failure);
        }
    }
}

impl Exchange for Server {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.collective(None, wait).map(drop)
    }

    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        self.collective(Some(bytes), wait)
    }
}

//! Passing a large job's table down a tree of ranks, so that rank 0 sends only a few copies.
//!
//! A rank that has children listens for them during one gather, and tells rank 0 where. One that
//! cannot reach its parent, as behind a firewall, asks rank 0 after all.

use super::{
    dial,
    frame::{Frame, MAX_INTRODUCTION_LEN},
    listener::Listener,
};
use crate::{
    Result,
    job::{
        Place,
        link::{Link, Next},
        os::Watch,
        table,
        wait::Wait,
    },
};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

const FAN_OUT: usize = 8;
/// In a smaller job, rank 0 is done sooner by itself.
const LEAST_RANKS: usize = 128;
/// How long a parent has to greet its child.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn is_used(size: usize) -> bool {
    size >= LEAST_RANKS
}

pub(super) fn parent(rank: usize) -> usize {
    (rank - 1) / FAN_OUT
}

/// One rank's service to its children.
pub(super) struct Relay {
    listener: Listener,
    children: Vec<Link>,
    /// Encoded, once it is here.
    table: Option<Arc<[u8]>>,
}

impl Relay {
    /// `None` if this rank has no children, or cannot listen.
    pub(super) fn open(host: IpAddr, job: u64, place: Place) -> Option<(Self, SocketAddr)> {
        let has_children = place.rank * FAN_OUT + 1 < place.size;
        let (listener, address) =
            has_children.then(|| Listener::on_any_port(host, job, place.size))??;
        Some((
            Self {
                listener,
                children: Vec::new(),
                table: None,
            },
            address,
        ))
    }

    pub(super) fn offer(&mut self, table: Arc<[u8]>) {
        for child in &mut self.children {
            child.send(table.clone());
        }
        self.table = Some(table);
    }

    /// Serves the children until one of `others` may be ready, or the moment `until`.
    pub(super) fn serve(
        &mut self,
        others: Vec<Watch>,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<()> {
        let mut watches: Vec<_> = self.listener.watches().collect();
        let count = watches.len();
        watches.extend(
            self.children
                .iter()
                .map(|child| child.watch(false))
                .chain(others),
        );
        wait.poll(
            &mut watches,
            until.min(wait.now().saturating_add(self.listener.recheck())),
        )?;
        self.children.iter_mut().for_each(Link::flush);
        // A child that is not let in turns to rank 0.
        for (_, mut child) in self.listener.admit(&watches[..count]).unwrap_or_default() {
            if self.children.len() < FAN_OUT {
                self.table
                    .iter()
                    .for_each(|table| child.send(table.clone()));
                self.children.push(child);
            }
        }
        Ok(())
    }
}

/// A child's connection to its parent.
pub(super) struct Uplink {
    link: Link,
    /// The moment by which the parent must have greeted; `None` once it has.
    greeting_due: Option<Duration>,
}

impl Uplink {
    pub(super) fn dial(parent: SocketAddr, wait: &Wait<'_>) -> Option<Self> {
        #[cfg(test)]
        if crate::job::os::IS_BEHIND_FIREWALL.get() {
            return None;
        }
        let link = dial::dial(parent, wait).ok()?;
        Some(Self {
            link,
            greeting_due: Some(wait.after(PATIENCE)),
        })
    }

    pub(super) fn watch(&self) -> (Watch, Duration) {
        (
            self.link.watch(true),
            self.greeting_due.unwrap_or(Duration::MAX),
        )
    }

    /// `Closed` if the table will not come this way.
    pub(super) fn try_table(&mut self, job: u64, place: Place, wait: &Wait<'_>) -> Next<Vec<u8>> {
        let limit = self
            .greeting_due
            .map_or(table::max_len(place.size), |_| MAX_INTRODUCTION_LEN);
        match (
            self.link.try_next(|bytes| Frame::parse(bytes, limit)),
            self.greeting_due,
        ) {
            (Ok(Next::Message(Frame::Greeting { job: theirs })), Some(_)) if theirs == job => {
                self.link.send(dial::hello(job, place).encode());
                self.greeting_due = None;
                Next::NotYet
            }
            (Ok(Next::Message(Frame::Table(table))), None) => Next::Message(table),
            (Ok(Next::NotYet), due) if due.is_none_or(|due| wait.now() < due) => Next::NotYet,
            _ => Next::Closed,
        }
    }
}

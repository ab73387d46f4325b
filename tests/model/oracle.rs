//! What was asked of the library, and so what may come of it.

use crate::ledger::{Id, Ledger};
use libfabric::{Error, ErrorKind};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::LazyLock,
};

/// An endpoint's number in its episode.
pub type Node = usize;

pub const HEADER: usize = 8;
const MARK: [u8; 4] = *b"mesg";
pub const BLANK: u8 = 0xEE;
/// A region is this many bytes that peers read, then as many that they write.
pub const HALF: usize = 40_000;

/// Has no zero, and no byte of a mark, a blank or a poison.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    (0..1 << 19).map(|_| random.u8(1..b'a')).collect()
});

/// Messages of one tag. A receive has room for the longest, except on [`LOSSY`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    pub tag: Option<u64>,
    pub longest: usize,
}

pub const UNTAGGED: Channel = Channel {
    tag: None,
    longest: 5000,
};
/// Its messages are also empty, truncated and discarded.
pub const LOSSY: Channel = Channel {
    tag: Some(8),
    longest: 100_000,
};
/// Tags 2 and 3 are alike, so that a receive can take either.
pub const CHANNELS: [Channel; 5] = [
    UNTAGGED,
    Channel {
        tag: Some(2),
        longest: 300,
    },
    Channel {
        tag: Some(3),
        longest: 300,
    },
    Channel {
        tag: Some(4),
        longest: 300_000,
    },
    LOSSY,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It must arrive, if the way stays open.
    Owed,
    Unsure,
    /// The library said that it was not sent.
    Withdrawn,
}

#[derive(Debug, Clone)]
pub enum Job {
    Send {
        to: Node,
        channel: Channel,
        len: usize,
        data: Option<u64>,
        fate: Fate,
    },
    Receive {
        channel: Channel,
        ignore: u64,
        is_ordered: bool,
    },
    /// It yields these bytes of the noise; or zeros in their place, if they are of a region's
    /// written half.
    Fetch {
        to: Node,
        range: Range<usize>,
    },
    Write {
        to: Node,
        region: Id,
        range: Range<usize>,
        is_delivered: bool,
    },
    Region,
}

#[derive(Default)]
pub struct Oracle {
    pub ledger: Ledger,
    /// By buffer, with the endpoint that it was given to.
    pub jobs: BTreeMap<Id, (Node, Job)>,
    /// Calls fail at random, so no error is a surprise and no message is owed.
    pub expects_errors: bool,
    pub closed: BTreeSet<Node>,
    /// Pairs, both ways round, between which an access may have met a closed region.
    pub broken: BTreeSet<(Node, Node)>,
    /// Endpoints whose untagged receives have been posted again, or taken, by the library.
    pub unordered: BTreeSet<Node>,
    pub forgotten: BTreeSet<Id>,
    /// The immediate data of writes that has not arrived.
    pub immediates: BTreeSet<u64>,
    /// Messages that arrived in no buffer of the ledger's.
    pub from_inboxes: Vec<Id>,
    pub messages_checked: u64,
}

pub fn message(id: Id, len: usize) -> Vec<u8> {
    let mut bytes = [
        &(id as u32).to_ne_bytes(),
        &MARK,
        &NOISE[id % 4099..][..len],
    ]
    .concat();
    bytes.truncate(len);
    bytes
}

fn named_by(bytes: &[u8]) -> Option<Id> {
    let (id, rest) = bytes.split_first_chunk()?;
    rest.starts_with(&MARK)
        .then_some(u32::from_ne_bytes(*id) as Id)
}

fn assert_written_or_zero(bytes: &[u8], from: usize) {
    for (found, due) in bytes
        .chunks(256)
        .zip(NOISE[from..from + bytes.len()].chunks(256))
    {
        let is_right = found == due
            || found == [0; 256]
            || found.iter().zip(due).all(|(a, b)| *a == 0 || a == b);
        assert!(
            is_right,
            "a region holds what nobody wrote there: {found:?}"
        );
    }
}

impl Job {
    pub fn target(&self) -> Option<Node> {
        match *self {
            Self::Send { to, .. } | Self::Fetch { to, .. } | Self::Write { to, .. } => Some(to),
            Self::Receive { .. } | Self::Region => None,
        }
    }
}

impl Oracle {
    /// Whether nothing has happened that excuses a failure between the two.
    pub fn is_sound(&self, a: Node, b: Node) -> bool {
        !(self.expects_errors
            || self.closed.contains(&a)
            || self.closed.contains(&b)
            || self.broken.contains(&(a, b)))
    }

    /// Whether that holds for all of the endpoint's traffic.
    pub fn is_clean(&self, node: Node) -> bool {
        let mut ways = self
            .jobs
            .values()
            .filter_map(|(from, job)| Some([*from, job.target()?]));
        self.is_sound(node, node)
            && ways.all(|way| !way.contains(&node) || self.is_sound(way[0], way[1]))
    }

    pub fn set_fate(&mut self, id: Id, new: Fate) {
        if let Some((_, Job::Send { fate, .. })) = self.jobs.get_mut(&id) {
            *fate = new;
        }
    }

    /// Checks a message that `node` was given, and names it unless it is empty.
    pub fn check_message(
        &mut self,
        node: Node,
        bytes: &[u8],
        tag: Option<u64>,
        data: Option<u64>,
    ) -> Option<Id> {
        self.messages_checked += 1;
        if bytes.is_empty() && tag == LOSSY.tag {
            return None;
        }
        let id = named_by(bytes).unwrap_or_else(|| {
            panic!(
                "nobody sent {node}, with tag {tag:?}, {:?}",
                &bytes[..bytes.len().min(32)]
            )
        });
        let Some(&(
            _,
            Job::Send {
                to,
                channel,
                len,
                data: sent,
                ..
            },
        )) = self.jobs.get(&id)
        else {
            panic!("{id} is no message")
        };
        // A later endpoint can get the address of one that has closed.
        assert!(
            to == node || self.closed.contains(&to),
            "message {id} for {to} reached {node}"
        );
        assert_eq!(
            (tag, data, bytes.len()),
            (channel.tag, sent, len),
            "message {id}"
        );
        assert!(bytes == message(id, len), "message {id} is garbled");
        Some(id)
    }

    pub fn received(&mut self, id: Id, len: usize, tag: u64, data: Option<u64>) {
        let (
            node,
            Job::Receive {
                channel, ignore, ..
            },
        ) = self.jobs[&id]
        else {
            panic!("{id} is no receive")
        };
        assert_eq!(
            tag | ignore,
            channel.tag.unwrap_or(0) | ignore,
            "receive {id} took another tag"
        );
        let bytes = self.ledger.contents(id, usize::MAX);
        assert!(
            bytes[len..] == vec![BLANK; bytes.len() - len],
            "receive {id} was written past its message"
        );
        self.check_message(node, &bytes[..len], channel.tag.map(|_| tag), data);
    }

    pub fn succeeded(&mut self, id: Id) {
        self.set_fate(id, Fate::Owed);
        match self.jobs[&id].clone() {
            // Some providers report success for an access that they refused.
            (from, job)
                if job
                    .target()
                    .is_some_and(|to| self.broken.contains(&(from, to))) => {}
            (_, Job::Fetch { range, .. }) if range.start >= HALF => {
                assert_written_or_zero(&self.ledger.contents(id, usize::MAX), range.start);
            }
            (_, Job::Fetch { range, .. }) => {
                assert!(
                    self.ledger.contents(id, usize::MAX) == NOISE[range],
                    "read {id} is garbled"
                );
            }
            (
                _,
                Job::Write {
                    region,
                    range,
                    is_delivered: true,
                    ..
                },
            ) => {
                let found = self.ledger.contents(region, range.end);
                assert!(
                    found[range.start..] == NOISE[range],
                    "write {id} was not delivered"
                );
            }
            _ => {}
        }
    }

    pub fn failed(&mut self, id: Id, error: &Error, has_buffer: bool) {
        let (node, job) = self.jobs[&id].clone();
        let is_withdrawn =
            has_buffer && matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::TimedOut);
        self.set_fate(
            id,
            if is_withdrawn {
                Fate::Withdrawn
            } else {
                Fate::Unsure
            },
        );
        let is_expected = match error.kind() {
            ErrorKind::Cancelled | ErrorKind::TimedOut => true,
            ErrorKind::Truncated => matches!(job, Job::Receive { channel: LOSSY, .. }),
            ErrorKind::Closed => self.closed.contains(&node),
            _ => job
                .target()
                .map_or_else(|| !self.is_clean(node), |to| !self.is_sound(node, to)),
        };
        assert!(
            is_expected || self.expects_errors,
            "{id}, {job:?} on {node}, failed: {error}"
        );
    }

    /// Each message that is in a receive's buffer, whether or not anyone took the result, with that
    /// receive.
    pub fn arrivals(&self) -> Vec<(Id, Id)> {
        let receives = self
            .jobs
            .iter()
            .filter(|(_, (_, job))| matches!(job, Job::Receive { .. }));
        receives
            .filter_map(|(&id, _)| Some((named_by(&self.ledger.contents(id, HEADER))?, id)))
            .collect()
    }

    /// The messages that have not arrived, and must.
    pub fn owed(&self) -> Vec<Id> {
        let arrived: BTreeSet<Id> = self
            .arrivals()
            .into_iter()
            .map(|(message, _)| message)
            .collect();
        let is_owed = |from: Node, job: &Job| {
            matches!(*job, Job::Send { to, channel, fate: Fate::Owed, .. }
                if channel != LOSSY && self.is_sound(from, to) && !(channel == UNTAGGED && self.unordered.contains(&to)))
        };
        let owed = self
            .jobs
            .iter()
            .filter(|(id, (from, job))| is_owed(*from, job) && !arrived.contains(id));
        owed.map(|(&id, _)| id).collect()
    }

    /// No message came twice, out of order or after it was withdrawn, and regions hold only what
    /// was written.
    pub fn check_history(&self) {
        let mut seen = BTreeSet::new();
        let mut latest = BTreeMap::new();
        let arrivals = self.arrivals();
        for id in arrivals
            .iter()
            .map(|(message, _)| message)
            .chain(&self.from_inboxes)
        {
            let takers = arrivals
                .iter()
                .filter(|(message, _)| message == id)
                .map(|(_, at)| (at, &self.jobs[at]));
            assert!(
                seen.insert(id),
                "message {id}, {:?}, came twice: {:?}",
                self.jobs[id],
                takers.collect::<Vec<_>>()
            );
            assert!(
                !matches!(
                    self.jobs[id].1,
                    Job::Send {
                        fate: Fate::Withdrawn,
                        ..
                    }
                ),
                "{id} was withdrawn, and came"
            );
        }
        for (message, receive) in arrivals {
            if let (from, Job::Send { to, channel, .. }) = self.jobs[&message] {
                if let (
                    _,
                    Job::Receive {
                        is_ordered: true, ..
                    },
                ) = self.jobs[&receive]
                {
                    let is_unordered = channel == UNTAGGED && self.unordered.contains(&to);
                    if !is_unordered && !self.broken.contains(&(from, to)) {
                        if let Some(before) = latest.insert((from, to, channel), message) {
                            assert!(
                                before < message,
                                "message {before} overtook {message}, which receive {receive} has"
                            );
                        }
                    }
                }
            }
        }
        for (&id, _) in self
            .jobs
            .iter()
            .filter(|(_, (_, job))| matches!(job, Job::Region))
        {
            let bytes = self.ledger.contents(id, usize::MAX);
            assert!(
                bytes[..HALF] == NOISE[..HALF],
                "the half of region {id} that is only read has changed"
            );
            assert_written_or_zero(&bytes[HALF..], HALF);
        }
    }
}

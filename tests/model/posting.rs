//! The steps that start operations.

use crate::{
    ledger::{Id, Lent},
    oracle::*,
    world::World,
};
use libfabric::*;
use std::panic::{self, AssertUnwindSafe};
use support::LONG;

/// Finishes a builder in one of the two ways that do not block.
macro_rules! post {
    ($world:expr, $builder:expr) => {{
        let builder = if $world.random.u8(..6) == 0 {
            $builder.more()
        } else {
            $builder
        };
        if $world.random.u8(..6) == 0 {
            builder.try_post()
        } else {
            builder.post()
        }
    }};
}

impl<M: Threading> World<M> {
    /// Short lengths are as likely as long ones.
    fn length(&mut self, longest: usize) -> usize {
        let bound = [64, 300, 5000, longest][self.random.usize(..4)];
        self.random.usize(HEADER..=bound.min(longest))
    }

    /// Where buffers must be registered, the library has no guard against a provider that
    /// mishandles truncation.
    fn room(&mut self, channel: Channel) -> usize {
        let truncates = channel == LOSSY
            && (!self.info.mr_mode().contains(MrMode::LOCAL) || self.info.fabric_name() == "efa");
        if truncates {
            self.length(channel.longest)
        } else {
            channel.longest
        }
    }

    fn lend(&mut self, node: Node, contents: &[u8], job: Job) -> Option<(Id, Lent<M>)> {
        let guard = self.oracle.ledger.lend(contents);
        let id = guard.id;
        let pieces = self
            .info
            .limit(Limit::TransmitIovLimit)
            .min(self.info.limit(Limit::ReceiveIovLimit));
        let buffer = match self.random.u8(..6) {
            0 => {
                let region = MemoryRegion::new(
                    &self.members[&node].endpoint,
                    &guard.into_memory(),
                    Access::empty(),
                );
                Lent::Registered(self.tolerate(region)?.slice(..).unwrap())
            }
            1 => Lent::Plain(guard, self.random.usize(1..=pieces.min(4))),
            _ => Lent::Plain(guard, 1),
        };
        self.oracle.jobs.insert(id, (node, job));
        Some((id, buffer))
    }

    pub fn send(&mut self, node: Node) {
        // Now and then to an endpoint that has closed.
        let known = self
            .random
            .choice(self.members[&node].peers.keys().copied())
            .filter(|_| self.random.u8(..8) == 0);
        let Some(to) = known.or_else(|| self.pick()) else {
            return;
        };
        let Some(peer) = self.peer(node, to) else {
            return;
        };
        let channel = CHANNELS[self.random.usize(..CHANNELS.len())];
        let len = if channel == LOSSY && self.random.u8(..8) == 0 {
            0
        } else {
            self.length(channel.longest)
        };
        let data = (self.random.u8(..4) == 0).then(|| self.random.u32(..).into());
        let job = Job::Send {
            to,
            channel,
            len,
            data,
            fate: Fate::Owed,
        };
        let Some((id, buffer)) = self.lend(node, &message(self.oracle.ledger.next_id(), len), job)
        else {
            return;
        };
        let mut builder = self.members[&node].endpoint.send(peer, buffer);
        if let Some(tag) = channel.tag {
            builder = builder.tag(tag);
        }
        if let Some(data) = data {
            builder = builder.data(data);
        }
        builder = match self.random.u8(..8) {
            0 if len <= self.info.inject_size() => builder.inject(),
            1 => builder.delivered(),
            _ => builder,
        };
        self.transmits
            .add(id, post!(self, builder), &mut self.oracle);
    }

    pub fn receive(&mut self, node: Node) {
        let channel = CHANNELS[self.random.usize(..CHANNELS.len())];
        let room = self.room(channel);
        let ignore = u64::from(matches!(channel.tag, Some(2 | 3)) && self.random.bool());
        let job = Job::Receive {
            channel,
            ignore,
            is_ordered: true,
        };
        let Some((id, buffer)) = self.lend(node, &vec![BLANK; room], job) else {
            return;
        };
        let mut builder = self.members[&node].endpoint.recv(buffer);
        if let Some(tag) = channel.tag {
            builder = builder.tag(tag).ignore(ignore);
        }
        self.receives
            .add(id, post!(self, builder), &mut self.oracle);
    }

    /// A receive that is sure to be posted, and has room.
    pub fn receive_plainly(&mut self, node: Node, channel: Channel) {
        let guard = self.oracle.ledger.lend(&vec![BLANK; channel.longest]);
        let id = guard.id;
        self.oracle.jobs.insert(
            id,
            (
                node,
                Job::Receive {
                    channel,
                    ignore: 0,
                    is_ordered: true,
                },
            ),
        );
        let builder = self.members[&node].endpoint.recv(Lent::Plain(guard, 1));
        let posted = if let Some(tag) = channel.tag {
            builder.tag(tag).post()
        } else {
            builder.post()
        };
        self.receives.add(id, posted, &mut self.oracle);
    }

    pub fn claim(&mut self, node: Node) {
        let channel = CHANNELS[self.random.usize(1..CHANNELS.len())];
        let found = self.members[&node]
            .endpoint
            .peek(channel.tag.expect("it is tagged"))
            .claim()
            .try_wait();
        let Some(claim) = self
            .tolerate(found)
            .flatten()
            .filter(|_| channel != LOSSY || self.random.bool())
        else {
            return;
        };
        let room = self.room(channel);
        let job = Job::Receive {
            channel,
            ignore: 0,
            is_ordered: false,
        };
        let Some((id, buffer)) = self.lend(node, &vec![BLANK; room], job) else {
            return;
        };
        self.receives
            .add(id, claim.recv(buffer).post(), &mut self.oracle);
    }

    /// A read, a write or an atomic. Whatever is written to a place is the noise of that place.
    pub fn access(&mut self, node: Node) {
        let Some(to) = self.pick() else { return };
        let Some(peer) = self.peer(node, to) else {
            return;
        };
        let Some((region, remote)) = self.members[&to]
            .region
            .as_ref()
            .map(|(id, region)| (*id, region.remote()))
        else {
            return self.register(to);
        };
        let kind = self
            .random
            .u8(..if self.info.caps().contains(Caps::ATOMIC) {
                7
            } else {
                4
            });
        let is_read = matches!(kind, 0 | 1 | 4);
        let is_atomic = kind >= 4;
        let len = self.length(if is_atomic { 32 } else { HALF });
        let start = self.random.usize(..=HALF - len) + if is_read { 0 } else { HALF };
        let range = start..start + len;
        let is_delivered = self.random.bool();
        let job = match kind {
            2 | 3 | 5 => Job::Write {
                to,
                region,
                range: range.clone(),
                is_delivered,
            },
            _ => Job::Fetch {
                to,
                range: range.clone(),
            },
        };
        let contents = if is_read {
            &vec![BLANK; len]
        } else {
            &NOISE[range.clone()]
        };
        let Some((id, buffer)) = self.lend(node, contents, job) else {
            return;
        };
        let endpoint = &self.members[&node].endpoint;
        let remote = remote.slice(range).unwrap();
        let halves = [
            remote.slice(..len / 2).unwrap(),
            remote.slice(len / 2..).unwrap(),
        ];
        let is_scattered = self.info.limit(Limit::RmaIovLimit) > 1 && self.random.u8(..4) == 0;
        let zeros = [0; 32];
        let posted = match kind {
            0 | 1 if is_scattered => post!(self, endpoint.read_gathered(peer, buffer, &halves)),
            0 | 1 => post!(self, endpoint.read(peer, buffer, &remote)),
            2 | 3 => {
                let mut builder = match is_scattered {
                    true => endpoint.write_scattered(peer, buffer, &halves),
                    false => endpoint.write(peer, buffer, &remote),
                };
                if kind == 3 {
                    self.oracle.immediates.insert(id as u64);
                    builder = builder.data(id as u64);
                }
                post!(
                    self,
                    if is_delivered {
                        builder.delivered()
                    } else {
                        builder
                    }
                )
            }
            4 => post!(
                self,
                endpoint.fetch_atomic(peer, atomic::Read, buffer, &remote)
            ),
            5 => {
                let builder = endpoint.atomic(peer, atomic::Max, buffer, &remote);
                let builder = if len % 2 == 0 {
                    builder.inject()
                } else {
                    builder
                };
                post!(
                    self,
                    if is_delivered {
                        builder.delivered()
                    } else {
                        builder
                    }
                )
            }
            _ => post!(
                self,
                endpoint.compare_atomic(peer, atomic::IfEqual, &zeros[..len], buffer, &remote)
            ),
        };
        self.transmits.add(id, posted, &mut self.oracle);
    }

    /// A scope, whose buffers are released as soon as it ends. It would wait for ever for a send
    /// that nothing takes, so that has a tag of its own, and goes only where the scope's own
    /// polling reaches.
    pub fn borrow(&mut self, node: Node) {
        let Some(to) = self.pick() else { return };
        let Some(peer) = self.peer(node, to) else {
            return;
        };
        let sends = self.members[&node].site == self.members[&to].site
            && self.oracle.is_clean(node)
            && self.oracle.is_clean(to)
            && self.random.u8(..4) > 0;
        if sends {
            // A message that nothing takes can hold up later ones.
            self.receive_the_rest();
        }
        let id = self.oracle.ledger.next_id();
        let len = self.length(100_000);
        let tag = 16 + id as u64;
        let manner = self.random.u8(..4);
        let channel = Channel {
            tag: Some(tag),
            longest: len,
        };
        let mut sent = self.oracle.ledger.lend(&message(id, len));
        let mut room = self.oracle.ledger.lend(&vec![BLANK; len]);
        if sends {
            self.oracle.jobs.insert(
                id,
                (
                    node,
                    Job::Send {
                        to,
                        channel,
                        len,
                        data: None,
                        fate: Fate::Unsure,
                    },
                ),
            );
        }
        self.oracle.jobs.insert(
            room.id,
            (
                to,
                Job::Receive {
                    channel,
                    ignore: 0,
                    is_ordered: true,
                },
            ),
        );
        let sender = &self.members[&node].endpoint;
        let receiver = &self.members[&to].endpoint;
        let outgoing = &*sent.bytes();
        let incoming = room.bytes();
        let ended = panic::catch_unwind(AssertUnwindSafe(|| {
            scope(|scope| -> Result<bool> {
                let receive = receiver.recv(incoming).tag(tag).post_in(scope)?;
                let send = sends
                    .then(|| sender.send(peer, outgoing).tag(tag).post_in(scope))
                    .transpose()?;
                match manner {
                    0 if sends => {
                        return receive
                            .wait_timeout(LONG)
                            .map(|_| true)
                            .map_err(Error::from);
                    }
                    1 if !sends => panic::resume_unwind(Box::new(Unwinding)),
                    _ if !sends => return Ok(false),
                    _ => {}
                }
                // Dropping the receive now could cancel it under the send.
                drop(send);
                assert!(
                    receive.done_within(LONG),
                    "the message of a scope did not come"
                );
                Ok(false)
            })
        }));
        match ended {
            Ok(result) if self.tolerate(result.clone()) == Some(true) => {
                self.oracle.received(room.id, len, tag, None)
            }
            Err(payload) if !payload.is::<Unwinding>() => panic::resume_unwind(payload),
            _ => {}
        }
    }
}

struct Unwinding;

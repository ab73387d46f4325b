//! A client of PMI version 1, which MPICH's Hydra and Slurm's `pmi2` plug-in both serve.

pub(super) mod wire;

use super::{
    Exchange, Job, Place,
    link::{Link, Next},
    membership::{self, Fenced},
    table,
    wait::Wait,
};
use crate::{Error, ErrorKind, Result};
use std::{os::fd::RawFd, time::Duration};
use wire::Reply;

/// Slurm reads a request with one `read` of 1024 bytes. This leaves room for a `put`'s own words
/// and its key.
const ROOM_FOR_STORE_NAME_AND_VALUE: usize = 920;
const MIN_VALUE_LEN: usize = 16;

pub(super) struct Pmi {
    link: Link,
    place: Place,
    store: String,
    max_value_len: usize,
    /// How many fences this rank has entered. It makes keys unique, for none may be put twice.
    fences: u64,
    in_fence: bool,
}

impl Pmi {
    pub(super) fn connect(descriptor: RawFd, place: Place, wait: &mut Wait<'_>) -> Result<Self> {
        let socket = crate::os::descriptors::duplicate_socket(descriptor).map_err(|error| {
            Error::invalid(format!(
                "PMI_FD is {descriptor}, which is not an open socket: {error}"
            ))
        })?;
        let mut pmi = Self {
            link: Link::new(socket),
            place,
            store: String::new(),
            max_value_len: 0,
            fences: 0,
            in_fence: false,
        };
        pmi.request(
            "init pmi_version=1 pmi_subversion=1",
            "response_to_init",
            wait,
        )?;
        pmi.store = pmi
            .request("get_my_kvsname", "my_kvsname", wait)?
            .required("kvsname")?
            .to_owned();
        let maxes = pmi.request("get_maxes", "maxes", wait)?;
        // The launcher's limit counts C's terminator.
        let offered = maxes
            .required("vallen_max")?
            .parse::<usize>()
            .unwrap_or(0)
            .saturating_sub(1);
        pmi.max_value_len =
            offered.min(ROOM_FOR_STORE_NAME_AND_VALUE.saturating_sub(pmi.store.len()));
        if pmi.max_value_len < MIN_VALUE_LEN {
            return Err(wire::malformed(&format!(
                "{:?}, which leaves no room for values",
                maxes.text()
            )));
        }
        Ok(pmi)
    }

    fn send(&mut self, command: &str) {
        self.link
            .send(format!("cmd={command}\n").into_bytes().into());
    }

    /// The next reply of this kind. The end of a fence may come before it, and so may a reply that
    /// we gave up on.
    fn reply(&mut self, kind: &str, wait: &mut Wait<'_>, until: Duration) -> Result<Option<Reply>> {
        loop {
            let reply = match self.link.next(Reply::parse, wait, until)? {
                Next::Message(reply) => reply,
                Next::NotYet => return Ok(None),
                Next::Closed => {
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        "the launcher has closed PMI_FD",
                    ));
                }
            };
            if reply.field("cmd") == Some("barrier_out") {
                if !reply.succeeded() {
                    return Err(wire::malformed(&format!(
                        "{:?}: the barrier failed",
                        reply.text()
                    )));
                }
                self.in_fence = false;
            }
            if reply.field("cmd") == Some(kind) {
                return Ok(Some(reply));
            }
            if wait.now() >= until {
                return Ok(None);
            }
        }
    }

    fn ask(&mut self, command: &str, kind: &str, wait: &mut Wait<'_>) -> Result<Reply> {
        self.send(command);
        self.reply(kind, wait, wait.end_of_grace())?.ok_or_else(|| {
            let message = format!(
                "the launcher on PMI_FD sent no {kind} within {:?}",
                wait.deadline()
            );
            Error::new(ErrorKind::TimedOut, message)
        })
    }

    fn request(&mut self, command: &str, kind: &str, wait: &mut Wait<'_>) -> Result<Reply> {
        let reply = self.ask(command, kind, wait)?;
        if reply.succeeded() {
            Ok(reply)
        } else {
            Err(wire::malformed(&format!("a refusal: {:?}", reply.text())))
        }
    }

    fn put(&mut self, key: &str, bytes: &[u8], wait: &mut Wait<'_>) -> Result<()> {
        for (index, piece) in wire::encode_pieces(bytes, self.max_value_len).enumerate() {
            self.request(
                &format!("put kvsname={} key={key}-{index} value={piece}", self.store),
                "put_result",
                wait,
            )?;
        }
        Ok(())
    }

    /// What `owner` put under `key` before the last fence.
    fn get(
        &mut self,
        key: &str,
        owner: usize,
        limit: usize,
        wait: &mut Wait<'_>,
    ) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let reply = self.ask(
                &format!("get kvsname={} key={key}-{index}", self.store),
                "get_result",
                wait,
            )?;
            if !reply.succeeded() {
                return Err(Error::invalid(format!(
                    "rank {owner} gave nothing: it is in another collective"
                )));
            }
            if !wire::decode_piece(reply.required("value")?.as_bytes(), &mut bytes, limit)? {
                break;
            }
        }
        Ok(bytes)
    }
}

impl Exchange for Pmi {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.fences += 1;
        self.in_fence = true;
        self.send("barrier_in");
        membership::await_fence(self, self.fences, self.place, wait)
    }

    /// A `get` is a round trip to the launcher, so only rank 0 fetches entry by entry. The rest
    /// fetch its table, which has many entries in each value.
    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        let Place { rank, size } = self.place;
        let round = self.fences;
        let entry_key = |rank| format!("ofi-{round}-{rank}");
        let table_key = format!("ofi-{round}-all");
        self.put(&entry_key(rank), bytes, wait)?;
        self.barrier(wait)?;
        if rank != 0 {
            self.barrier(wait)?;
            return table::unpack(&self.get(&table_key, 0, table::max_len(size), wait)?, size);
        }
        let entries =
            (0..size).map(|rank| self.get(&entry_key(rank), rank, Job::MAX_GATHER_LEN, wait));
        let entries = entries.collect::<Result<Vec<_>>>()?;
        self.put(&table_key, &table::pack(&entries), wait)?;
        self.barrier(wait)?;
        Ok(entries)
    }

    fn finish(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        self.request("finalize", "finalize_ack", wait).map(drop)
    }
}

impl Fenced for Pmi {
    fn fence_is_over(&mut self, wait: &mut Wait<'_>, until: Duration) -> Result<bool> {
        Ok(!self.in_fence || self.reply("barrier_out", wait, until)?.is_some())
    }

    fn publish(&mut self, name: &str, wait: &mut Wait<'_>, until: Duration) -> Result<bool> {
        self.send(&format!("publish_name service={name} port=1"));
        Ok(self
            .reply("publish_result", wait, until)?
            .is_some_and(|reply| reply.succeeded()))
    }

    fn is_published(
        &mut self,
        name: &str,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<Option<bool>> {
        self.send(&format!("lookup_name service={name}"));
        Ok(self
            .reply("lookup_result", wait, until)?
            .map(|reply| reply.succeeded()))
    }
}

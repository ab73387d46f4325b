//! From 2.5: a transmit that needs an answer is a command in its sender's file, which the target
//! hands back.
//!
//! A target that admits an access replaces each range's offset by its own address. That is the only
//! sign of a refusal.

use super::Provider;
use crate::provider::shm::{layout::Layout, place::Place};
use rustc_hash::FxHashMap;
use std::fs;

// `smr_cmd`.
const RANGE_SIZE: usize = 24;
const SEGMENTED: u8 = 3;

/// In `smr_ep`, from its field `region`: the commands that wait for room in their peers' queues.
const OVERFLOW: usize = 48;

#[derive(Default)]
pub(super) struct Returns {
    /// The latest access in each command, by index. Only the next access overwrites its ranges.
    accesses: FxHashMap<u64, Access>,
    /// By context: the index of its command, or `None` if it was refused and that has been used
    /// again.
    unreported: FxHashMap<u64, Option<u64>>,
    /// The commands that were out at the last patrol, with their records.
    standing: Vec<(Place, usize)>,
}

struct Access {
    context: u64,
    slot: usize,
    /// Where its last range is, and the address that was written there.
    range: Place,
    address: u64,
}

impl Returns {
    pub(super) fn post(
        &mut self,
        provider: &Provider,
        context: usize,
        address: u64,
        call: impl FnOnce() -> isize,
    ) -> isize {
        let layout = provider.endpoint.region.layout;
        let pool = provider.endpoint.region.command_pool();
        let Some(index) = pool.top() else {
            return call();
        };
        let command = pool.entry(index);
        let key = index as u64;
        if let Some(former) = self.accesses.remove(&key) {
            match former.is_refused(provider) {
                true => self.unreported.insert(former.context, None),
                false => self.unreported.remove(&former.context),
            };
        }
        let code = call();
        if code == 0 && context != 0 && pool.top() != Some(index) {
            let count = command.at(if layout.is_early_v10 { 256 } else { 264 });
            let range =
                count.at(size_of::<usize>() + count.get::<usize>(0).saturating_sub(1) * RANGE_SIZE);
            let context = context as u64;
            let slot = command.get::<u16>(layout.senders_slot).into();
            self.accesses.insert(
                key,
                Access {
                    context,
                    slot,
                    range,
                    address,
                },
            );
            self.unreported.insert(context, Some(key));
        }
        code
    }

    pub(super) fn is_refused(&mut self, provider: &Provider, context: usize) -> bool {
        let Some(index) = self.unreported.remove(&(context as u64)) else {
            return false;
        };
        index.is_none_or(|index| {
            self.accesses
                .remove(&index)
                .is_some_and(|access| access.is_refused(provider))
        })
    }

    /// Hands back, as failed, the commands that are with peers that have ended.
    pub(super) fn patrol(&mut self, provider: &Provider) {
        let own = provider.endpoint.region;
        let Some(queue) = own.return_queue() else {
            return;
        };
        let slot = own.layout.senders_slot;
        let record = if own.layout.is_early_v10 { 8 } else { 48 };
        let out = || {
            let commands = own
                .transmits()
                .into_iter()
                .map(|field| field.0.container(slot));
            commands
                .map(|command| (command, command.get(record)))
                .collect::<Vec<_>>()
        };
        let mut lost = std::mem::replace(&mut self.standing, out());
        let mut has_ended = provider.peers.census();
        lost.retain(|old| self.standing.contains(old) && has_ended(old.0.get::<u16>(slot).into()));
        if lost.is_empty() {
            return;
        }
        // In this order, each is either still on its way back, or no longer out.
        let (returned, out): (Vec<usize>, _) = (queue.words().collect(), out());
        let may_wait_for_room = provider.endpoint.anchor.follow(OVERFLOW).is_some();
        for (command, _) in lost
            .into_iter()
            .filter(|old| out.contains(old) && !returned.contains(&old.0.address()))
        {
            if !(may_wait_for_room && command.get::<u8>(own.layout.operation + 1) == SEGMENTED) {
                mark_as_failed(command, own.layout);
                queue.push(command.address());
            }
        }
    }
}

fn mark_as_failed(command: Place, layout: &Layout) {
    const STATUS: usize = 32;
    const FLAGS: usize = 10;
    const HAS_FAILED: u8 = 4;
    if layout.is_early_v10 {
        command.set(STATUS, -i64::from(libc::EIO));
    } else {
        command.set(FLAGS, command.get::<u8>(FLAGS) | HAS_FAILED);
    }
}

impl Access {
    fn is_refused(&self, provider: &Provider) -> bool {
        // A C program's region may go by virtual addresses, which stay as they are.
        const NO_MAPPINGS_BELOW: u64 = 1 << 16;
        const NO_OFFSETS_FROM: u64 = 1 << 40;
        let is_mapped = || {
            provider
                .peers
                .region(self.slot)
                .is_some_and(|target| has_mapped(target.pid(), self.address))
        };
        self.range.get::<u64>(0) == self.address
            && (self.address < NO_MAPPINGS_BELOW
                || (self.address < NO_OFFSETS_FROM && !is_mapped()))
    }
}

fn has_mapped(pid: i32, address: u64) -> bool {
    let covers = |line: &str| {
        let mut bounds = line
            .split(['-', ' '])
            .map(|bound| u64::from_str_radix(bound, 16).ok());
        Some((bounds.next()??..bounds.next()??).contains(&address))
    };
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps)
        .lines()
        .any(|line| covers(line) == Some(true))
}

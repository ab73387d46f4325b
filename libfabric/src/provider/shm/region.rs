//! An endpoint's file, mapped: the state of its handshakes, and the commands that wait in it.
#![allow(unsafe_code)]

use super::{
    file::{EndpointFile, refusal},
    layout::{Layout, Protocol, SLOTS},
    place::Place,
};
use crate::error::{Error, Result};
use crate::os::pages::Mapping;
use nix::{
    sys::{
        mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap},
        uio::{RemoteIoVec, process_vm_readv, process_vm_writev},
    },
    unistd::Pid,
};
use std::{
    io::{IoSlice, IoSliceMut},
    num::NonZeroUsize,
    ptr::NonNull,
    sync::atomic::{Ordering::Acquire, fence},
};

#[derive(Clone, Copy)]
pub(super) struct Region {
    pub(super) start: Place,
    pub(super) layout: &'static Layout,
}

/// A command in a queue, or a copy of one.
#[derive(Clone, Copy)]
pub(super) struct Command {
    start: Place,
    layout: &'static Layout,
}

/// A field that holds the number of a slot. Whatever its width, the first two bytes have all of
/// that.
#[derive(Clone, Copy)]
pub(super) struct SlotField(pub(super) Place);

// `OFI_DECLARE_CIRQUE`.
const RING_MASK: usize = 8;
const RING_READ: usize = 16;
const RING_WRITTEN: usize = 24;
const RING_ENTRIES: usize = 32;
/// Added to the positions of a ring of responses once each entry that has a record is in use,
/// wherever it is.
pub(super) const SCATTERED: usize = 1 << 62;

// `OFI_DECLARE_ATOMIC_Q`.
const QUEUE_READ: usize = 64;
const QUEUE_SIZE: usize = 128;
const QUEUE_ENTRIES: usize = 192;
const ENTRY_IS_VOID: usize = 8;
const ENTRY_COMMAND: usize = 16;

const COMMAND_SIZE: usize = 256;

impl Region {
    pub(super) fn new(start: Place, layout: &'static Layout) -> Self {
        Self { start, layout }
    }

    /// The mapping lasts until `unmap`, or until the provider unmaps it.
    pub(super) fn map(file: &EndpointFile) -> Result<Self> {
        let len = NonZeroUsize::new(file.len()).unwrap_or(NonZeroUsize::MIN);
        // With the last addresses gone, the next allocation would abort the process.
        Mapping::unreserved(len.get() + (1 << 20))
            .map_err(|error| error.context("see `ulimit -v`"))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, &file.file, 0) }
            .map_err(|code| {
                Error::from_code("mmap", code as i32)
                    .context(format_args!("cannot map {len} bytes; see `ulimit -v`"))
            })?;
        // SAFETY: the file's header is of this layout, and the value is not used after it is
        // unmapped.
        Ok(Self::new(
            unsafe { Place::new(start.as_ptr().cast()) },
            file.layout,
        ))
    }

    /// # Safety
    /// It came from `map`, and nothing uses it afterwards.
    pub(super) unsafe fn unmap(self) {
        // SAFETY: the caller's contract.
        let _ = NonNull::new(self.start.as_ptr().cast())
            .map(|start| unsafe { munmap(start, self.len()) });
    }

    pub(super) fn keep_from_children(self) {
        // SAFETY: the range is this mapping, which no child of `fork` uses.
        let advise = |start| unsafe { madvise(start, self.len(), MmapAdvise::MADV_DONTFORK) };
        let _ = NonNull::new(self.start.as_ptr().cast()).map(advise);
    }

    fn len(self) -> usize {
        self.start.get(self.layout.total_size)
    }

    pub(super) fn contains(self, address: usize) -> bool {
        address.wrapping_sub(self.start.address()) < self.len()
    }

    pub(super) fn pid(self) -> i32 {
        self.start.get(self.layout.pid)
    }

    pub(super) fn part(self, offset_field: usize) -> Place {
        self.start.at(self.start.get(offset_field))
    }

    pub(super) fn peer_data(self, slot: usize) -> Place {
        self.part(self.layout.peer_data)
            .at(slot * self.layout.peer_data_size)
    }

    /// The slot that the peer in `slot` has given this endpoint, once either has answered the
    /// other's greeting.
    pub(super) fn remote_slot(self, slot: usize) -> Option<usize> {
        usize::try_from(self.peer_data(slot).get::<i64>(self.layout.remote_slot)).ok()
    }

    pub(super) fn has_greeted(self, slot: usize) -> bool {
        self.peer_data(slot).get::<u16>(self.layout.has_greeted) != 0
    }

    /// Makes `slot` that of a peer that this endpoint has not met.
    pub(super) fn reset(self, slot: usize, peer: Self) {
        const PEERS_MAPPING: usize = 16;
        let data = self.peer_data(slot);
        data.set(self.layout.remote_slot, -1_i64);
        for offset in (0..self.layout.peer_data_size)
            .step_by(8)
            .filter(|&offset| offset != self.layout.remote_slot)
        {
            data.set(offset, 0_u64);
        }
        if self.layout.protocol == Protocol::V10 {
            data.set(PEERS_MAPPING, peer.start.address());
        }
    }

    pub(super) fn copy_peer_data(self, from: usize, to: usize) {
        for offset in (0..self.layout.peer_data_size).step_by(8) {
            self.peer_data(to)
                .set(offset, self.peer_data(from).get::<u64>(offset));
        }
    }

    /// Divides the buffers for segments among so many peers.
    pub(super) fn share_segments(self, peers: usize) {
        const LONGEST_BATCH: usize = 64;
        self.start.set(
            self.layout.segments_per_peer,
            (SLOTS / peers.max(1)).min(LONGEST_BATCH) as u16,
        );
    }

    /// As `EndpointFile::refuse_commands`.
    pub(super) fn refuse_commands(self) {
        let (offset, value) = refusal(self.layout, self.start.get(self.layout.commands));
        self.start.set(offset, value);
    }

    /// The greeting that the provider is in the middle of.
    pub(super) fn current_greeting(self) -> Command {
        let queue = self.part(self.layout.commands);
        let start = match self.layout.protocol {
            Protocol::V4 => ring_entry(queue, queue.get(RING_READ), COMMAND_SIZE),
            _ => self
                .queue_entry(queue.get::<usize>(QUEUE_READ).wrapping_sub(1))
                .at(ENTRY_COMMAND),
        };
        // It is in the entry, where 2.5.1 has a pointer first.
        Command::new(
            start.at(if self.layout.is_early_v10 { 8 } else { 0 }),
            self.layout,
        )
    }

    fn queue_entry(self, position: usize) -> Place {
        let queue = self.part(self.layout.commands);
        let entry_size = if self.layout.protocol == Protocol::V10 {
            384
        } else {
            576
        };
        queue.at(QUEUE_ENTRIES + position % queue.get::<u32>(QUEUE_SIZE) as usize * entry_size)
    }

    /// The commands that peers have queued and the provider has not taken, but for greetings.
    pub(super) fn waiting_commands(self) -> Vec<Command> {
        let queue = self.part(self.layout.commands);
        let mut commands = Vec::new();
        if self.layout.protocol == Protocol::V4 {
            let mut entries =
                ring(queue, COMMAND_SIZE).map(|start| Command::new(start, self.layout));
            while let Some(command) = entries.next() {
                commands.push(command);
                if command.has_second_entry() {
                    entries.next();
                }
            }
        } else {
            let read: usize = queue.get(QUEUE_READ);
            for position in (read..queue.get(0)).take(queue.get::<u32>(QUEUE_SIZE) as usize) {
                let entry = self.queue_entry(position);
                let is_committed = entry.get::<usize>(0) == position + 1;
                fence(Acquire);
                if is_committed && entry.get::<u8>(ENTRY_IS_VOID) == 0 {
                    commands.push(Command::new(entry.at(ENTRY_COMMAND), self.layout).resolved());
                }
            }
        }
        commands.retain(|command| !command.is_greeting());
        commands
    }

    /// Where the endpoint's unfinished transmits name their peers.
    pub(super) fn transmits(self) -> Vec<SlotField> {
        const RESPONSE_SIZE: usize = 16;
        let list = self.part(self.layout.transmits);
        if self.layout.protocol != Protocol::V10 {
            // Each response points to an `smr_tx_entry`, which has the slot after its command.
            let records = ring(list, RESPONSE_SIZE).filter_map(|response| response.follow(0));
            return records
                .map(|record| SlotField(record.at(COMMAND_SIZE)))
                .collect();
        }
        // `smr_freestack`.
        const TOP: usize = 26;
        const LINKS: usize = 28;
        let [first, size, count] = [0, 8, 16].map(|offset| list.get::<usize>(offset));
        let index_at = |offset| {
            usize::try_from(list.get::<i16>(offset))
                .ok()
                .filter(|&index| index < count)
        };
        let mut is_free = vec![false; count];
        for index in
            std::iter::successors(index_at(TOP), |index| index_at(LINKS + 2 * index)).take(count)
        {
            is_free[index] = true;
        }
        let taken = (0..count).filter(|&index| !is_free[index]);
        taken
            .map(|index| Command::new(list.at(first + index * size), self.layout).senders_slot())
            .collect()
    }

    /// Whether long transfers use cross-memory attach, once that has been decided.
    fn uses_cma(self) -> Option<bool> {
        match self.layout.protocol {
            Protocol::V10 => {
                (self.start.get::<u16>(2) & 2 != 0).then(|| self.start.get::<u8>(5) & 2 != 0)
            }
            _ => [None, Some(true), Some(false)]
                .get(usize::from(self.start.get::<u8>(8)))
                .copied()
                .flatten(),
        }
    }

    pub(super) fn set_uses_cma(self, is_used: bool) {
        match self.layout.protocol {
            Protocol::V10 => {
                self.start.set(
                    5,
                    self.start.get::<u8>(5) & !2 | if is_used { 2 } else { 0 },
                );
                self.start.set(2, self.start.get::<u16>(2) | 2);
            }
            _ => self.start.set::<u8>(8, if is_used { 1 } else { 2 }),
        }
    }

    /// What `smr_cma_check` does as the provider maps a peer. The decision holds for all of an
    /// endpoint's peers, and it is the receiver that copies, so one peer that cannot, and says so,
    /// overrules it.
    pub(super) fn agree_on_cma(self, peer: Self) {
        match (self.uses_cma(), peer.uses_cma()) {
            (Some(false), _) | (Some(true), Some(true)) => {}
            (_, Some(false)) => self.set_uses_cma(false),
            // A process may always reach itself, which says nothing of the others.
            (None, None) if peer.pid() == self.pid() && tracing_is_restricted() => {}
            (Some(true), None) => {}
            (None, _) => self.set_uses_cma(peer.is_attachable()),
        }
    }

    /// Before 2.5, an endpoint decides apart about what it sends to itself.
    pub(super) fn agree_on_cma_with_itself(self) {
        const DECISION: usize = 9;
        if self.start.get::<u8>(DECISION) == 0 {
            self.start
                .set::<u8>(DECISION, if self.is_attachable() { 1 } else { 2 });
        }
    }

    /// Whether this process may read and write the memory of the endpoint's.
    pub(super) fn is_attachable(self) -> bool {
        let pid = Pid::from_raw(self.pid());
        let expected = self.pid().to_ne_bytes();
        let base = self.start.get::<usize>(self.layout.base_address) + self.layout.pid;
        let remote = [RemoteIoVec {
            base,
            len: expected.len(),
        }];
        let mut found = [0; 4];
        process_vm_readv(pid, &mut [IoSliceMut::new(&mut found)], &remote).is_ok()
            && found == expected
            && process_vm_writev(pid, &[IoSlice::new(&found)], &remote).is_ok()
    }
}

fn tracing_is_restricted() -> bool {
    std::fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| !scope.starts_with(b"0"))
}

fn ring_entry(ring: Place, position: usize, size: usize) -> Place {
    ring.at(RING_ENTRIES + (position & ring.get::<usize>(RING_MASK)) * size)
}

fn ring(ring: Place, size: usize) -> impl Iterator<Item = Place> {
    let read = ring.get::<usize>(RING_READ);
    let capacity = ring.get::<usize>(RING_MASK) + 1;
    let positions = if read >= SCATTERED {
        0..capacity
    } else {
        read..ring.get(RING_WRITTEN)
    };
    fence(Acquire);
    positions
        .take(capacity)
        .map(move |position| ring_entry(ring, position, size))
}

impl Command {
    pub(super) fn new(start: Place, layout: &'static Layout) -> Self {
        Self { start, layout }
    }

    fn operation(self) -> u32 {
        if self.layout.protocol == Protocol::V10 {
            self.start.get::<u8>(self.layout.operation).into()
        } else {
            self.start.get(self.layout.operation)
        }
    }

    pub(super) fn is_greeting(self) -> bool {
        self.operation()
            == if self.layout.protocol == Protocol::V10 {
                16
            } else {
                256
            }
    }

    /// Reads, writes and atomics, whose ranges follow them in the queue.
    pub(super) fn has_second_entry(self) -> bool {
        matches!(self.operation(), 2 | 4 | 6..=8)
    }

    /// From 2.5, an entry may only point to a command that stays in its sender's file.
    fn resolved(self) -> Self {
        const FLAGS: usize = 10;
        const IS_RETURNED: u8 = 8;
        let is_elsewhere = self.layout.is_early_v10
            || (self.layout.protocol == Protocol::V10
                && self.start.get::<u8>(FLAGS) & IS_RETURNED != 0);
        let start = if is_elsewhere {
            self.start.follow(0).unwrap_or(self.start)
        } else {
            self.start
        };
        Self { start, ..self }
    }

    pub(super) fn receivers_slot(self) -> SlotField {
        SlotField(self.start.at(self.layout.receivers_slot))
    }

    pub(super) fn senders_slot(self) -> SlotField {
        SlotField(self.start.at(self.layout.senders_slot))
    }

    pub(super) fn senders_pid(self) -> i32 {
        self.start.get(self.layout.senders_pid)
    }

    /// Makes a greeting read as if it came from `slot` of the endpoint that has `region`.
    pub(super) fn set_sender(self, region: Region, slot: Option<usize>) {
        let slot = slot.map_or(-1, |slot| slot as i64);
        self.start
            .set(self.layout.senders_pid, i64::from(region.pid()));
        match self.layout.protocol {
            Protocol::V10 => self.start.set(self.layout.senders_slot, slot as i16),
            _ => self.start.set(self.layout.senders_slot, slot),
        }
    }
}

impl SlotField {
    pub(super) fn get(self) -> Option<usize> {
        Some(usize::from(self.0.get::<u16>(0))).filter(|&slot| slot < SLOTS)
    }

    pub(super) fn set(self, slot: usize) {
        self.0.set(0, slot as u16);
    }
}

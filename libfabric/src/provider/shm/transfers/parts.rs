//! The queues and pools in an endpoint's file.

use crate::provider::shm::{layout::Protocol, place::Place, region::Region};
use std::sync::atomic::{
    Ordering::{AcqRel, Acquire},
    fence,
};

/// Before 1.22, in the header: how many more commands peers may queue, and how many more may come
/// in segments.
pub(super) const COMMAND_CREDIT: usize = 48;
pub(super) const SEGMENT_CREDIT: usize = 56;

/// An `OFI_DECLARE_CIRQUE`.
#[derive(Clone, Copy)]
pub(super) struct Ring(Place);

/// An `OFI_DECLARE_ATOMIC_Q`. A writer reserves a position, fills its entry, and commits it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Queue {
    start: Place,
    entry_size: usize,
}

/// An `smr_freestack`.
#[derive(Clone, Copy)]
pub(super) struct Pool(Place);

impl Region {
    /// False for a debug build, whose locks and counters are larger.
    pub(super) fn is_plain(self) -> bool {
        const DEBUG: u16 = 2;
        self.layout.protocol == Protocol::V10 || self.start.get::<u16>(2) & DEBUG == 0
    }

    /// Before 1.22.
    pub(super) fn command_ring(self) -> Ring {
        Ring(self.part(self.layout.commands))
    }

    /// From 1.22.
    pub(super) fn command_queue(self) -> Option<Queue> {
        let entry_size = self.by_protocol([None, Some(576), Some(384)])?;
        Some(Queue {
            start: self.part(self.layout.commands),
            entry_size,
        })
    }

    /// Before 2.5.
    pub(super) fn responses(self) -> Ring {
        Ring(self.part(self.layout.transmits))
    }

    /// From 2.5: the commands that peers read in place, and the queue in which they hand those
    /// back.
    pub(super) fn command_pool(self) -> Pool {
        Pool(self.part(self.layout.transmits))
    }

    pub(super) fn return_queue(self) -> Option<Queue> {
        self.by_protocol([None, None, Some(152)])
            .map(|field| Queue {
                start: self.part(field),
                entry_size: 64,
            })
    }

    pub(super) fn inject_pool(self) -> Pool {
        Pool(self.part(self.by_protocol([80, 96, 136])))
    }

    pub(super) fn segment_pool(self) -> Pool {
        Pool(self.part(self.by_protocol([88, 104, 160])))
    }

    /// Lets the endpoint transmit to `slot` again, after a transfer in segments.
    pub(super) fn end_segments(self, slot: usize) {
        self.peer_data(slot)
            .set(self.by_protocol([264, 264, 8]), 0_u32);
    }

    /// Before 1.22 an endpoint does nothing unless this has been called.
    pub(super) fn signal(self) {
        if let Some(field) = self.by_protocol([Some(28), None, None]) {
            self.start.set(field, 1_u32);
        }
    }

    pub(super) fn by_protocol<T: Copy>(self, [v4, v7, v10]: [T; 3]) -> T {
        match self.layout.protocol {
            Protocol::V4 => v4,
            Protocol::V7 | Protocol::V8 => v7,
            Protocol::V10 => v10,
        }
    }
}

impl Ring {
    pub(super) fn capacity(self) -> usize {
        self.0.get::<usize>(8) + 1
    }

    pub(super) fn room(self) -> usize {
        self.0.get(0)
    }

    pub(super) fn truncate(self, end: usize) {
        self.0.set(24, end);
    }

    pub(super) fn read(self) -> usize {
        self.0.get(16)
    }

    pub(super) fn written(self) -> usize {
        self.0.get(24)
    }

    pub(super) fn entry(self, position: usize, size: usize) -> Place {
        self.0.at(32 + position % self.capacity() * size)
    }

    /// Makes it hold the entries at `positions`, and be full with `room` of them.
    pub(super) fn show(self, positions: std::ops::Range<usize>, room: usize) {
        self.0.set(0, room);
        self.0.set(16, positions.start);
        self.0.set(24, positions.end);
    }
}

impl Queue {
    const IS_VOID: usize = 8;
    const VALUE: usize = 16;

    pub(super) fn reserved(self) -> usize {
        self.start.atomic_word(0).load(Acquire)
    }

    pub(super) fn read(self) -> usize {
        self.start.atomic_word(64).load(Acquire)
    }

    fn capacity(self) -> usize {
        self.start.get::<u32>(128) as usize
    }

    fn entry(self, position: usize) -> Place {
        self.start
            .at(192 + position % self.capacity() * self.entry_size)
    }

    fn sequence(self, position: usize) -> usize {
        self.entry(position).atomic_word(0).load(Acquire)
    }

    /// Whether the owner has finished with every position below `end`.
    pub(super) fn has_handled(self, end: usize) -> bool {
        end == 0 || (self.read() >= end && self.sequence(end - 1) >= end - 1 + self.capacity())
    }

    /// The position that the owner is waiting for a writer to commit.
    pub(super) fn awaited(self) -> Option<usize> {
        Some(self.read())
            .filter(|&position| self.reserved() > position && self.sequence(position) == position)
    }

    /// Commits `position` as one to skip. Its writer must be dead.
    pub(super) fn void(self, position: usize) {
        self.entry(position).set(Self::IS_VOID, 1_u8);
        self.commit(position);
    }

    fn commit(self, position: usize) {
        let _ = self.entry(position).atomic_word(0).compare_exchange(
            position,
            position + 1,
            AcqRel,
            Acquire,
        );
    }

    /// For a queue of words that has room.
    pub(super) fn push(self, word: usize) {
        let position = self.start.atomic_word(0).fetch_add(1, AcqRel);
        self.entry(position).set(Self::VALUE, word);
        self.commit(position);
    }

    /// Those that the owner has not finished with, in a queue of words.
    pub(super) fn words(self) -> impl Iterator<Item = usize> {
        let positions = (self.read().saturating_sub(1)..self.reserved()).take(self.capacity() + 1);
        let committed = positions.filter(move |&position| self.sequence(position) == position + 1);
        committed.map(move |position| self.entry(position).get(Self::VALUE))
    }
}

impl Pool {
    const FREE: usize = 24;
    const TOP: usize = 26;
    const LINKS: usize = 28;

    pub(super) fn capacity(self) -> usize {
        self.0.get(16)
    }

    pub(super) fn free(self) -> usize {
        self.0.get::<i16>(Self::FREE).max(0) as usize
    }

    pub(super) fn entry(self, index: usize) -> Place {
        self.0
            .at(self.0.get::<usize>(0) + index * self.0.get::<usize>(8))
    }

    pub(super) fn index_of(self, entry: Place) -> usize {
        entry.address().wrapping_sub(self.entry(0).address()) / self.0.get::<usize>(8)
    }

    /// The entry that is taken next.
    pub(super) fn top(self) -> Option<usize> {
        usize::try_from(self.0.get::<i16>(Self::TOP)).ok()
    }

    pub(super) fn push(self, index: usize) {
        self.0
            .set(Self::LINKS + 2 * index, self.0.get::<i16>(Self::TOP));
        fence(AcqRel);
        self.0.set(Self::TOP, index as i16);
        self.0.set(Self::FREE, self.free() as i16 + 1);
    }

    /// Frees every entry but those in `kept`.
    pub(super) fn refill(self, kept: &[usize]) {
        self.0.set(Self::TOP, -1_i16);
        self.0.set(Self::FREE, 0_i16);
        for index in (0..self.capacity())
            .rev()
            .filter(|index| !kept.contains(index))
        {
            self.push(index);
        }
    }
}

/// An `smr_cmd` from before 2.5, or the record of a transmit, which begins with one.
#[derive(Clone, Copy)]
pub(super) struct Transfer(pub(super) Place);

impl Transfer {
    pub(super) const BY_ADDRESS: u16 = 2;
    pub(super) const SEGMENTED: u16 = 4;
    pub(super) const BY_DEVICE: u16 = 5;
    const INJECTED: u16 = 1;

    pub(super) fn is_message(self) -> bool {
        self.0.get::<u32>(16) <= 1
    }

    pub(super) fn is_read(self) -> bool {
        self.0.get::<u32>(16) == 2
    }

    /// How its bytes travel.
    pub(super) fn method(self) -> u16 {
        self.0.get(20)
    }

    pub(super) fn set_method(self, method: u16) {
        self.0.set(20, method);
    }

    pub(super) fn len(self) -> usize {
        self.0.get(24)
    }

    /// Its entry in the pool of `target`.
    pub(super) fn inject_buffer(self, target: Region) -> Option<usize> {
        (self.method() == Self::INJECTED).then(|| {
            target
                .inject_pool()
                .index_of(target.start.at(self.0.get(32)))
        })
    }

    /// Its entries in the pool of its target.
    pub(super) fn segment_buffers(self) -> impl ExactSizeIterator<Item = usize> {
        let count = if self.method() == Self::SEGMENTED {
            self.0.get::<u32>(64) as usize
        } else {
            0
        };
        (0..count).map(move |index| self.0.get::<u16>(68 + 2 * index).into())
    }
}

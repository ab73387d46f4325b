//! Before 2.5: completing transmits in the order that they are answered.
//!
//! Each has an entry in a ring, which its peer writes the answer to, and the provider reads only
//! the oldest. So once the ring stands still, its entries are kept track of here. The provider is
//! shown one answered entry at a time, and otherwise an empty ring that ends before the next entry
//! in use.

use super::{
    Provider,
    parts::{COMMAND_CREDIT, Ring, SEGMENT_CREDIT, Transfer},
};
use crate::provider::shm::{
    layout::Protocol,
    place::Place,
    region::{Region, SCATTERED},
};
use std::sync::atomic::{Ordering::Acquire, fence};

// `smr_resp`.
const RESPONSE_SIZE: usize = 16;
const RECORD: usize = 0;
const STATUS: usize = 8;
const UNANSWERED: i64 = libc::EBUSY as i64;
const SEGMENTS_EMPTY: i64 = 1025;
const SEGMENTS_FULL: i64 = 1026;

// `smr_tx_entry`.
const SLOT: usize = 256;
const BYTES_DONE: usize = 352;

const SEGMENT_SIZE: usize = 32 << 10;
/// Looking at a target's queue takes cache lines from it.
const POLLS_PER_LOOK: u32 = 64;

#[derive(Default)]
pub(super) struct Responses {
    /// The oldest entry at the last patrol.
    oldest: Option<usize>,
    /// Empty until the ring has stood still.
    is_in_use: Vec<bool>,
    /// Oldest first.
    pending: Vec<Pending>,
    polls: u32,
}

struct Pending {
    position: usize,
    response: Place,
    transfer: Transfer,
    /// Its command is below this position in its target's queue.
    sent_before: Option<usize>,
    has_seen_patrol: bool,
}

impl Responses {
    pub(super) fn patrol(&mut self, provider: &Provider) {
        let own = provider.endpoint.region;
        if self.is_in_use.is_empty() {
            let ring = own.responses();
            let oldest = (ring.read() != ring.written()).then(|| ring.read());
            if std::mem::replace(&mut self.oldest, oldest) != oldest || oldest.is_none() {
                return;
            }
            self.take_over(ring);
            provider.intercept();
        }
        self.progress(provider);
        let mut has_ended = provider.peers.census();
        for pending in self.pending.iter_mut() {
            if std::mem::replace(&mut pending.has_seen_patrol, true) && has_ended(pending.slot()) {
                pending.abandon(own);
            }
        }
        self.look_for_refusals(provider);
        self.progress(provider);
    }

    fn take_over(&mut self, ring: Ring) {
        self.is_in_use = vec![false; ring.capacity()];
        for position in ring.written()..ring.read() + ring.capacity() {
            ring.entry(position, RESPONSE_SIZE).set(RECORD, 0_usize);
        }
        ring.show(
            ring.read() + SCATTERED..ring.written() + SCATTERED,
            ring.capacity(),
        );
    }

    pub(super) fn progress(&mut self, provider: &Provider) {
        let own = provider.endpoint.region;
        let capacity = self.is_in_use.len();
        let ring = own.responses();
        if capacity == 0 || (self.pending.is_empty() && ring.read() == ring.written()) {
            return provider.progress();
        }
        let next = ring.written();
        for position in ring.read()..next {
            let response = ring.entry(position, RESPONSE_SIZE);
            let Some(transfer) = response.follow(RECORD).map(Transfer) else {
                continue;
            };
            self.pending.push(Pending {
                position,
                response,
                transfer,
                sent_before: None,
                has_seen_patrol: false,
            });
            self.is_in_use[position % capacity] = true;
        }
        self.polls = (self.polls + 1) % POLLS_PER_LOOK;
        if self.polls == 0 {
            self.look_for_refusals(provider);
        }
        let mut has_changed = ring.read() != next;
        let room = ring.room();
        self.pending.retain(|pending| {
            if !pending.is_answered() {
                return true;
            }
            ring.show(pending.position..pending.position + 1, 1);
            own.signal();
            provider.progress();
            let is_over = ring.read() != pending.position;
            if is_over {
                pending.response.set(RECORD, 0_usize);
                self.is_in_use[pending.position % capacity] = false;
                has_changed = true;
            }
            !is_over
        });
        let (next, room) = if has_changed {
            self.vacancies_from(next)
        } else {
            (next, room)
        };
        ring.show(next..next, room);
        provider.progress();
    }

    /// The start and the length of the first run of free entries.
    fn vacancies_from(&self, start: usize) -> (usize, usize) {
        let capacity = self.is_in_use.len();
        let is_free = |position: &usize| !self.is_in_use[position % capacity];
        if self.pending.is_empty() {
            return (start, capacity);
        }
        let first = (start..start + capacity).find(is_free).unwrap_or(start);
        (first, (first..first + capacity).take_while(is_free).count())
    }

    /// A target answers an access as it takes it from its queue, unless it refuses it.
    fn look_for_refusals(&mut self, provider: &Provider) {
        // The copy then follows later.
        let is_deferred = |transfer: Transfer| match transfer.method() {
            Transfer::SEGMENTED => std::env::var_os("FI_SHM_USE_DSA_SAR").is_some(),
            method => method == Transfer::BY_DEVICE,
        };
        for pending in self
            .pending
            .iter_mut()
            .filter(|pending| !pending.transfer.is_message())
        {
            let Some(target) = provider.peers.region(pending.slot()) else {
                continue;
            };
            let queue = target.command_queue();
            let written =
                || queue.map_or_else(|| target.command_ring().written(), |queue| queue.reserved());
            let end = *pending.sent_before.get_or_insert_with(written);
            if !queue.map_or_else(
                || target.command_ring().read() >= end,
                |queue| queue.has_handled(end),
            ) {
                continue;
            }
            // Before 1.22 it takes a command first, and handles it before it unlocks.
            if pending.is_untouched() && !is_deferred(pending.transfer) {
                if let Some(_held) = target.lock().try_lock() {
                    if pending.is_untouched() {
                        pending.refuse(provider.endpoint.region, target);
                    }
                }
            }
        }
    }
}

impl Pending {
    fn slot(&self) -> usize {
        self.transfer.0.get(SLOT)
    }

    fn status(&self) -> i64 {
        let status = self.response.get(STATUS);
        fence(Acquire);
        status
    }

    fn bytes_done(&self) -> usize {
        self.transfer.0.get(BYTES_DONE)
    }

    /// Whether it is this side's turn.
    fn is_answered(&self) -> bool {
        match self.status() {
            SEGMENTS_EMPTY => !self.transfer.is_read() || self.bytes_done() == self.transfer.len(),
            SEGMENTS_FULL => self.transfer.is_read(),
            status => status != UNANSWERED,
        }
    }

    /// Whether it is as it was posted.
    fn is_untouched(&self) -> bool {
        let first_batch = if self.transfer.is_read() {
            0
        } else {
            self.transfer.segment_buffers().len()
        };
        let is_segmented = self.transfer.method() == Transfer::SEGMENTED;
        !self.is_answered() && (!is_segmented || self.bytes_done() <= first_batch * SEGMENT_SIZE)
    }

    /// Call it under the lock of `target`.
    fn refuse(&self, own: Region, target: Region) {
        let has_credit = own.layout.protocol == Protocol::V4;
        if has_credit {
            // The target has already taken back what the provider returns as it completes this.
            let Some(credit) = target.start.get::<usize>(COMMAND_CREDIT).checked_sub(1) else {
                return;
            };
            target.start.set(COMMAND_CREDIT, credit);
        }
        for index in self.transfer.segment_buffers() {
            target.segment_pool().push(index);
        }
        if has_credit && self.transfer.method() == Transfer::SEGMENTED {
            target.start.set(
                SEGMENT_CREDIT,
                target.start.get::<usize>(SEGMENT_CREDIT) + 1,
            );
        }
        self.fail(own, libc::EACCES);
    }

    /// For one whose peer has ended.
    fn abandon(&self, own: Region) {
        if !self.is_answered() {
            self.fail(own, libc::EHOSTUNREACH);
        }
    }

    fn fail(&self, own: Region, code: i32) {
        // The provider knows no failure of a transfer in segments.
        if self.transfer.method() == Transfer::SEGMENTED {
            self.transfer.set_method(Transfer::BY_ADDRESS);
            own.end_segments(self.slot());
        }
        self.response.set(
            STATUS,
            i64::from(if own.layout.protocol == Protocol::V4 {
                -code
            } else {
                code
            }),
        );
    }
}

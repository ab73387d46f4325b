//! What an endpoint of the provider remembers of its peers.

use super::{
    layout::{Layout, Protocol},
    place::Place,
    region::{Command, Region, SlotField},
};
use crate::provider::inspect;
use std::{collections::HashSet, iter::successors, sync::OnceLock};

/// Where `smr_ep` has its pointer to its file. What precedes that depends on the platform.
static REGION_FIELD: OnceLock<usize> = OnceLock::new();

/// An enabled `smr_ep`.
#[derive(Clone, Copy)]
pub(super) struct Endpoint {
    /// Its field `region`, from which the others are counted.
    pub(super) anchor: Place,
    pub(super) region: Region,
    layout: &'static Layout,
}

impl Endpoint {
    /// `None` unless it is enabled, and has this layout.
    pub(super) fn new(start: Place, layout: &'static Layout) -> Option<Self> {
        let offset = match REGION_FIELD.get() {
            Some(&offset) => offset,
            None => find_region_field(start, layout)
                .map(|offset| *REGION_FIELD.get_or_init(|| offset))?,
        };
        let anchor = start.at(offset);
        Some(Self {
            anchor,
            region: Region::new(anchor.follow(0)?, layout),
            layout,
        })
    }

    /// Every field by which the provider will come back to a slot.
    pub(super) fn references(self) -> Vec<SlotField> {
        let mut commands = self.region.waiting_commands();
        commands.extend(
            self.kept_commands()
                .into_iter()
                .map(|start| Command::new(start, self.layout)),
        );
        commands
            .into_iter()
            .map(Command::receivers_slot)
            .chain(self.region.transmits())
            .collect()
    }

    /// Those of the messages that await a receive, and of the transfers that are arriving in
    /// segments.
    pub(super) fn kept_commands(self) -> Vec<Place> {
        const SEGMENTED_COMMAND: usize = 16;
        let unread = match self.layout.protocol {
            Protocol::V4 => self.anchor.follow(24).map(taken_from_stack),
            Protocol::V7 | Protocol::V8 => self.anchor.follow(16).map(taken_from_pool),
            // Its list of them keeps those that it has freed.
            Protocol::V10 if self.layout.is_early_v10 => {
                let records = self.anchor.follow(24).into_iter().flat_map(taken_from_pool);
                return records
                    .filter_map(|record| record.follow(self.layout.kept_command))
                    .collect();
            }
            Protocol::V10 => {
                return self
                    .anchor
                    .at(96)
                    .ring()
                    .filter_map(|link| link.follow(self.layout.kept_command))
                    .collect();
            }
        };
        let segmented = self
            .anchor
            .at(segmented_list(self.layout))
            .ring()
            .map(|link| link.at(SEGMENTED_COMMAND));
        unread
            .into_iter()
            .flatten()
            .map(|record| record.at(self.layout.kept_command))
            .chain(segmented)
            .collect()
    }
}

/// Where `sar_list` is, from the anchor.
fn segmented_list(layout: &Layout) -> usize {
    if layout.protocol == Protocol::V10 {
        64
    } else {
        48
    }
}

/// Call it for a new endpoint, whose lists are empty.
fn find_region_field(start: Place, layout: &Layout) -> Option<usize> {
    let is_region = |address: usize| {
        inspect::word(address).is_some_and(|first| first as u8 == layout.protocol as u8)
            && inspect::word(address + layout.base_address) == Some(address)
    };
    (256..640).step_by(8).find(|offset| {
        let anchor = start.address() + offset;
        let list = anchor + segmented_list(layout);
        inspect::word(anchor).is_some_and(is_region) && inspect::word(list) == Some(list)
    })
}

/// The records in use of an `smr_cmd_ctx_fs`.
fn taken_from_stack(stack: Place) -> Vec<Place> {
    const FIRST: usize = 32;
    const SIZE: usize = 304;
    const LINK: usize = 8;
    let count: usize = stack.get(0);
    let free: HashSet<_> = successors(stack.follow(8), |link| link.follow(0))
        .take(count)
        .collect();
    let records = (0..count).map(|index| stack.at(FIRST + index * SIZE));
    records
        .filter(|record| !free.contains(&record.container(LINK)))
        .collect()
}

/// The records in use of an `ofi_bufpool`.
fn taken_from_pool(pool: Place) -> Vec<Place> {
    const CHUNK_MEMORY: usize = 40;
    const LINK: usize = 32;
    let [size, count, chunks, per_chunk] = [16, 24, 40, 88].map(|offset| pool.get::<usize>(offset));
    let free: HashSet<_> = successors(pool.follow(0), |link| link.follow(0))
        .take(count)
        .collect();
    let chunks =
        (0..chunks).filter_map(|index| pool.follow(32)?.follow(8 * index)?.follow(CHUNK_MEMORY));
    let records = chunks.flat_map(|chunk| (0..per_chunk).map(move |index| chunk.at(index * size)));
    records
        .filter(|record| !free.contains(&record.container(LINK)))
        .collect()
}

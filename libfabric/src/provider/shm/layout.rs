//! Where each version of the shm provider keeps what this folder reads.
//!
//! The offsets into a file are shm's wire protocol, whose version is the file's first byte. The
//! offsets into the provider's heap are private, so `provider_map` and `endpoint` check them
//! against what a new object must hold.

use crate::ffi::version::{release, version};

/// How many peers an address vector has room for, whether they were inserted or greeted it.
pub(super) const SLOTS: usize = 256;

/// The offsets of one version, in bytes.
pub(super) struct Layout {
    pub(super) protocol: Protocol,
    /// 2.5.1, whose protocol has the number of 2.6's. Each entry of its queue points to its command, a
    /// failure is a code, and a file has no lock, since its buffers are its owner's alone.
    pub(super) is_early_v10: bool,

    // In `smr_region`, the header of a file. From `commands` on, the field holds an offset into the
    // file.
    pub(super) pid: usize,
    pub(super) base_address: usize,
    pub(super) total_size: usize,
    pub(super) segments_per_peer: usize,
    pub(super) commands: usize,
    /// The queue of responses, or from 2.5 the stack of commands.
    pub(super) transmits: usize,
    pub(super) peer_data: usize,
    pub(super) name: usize,

    // `smr_peer_data`, of which a file has one for each slot.
    pub(super) peer_data_size: usize,
    pub(super) remote_slot: usize,
    pub(super) has_greeted: usize,

    // In `smr_cmd`.
    /// From 2.5 a byte, after which comes its method.
    pub(super) operation: usize,
    pub(super) receivers_slot: usize,
    /// Of a greeting, as is `senders_pid`.
    pub(super) senders_slot: usize,
    pub(super) senders_pid: usize,

    /// Where an `smr_cmd_ctx` has its command, or from 2.5 a pointer to that.
    pub(super) kept_command: usize,

    // `smr_map`.
    pub(super) peer_count: usize,
    pub(super) tree: usize,
    pub(super) entry_size: usize,
}

/// The values of `SMR_VERSION`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    V4 = 4,
    V7 = 7,
    V8 = 8,
    V10 = 10,
}

const OF_1_17: Layout = Layout {
    protocol: Protocol::V4,
    is_early_v10: false,
    pid: 4,
    base_address: 16,
    total_size: 40,
    segments_per_peer: 12,
    commands: 64,
    transmits: 72,
    peer_data: 96,
    name: 104,
    peer_data_size: 272,
    remote_slot: 256,
    has_greeted: 268,
    operation: 16,
    receivers_slot: 8,
    senders_slot: 8,
    senders_pid: 40,
    kept_command: 32,
    peer_count: 16,
    tree: 24,
    entry_size: 280,
};

const OF_1_22: Layout = Layout {
    protocol: Protocol::V7,
    base_address: 48,
    total_size: 72,
    commands: 80,
    transmits: 88,
    peer_data: 112,
    name: 120,
    peer_data_size: 296,
    ..OF_1_17
};

const OF_2_0: Layout = Layout {
    protocol: Protocol::V8,
    entry_size: 288,
    ..OF_1_22
};

const OF_2_2: Layout = Layout {
    kept_command: 16,
    ..OF_2_0
};

const OF_2_6: Layout = Layout {
    protocol: Protocol::V10,
    is_early_v10: false,
    pid: 40,
    base_address: 48,
    total_size: 56,
    segments_per_peer: 6,
    commands: 128,
    transmits: 144,
    peer_data: 168,
    name: 176,
    peer_data_size: 64,
    remote_slot: 0,
    has_greeted: 12,
    operation: 8,
    receivers_slot: 12,
    senders_slot: 14,
    senders_pid: 24,
    kept_command: 40,
    peer_count: 8,
    tree: 16,
    entry_size: 288,
};

const OF_2_5_1: Layout = Layout {
    is_early_v10: true,
    transmits: 136,
    operation: 60,
    receivers_slot: 56,
    senders_slot: 58,
    senders_pid: 40,
    ..OF_2_6
};

const IS_PORTABLE: bool = cfg!(all(target_endian = "little", target_pointer_width = "64"));

impl Layout {
    /// That of the library in use, if it is known.
    pub(super) fn current() -> Option<&'static Self> {
        match (version().major(), version().minor()) {
            _ if !IS_PORTABLE => None,
            (1, 17) => Some(&OF_1_17),
            (1, 22) => Some(&OF_1_22),
            (2, 0 | 1) => Some(&OF_2_0),
            (2, 2..=4) => Some(&OF_2_2),
            (2, 5) if release().starts_with("2.5.1") => Some(&OF_2_5_1),
            (2, 6) => Some(&OF_2_6),
            _ => None,
        }
    }

    /// That of a file that begins with this byte, if it is known.
    pub(super) fn of_file(protocol: u8) -> Option<&'static Self> {
        Self::current()
            .into_iter()
            .chain([&OF_1_17, &OF_1_22, &OF_2_0, &OF_2_6])
            .find(|layout| IS_PORTABLE && layout.protocol as u8 == protocol)
    }
}

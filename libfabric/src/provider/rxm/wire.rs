//! The parts of rxm's wire protocol that the guard reads. They are the same in every version that
//! can connect.

/// Begins every packet.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Header {
    pub(super) control_version: u8,
    pub(super) kind: u8,
    pub(super) segment_len: u16,
    pub(super) segment_number: u32,
    /// The number that the receiver gave the sender when they connected. Answers may have none.
    pub(super) sender: u64,
    /// Pairs the segments of a message, and a request with its answer.
    pub(super) id: u64,
    pub(super) control_data: u64,
    pub(super) operation_version: u8,
    pub(super) receive_index: u8,
    pub(super) operation: u8,
    pub(super) operation_data: u8,
    pub(super) flags: u32,
    pub(super) len: u64,
    pub(super) data: u64,
    pub(super) tag: u64,
}

/// The values of `Header::kind`.
pub(super) mod kind {
    pub const EAGER: u8 = 0;
    pub const SEGMENT: u8 = 1;
    pub const RENDEZVOUS: u8 = 2;
    pub const READ_DONE: u8 = 3;
    pub const ATOMIC: u8 = 4;
    pub const ATOMIC_RESPONSE: u8 = 5;
    pub const CREDIT: u8 = 6;
}

impl Header {
    /// Of a tagged message that has all its bytes in this packet.
    pub(super) fn tagged(len: u64, tag: u64, flags: u32, data: u64) -> Self {
        Self {
            control_version: 4,
            operation_version: 2,
            operation: 1,
            flags,
            len,
            data,
            tag,
            ..Self::default()
        }
    }

    pub(super) fn is_first_segment(&self) -> bool {
        self.kind == kind::SEGMENT && self.control_data & 3 == 1
    }

    pub(super) fn is_last_segment(&self) -> bool {
        self.kind == kind::SEGMENT && self.control_data & 3 == 3
    }
}

/// A `RENDEZVOUS` packet: where the receiver is to read the message.
#[repr(C)]
pub(super) struct Rendezvous {
    pub(super) header: Header,
    pub(super) pieces: [Piece; 4],
    pub(super) count: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(crate) len: u64,
    pub(super) key: u64,
}

/// Every `RENDEZVOUS` and `ATOMIC` packet is longer than this.
pub(super) const SHORTER_THAN_REQUESTS: usize = 160;

/// Where the number for `Header::sender` is in the data of `fi_connect`, and of `fi_accept`.
pub(super) const NUMBER_IN_CONNECT: usize = 16;
pub(super) const NUMBER_IN_ACCEPT: usize = 0;

/// The data of an acceptance that names no process, and declines flow control.
pub(super) const EMPTY_ACCEPT: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0];

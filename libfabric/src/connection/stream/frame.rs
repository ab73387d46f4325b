//! The messages of a byte stream.
//!
//! Each begins with `S1`, its kind, a sequence number, and the credit that it returns as a
//! little-endian `u32`.

use crate::error::{Error, Result};

const MAGIC: [u8; 2] = *b"S1";
pub(super) const HEADER_LEN: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Data = 0,
    Credit = 1,
    End = 2,
}

pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) number: u8,
    pub(super) credit: usize,
}

impl Header {
    pub(super) fn to_bytes(&self) -> [u8; HEADER_LEN] {
        let [a, b, c, d] = (self.credit as u32).to_le_bytes();
        [MAGIC[0], MAGIC[1], self.kind as u8, self.number, a, b, c, d]
    }

    /// The header and the payload.
    pub(super) fn parse(message: &[u8]) -> Result<(Self, &[u8])> {
        let foreign =
            || Error::invalid("the peer sent a message that is not part of a byte stream");
        let (&[s, v, kind, number, credit @ ..], payload) = message
            .split_first_chunk::<HEADER_LEN>()
            .ok_or_else(foreign)?;
        let kind = match ([s, v], kind, payload) {
            (MAGIC, 0, [_, ..]) => Kind::Data,
            (MAGIC, 1, []) => Kind::Credit,
            (MAGIC, 2, []) => Kind::End,
            _ => return Err(foreign()),
        };
        Ok((
            Self {
                kind,
                number,
                credit: u32::from_le_bytes(credit) as usize,
            },
            payload,
        ))
    }
}

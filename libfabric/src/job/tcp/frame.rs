//! What rank 0 and the other ranks say to each other.
//!
//! A frame is one byte for its kind, a 32-bit length, and that many bytes. Numbers are
//! little-endian.

use crate::{
    Error, ErrorKind,
    job::{Job, link::Parsed},
};
use std::{net::SocketAddr, sync::Arc};

/// Opens the first frame in each direction. The last byte is the protocol's version.
const MAGIC: &[u8; 8] = b"ofi-job2";
const HEADER_LEN: usize = 5;

/// The limit on a frame's body until the other side has shown who it is.
pub(super) const MAX_INTRODUCTION_LEN: usize = 24;
pub(in crate::job) const MAX_ENTRY_LEN: usize = Job::MAX_GATHER_LEN;
pub(super) const MAX_FAILURE_LEN: usize = 1024;

const FAILURE_KINDS: [ErrorKind; 5] = [
    ErrorKind::Other,
    ErrorKind::InvalidInput,
    ErrorKind::TimedOut,
    ErrorKind::Unreachable,
    ErrorKind::Exhausted,
];

#[derive(Debug, PartialEq, Eq)]
pub(in crate::job) enum Frame {
    /// Rank 0 speaks first, so that a rank never writes to another program's port.
    Greeting {
        job: u64,
    },
    /// A greeting in another version of the protocol.
    Foreign {
        version: u8,
        job: u64,
    },
    Hello {
        job: u64,
        rank: u32,
        size: u32,
    },
    /// From a rank, before its entry: where its children find it. From rank 0, in place of the
    /// table: where the parent is. See `relay`.
    Relay(SocketAddr),
    /// A rank's parent has not given it the table.
    Missed,
    /// A rank has reached a barrier, or has a table that is being relayed.
    Barrier,
    /// A rank has reached an `all_gather`.
    Entry(Vec<u8>),
    /// A rank's deadline for the collective that it is in has passed, and it asks who is missing.
    Overdue {
        waited_ms: u64,
    },
    /// Every rank has arrived. After an `all_gather`, this holds their entries.
    Table(Vec<u8>),
    Failure {
        kind: ErrorKind,
        message: String,
    },
}

impl Frame {
    pub(super) fn failure(error: &Error) -> Self {
        let mut message = error.to_string();
        let end = (0..MAX_FAILURE_LEN).rfind(|&end| message.is_char_boundary(end));
        message.truncate(end.unwrap_or(0));
        Self::Failure {
            kind: error.kind(),
            message,
        }
    }

    pub(in crate::job) fn encode(&self) -> Arc<[u8]> {
        let frame = |kind: u8, parts: &[&[u8]]| {
            let len = parts.iter().map(|part| part.len() as u32).sum::<u32>();
            [&[&[kind][..], &len.to_le_bytes()], parts]
                .concat()
                .concat()
                .into()
        };
        match self {
            Self::Greeting { job } => frame(b'G', &[MAGIC, &job.to_le_bytes()]),
            Self::Hello { job, rank, size } => frame(
                b'H',
                &[
                    MAGIC,
                    &job.to_le_bytes(),
                    &rank.to_le_bytes(),
                    &size.to_le_bytes(),
                ],
            ),
            Self::Foreign { version, job } => {
                frame(b'G', &[&MAGIC[..7], &[*version], &job.to_le_bytes()])
            }
            Self::Relay(address) => frame(b'R', &[address.to_string().as_bytes()]),
            Self::Missed => frame(b'M', &[]),
            Self::Barrier => frame(b'B', &[]),
            Self::Entry(bytes) => frame(b'E', &[bytes]),
            Self::Overdue { waited_ms } => frame(b'O', &[&waited_ms.to_le_bytes()]),
            Self::Table(bytes) => frame(b'T', &[bytes]),
            Self::Failure { kind, message } => {
                let code = FAILURE_KINDS
                    .iter()
                    .position(|known| known == kind)
                    .unwrap_or(0);
                frame(b'F', &[&[code as u8], message.as_bytes()])
            }
        }
    }

    /// A body of over `limit` bytes is refused as soon as the header is there.
    pub(in crate::job) fn parse(bytes: &[u8], limit: usize) -> Parsed<Self> {
        let Some((&[kind, len @ ..], rest)) = bytes.split_first_chunk::<HEADER_LEN>() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(len) as usize;
        if len > limit {
            return Err(Error::new(
                ErrorKind::Other,
                format!("a frame of {len} bytes is over the limit of {limit}"),
            ));
        }
        let Some(body) = rest.get(..len) else {
            return Ok(None);
        };
        match Self::decode(kind, body) {
            Some(frame) => Ok(Some((frame, HEADER_LEN + len))),
            None => Err(Error::new(
                ErrorKind::Other,
                format!("a frame of kind {kind} is malformed"),
            )),
        }
    }

    fn decode(kind: u8, body: &[u8]) -> Option<Self> {
        Some(match kind {
            b'G' => {
                let (&version, job) = body.strip_prefix(&MAGIC[..7])?.split_first()?;
                let job = u64::from_le_bytes(job.try_into().ok()?);
                if version == MAGIC[7] {
                    Self::Greeting { job }
                } else {
                    Self::Foreign { version, job }
                }
            }
            b'R' => {
                let address: SocketAddr = std::str::from_utf8(body).ok()?.parse().ok()?;
                (address.to_string().as_bytes() == body).then_some(Self::Relay(address))?
            }
            b'M' if body.is_empty() => Self::Missed,
            b'H' => {
                let (job, rest) = body.strip_prefix(MAGIC)?.split_first_chunk()?;
                let (rank, size) = rest.split_first_chunk()?;
                let rank = u32::from_le_bytes(*rank);
                let size = u32::from_le_bytes(size.try_into().ok()?);
                Self::Hello {
                    job: u64::from_le_bytes(*job),
                    rank,
                    size,
                }
            }
            b'B' if body.is_empty() => Self::Barrier,
            b'E' => Self::Entry(body.to_vec()),
            b'O' => Self::Overdue {
                waited_ms: u64::from_le_bytes(body.try_into().ok()?),
            },
            b'T' => Self::Table(body.to_vec()),
            b'F' => {
                let (&code, message) = body.split_first()?;
                Self::Failure {
                    kind: *FAILURE_KINDS.get(usize::from(code))?,
                    message: std::str::from_utf8(message).ok()?.into(),
                }
            }
            _ => return None,
        })
    }
}

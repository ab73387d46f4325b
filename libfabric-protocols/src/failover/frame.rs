//! The messages between the control endpoints of two groups, in little-endian numbers. Each can be
//! lost, repeated or late, and each request has its sender's address, for the answer.
//!
//! | Offset | Bytes | The same in every version |
//! |---|---|---|
//! | 0 | 2 | `FF` |
//! | 2 | 1 | version |
//! | 3 | 1 | kind: odd for an answer |
//! | 4 | 4 | the requester's number for its peer |
//! | 8 | 32 | four numbers |
//! | 40 | | an address |

pub const VERSION: u8 = 1;
pub const LONGEST: usize = 512;
const MAGIC: [u8; 2] = *b"FF";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frame<'a> {
    pub version: u8,
    pub peer: u32,
    pub body: Body,
    pub address: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body {
    /// Where is the endpoint of this rail? If its epoch is below `least`, replace it first. `via`
    /// is the path that the request takes.
    Where {
        rail: u64,
        least: u64,
        via: u64,
    },
    Here {
        rail: u64,
        epoch: u64,
        via: u64,
    },
    /// A transfer has landed. The sender has had an answer for all that are numbered below `floor`.
    Landed {
        sender: u64,
        transfer: u64,
        floor: u64,
        id: u64,
    },
    Noted {
        transfer: u64,
    },
}

impl<'a> Frame<'a> {
    pub fn to_bytes(self) -> Vec<u8> {
        let (kind, numbers) = match self.body {
            Body::Where { rail, least, via } => (0, [rail, least, via, 0]),
            Body::Here { rail, epoch, via } => (1, [rail, epoch, via, 0]),
            Body::Landed {
                sender,
                transfer,
                floor,
                id,
            } => (2, [sender, transfer, floor, id]),
            Body::Noted { transfer } => (3, [transfer, 0, 0, 0]),
        };
        let numbers = numbers.map(u64::to_le_bytes);
        [
            &MAGIC[..],
            &[self.version, kind],
            &self.peer.to_le_bytes(),
            numbers.as_flattened(),
            self.address,
        ]
        .concat()
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[version, kind, peer @ ..], mut address) =
            bytes.strip_prefix(&MAGIC)?.split_first_chunk::<6>()?;
        let mut number = || {
            let (bytes, rest) = address.split_first_chunk()?;
            address = rest;
            Some(u64::from_le_bytes(*bytes))
        };
        let body = match (kind, [number()?, number()?, number()?, number()?]) {
            (0, [rail, least, via, 0]) => Body::Where { rail, least, via },
            (1, [rail, epoch, via, 0]) => Body::Here { rail, epoch, via },
            (2, [sender, transfer, floor, id]) => Body::Landed {
                sender,
                transfer,
                floor,
                id,
            },
            (3, [transfer, 0, 0, 0]) => Body::Noted { transfer },
            _ => return None,
        };
        Some(Self {
            version,
            peer: u32::from_le_bytes(peer),
            body,
            address,
        })
    }
}

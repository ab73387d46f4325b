//! The messages of a channel, in little-endian numbers.
//!
//! | Offset | Bytes | Header, the same in every version |
//! |---|---|---|
//! | 0 | 2 | `FC` |
//! | 2 | 1 | version |
//! | 3 | 1 | kind; a hello, 0, has the same body in every version too |
//! | 4 | 4 | the number of frames that this side has sent on the link before |
//! | 8 | 8 | the receiver's link |

pub const VERSION: u8 = 1;
pub const HEADER_LEN: usize = 16;
const MAGIC: [u8; 2] = *b"FC";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub version: u8,
    pub sequence: u32,
    pub link: u64,
}

/// What one side asks of the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub link: u64,
    pub window: u64,
    pub timeout_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Body<'a> {
    /// With the sender's address.
    Hello(Terms, &'a [u8]),
    Welcome(Terms),
    /// A message, or the end of one.
    Last(&'a [u8]),
    Part(&'a [u8]),
    /// The ticket with which to read a long message.
    Offer(&'a [u8]),
    /// The oldest offer has been read.
    Taken,
    /// How much of the window has ever been freed. It is also the heartbeat.
    Credit(u64),
    Bye,
}

#[inline]
pub fn write(out: &mut Vec<u8>, header: Header, body: Body<'_>) {
    let terms = |terms: Terms| [terms.link, terms.window, terms.timeout_ms];
    let (kind, numbers, bytes): (u8, &[u64], &[u8]) = match body {
        Body::Hello(own, address) => (0, &terms(own), address),
        Body::Welcome(own) => (1, &terms(own), &[]),
        Body::Last(bytes) => (2, &[], bytes),
        Body::Part(bytes) => (3, &[], bytes),
        Body::Offer(ticket) => (4, &[], ticket),
        Body::Taken => (5, &[], &[]),
        Body::Credit(freed) => (6, &[freed], &[]),
        Body::Bye => (7, &[], &[]),
    };
    let mut head = [0; HEADER_LEN];
    head[..4].copy_from_slice(&[MAGIC[0], MAGIC[1], header.version, kind]);
    head[4..8].copy_from_slice(&header.sequence.to_le_bytes());
    head[8..].copy_from_slice(&header.link.to_le_bytes());
    out.clear();
    out.extend_from_slice(&head);
    for number in numbers {
        out.extend_from_slice(&number.to_le_bytes());
    }
    out.extend_from_slice(bytes);
}

/// `None` if it is no frame. The body is `None` if this version does not know it.
#[inline(always)]
pub fn parse(bytes: &[u8]) -> Option<(Header, Option<Body<'_>>)> {
    let (&[m0, m1, version, kind, s0, s1, s2, s3, link @ ..], rest) =
        bytes.split_first_chunk::<HEADER_LEN>()?;
    let header = Header {
        version,
        sequence: u32::from_le_bytes([s0, s1, s2, s3]),
        link: u64::from_le_bytes(link),
    };
    ([m0, m1] == MAGIC).then(|| {
        (
            header,
            if kind == 2 {
                Some(Body::Last(rest))
            } else {
                parse_body(kind, rest)
            },
        )
    })
}

fn parse_body(kind: u8, mut rest: &[u8]) -> Option<Body<'_>> {
    let mut number = || {
        let (bytes, after) = rest.split_first_chunk()?;
        rest = after;
        Some(u64::from_le_bytes(*bytes))
    };
    let mut terms = || {
        Some(Terms {
            link: number()?,
            window: number()?,
            timeout_ms: number()?,
        })
    };
    let body = match kind {
        0 => return Some(Body::Hello(terms()?, rest)),
        1 => Body::Welcome(terms()?),
        3 => return Some(Body::Part(rest)),
        4 => return Some(Body::Offer(rest)),
        5 => Body::Taken,
        6 => Body::Credit(number()?),
        7 => Body::Bye,
        _ => return None,
    };
    rest.is_empty().then_some(body)
}

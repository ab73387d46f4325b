//! The text of PMI version 1: lines of `key=value` words, and our encoding of bytes in its values.

use crate::{Error, ErrorKind, Result, job::link::Parsed};

/// The longest reply, with its newline. Launchers keep to about a quarter of this.
const MAX_LINE: usize = 4096;

const DIGITS: &[u8; 16] = b"0123456789abcdef";

#[derive(Debug)]
pub(in crate::job) struct Reply(String);

impl Reply {
    pub(in crate::job) fn parse(bytes: &[u8]) -> Parsed<Self> {
        let Some(end) = bytes.iter().take(MAX_LINE).position(|&byte| byte == b'\n') else {
            return if bytes.len() < MAX_LINE {
                Ok(None)
            } else {
                Err(malformed("a line of over 4096 bytes"))
            };
        };
        let reply = Self(String::from_utf8_lossy(&bytes[..end]).into_owned());
        match reply.field("cmd") {
            Some(_) => Ok(Some((reply, end + 1))),
            None => Err(malformed(&format!("{:?}", reply.0))),
        }
    }

    pub(in crate::job) fn field(&self, key: &str) -> Option<&str> {
        self.0
            .split_ascii_whitespace()
            .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// Slurm's name service reports in `info`, and everything else in `rc`.
    pub(super) fn succeeded(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0")
            && self.field("info").is_none_or(|info| info == "ok")
    }

    pub(super) fn required(&self, key: &str) -> Result<&str> {
        self.field(key)
            .ok_or_else(|| malformed(&format!("{:?}, which has no {key}", self.0)))
    }

    pub(super) fn text(&self) -> &str {
        &self.0
    }
}

/// Cuts `bytes` into values of at most `room` characters: `m` if more follow or `e` at the end,
/// then hexadecimal.
pub(in crate::job) fn encode_pieces(bytes: &[u8], room: usize) -> impl Iterator<Item = String> {
    let step = (room - 1) / 2;
    (0..bytes.len().max(1)).step_by(step).map(move |start| {
        let end = bytes.len().min(start + step);
        let digits = bytes[start..end]
            .iter()
            .flat_map(|&byte| [byte >> 4, byte & 15])
            .map(|n| DIGITS[usize::from(n)]);
        [if end < bytes.len() { b'm' } else { b'e' }]
            .into_iter()
            .chain(digits)
            .map(char::from)
            .collect()
    })
}

/// Appends one piece to `bytes`, which may grow to `limit`, and says whether more follow.
pub(in crate::job) fn decode_piece(
    piece: &[u8],
    bytes: &mut Vec<u8>,
    limit: usize,
) -> Result<bool> {
    let foreign = || malformed("a value that this library did not store");
    let (more, digits) = match piece {
        [b'm', digits @ ..] if !digits.is_empty() => (true, digits),
        [b'e', digits @ ..] => (false, digits),
        _ => return Err(foreign()),
    };
    let pairs: &[[u8; 2]] = bytemuck::try_cast_slice(digits).map_err(|_| foreign())?;
    if bytes.len() + pairs.len() > limit {
        return Err(malformed(&format!("a value of over {limit} bytes")));
    }
    let value = |digit: u8| char::from(digit).to_digit(16).ok_or_else(foreign);
    for &[high, low] in pairs {
        bytes.push((value(high)? << 4 | value(low)?) as u8);
    }
    Ok(more)
}

pub(super) fn malformed(what: &str) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("the launcher on PMI_FD sent {what}"),
    )
}

//! The messages on `fi_pingpong`'s control connection. This file needs only `std`, so a fuzzer can
//! include it.
//!
//! Nothing on the wire says which message comes next: the reader knows from where it is in the
//! conversation.

/// The longest address in a [`Message::Name`], as in the C program. No message is more than 8 bytes
/// longer.
pub const MAX_ADDRESS_LEN: usize = 1024;

const COUNT_LEN: usize = 10;
const READY: &[u8] = b"q\0";
const GO: &[u8] = b"a\0";
const COUNTED: &[u8] = b"cnt ok\0";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Name,
    Ready,
    Go,
    Count,
    Counted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    /// An endpoint's address: its length in network order, its format in host order, then its
    /// bytes.
    Name { format: u32, address: Vec<u8> },
    /// The client is ready for the next size.
    Ready,
    /// So is the server.
    Go,
    /// How many messages the client received, in decimal, padded with zero bytes.
    Count(u32),
    /// The server has the count.
    Counted,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Name { format, address } => [
                &(address.len() as u32).to_be_bytes()[..],
                &format.to_ne_bytes(),
                address,
            ]
            .concat(),
            Self::Ready => READY.into(),
            Self::Go => GO.into(),
            Self::Count(count) => format!("{count:\0<COUNT_LEN$}").into(),
            Self::Counted => COUNTED.into(),
        }
    }
}

/// A message and its length on the wire, `None` if more bytes are needed, or what is wrong with
/// them.
pub type Parsed = Result<Option<(Message, usize)>, String>;

/// Reads a message of this kind from the start of `bytes`.
pub fn parse(kind: Kind, bytes: &[u8]) -> Parsed {
    match kind {
        Kind::Name => name(bytes),
        Kind::Ready => word(bytes, READY, Message::Ready),
        Kind::Go => word(bytes, GO, Message::Go),
        Kind::Count => count(bytes),
        Kind::Counted => word(bytes, COUNTED, Message::Counted),
    }
}

fn name(bytes: &[u8]) -> Parsed {
    let Some((len, rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let len = u32::from_be_bytes(*len) as usize;
    if !(1..=MAX_ADDRESS_LEN).contains(&len) {
        return Err(format!(
            "an address has from 1 to {MAX_ADDRESS_LEN} bytes, not {len}"
        ));
    }
    Ok(rest.split_first_chunk().and_then(|(format, rest)| {
        Some((
            Message::Name {
                format: u32::from_ne_bytes(*format),
                address: rest.get(..len)?.into(),
            },
            8 + len,
        ))
    }))
}

fn word(bytes: &[u8], word: &[u8], message: Message) -> Parsed {
    let start = &bytes[..word.len().min(bytes.len())];
    if !word.starts_with(start) {
        return Err(format!(
            "expected \"{}\", not \"{}\"",
            word.escape_ascii(),
            start.escape_ascii()
        ));
    }
    Ok((start == word).then_some((message, word.len())))
}

fn count(bytes: &[u8]) -> Parsed {
    let Some(field) = bytes.get(..COUNT_LEN) else {
        return Ok(None);
    };
    let count = std::str::from_utf8(field)
        .ok()
        .and_then(|text| text.trim_end_matches('\0').parse().ok());
    match count
        .map(Message::Count)
        .filter(|message| message.encode() == field)
    {
        Some(message) => Ok(Some((message, COUNT_LEN))),
        None => Err(format!(
            "expected a count, not \"{}\"",
            field.escape_ascii()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_parses_encodes_to_the_same_bytes() {
        for (kind, message) in [
            (
                Kind::Name,
                Message::Name {
                    format: 2,
                    address: vec![1, 2, 3],
                },
            ),
            (Kind::Ready, Message::Ready),
            (Kind::Go, Message::Go),
            (Kind::Count, Message::Count(10)),
            (Kind::Count, Message::Count(u32::MAX)),
            (Kind::Counted, Message::Counted),
        ] {
            let valid = message.encode();
            assert_eq!(
                parse(kind, &[&valid[..], b"next"].concat()),
                Ok(Some((message, valid.len())))
            );
            for place in 0..valid.len() {
                assert_eq!(parse(kind, &valid[..place]), Ok(None));
                let mut damaged = valid.clone();
                for byte in 0..=u8::MAX {
                    damaged[place] = byte;
                    if let Ok(Some((message, len))) = parse(kind, &damaged) {
                        assert_eq!(message.encode(), damaged[..len]);
                    }
                }
            }
        }
    }

    #[test]
    fn a_long_address_is_refused_by_its_length_alone() {
        assert_eq!(parse(Kind::Name, &1024u32.to_be_bytes()), Ok(None));
        assert!(parse(Kind::Name, &1025u32.to_be_bytes()).is_err());
    }
}

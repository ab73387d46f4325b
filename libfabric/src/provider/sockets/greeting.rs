//! The first bytes that a peer sends on a new connection.

use crate::os::socket_address;
use std::net::SocketAddr;

/// The room that the protocol has for an address.
const ADDRESS_LEN: usize = 48;
const MOST_DATA: usize = 256;
/// An endpoint's greeting is a header and an address. The header starts with the protocol's version
/// and the operation.
const HEADER_LEN: usize = 24;
const HEADER_START: [u8; 2] = [2, 12];
/// A connection request is a header of 8 bytes, an address, capabilities, and then the program's
/// data.
const REQUEST_LEN: usize = 8 + ADDRESS_LEN + 8;
pub(super) const LONGEST: usize = REQUEST_LEN + MOST_DATA;

/// What a port belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Endpoint,
    Listener,
}

pub(super) enum Greeting {
    Incomplete,
    Foreign,
    /// With the address that the peer gives as its own.
    From(SocketAddr),
}

impl Greeting {
    pub(super) fn read(owner: Owner, bytes: &[u8]) -> Self {
        let start: &[u8] = if owner == Owner::Endpoint {
            &HEADER_START
        } else {
            &[0; 4]
        };
        if bytes
            .iter()
            .zip(start)
            .any(|(byte, expected)| byte != expected)
        {
            return Self::Foreign;
        }
        let Some(header) = bytes.first_chunk::<HEADER_LEN>() else {
            return Self::Incomplete;
        };
        let (address_at, len, is_sound) = match owner {
            Owner::Endpoint => {
                let len = HEADER_LEN + ADDRESS_LEN;
                (
                    HEADER_LEN,
                    len,
                    header.ends_with(&(len as u64).to_be_bytes()),
                )
            }
            Owner::Listener => {
                let data_len = usize::from(u16::from_be_bytes([header[6], header[7]]));
                (8, REQUEST_LEN + data_len, data_len <= MOST_DATA)
            }
        };
        match is_sound {
            true if bytes.len() < len => Self::Incomplete,
            true => socket_address::parse(&bytes[address_at..]).map_or(Self::Foreign, Self::From),
            false => Self::Foreign,
        }
    }
}

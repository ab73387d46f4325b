//! Reading C's socket addresses.

use std::net::{SocketAddr, SocketAddrV6};

fn field<const N: usize>(raw: &[u8], offset: usize) -> Option<[u8; N]> {
    raw.get(offset..)?.first_chunk().copied()
}

/// `None` unless `raw` is a whole `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn parse(raw: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(raw, 2)?);
    match i32::from(u16::from_ne_bytes(field(raw, 0)?)) {
        libc::AF_INET if raw.len() >= size_of::<libc::sockaddr_in>() => {
            Some((field::<4>(raw, 4)?, port).into())
        }
        libc::AF_INET6 => {
            let scope = u32::from_ne_bytes(field(raw, 24)?);
            Some(SocketAddrV6::new(field::<16>(raw, 8)?.into(), port, 0, scope).into())
        }
        _ => None,
    }
}

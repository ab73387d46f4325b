//! An endpoint's address, validated, and its byte forms.

use super::envelope::Envelope;
use crate::{
    discovery::{AddressFormat, Info},
    error::{Error, Result},
    ffi::fid::LONGEST_NAME,
};
use std::{net::SocketAddr, sync::Arc};

/// The longest address in a provider's own form.
const LONGEST: usize = LONGEST_NAME;
const IPV4_LEN: usize = 16;
const IPV6_LEN: usize = 28;
pub(super) const EFA_LEN: usize = 32;

/// Version 1: the format as a little-endian `u32`, then the provider's own form.
const STORED: Envelope = Envelope {
    what: "an address",
    magic: *b"FA",
    version: 1,
    longest_body: 4 + LONGEST,
};

/// Where an endpoint is. Send it to a peer by any means, as bytes or as text.
///
/// ```
/// use libfabric::Address;
///
/// let address: Address = "fi_sockaddr_in://127.0.0.1:4711".parse()?;
/// assert_eq!(Address::from_bytes(&address.to_bytes())?, address);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    format: AddressFormat,
    raw: Arc<[u8]>,
}

impl Address {
    /// The longest address in a provider's own form, in bytes.
    pub const MAX_RAW_LEN: usize = LONGEST;

    /// A versioned form with a checksum, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        STORED.seal(&[&self.format.as_raw().to_le_bytes(), &self.raw])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body = STORED.open(bytes)?;
        let (format, raw) = body
            .split_first_chunk()
            .ok_or_else(|| Error::invalid("the address has no format"))?;
        Self::from_raw_bytes(AddressFormat::from_raw(u32::from_le_bytes(*format)), raw)
    }

    /// The provider's own form, as a C program gets it from `fi_getname`.
    pub fn as_raw_bytes(&self) -> &[u8] {
        &self.raw
    }

    /// Checks an address from a C program; `format` is
    /// [`Info::address_format`](crate::Info::address_format).
    pub fn from_raw_bytes(format: AddressFormat, raw: &[u8]) -> Result<Self> {
        let len = raw.len();
        if !(1..=LONGEST).contains(&len) {
            return Err(Error::invalid(format!(
                "an address has from 1 to {LONGEST} bytes, not {len}"
            )));
        }
        let raw = match format {
            _ if format.is_ip() => return ip_address(format, raw),
            AddressFormat::STR => terminated(raw)?.into(),
            AddressFormat::EFA => efa_address(raw)?.into(),
            _ => raw.into(),
        };
        Ok(Self { format, raw })
    }

    /// The layout of [`as_raw_bytes`](Self::as_raw_bytes).
    pub fn format(&self) -> AddressFormat {
        self.format
    }

    /// The IP address and port, if the provider uses those.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        self.format.socket_address(&self.raw)
    }

    /// With zeros to spare: providers read an address without knowing its length.
    pub(crate) fn padded(&self) -> [u64; LONGEST / 4] {
        let mut padded = [0; LONGEST / 4];
        bytemuck::bytes_of_mut(&mut padded)[..self.raw.len()].copy_from_slice(&self.raw);
        padded
    }
}

impl Info {
    /// The address that endpoints bind to, if the provider gives a valid one. Port 0 stands for any
    /// that is free.
    #[doc(alias = "src_addr")]
    pub fn source(&self) -> Option<Address> {
        Address::from_raw_bytes(self.address_format(), self.source_bytes()?).ok()
    }

    /// The address of the [destination](crate::Hints::destination) in the hints.
    #[doc(alias = "dest_addr")]
    pub fn destination(&self) -> Option<Address> {
        Address::from_raw_bytes(self.address_format(), self.destination_bytes()?).ok()
    }
}

fn ip_address(format: AddressFormat, raw: &[u8]) -> Result<Address> {
    let is_either = !matches!(
        format,
        AddressFormat::SOCKADDR_IN | AddressFormat::SOCKADDR_IN6
    );
    let address = format
        .socket_address(raw)
        .map(Address::from)
        .filter(|address| is_either || address.format == format);
    address.ok_or_else(|| {
        Error::invalid(format!(
            "these {} bytes have the wrong length or family for a {format} address",
            raw.len()
        ))
    })
}

fn terminated(raw: &[u8]) -> Result<&[u8]> {
    let end = raw.iter().position(|&byte| byte == 0);
    let end =
        end.ok_or_else(|| Error::invalid("an address in string format must end with a zero byte"))?;
    if end == 0 || !raw[..end].iter().all(u8::is_ascii_graphic) {
        return Err(Error::invalid(
            "an address in string format must be visible ASCII characters, and at least one",
        ));
    }
    Ok(&raw[..=end])
}

fn efa_address(raw: &[u8]) -> Result<[u8; EFA_LEN]> {
    let wrong_length = |_| {
        Error::invalid(format!(
            "an EFA address has {EFA_LEN} bytes, not {}",
            raw.len()
        ))
    };
    let mut address: [u8; EFA_LEN] = raw.try_into().map_err(wrong_length)?;
    if address[..16] == [0; 16] {
        return Err(Error::invalid("the GID of an EFA address cannot be zero"));
    }
    // Padding, and a pointer of the provider's.
    address[18..20].fill(0);
    address[24..].fill(0);
    Ok(address)
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let mut raw = [0; IPV6_LEN];
        let (format, family, len) = match address {
            SocketAddr::V4(address) => {
                raw[4..8].copy_from_slice(&address.ip().octets());
                (AddressFormat::SOCKADDR_IN, libc::AF_INET, IPV4_LEN)
            }
            SocketAddr::V6(address) => {
                raw[8..24].copy_from_slice(&address.ip().octets());
                raw[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
                (AddressFormat::SOCKADDR_IN6, libc::AF_INET6, IPV6_LEN)
            }
        };
        raw[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        raw[2..4].copy_from_slice(&address.port().to_be_bytes());
        Self {
            format,
            raw: raw[..len].into(),
        }
    }
}

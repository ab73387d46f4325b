//! The parts of an EFA endpoint's address.

use crate::invalid;
use libfabric::{AddressFormat, Error, Result};
use std::{fmt, net::Ipv6Addr};

/// The provider's form: GID, queue pair number, two bytes of padding, key, and eight bytes of its
/// own.
const RAW_LEN: usize = 32;
const QPN: usize = 16;
const QKEY: usize = 20;

/// An EFA endpoint's address, in its parts. It converts to and from [`libfabric::Address`].
///
/// ```
/// let address = efa::Address::new("fe80::1".parse()?, 3, 0x1234)?;
/// let general = libfabric::Address::from(address);
/// assert_eq!(efa::Address::try_from(&general)?.qpn(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "efa_ep_addr")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    gid: Ipv6Addr,
    qpn: u16,
    qkey: u32,
}

impl Address {
    /// The address with these parts. The GID cannot be zero.
    pub fn new(gid: Ipv6Addr, qpn: u16, qkey: u32) -> Result<Self> {
        if gid.is_unspecified() {
            return Err(invalid("the GID of an EFA address cannot be zero"));
        }
        Ok(Self { gid, qpn, qkey })
    }

    /// The device's global identifier. It is written like an IPv6 address, and is none.
    pub fn gid(&self) -> Ipv6Addr {
        self.gid
    }

    /// The number of the queue pair on the device.
    pub fn qpn(&self) -> u16 {
        self.qpn
    }

    /// The queue key, which tells this endpoint from an earlier one with the same number.
    pub fn qkey(&self) -> u32 {
        self.qkey
    }
}

impl TryFrom<&libfabric::Address> for Address {
    type Error = Error;

    fn try_from(address: &libfabric::Address) -> Result<Self> {
        let raw = Some(address.as_raw_bytes()).filter(|_| address.format() == AddressFormat::EFA);
        let parts = raw.and_then(|raw| {
            Some(Self {
                gid: Ipv6Addr::from(*raw.first_chunk::<16>()?),
                qpn: u16::from_ne_bytes(*raw.get(QPN..)?.first_chunk()?),
                qkey: u32::from_ne_bytes(*raw.get(QKEY..)?.first_chunk()?),
            })
        });
        parts.ok_or_else(|| invalid(format!("{address} is not an EFA address")))
    }
}

impl From<Address> for libfabric::Address {
    fn from(address: Address) -> Self {
        let mut raw = [0; RAW_LEN];
        raw[..QPN].copy_from_slice(&address.gid.octets());
        raw[QPN..][..2].copy_from_slice(&address.qpn.to_ne_bytes());
        raw[QKEY..][..4].copy_from_slice(&address.qkey.to_ne_bytes());
        Self::from_raw_bytes(AddressFormat::EFA, &raw)
            .expect("the length is right, and the GID is not zero")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        libfabric::Address::from(*self).fmt(f)
    }
}

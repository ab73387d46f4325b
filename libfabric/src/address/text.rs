//! An address as text, in libfabric's notation where it has one.

use super::name::{Address, EFA_LEN};
use crate::{
    discovery::AddressFormat,
    error::{Error, Result},
};
use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
};

const LONGEST: usize = 2 * Address::MAX_RAW_LEN + 32;

/// Whether a name in string format can stand for itself, and not be read back as another format.
fn is_plain_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.contains("://") && !name.starts_with("fi_sockaddr") && !name.starts_with("fi_addr_")
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let raw = self.as_raw_bytes();
        let name = String::from_utf8_lossy(&raw[..raw.len() - 1]);
        f.pad(&match (self.socket_address(), self.format()) {
            (Some(SocketAddr::V4(address)), _) => format!("fi_sockaddr_in://{address}"),
            (Some(SocketAddr::V6(address)), _) => format!("fi_sockaddr_in6://{address}"),
            (_, AddressFormat::STR) if is_plain_name(&name) => name.into_owned(),
            (_, AddressFormat::EFA) => {
                let gid = Ipv6Addr::from(bytemuck::pod_read_unaligned::<[u8; 16]>(&raw[..16]));
                let queue_pair: u16 = bytemuck::pod_read_unaligned(&raw[16..18]);
                let key: u32 = bytemuck::pod_read_unaligned(&raw[20..24]);
                format!("fi_addr_efa://[{gid}]:{queue_pair}:{key}")
            }
            (_, format) => {
                let digits: String = raw.iter().map(|byte| format!("{byte:02x}")).collect();
                format!("fi_addr_{}://{digits}", format.as_raw())
            }
        })
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({self})")
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > LONGEST {
            return Err(Error::invalid(format!(
                "an address has at most {LONGEST} characters, not {}",
                text.len()
            )));
        }
        let text = text.trim();
        let malformed = || {
            let text = text.escape_debug();
            Error::invalid(format!(
                "`{text}` is not an address, such as `fi_sockaddr_in://127.0.0.1:4711`"
            ))
        };
        if is_plain_name(text) && !text.contains('\0') {
            return Self::from_raw_bytes(AddressFormat::STR, format!("{text}\0").as_bytes());
        }
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let text = text.to_ascii_lowercase();
        let (scheme, rest) = text.split_once("://").ok_or_else(malformed)?;
        match (scheme, rest.parse::<SocketAddr>()) {
            ("fi_sockaddr_in", Ok(address)) if address.is_ipv4() => Ok(address.into()),
            ("fi_sockaddr_in6", Ok(address)) if address.is_ipv6() => Ok(address.into()),
            ("fi_addr_efa", _) => {
                Self::from_raw_bytes(AddressFormat::EFA, &parse_efa(rest).ok_or_else(malformed)?)
            }
            _ => {
                let format = scheme
                    .strip_prefix("fi_addr_")
                    .and_then(|number| number.parse().ok());
                let (format, raw) = format.zip(parse_hex(rest)).ok_or_else(malformed)?;
                Self::from_raw_bytes(AddressFormat::from_raw(format), &raw)
            }
        }
    }
}

fn parse_efa(text: &str) -> Option<[u8; EFA_LEN]> {
    let (gid, numbers) = text.strip_prefix('[')?.split_once("]:")?;
    let (queue_pair, key) = numbers.split_once(':')?;
    let mut raw = [0; EFA_LEN];
    raw[..16].copy_from_slice(&gid.parse::<Ipv6Addr>().ok()?.octets());
    raw[16..18].copy_from_slice(&queue_pair.parse::<u16>().ok()?.to_ne_bytes());
    raw[20..24].copy_from_slice(&key.parse::<u32>().ok()?.to_ne_bytes());
    Some(raw)
}

fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let pairs: &[[u8; 2]] = bytemuck::try_cast_slice(text.as_bytes()).ok()?;
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs
        .iter()
        .map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8))
        .collect()
}

#[cfg(feature = "serde")]
impl serde::Serialize for Address {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Address {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

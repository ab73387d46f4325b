//! Keeps rxm's table of connections from being freed.
//!
//! When a receive takes a long message that came early, rxm looks up its connection. If that has broken and was the last,
//! the table has gone, and the lookup crashes. An attempt to connect that fails at once leaves an entry for good.
#![allow(unsafe_code)]

use crate::{
    address::Address,
    base::error::{Result, check},
    discovery::{Caps, Info},
};
use libfabric_sys as sys;
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ptr,
};

/// Addresses of this host that TCP refuses without sending a packet: loopback's broadcast, and a node-local multicast.
const NOWHERE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 255, 255, 255));
const NOWHERE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xff01, 0, 0, 0, 0, 0, 0, 1));

/// # Safety
/// `ep` is enabled, was made from `info`, whose provider has `frees_connection_table`, and is bound to `vector`. `own` is
/// its address. No other thread is inside their domain.
pub(super) unsafe fn anchor(ep: *mut sys::fid_ep, vector: *mut sys::fid_av, info: &Info, own: &Address) -> Result<()> {
    // With sources, rxm uses no lookup. Collectives take every entry of the vector for a member.
    let is_in_vain = info.caps().intersects(Caps::SOURCE | Caps::DIRECTED_RECV | Caps::COLLECTIVE);
    let Some(own) = own.socket_address().filter(|_| !is_in_vain) else { return Ok(()) };
    let nowhere = Address::from(SocketAddr::new(if own.is_ipv4() { NOWHERE_V4 } else { NOWHERE_V6 }, 1)).padded();
    let mut peer = sys::FI_ADDR_NOTAVAIL;
    // SAFETY: the caller's contract; the address is of the endpoint's family, and the message has no bytes.
    unsafe {
        match sys::fi_av_insert(vector, nowhere.as_ptr().cast(), 1, &mut peer, 0, ptr::null_mut()) {
            1 => _ = sys::fi_inject(ep, nowhere.as_ptr().cast(), 0, peer),
            code => check("fi_av_insert", code)?,
        }
    }
    Ok(())
}

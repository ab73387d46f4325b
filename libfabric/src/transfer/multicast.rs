//! Membership of a multicast group.

use super::SendBuilder;
use crate::{
    address::Address,
    error::Result,
    ffi::fid::Fid,
    memory::SendBuffer,
    port::Port,
    sync::{Shared, Threading},
};
use libfabric_sys as sys;
use std::fmt;

/// An endpoint's membership of a group, from [`Endpoint::join_multicast`](crate::Endpoint::join_multicast).
/// The group's messages arrive like any others.
///
/// It keeps the endpoint open. Dropping it leaves the group, and cancels the sends that the provider has not taken.
///
/// ```no_run
/// use libfabric::{Caps, Domain, Endpoint, Hints};
///
/// let hints = Hints::dgram().provider("udp").caps(Caps::MSG | Caps::MULTICAST).source("0.0.0.0", "4711");
/// let endpoint = Endpoint::open(&Domain::open(&hints.first()?)?)?;
/// let group = endpoint.join_multicast(&"fi_sockaddr_in://239.1.2.3:4711".parse()?)?;
/// group.send(b"hello, all").wait()?;
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fid_mc", "fi_mc_addr"))]
#[must_use = "dropping it leaves the group"]
pub struct Multicast<M: Threading = Shared> {
    member: Fid,
    raw: sys::fi_addr_t,
    group: Address,
    port: Port<M>,
}

impl<M: Threading> Multicast<M> {
    pub(crate) fn join(port: &Port<M>, group: &Address) -> Result<Self> {
        let (member, raw) = port.0.join(group, &port.name()?)?;
        Ok(Self { member, raw, group: group.clone(), port: port.clone() })
    }

    /// Sends a message to every member.
    #[doc(alias = "FI_MULTICAST")]
    pub fn send<B: SendBuffer<M>>(&self, buffer: B) -> SendBuilder<'_, B, M> {
        SendBuilder::to_group(&self.port, self.raw, buffer)
    }

    /// The group's address.
    pub fn address(&self) -> &Address {
        &self.group
    }
}

impl<M: Threading> Drop for Multicast<M> {
    fn drop(&mut self) {
        if self.port.0.transmit.queue.process.is_usable() {
            self.port.0.leave(&self.group, &self.member, self.raw);
        }
    }
}

impl<M: Threading> fmt::Debug for Multicast<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Multicast").field(&self.group).finish()
    }
}

//! Membership of a multicast group.
#![allow(unsafe_code)]

use crate::{
    address::Address,
    discovery::Caps,
    error::{Error, Result},
    ffi::{
        fid::{Fid, Locking},
        request::Verb,
    },
    memory::SendBuffer,
    port::{
        Port, PortInner, Side,
        events::has_joined,
        spec::{Shape, Spec},
    },
    progress::wait::Wait,
    sync::{Shared, Threading},
    transfer::{SendBuilder, builder::Builder},
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{fmt, ptr, sync::Arc, time::Duration};

/// An endpoint's membership of a group, from
/// [`Endpoint::join_multicast`](crate::Endpoint::join_multicast). The group's messages arrive like
/// any others.
///
/// It keeps the endpoint open. Dropping it leaves the group, and cancels the sends that the
/// provider has not taken.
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
    memberships: Memberships,
    port: Port<M>,
}

impl<M: Threading> Multicast<M> {
    pub(crate) fn join(port: &Port<M>, memberships: &Memberships, group: &Address) -> Result<Self> {
        let (member, raw) = join(&port.0, memberships, group, &port.name()?)?;
        Ok(Self {
            member,
            raw,
            group: group.clone(),
            memberships: memberships.clone(),
            port: port.clone(),
        })
    }

    /// Sends a message to every member.
    #[doc(alias = "FI_MULTICAST")]
    pub fn send<B: SendBuffer<M>>(&self, buffer: B) -> SendBuilder<'_, B, M> {
        let spec = Spec {
            verb: Verb::Send,
            flags: sys::FI_MULTICAST,
            ..Spec::default()
        };
        SendBuilder(Builder::new(
            &self.port,
            buffer,
            spec,
            Some(Shape::Addressed(self.raw)),
        ))
    }

    /// The group's address.
    pub fn address(&self) -> &Address {
        &self.group
    }
}

impl<M: Threading> Drop for Multicast<M> {
    fn drop(&mut self) {
        if self.port.0.transmit.queue.process.is_usable() {
            let Side { queue, lane } = &self.port.0.transmit;
            queue.with(|state| state.cancel_line(*lane, self.raw));
            drop(self.member.close());
            self.memberships
                .0
                .lock()
                .retain(|other| *other != self.group);
        }
    }
}

impl<M: Threading> fmt::Debug for Multicast<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Multicast").field(&self.group).finish()
    }
}

/// The groups that an endpoint is a member of.
#[derive(Clone, Default)]
pub(crate) struct Memberships(Arc<Mutex<Vec<Address>>>);

// No code that can panic runs while the list is half changed.
impl std::panic::UnwindSafe for Memberships {}
impl std::panic::RefUnwindSafe for Memberships {}

const PATIENCE: Duration = Duration::from_secs(10);

/// Gives the membership, and the provider's number for the group, which is good until it is closed.
/// `own` is the endpoint's address; the process must be usable.
fn join<M: Threading>(
    port: &PortInner<M>,
    memberships: &Memberships,
    group: &Address,
    own: &Address,
) -> Result<(Fid, sys::fi_addr_t)> {
    let events = events_for(port, group, own)?;
    // Held throughout, so that the next event is this join's.
    let mut groups = memberships.0.lock();
    let host = |address: &Address| address.socket_address().map(|socket| socket.ip());
    if groups
        .iter()
        .any(|other| other == group || host(group).is_some() && host(other) == host(group))
    {
        return Err(Error::invalid(format!(
            "the endpoint is a member of {group} already"
        )));
    }
    port.receive
        .queue
        .briefly(|state| state.lane(port.receive.lane).usable_endpoint())?;
    let padded = group.padded();
    // SAFETY: the endpoint is enabled, has the capability and an event queue; the address has its
    // format, with zeros after it; and `fi_join` stores a new membership when it succeeds.
    let member = unsafe {
        let join = |out| match port.fid.is_open() {
            true => sys::fi_join(port.ep, padded.as_ptr().cast(), 0, out, ptr::null_mut()),
            false => -libc::ESHUTDOWN,
        };
        port.fid.open("fi_join", Locking::Exclusive, join)
    }?;
    let mut wait = Wait::on_timer(Some(PATIENCE));
    while !port
        .fid
        // SAFETY: `exclusively` finds the event queue open; the endpoint's locks keep its other
        // reader out.
        .exclusively(|_| unsafe { has_joined(events) })
        .map_err(|error| error.context(group))?
    {
        if !wait.idle(false, [(&*port.domain.0.drivers, None)]) {
            return Err(Error::timed_out(
                &format!("{group} was not joined"),
                PATIENCE,
            ));
        }
    }
    groups.push(group.clone());
    // SAFETY: the membership is open, and its number is final once the join is complete.
    let raw = unsafe { sys::fi_mc_addr(member.raw()) };
    Ok((member, raw))
}

fn events_for<'a, M: Threading>(
    port: &'a PortInner<M>,
    group: &Address,
    own: &Address,
) -> Result<&'a Fid> {
    let caps = port.info.caps().with_directions();
    let provider = port.info.provider();
    let Some(events) = port
        .own_events
        .as_deref()
        .filter(|_| caps.contains(Caps::MULTICAST | Caps::RECV))
    else {
        return Err(Error::unsupported(format!(
            "fi_join needs FI_MULTICAST and FI_RECV, which this {provider} endpoint lacks; ask for them in the hints"
        )));
    };
    let problem = match group.socket_address() {
        _ if group.format() != own.format() => "it is not of the endpoint's address format",
        Some(socket) if !socket.ip().is_multicast() => "it is no multicast address",
        Some(socket) if socket.port() == 0 => "it has no port",
        Some(_) if port.info.is_loopback() => {
            "the hints asked for loopback, and the system would choose the interface"
        }
        _ => return Ok(events),
    };
    Err(Error::invalid(format!(
        "{group} cannot be joined: {problem}"
    )))
}

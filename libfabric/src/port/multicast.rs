//! Joining and leaving a multicast group.
#![allow(unsafe_code)]

use super::open::PortInner;
use crate::{
    address::Address,
    discovery::Caps,
    error::{Error, Result, check},
    ffi::fid::{Fid, Locking},
    progress::wait::Wait,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{ptr, time::Duration};

const PATIENCE: Duration = Duration::from_secs(10);

impl<M: Threading> PortInner<M> {
    /// Gives the membership, and the provider's number for the group, which is good until `leave`. `own` is the
    /// endpoint's address; the process must be usable.
    pub(crate) fn join(&self, group: &Address, own: &Address) -> Result<(Fid, sys::fi_addr_t)> {
        let events = self.events_for(group, own)?;
        // Held throughout, so that the next event is this join's.
        let mut groups = self.groups.lock();
        let host = |address: &Address| address.socket_address().map(|socket| socket.ip());
        if groups.iter().any(|other| other == group || host(group).is_some() && host(other) == host(group)) {
            return Err(Error::invalid(format!("the endpoint is a member of {group} already")));
        }
        self.receive.queue.briefly(|state| state.lane(self.receive.lane).usable_endpoint())?;
        let padded = group.padded();
        // SAFETY: the endpoint is enabled, has the capability and an event queue; the address has its format, with
        // zeros after it; and `fi_join` stores a new membership when it succeeds.
        let member = unsafe {
            let join = |out| match self.fid.is_open() {
                true => sys::fi_join(self.ep, padded.as_ptr().cast(), 0, out, ptr::null_mut()),
                false => -libc::ESHUTDOWN,
            };
            self.fid.open("fi_join", Locking::Exclusive, join)
        }?;
        let mut wait = Wait::on_timer(Some(PATIENCE));
        // SAFETY: `exclusively` finds the event queue open; the endpoint's locks keep its other reader out.
        while !self.fid.exclusively(|_| unsafe { has_joined(events) }).map_err(|error| error.context(group))? {
            if !wait.idle(false, [(&*self.domain.0.drivers, None)]) {
                return Err(Error::timed_out(&format!("{group} was not joined"), PATIENCE));
            }
        }
        groups.push(group.clone());
        // SAFETY: the membership is open, and its number is final once the join is complete.
        let raw = unsafe { sys::fi_mc_addr(member.raw()) };
        Ok((member, raw))
    }

    fn events_for(&self, group: &Address, own: &Address) -> Result<&Fid> {
        let (caps, provider) = (self.info.caps().with_directions(), self.info.provider());
        let Some(events) = self.own_events.as_deref().filter(|_| caps.contains(Caps::MULTICAST | Caps::RECV)) else {
            return Err(Error::unsupported(format!(
                "fi_join needs FI_MULTICAST and FI_RECV, which this {provider} endpoint lacks; ask for them in the hints"
            )));
        };
        let problem = match group.socket_address() {
            _ if group.format() != own.format() => "it is not of the endpoint's address format",
            Some(socket) if !socket.ip().is_multicast() => "it is no multicast address",
            Some(socket) if socket.port() == 0 => "it has no port",
            Some(_) if self.info.is_loopback() => {
                "the hints asked for loopback, and the system would choose the interface"
            }
            _ => return Ok(events),
        };
        Err(Error::invalid(format!("{group} cannot be joined: {problem}")))
    }

    /// The process must be usable.
    pub(crate) fn leave(&self, group: &Address, member: &Fid, raw: sys::fi_addr_t) {
        self.transmit.queue.with(|state| state.cancel_line(self.transmit.lane, raw));
        drop(member.close());
        self.groups.lock().retain(|other| other != group);
    }
}

/// # Safety
/// `events` is an open event queue, and is serialized.
pub(super) unsafe fn has_joined(events: &Fid) -> Result<bool> {
    let (mut kind, mut entry) = (0, sys::fi_eq_err_entry::default());
    // SAFETY: the caller's contract; an error entry begins like any other.
    let len = unsafe { sys::fi_eq_read(events.raw(), &mut kind, (&raw mut entry).cast(), size_of_val(&entry), 0) };
    match -len as i32 {
        sys::FI_EAGAIN => return Ok(false),
        // SAFETY: the caller's contract.
        sys::FI_EAVAIL => _ = unsafe { sys::fi_eq_readerr(events.raw(), &mut entry, 0) },
        code @ 1.. => return Err(Error::from_code("fi_eq_read", code)),
        _ => {}
    }
    // udp reports a failure as an ordinary event that is as long as an error.
    check("fi_join", entry.err).map_err(|error| match error.code() {
        Some(libc::ENODEV) => error.with_note("the system has no route to the group"),
        _ => error,
    })?;
    Ok(kind == sys::FI_JOIN_COMPLETE)
}

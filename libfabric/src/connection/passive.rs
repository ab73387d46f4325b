//! A passive endpoint, which any thread may hold whatever the mode of the domain that it was opened
//! from.
#![allow(unsafe_code)]

use super::{
    check_private_data,
    event_queue::{Entry, EventQueue},
};
use crate::{
    address::Address,
    discovery::{Info, OwnedInfo},
    domain::DomainInner,
    error::{Result, check},
    ffi::{
        fid::{Fid, Locking},
        option::EndpointOption,
    },
    os::process::{Origin, Process},
    port::name_of,
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

/// How many requests a listener that is closing rejects, at most.
const MOST_LEFT: usize = 1 << 14;
/// How long a provider that rejects from a thread of its own is given to do that.
const REJECTION_TIME: Duration = Duration::from_millis(50);

/// It has an event queue to itself, which is never read once it has closed: unfinished requests
/// point to it.
pub(super) struct Passive {
    pub(super) fid: Fid,
    pub(super) events: EventQueue,
    pub(super) info: Info,
    pub(super) address: Address,
    process: Process,
    origin: Origin,
    pub(super) most_data: usize,
    last_rejection: Mutex<Option<Instant>>,
}

/// A request as the provider reported it. It holds a handle, which must be used once.
pub(super) struct Arrival {
    pub(super) info: OwnedInfo,
    pub(super) data: Vec<u8>,
}

impl Passive {
    pub(super) fn listen(domain: &DomainInner, info: Info) -> Result<Self> {
        let fabric = &domain.fabric.fid;
        let events = EventQueue::open(domain, fabric)?;
        // SAFETY: the fabric is open and of this provider; `fi_passive_ep` only reads `info`, which
        // is kept, and stores a new endpoint when it succeeds.
        let fid = unsafe {
            let open = |out| {
                sys::fi_passive_ep(fabric.raw(), info.as_raw().cast_mut(), out, ptr::null_mut())
            };
            fabric.open("fi_passive_ep", Locking::Exclusive, open)
        }?;
        fid.keep(Arc::new(info.clone()));
        fid.keep(events.fid.clone());
        if let Some(source) = info
            .source_bytes()
            .filter(|_| info.quirks().trusts_connections)
        {
            let _call = domain.process.control_call_or_pause()?;
            // SAFETY: the endpoint is new, and was made from `info`.
            unsafe { crate::provider::sockets::guard_listener(&fid, source) };
        }
        // SAFETY: the endpoint is new, and `set_up` holds the lock that it shares with the queue.
        let (address, most_data) = fid.set_up(|| unsafe {
            check(
                "fi_pep_bind",
                sys::fi_pep_bind(fid.raw(), events.fid.raw(), 0),
            )?;
            check("fi_listen", sys::fi_listen(fid.raw()))?;
            Ok((
                name_of(&fid, &info)?,
                crate::connection::connecting::most_data(
                    EndpointOption::CONNECTION_DATA_SIZE.get(fid.raw()),
                )?,
            ))
        })?;
        let process = domain.process;
        let origin = domain.origin();
        Ok(Self {
            fid,
            events,
            info,
            address,
            process,
            origin,
            most_data,
            last_rejection: Mutex::default(),
        })
    }

    /// Fails in a child of `fork`.
    pub(super) fn check(&self) -> Result<()> {
        self.process.check(self.origin)
    }

    pub(super) fn next_arrival(&self) -> Result<Option<Arrival>> {
        self.events.reading(|read| {
            // A request takes one read to be noticed, and another to be received.
            for _ in 0..2 {
                match read()? {
                    Some(Entry::Request { info, data }) => return Ok(Some(Arrival { info, data })),
                    Some(Entry::Failed { error, .. }) => return Err(error),
                    _ => {}
                }
            }
            Ok(None)
        })
    }

    /// `arrival` came from this endpoint. With too much data, it is rejected without.
    pub(super) fn reject(&self, arrival: Arrival, data: &[u8]) -> Result<()> {
        let fits = check_private_data(data, self.most_data);
        let data = if fits.is_ok() { data } else { &[] };
        self.fid.exclusively(|_| {
            *self.last_rejection.lock() = Some(Instant::now());
            // SAFETY: the endpoint is open and serialized; the handle is its own, and is consumed
            // with `arrival`.
            check("fi_reject", unsafe {
                sys::fi_reject(
                    self.fid.raw(),
                    arrival.info.raw().handle,
                    data.as_ptr().cast(),
                    data.len(),
                )
            })
        })?;
        fits
    }
}

impl Drop for Passive {
    fn drop(&mut self) {
        if !self.process.is_usable() {
            return;
        }
        for arrival in std::iter::from_fn(|| self.next_arrival().ok()?).take(MOST_LEFT) {
            let _ = self.reject(arrival, &[]);
        }
        if let Some(last) = self
            .last_rejection
            .get_mut()
            .filter(|_| self.info.quirks().rejects_later)
        {
            std::thread::sleep(REJECTION_TIME.saturating_sub(last.elapsed()));
        }
    }
}

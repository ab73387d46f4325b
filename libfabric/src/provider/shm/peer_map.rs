//! The peers of one address vector: those that are inserted, and those that greet its endpoints.
#![allow(unsafe_code)]

use super::{
    endpoint::Endpoint,
    file::EndpointFile,
    layout::SLOTS,
    provider_map::{Chooser, ProviderMap},
    region::{Command, Region},
    slots::{Company, Slots},
};
use crate::{
    error::{Error, ErrorKind, Result},
    ffi::fid::Fid,
    os::process,
    provider::{Liveness, Presence, liveness},
    sync::lock::Width,
};
use libfabric_sys::fi_addr_t;
use parking_lot::Mutex;
use std::{
    ffi::CStr,
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Use it only while its vector is open, and under one of the domain's locks.
pub(crate) struct PeerMap {
    slots: Mutex<Slots>,
    /// One lock covers the whole domain.
    is_serialized: bool,
    /// Closed to make room for a greeter's file, in a process that has no descriptor left.
    spare: Mutex<Option<File>>,
    has_warned: AtomicBool,
}

/// Looks for the peer in one slot.
struct SlotProbe {
    map: Arc<PeerMap>,
    slot: usize,
}

/// Dropped just before the vector closes, which is after its endpoints have.
struct Closer(Arc<PeerMap>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.slots.lock().free_all();
    }
}

impl PeerMap {
    /// `None` if the provider must keep its table, because its layout is not known.
    ///
    /// # Safety
    /// `vector` is a new one of shm, which no other thread has.
    pub(crate) unsafe fn take_over(vector: &Fid) -> Result<Option<Arc<Self>>> {
        // The provider attaches to each peer's memory as it maps its file.
        if std::env::var_os("FI_SHM_USE_XPMEM").is_some() {
            return Ok(None);
        }
        let is_serialized = vector.locks().width() == Width::Domain;
        // SAFETY: the caller's contract; the vector keeps the value, which is not used once that
        // has closed.
        let Some(map) = (unsafe { ProviderMap::find(vector.raw()) }) else {
            return Ok(None);
        };
        let slots = Mutex::new(Slots::new(map));
        let own = Arc::new(Self {
            slots,
            is_serialized,
            spare: Mutex::new(spare()),
            has_warned: false.into(),
        });
        vector.keep(own.clone());
        vector.drop_before_closing(Box::new(Closer(own.clone())));
        // SAFETY: the vector is still new, and keeps the chooser.
        vector.exclusively(|_| unsafe {
            own.slots
                .lock()
                .map
                .take_over(vector.raw(), Arc::as_ptr(&own))
        })?;
        Ok(Some(own))
    }

    /// Call it as an endpoint of the vector has been enabled.
    pub(crate) fn check_endpoints(&self) -> Result<()> {
        match self.slots.lock().map.knows_endpoints() {
            true => Ok(()),
            false => Err(Error::unsupported(
                "shm's endpoint is not laid out as in this version of libfabric",
            )),
        }
    }

    /// The number of the endpoint that has `name` now, which it keeps until `release`. `None` if
    /// there is none. Call it exclusively.
    pub(crate) fn hold(&self, name: &[u8]) -> Result<Option<fi_addr_t>> {
        let mut slots = self.slots.lock();
        let slot = match EndpointFile::open(name).map_err(os_error)? {
            Some(file) => Some(slots.admit(name, &file, Company::None)?),
            // It has closed since it greeted us, and its messages may still be here.
            None => slots.find(name),
        };
        if let Some(occupant) = slot.and_then(|slot| slots.occupant(slot)) {
            occupant.is_held = true;
        }
        Ok(slot.map(|slot| slot as fi_addr_t))
    }

    /// Lets the number go to another peer, once this one has closed. No operation may name it any
    /// more. Call it exclusively.
    pub(crate) fn release(&self, peer: fi_addr_t) {
        self.slots.lock().release(peer as usize);
    }

    /// Whether a completion that has not been read may bear the number of a peer that has gone.
    pub(crate) fn has_reused_numbers(&self) -> bool {
        self.slots.lock().has_freed()
    }

    /// Unlike its name, a peer's slot tells it from a later endpoint that has that name.
    pub(crate) fn liveness(self: &Arc<Self>, peer: fi_addr_t) -> Liveness {
        Liveness::with(
            Box::new(SlotProbe {
                map: self.clone(),
                slot: peer as usize,
            }),
            true,
        )
    }

    /// Finds the servers that have restarted under their names, to which small sends would
    /// otherwise seem to succeed.
    pub(crate) fn patrol(&self) {
        let mut slots = self.slots.lock();
        for slot in 0..SLOTS {
            if slots
                .occupant(slot)
                .is_some_and(|occupant| occupant.is_held && occupant.may_restart())
            {
                self.follow(&mut slots, slot);
            }
        }
    }

    /// It stays mapped while a transmit names the slot.
    pub(super) fn region(&self, slot: usize) -> Option<Region> {
        self.slots
            .lock()
            .occupant(slot)
            .map(|occupant| occupant.region)
    }

    /// Says whether the peer in a slot has ended, and looks only once for each.
    pub(super) fn census(&self) -> impl FnMut(usize) -> bool {
        let mut known = [None; SLOTS];
        move |slot| *known[slot].get_or_insert_with(|| self.slots.lock().has_ended(slot))
    }

    pub(super) fn all(&self, test: impl Fn(Region) -> bool) -> bool {
        let mut slots = self.slots.lock();
        (0..SLOTS).all(|slot| {
            slots
                .occupant(slot)
                .is_none_or(|occupant| test(occupant.region))
        })
    }

    /// Visits the peers that `select` takes and that have ended. It needs no lock of the domain.
    pub(super) fn visit_ended(
        &self,
        select: impl Fn(Region) -> bool,
        mut visit: impl FnMut(Region),
    ) {
        let mut slots = self.slots.lock();
        for slot in 0..SLOTS {
            let region = slots
                .occupant(slot)
                .map(|occupant| occupant.region)
                .filter(|&region| select(region));
            region
                .filter(|_| slots.has_ended(slot))
                .into_iter()
                .for_each(&mut visit);
        }
    }

    /// Whether the slot's peer has ended, and has no successor.
    fn follow(&self, slots: &mut Slots, slot: usize) -> bool {
        if !slots.has_ended(slot) {
            return false;
        }
        slots
            .occupant(slot)
            .inspect(|occupant| occupant.refuse_commands());
        !(self.is_serialized && slots.pass_on(slot))
    }

    /// The slot for the provider to answer `greeting` from, unless its sender has gone.
    fn welcome(&self, slots: &mut Slots, name: &[u8], greeting: Command) -> Result<Option<usize>> {
        let mut spare_file = self.spare.lock();
        let opened = EndpointFile::open(name).or_else(|_| {
            *spare_file = None;
            EndpointFile::open(name)
        });
        let company = match slots.map.endpoints().count() {
            _ if self.is_serialized => Company::None,
            1 => Company::Senders,
            _ => Company::Any,
        };
        let admit = |(file, its_slot): (EndpointFile, usize)| {
            // A greeter that is turned away comes again at once.
            let company = if slots.vacancy().is_some() || slots.may_search() {
                company
            } else {
                Company::Any
            };
            let slot = slots
                .admit(name, &file, company)
                .inspect_err(|_| file.forget_greeting(its_slot))?;
            // Otherwise it came from a predecessor with the same name and the same id.
            let is_its_own = slots.occupant(slot).is_some_and(|sender| {
                sender.region.has_greeted(its_slot)
                    && sender
                        .region
                        .remote_slot(its_slot)
                        .is_none_or(|own| own == slot)
            });
            Ok(is_its_own.then_some(slot))
        };
        let slot = opened.map_err(os_error).and_then(|file| {
            let sender = file.filter(|file| file.owner.pid == greeting.senders_pid());
            sender
                .zip(greeting.senders_slot().get())
                .map_or(Ok(None), admit)
        });
        if spare_file.is_none() {
            *spare_file = spare();
        }
        slot
    }
}

impl liveness::Probe for SlotProbe {
    fn look(&mut self) -> Presence {
        let mut slots = self.map.slots.lock();
        let is_absent = self.map.follow(&mut slots, self.slot);
        // The engine gives up on a peer that is absent twice, which ends what its predecessor left
        // unanswered.
        let owed = slots
            .occupant(self.slot)
            .map(|occupant| &mut occupant.absences_owed)
            .filter(|owed| **owed > 0);
        if owed.map(|owed| *owed -= 1).is_some() || is_absent {
            Presence::Absent
        } else {
            Presence::Present
        }
    }
}

impl Chooser for PeerMap {
    fn choose(&self, name: &CStr) -> usize {
        let mut slots = self.slots.lock();
        let greeted = slots
            .map
            .endpoints()
            .find(|endpoint| endpoint.region.contains(name.as_ptr().addr()));
        let Some(endpoint) = greeted else {
            return insert_raw(&mut slots, name.to_bytes());
        };
        let greeting = endpoint.region.current_greeting();
        let welcomed = self.welcome(&mut slots, name.to_bytes(), greeting);
        if let Ok(Some(slot)) = welcomed {
            self.has_warned.store(false, Relaxed);
            return slot;
        }
        let slot = disarm(&mut slots, endpoint, greeting);
        drop(slots);
        process::callback(|| match welcomed {
            Err(error) if !self.has_warned.swap(true, Relaxed) => {
                log::warn!("{name:?} must wait to be heard: {error}")
            }
            Err(_) => {}
            Ok(_) => log::debug!("ignoring the greeting of {name:?}, which has gone"),
        });
        slot
    }
}

/// Rewrites a greeting so that answering it from the slot that is returned changes nothing.
fn disarm(slots: &mut Slots, endpoint: Endpoint, greeting: Command) -> usize {
    if let Some(slot) = slots.vacancy() {
        slots.map.set_region(slot, endpoint.region);
        greeting.set_sender(endpoint.region, Some(slot));
        return slot;
    }
    // It is the greeting of a peer that has been answered before. If none has, the answer lands on
    // the last bytes of that peer's last buffer for segments, as when the provider itself removes a
    // peer that it has not met.
    let slot = (0..SLOTS)
        .find(|&slot| endpoint.region.remote_slot(slot).is_some())
        .unwrap_or(0);
    if let Some(occupant) = slots.occupant(slot) {
        greeting.set_sender(occupant.region, endpoint.region.remote_slot(slot));
    }
    slot
}

/// For `fi_av_insert` through the raw handle, which cannot be made to fail from here.
fn insert_raw(slots: &mut Slots, name: &[u8]) -> usize {
    let file = EndpointFile::open(name).ok().flatten();
    let slot = file.and_then(|file| slots.admit(name, &file, Company::Any).ok());
    if let Some(occupant) = slot.and_then(|slot| slots.occupant(slot)) {
        occupant.is_held = true;
    }
    slot.or_else(|| slots.vacancy()).unwrap_or(0)
}

fn spare() -> Option<File> {
    File::open("/dev/null").ok()
}

fn os_error(error: io::Error) -> Error {
    Error::from_code("open", error.raw_os_error().unwrap_or(libc::EIO))
        .with_kind(ErrorKind::Exhausted)
}

//! The memory of an inbox: multi-receive buffers where those can be made safe, and otherwise a ring of receives.
//!
//! Given a message that is longer than the rest of a multi-receive buffer, most providers write past its end, at once
//! or with the next message. So each buffer is followed by unreserved addresses for the longest message that can be
//! sent, and the provider is told to release the buffer once it reaches those.
#![allow(unsafe_code)]

use super::{bounce::Piece, open::PortInner, spec::Spec};
use crate::{
    discovery::{Caps, EndpointType, Info, Mode, MrMode, ProgressModel},
    engine::mailbox::Layout,
    error::{Error, ErrorKind, Result},
    ffi::{
        option::EndpointOption,
        request::{Request, Verb},
        version::Version,
    },
    memory::registration::{Exposure, Extent, Registration},
    os::pages::Mapping,
    sync::Threading,
};
use libfabric_sys as sys;
use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// Also the longest untagged message that is sent on a provider that would overrun a buffer.
pub(super) const TAIL: usize = 16 << 30;
/// Together, an eighth of the usual address space.
const MOST_TAILS: usize = 1024;
const CACHE_LINE: usize = 64;

// SAFETY: `fi_endpoint(3)` gives the option this type, and only inboxes post multi-receive buffers.
const MIN_MULTI_RECV: EndpointOption<usize> =
    unsafe { EndpointOption::new(sys::FI_OPT_MIN_MULTI_RECV, "FI_OPT_MIN_MULTI_RECV", Version::new(1, 0)) };

static TAILS: AtomicUsize = AtomicUsize::new(0);

/// A multi-receive buffer and its tail.
pub(crate) struct Area(Mapping);

impl Area {
    pub(crate) fn new(full_at: usize) -> Result<Self> {
        let mapping = Mapping::unreserved(full_at + TAIL)?;
        mapping.advise(libc::MADV_DONTDUMP);
        let (others, area) = (TAILS.fetch_add(1, Relaxed), Self(mapping));
        if others >= MOST_TAILS {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("a process has at most {MOST_TAILS} multi-receive buffers"),
            ));
        }
        Ok(area)
    }
}

impl AsRef<Mapping> for Area {
    fn as_ref(&self) -> &Mapping {
        &self.0
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        TAILS.fetch_sub(1, Relaxed);
    }
}

/// Why endpoints of this kind get no multi-receive buffers.
fn obstacle(info: &Info) -> Option<&'static str> {
    let is_plain = info.endpoint_type() == EndpointType::Rdm && info.receive_contexts().is_some();
    match () {
        () if !info.caps().contains(Caps::MULTI_RECV) => Some("it lacks FI_MULTI_RECV; ask for that in the hints"),
        () if info.quirks().multi_receive_fault.is_some() => info.quirks().multi_receive_fault,
        () if !is_plain => Some("it is not a reliable endpoint with a receive context of its own"),
        () if info.mr_mode().contains(MrMode::LOCAL) => Some("the room for an overlong message cannot be registered"),
        () if info.mode().contains(Mode::RX_CQ_DATA) => Some("a write's immediate data would use up a whole buffer"),
        () => None,
    }
}

/// Call it before and after `fi_enable`: providers differ in when they take the option. The outcome is read back later.
///
/// # Safety
/// `ep` is a new endpoint from `fi_endpoint`, made from `info`, and is serialized.
pub(super) unsafe fn ask_for_tails(ep: *mut sys::fid, info: &Info, is_enabled: bool) {
    if obstacle(info).is_none() && (is_enabled || !info.quirks().sets_multi_receive_once_enabled) {
        // SAFETY: the caller's contract, and the quirk table says that the provider takes the option now.
        let _ = unsafe { MIN_MULTI_RECV.with(TAIL).apply(ep) };
    }
}

impl<M: Threading> PortInner<M> {
    /// Checks what an inbox is asked to take. `buffer_len` is a multi-receive buffer's.
    pub(crate) fn inbox_layout(&self, longest: usize, buffer_len: usize) -> Result<Layout> {
        self.domain.0.check()?;
        self.limits.check_available(&self.info, Verb::Receive)?;
        self.receive.queue.briefly(|state| state.lane(self.receive.lane).usable_endpoint())?;
        let (most, provider) = (self.limits.of_verb(Verb::Receive).longest.min(TAIL), self.info.provider());
        if longest > most {
            return Err(Error::invalid(format!(
                "an inbox on {provider} takes messages of at most {most} bytes, not {longest}"
            )));
        }
        if !(1..=TAIL).contains(&buffer_len) {
            return Err(Error::invalid(format!("an inbox's buffer has from 1 to {TAIL} bytes, not {buffer_len}")));
        }
        Ok(Layout { longest, prefix: self.limits.of_verb(Verb::Receive).prefix, full_at: buffer_len })
    }

    /// Opens a mailbox of `count` multi-receive buffers.
    pub(crate) fn open_packed(&self, layout: Layout, count: usize) -> Result<u32> {
        let refuse = |reason| {
            Error::unsupported(format!(
                "this {} endpoint takes no multi-receive buffers: {reason}",
                self.info.provider()
            ))
        };
        obstacle(&self.info).map_or(Ok(()), |reason| Err(refuse(reason)))?;
        let is_manual = self.domain.info().data_progress() == Some(ProgressModel::Manual);
        if self.info.quirks().multi_receive_needs_manual_progress && !is_manual {
            return Err(refuse("cancelling one can crash its progress thread; ask for manual data progress"));
        }
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        if self.fid.exclusively(|_| unsafe { MIN_MULTI_RECV.get(self.fid.raw()) }).ok() != Some(TAIL) {
            return Err(refuse("it ignores FI_OPT_MIN_MULTI_RECV"));
        }
        let areas = (0..count).map(|_| Area::new(layout.full_at)).collect::<Result<Vec<_>>>()?;
        // A provider that cancels a buffer while a message is arriving may count that against the next one.
        if self.has_had_multi_receive.swap(true, Relaxed) {
            return Err(refuse("only its first inbox can have them"));
        }
        let id = self.receive.queue.briefly(|state| state.open_mailbox(self.receive.lane, layout, Box::new(())));
        areas.into_iter().for_each(|area| self.add_packed(id, layout, area));
        Ok(id)
    }

    /// `mailbox` is from `open_packed`, and `area` was made for its layout.
    pub(crate) fn add_packed(&self, mailbox: u32, layout: Layout, area: Area) {
        let area = Arc::new(area);
        // Not even a cancellation says that no message is still arriving.
        self.fid.keep(area.clone());
        let piece = Piece { start: area.0.start(), len: layout.full_at + TAIL - 1, descriptor: ptr::null_mut() };
        let request = Request { sinks: false, flags: sys::FI_MULTI_RECV, ..self.request(&Spec::default(), piece) };
        // SAFETY: `open_packed` found that the endpoint takes such a buffer; the pages are new, and it keeps them.
        self.receive.queue.with(|state| unsafe { state.add_tray(mailbox, request, Some(area)) });
    }

    /// Opens a mailbox of `count` receives.
    pub(crate) fn open_ring(&self, layout: Layout, count: usize) -> Result<u32> {
        let len = layout.prefix + layout.longest;
        let stride = len.max(1).next_multiple_of(CACHE_LINE);
        let mapping = Mapping::new(stride.saturating_mul(count))?;
        let (start, extent) = (mapping.start(), Extent::host(mapping.start(), mapping.len()));
        // SAFETY: the mailbox keeps both, and drops the registration first.
        let register = || unsafe { Registration::new(self.site(), extent, Exposure::default()) };
        let registration = self.limits.needs_registration.then(register).transpose()?;
        let descriptor = registration.as_ref().map_or(ptr::null_mut(), |registration| registration.descriptor);
        Ok(self.receive.queue.with(|state| {
            let id = state.open_mailbox(self.receive.lane, layout, Box::new((registration, mapping)));
            for index in 0..count {
                let piece = Piece { start: start.wrapping_add(index * stride), len, descriptor };
                // SAFETY: `inbox_layout` checked the verb and the length; each piece is its own part of the mapping.
                unsafe { state.add_tray(id, self.request(&Spec::default(), piece), None) };
            }
            id
        }))
    }
}

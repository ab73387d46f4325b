//! The memory of an inbox: multi-receive buffers where those can be made safe, and otherwise a ring
//! of receives.
#![allow(unsafe_code)]

use super::state::{Layout, Locked};
use crate::{
    discovery::ProgressModel,
    engine::State,
    error::{Error, ErrorKind, Result},
    ffi::request::{Request, Verb},
    memory::registration::{Exposure, Extent, Registration},
    os::pages::{Mapping, MmapAdvise},
    port::{
        PortInner,
        bounce::Piece,
        multi_receive::{MIN_MULTI_RECV, TAIL, obstacle},
        spec::Spec,
    },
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

/// Together, an eighth of the usual address space.
const MOST_TAILS: usize = 1024;
const CACHE_LINE: usize = 64;

static TAILS: AtomicUsize = AtomicUsize::new(0);

/// Whether a lane has had multi-receive buffers.
#[derive(Default)]
struct HasHadPacked(bool);

/// A multi-receive buffer and its tail.
pub(crate) struct Area(Mapping);

impl Area {
    pub(crate) fn new(full_at: usize) -> Result<Self> {
        let mapping = Mapping::unreserved(full_at + TAIL)?;
        mapping.advise(MmapAdvise::MADV_DONTDUMP);
        let others = TAILS.fetch_add(1, Relaxed);
        let area = Self(mapping);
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

/// Checks what an inbox is asked to take. `buffer_len` is a multi-receive buffer's.
pub(super) fn inbox_layout<M: Threading>(
    port: &PortInner<M>,
    longest: usize,
    buffer_len: usize,
) -> Result<Layout> {
    port.domain.0.check()?;
    port.limits.check_available(&port.info, Verb::Receive)?;
    port.receive
        .queue
        .briefly(|state| state.lane(port.receive.lane).usable_endpoint())?;
    let most = port.limits.of_verb(Verb::Receive).longest.min(TAIL);
    let provider = port.info.provider();
    if longest > most {
        return Err(Error::invalid(format!(
            "an inbox on {provider} takes messages of at most {most} bytes, not {longest}"
        )));
    }
    if !(1..=TAIL).contains(&buffer_len) {
        return Err(Error::invalid(format!(
            "an inbox's buffer has from 1 to {TAIL} bytes, not {buffer_len}"
        )));
    }
    Ok(Layout {
        longest,
        prefix: port.limits.of_verb(Verb::Receive).prefix,
        full_at: buffer_len,
    })
}

/// Opens an inbox of `count` multi-receive buffers.
pub(super) fn open_packed<M: Threading>(
    port: &PortInner<M>,
    layout: Layout,
    count: usize,
) -> Result<u32> {
    let refuse = |reason| {
        Error::unsupported(format!(
            "this {} endpoint takes no multi-receive buffers: {reason}",
            port.info.provider()
        ))
    };
    obstacle(&port.info).map_or(Ok(()), |reason| Err(refuse(reason)))?;
    let is_manual = port.domain.info().data_progress() == Some(ProgressModel::Manual);
    if port.info.quirks().multi_receive_needs_manual_progress && !is_manual {
        return Err(refuse(
            "cancelling one can crash its progress thread; ask for manual data progress",
        ));
    }
    if port
        .fid
        // SAFETY: `exclusively` finds the endpoint open, and serializes it.
        .exclusively(|_| unsafe { MIN_MULTI_RECV.get(port.fid.raw()) })
        .ok()
        != Some(TAIL)
    {
        return Err(refuse("it ignores FI_OPT_MIN_MULTI_RECV"));
    }
    let areas = (0..count)
        .map(|_| Area::new(layout.full_at))
        .collect::<Result<Vec<_>>>()?;
    // A provider that cancels a buffer while a message is arriving may count that against the next
    // one.
    let note = |state: &mut State| {
        std::mem::replace(
            &mut state
                .lane(port.receive.lane)
                .extensions
                .get::<HasHadPacked>()
                .0,
            true,
        )
    };
    if port.receive.queue.briefly(note) {
        return Err(refuse("only its first inbox can have them"));
    }
    let id = port
        .receive
        .queue
        .briefly(|state| Locked::open(state, port.receive.lane, layout, Box::new(())));
    for area in areas {
        add_packed(port, id, layout, area);
    }
    Ok(id)
}

/// `inbox` is from `open_packed`, and `area` was made for its layout.
pub(super) fn add_packed<M: Threading>(
    port: &PortInner<M>,
    inbox: u32,
    layout: Layout,
    area: Area,
) {
    let area = Arc::new(area);
    // Not even a cancellation says that no message is still arriving.
    port.fid.keep(area.clone());
    let piece = Piece {
        start: area.0.start(),
        len: layout.full_at + TAIL - 1,
        descriptor: ptr::null_mut(),
    };
    let request = Request {
        sinks: false,
        flags: sys::FI_MULTI_RECV,
        ..port.request(&Spec::default(), piece)
    };
    // SAFETY: `open_packed` found that the endpoint takes such a buffer; the pages are new, and it
    // keeps them.
    port.receive
        .queue
        .with(|state| unsafe { Locked::of(state, inbox).add_buffer(request, Some(area)) });
}

/// Opens an inbox of `count` receives.
pub(super) fn open_ring<M: Threading>(
    port: &PortInner<M>,
    layout: Layout,
    count: usize,
) -> Result<u32> {
    let len = layout.prefix + layout.longest;
    let stride = len.max(1).next_multiple_of(CACHE_LINE);
    let mapping = Mapping::new(stride.saturating_mul(count))?;
    let start = mapping.start();
    let extent = Extent::host(mapping.start(), mapping.len());
    // SAFETY: the inbox keeps both, and drops the registration first.
    let register = || unsafe { Registration::new(port.site(), extent, Exposure::default()) };
    let registration = port.limits.needs_registration.then(register).transpose()?;
    let descriptor = registration
        .as_ref()
        .map_or(ptr::null_mut(), |registration| registration.descriptor);
    Ok(port.receive.queue.with(|state| {
        let id = Locked::open(
            state,
            port.receive.lane,
            layout,
            Box::new((registration, mapping)),
        );
        for index in 0..count {
            let piece = Piece {
                start: start.wrapping_add(index * stride),
                len,
                descriptor,
            };
            // SAFETY: `inbox_layout` checked the verb and the length; each piece is its own part of
            // the mapping.
            unsafe {
                Locked::of(state, id).add_buffer(port.request(&Spec::default(), piece), None)
            };
        }
        id
    }))
}

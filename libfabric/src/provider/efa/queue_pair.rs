//! A queue pair of the library's own on an EFA device, which only sends, and only what fits in a
//! work request.
#![allow(unsafe_code)]

use crate::provider::ibverbs::{self, Object, function};
use std::{collections::HashMap, ffi::c_int, ptr};

/// How many sends may be under way.
const DEPTH: u32 = 256;
const LONGEST: u32 = 32;
const PORT: u8 = 1;

/// Where a packet goes: the start of an endpoint's address.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub(super) gid: [u8; 16],
    pub(super) qpn: u16,
    pub(super) qkey: u32,
}

impl Destination {
    pub(super) fn of(address: &[u8]) -> Option<Self> {
        let qpn = u16::from_ne_bytes(*address.get(16..)?.first_chunk()?);
        let qkey = u32::from_ne_bytes(*address.get(20..)?.first_chunk()?);
        Some(Self {
            gid: *address.first_chunk()?,
            qpn,
            qkey,
        })
    }
}

/// The start of an `ibv_context`.
#[repr(C)]
struct Context {
    earlier: [usize; 12],
    poll_cq: unsafe extern "C" fn(Object, c_int, *mut Completion) -> c_int,
    between: [usize; 13],
    post_send: unsafe extern "C" fn(Object, *const Send, *mut *const Send) -> c_int,
}

/// `ibv_qp_init_attr`.
#[repr(C)]
struct Creation {
    context: usize,
    queues: [Object; 2],
    shared_receives: usize,
    /// Sends, receives, the pieces of each, and inline bytes.
    limits: [u32; 5],
    kind: u32,
    signals_all: c_int,
}

/// `ibv_qp_attr`. What is not named stays 0.
#[repr(C, align(8))]
#[derive(Default)]
struct Change {
    state: u32,
    between: [u32; 31],
    min_rnr_timer: u8,
    port: u8,
    later: [u8; 14],
}

/// `ibv_ah_attr`.
#[repr(C, align(8))]
#[derive(Default)]
struct Route {
    gid: [u8; 16],
    between: [u8; 13],
    is_global: bool,
    port: u8,
}

/// `ibv_sge`.
#[repr(C)]
struct Piece {
    pub(crate) start: u64,
    pub(crate) len: u32,
    key: u32,
}

/// `ibv_send_wr`.
#[repr(C)]
struct Send {
    id: u64,
    next: usize,
    pieces: *const Piece,
    piece_count: c_int,
    opcode: u32,
    flags: u32,
    data: u32,
    route: Object,
    qpn: u32,
    qkey: u32,
    later: [u64; 9],
}

/// `ibv_wc`.
#[repr(C)]
#[derive(Default)]
struct Completion {
    id: u64,
    status: u32,
    opcode: u32,
    vendor_error: u32,
    later: [u32; 7],
}

/// It is never closed.
pub(super) struct QueuePair {
    context: *const Context,
    domain: Object,
    queue: Object,
    pair: Object,
    routes: HashMap<[u8; 16], Object>,
}

// SAFETY: libibverbs' objects belong to no thread.
unsafe impl std::marker::Send for QueuePair {}

impl QueuePair {
    pub(super) fn open(device: &str) -> Option<Self> {
        const DRIVER: u32 = 0xff;
        const SRD: u32 = 0;
        const STATE: c_int = 1;
        const INDEX_PORT_AND_QKEY: c_int = 16 | 32 | 64;
        const RNR_RETRY: c_int = 1 << 11;
        const SQ_PSN: c_int = 1 << 16;
        let new_domain = function!(c"ibv_alloc_pd": unsafe extern "C" fn(Object) -> Object)?;
        let new_queue = function!(c"ibv_create_cq": unsafe extern "C" fn(Object, c_int, Object, Object, c_int) -> Object)?;
        let new_pair = function!(c"efadv_create_driver_qp": unsafe extern "C" fn(Object, *mut Creation, u32) -> Object)?;
        let modify =
            function!(c"ibv_modify_qp": unsafe extern "C" fn(Object, *mut Change, c_int) -> c_int)?;
        let (_, context) = ibverbs::open_devices(|name| name == device)?.pop()?;
        // SAFETY: each object has been checked before it is passed on, and the structures have C's
        // layout.
        unsafe {
            let domain = made(new_domain(context))?;
            let queue = made(new_queue(
                context,
                DEPTH as c_int,
                ptr::null_mut(),
                ptr::null_mut(),
                0,
            ))?;
            let limits = [DEPTH, 1, 1, 1, LONGEST];
            let mut creation = Creation {
                context: 0,
                queues: [queue; 2],
                shared_receives: 0,
                limits,
                kind: DRIVER,
                signals_all: 1,
            };
            let pair = made(new_pair(domain, &mut creation, SRD))?;
            let enter = |state, fields| {
                modify(
                    pair,
                    &mut Change {
                        state,
                        port: PORT,
                        ..Change::default()
                    },
                    STATE | fields,
                ) == 0
            };
            // Initialised, ready to receive, ready to send. Older devices cannot be told not to
            // retry.
            let is_ready = enter(1, INDEX_PORT_AND_QKEY)
                && enter(2, 0)
                && (enter(3, SQ_PSN | RNR_RETRY) || enter(3, SQ_PSN));
            is_ready.then(|| Self {
                context: context.cast(),
                domain,
                queue,
                pair,
                routes: HashMap::new(),
            })
        }
    }

    /// `None` if it cannot be sent now.
    pub(super) fn send(&mut self, to: Destination, packet: &[u8], id: u64) -> Option<()> {
        const SEND: u32 = 2;
        const SIGNALLED_AND_INLINE: u32 = 2 | 8;
        let piece = Piece {
            start: packet.as_ptr().expose_provenance() as u64,
            len: packet.len() as u32,
            key: 0,
        };
        let send = Send {
            id,
            next: 0,
            pieces: &piece,
            piece_count: 1,
            opcode: SEND,
            flags: SIGNALLED_AND_INLINE,
            data: 0,
            route: self.route(to.gid)?,
            qpn: to.qpn.into(),
            qkey: to.qkey,
            later: [0; 9],
        };
        // SAFETY: the queue pair is open, and copies an inline packet before the call returns.
        (unsafe { ((*self.context).post_send)(self.pair, &send, &mut ptr::null()) } == 0)
            .then_some(())
    }

    /// The id of a send that has ended, and the device's code for how, which is 0 for success.
    pub(super) fn poll(&mut self) -> Option<(u64, u32)> {
        let mut entry = Completion::default();
        // SAFETY: the queue is open, and there is room for one entry.
        let count = unsafe { ((*self.context).poll_cq)(self.queue, 1, &mut entry) };
        (count == 1).then_some((
            entry.id,
            if entry.status == 0 {
                0
            } else {
                entry.vendor_error
            },
        ))
    }

    fn route(&mut self, gid: [u8; 16]) -> Option<Object> {
        if let Some(&route) = self.routes.get(&gid) {
            return Some(route);
        }
        let new_route =
            function!(c"ibv_create_ah": unsafe extern "C" fn(Object, *mut Route) -> Object)?;
        let mut attributes = Route {
            gid,
            is_global: true,
            port: PORT,
            ..Route::default()
        };
        // SAFETY: the protection domain is open, and the structure has C's layout.
        let route = made(unsafe { new_route(self.domain, &mut attributes) })?;
        self.routes.insert(gid, route);
        Some(route)
    }
}

fn made(object: Object) -> Option<Object> {
    Some(object).filter(|object| !object.is_null())
}

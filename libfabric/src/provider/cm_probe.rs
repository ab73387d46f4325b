//! Asking a host's RDMA connection manager whether anything listens at an address.
//!
//! The kernel itself rejects a request for a port that has no listener. An endpoint that is open
//! rejects this one too, as it has no data, but with another reason; one that is stopped says
//! nothing.
#![allow(unsafe_code)]

use super::{
    ibverbs::{Object, function},
    liveness::{Presence, Probe},
};
use crate::os::socket_address;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::socket::{SockaddrLike, SockaddrStorage},
};
use std::{
    ffi::c_int,
    net::SocketAddr,
    os::fd::BorrowedFd,
    ptr,
    time::{Duration, Instant},
};

/// Each question costs a live peer a rejection.
const INTERVAL: Duration = Duration::from_secs(1);
const RESOLVE_MS: c_int = 2000;
const RDMA_PS_TCP: c_int = 0x106;
const ADDRESS_RESOLVED: c_int = 0;
const ROUTE_RESOLVED: c_int = 2;
const REJECTED: c_int = 8;
/// `IB_CM_REJ_INVALID_SERVICE_ID`.
const NO_LISTENER: c_int = 8;

/// The start of `struct rdma_cm_event`.
#[repr(C)]
struct Event {
    ids: [Object; 2],
    kind: c_int,
    status: c_int,
}

/// `struct rdma_conn_param`.
#[repr(C)]
#[derive(Default)]
struct Request {
    data: usize,
    data_len_and_limits: [u8; 7],
    queue_pair: u32,
}

struct CmProbe {
    peer: SocketAddr,
    question: Option<Question>,
    asked: Option<Instant>,
    answer: Presence,
}

/// An event channel, whose first field is its descriptor, and the one id on it. The id is null
/// until it is made.
struct Question {
    channel: *mut c_int,
    id: Object,
    has_left: bool,
}

// SAFETY: librdmacm's objects belong to no thread.
unsafe impl Send for Question {}

/// A peer on this host is asked at once, and the answer is read when it is wanted: it may die
/// before any other contact.
pub(super) fn open(address: &[u8]) -> Option<(Box<dyn Probe>, bool)> {
    let peer = socket_address::parse(address)?;
    let mut probe = CmProbe {
        peer,
        question: None,
        asked: None,
        answer: Presence::Unknown,
    };
    if std::net::UdpSocket::bind((peer.ip(), 0)).is_ok() {
        let start = Instant::now();
        probe.look();
        while probe
            .question
            .as_ref()
            .is_some_and(|question| !question.has_left)
            && start.elapsed() < INTERVAL
        {
            std::thread::yield_now();
            probe.look();
        }
    }
    let has_lived = probe.answer == Presence::Present;
    Some((Box::new(probe), has_lived))
}

impl Probe for CmProbe {
    fn look(&mut self) -> Presence {
        if self.question.is_none() && self.asked.is_none_or(|asked| asked.elapsed() >= INTERVAL) {
            self.asked = Some(Instant::now());
            self.question = Question::ask(self.peer);
            self.answer = Presence::Unknown;
        }
        if let Some(answer) = self.question.as_mut().and_then(Question::answer) {
            self.question = None;
            self.answer = answer;
        }
        self.answer
    }

    fn rest(&mut self) {
        self.question = None;
        self.answer = Presence::Unknown;
    }
}

impl Question {
    fn ask(peer: SocketAddr) -> Option<Self> {
        let open = function!(c"rdma_create_event_channel": extern "C" fn() -> *mut c_int)?;
        let create = function!(c"rdma_create_id": unsafe extern "C" fn(*mut c_int, *mut Object, usize, c_int) -> c_int)?;
        let resolve = function!(c"rdma_resolve_addr": unsafe extern "C" fn(Object, usize, *const libc::sockaddr, c_int) -> c_int)?;
        let channel = Some(open()).filter(|channel| !channel.is_null())?;
        let mut question = Self {
            channel,
            id: ptr::null_mut(),
            has_left: false,
        };
        let peer = SockaddrStorage::from(peer);
        // SAFETY: the channel is open, and `create` stores an id when it succeeds.
        let is_asked = unsafe {
            fcntl(
                BorrowedFd::borrow_raw(*channel),
                FcntlArg::F_SETFL(OFlag::O_NONBLOCK),
            )
            .is_ok()
                && create(channel, &mut question.id, 0, RDMA_PS_TCP) == 0
                && resolve(question.id, 0, peer.as_ptr(), RESOLVE_MS) == 0
        };
        is_asked.then_some(question)
    }

    /// Takes the steps that are due. `None` while the answer is still to come.
    fn answer(&mut self) -> Option<Presence> {
        let next = function!(c"rdma_get_cm_event": unsafe extern "C" fn(*mut c_int, *mut *mut Event) -> c_int)?;
        let free = function!(c"rdma_ack_cm_event": unsafe extern "C" fn(*mut Event) -> c_int)?;
        let route = function!(c"rdma_resolve_route": unsafe extern "C" fn(Object, c_int) -> c_int)?;
        let connect =
            function!(c"rdma_connect": unsafe extern "C" fn(Object, *mut Request) -> c_int)?;
        let mut event = ptr::null_mut();
        // SAFETY: the channel and the id are open, and an event is read only before it is freed.
        unsafe {
            while next(self.channel, &mut event) == 0 {
                let Event { kind, status, .. } = *event;
                free(event);
                // No queue pair has this number, and the peer's manager refuses a second request
                // from one that it knows.
                let mut request = Request {
                    queue_pair: 0xff_0000
                        | (crate::sync::unique_id() ^ u64::from(std::process::id()) << 4) as u32
                            & 0x7fff,
                    ..Request::default()
                };
                match (kind, status) {
                    (ADDRESS_RESOLVED, _) if route(self.id, RESOLVE_MS) == 0 => {}
                    (ROUTE_RESOLVED, _) if connect(self.id, &mut request) == 0 => {
                        self.has_left = true
                    }
                    (REJECTED, NO_LISTENER) => return Some(Presence::Absent),
                    (REJECTED, 0..) => return Some(Presence::Present),
                    _ => return Some(Presence::Unknown),
                }
            }
        }
        None
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        let destroy = function!(c"rdma_destroy_id": unsafe extern "C" fn(Object) -> c_int);
        let close = function!(c"rdma_destroy_event_channel": unsafe extern "C" fn(*mut c_int));
        let Some((destroy, close)) = destroy.zip(close) else {
            return;
        };
        // SAFETY: both are open, are not used again, and have no event that has not been freed.
        unsafe {
            if !self.id.is_null() {
                destroy(self.id);
            }
            close(self.channel);
        }
    }
}

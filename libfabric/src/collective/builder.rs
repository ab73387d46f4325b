//! Checking a collective, and posting it.
#![allow(unsafe_code)]

use super::{
    steps::{Collective, Kind, Seat},
    teams::post,
};
use crate::{
    completion::{Launch, Op, OpResult},
    engine::{State, WhenFull},
    error::{Error, ErrorKind, Failed},
    ffi::request::Arithmetic,
    memory::{RecvBuffer, Segments},
    port::{Port, PortInner, Started},
    sync::{Shared, Threading},
    transfer::builder::{Unposted, other_endings},
};
use libc::iovec;
use libfabric_sys as sys;
use std::fmt;

/// A collective operation of a [`Group`](crate::Group). `try_post` refuses it while the group has
/// another under way.
#[must_use = "nothing happens until it is posted, waited for or awaited"]
pub struct CollectiveBuilder<'a, B, M: Threading = Shared>(pub(super) Call<'a, B, M>);

pub(super) struct Call<'a, B, M: Threading> {
    pub(super) port: &'a Port<M>,
    pub(super) buffer: B,
    pub(super) kind: Kind,
    /// The port's.
    pub(super) seat: Seat,
}

impl<'a, B: RecvBuffer<M>, M: Threading> CollectiveBuilder<'a, B, M> {
    /// Posts the operation and blocks until it is over. The buffer may be borrowed.
    ///
    /// There is no deadline; for one, use [`post`](Self::post) and [`Op::wait_timeout`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(self) -> OpResult<B> {
        self.0.wait()
    }

    /// Starts the operation. It never blocks: what the provider has no room for waits its turn, in
    /// order.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(self) -> Result<Op<B, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        self.0.post(WhenFull::Queue)
    }
}

other_endings!(CollectiveBuilder: RecvBuffer -> B);

impl<B: RecvBuffer<M>, M: Threading> Unposted<M> for Call<'_, B, M> {
    type Outcome = B;
    const IS_STATIC: bool = B::IS_STATIC;

    unsafe fn start(self, when_full: WhenFull) -> Launch<B, M> {
        let Self {
            port,
            buffer,
            kind,
            seat,
        } = self;
        // SAFETY: the caller's contract; the `Op` leaves the buffer untouched until release.
        unsafe {
            Op::start(&port.0.transmit.queue, buffer, |buffer| {
                let mut segments = Segments::new();
                B::segments_mut(buffer, &mut segments);
                start(
                    &port.0,
                    kind,
                    seat,
                    size_of::<B::Item>(),
                    &segments,
                    when_full,
                )
            })
        }
    }
}

impl<B, M: Threading> fmt::Debug for Call<'_, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("rank", &self.seat.rank)
            .finish_non_exhaustive()
    }
}

/// Call it under the transmit queue's lock, on an endpoint that has joined a group.
pub(super) fn can_reduce<M: Threading>(
    port: &PortInner<M>,
    _: &mut State,
    how: Arithmetic,
) -> bool {
    let op = how.op.into();
    let datatype = how.datatype.into();
    let mut attributes = sys::fi_collective_attr {
        op,
        datatype,
        ..Default::default()
    };
    // SAFETY: the domain is open and has collectives; the query changes nothing in it.
    unsafe {
        sys::fi_query_collective(port.domain.as_raw(), sys::FI_ALLREDUCE, &mut attributes, 0) == 0
    }
}

/// # Safety
/// As `PortInner::start`; the segments are writable, and the seat is this port's.
unsafe fn start<M: Threading>(
    port: &PortInner<M>,
    kind: Kind,
    seat: Seat,
    element: usize,
    segments: &Segments<M>,
    when_full: WhenFull,
) -> Started {
    port.domain.0.check()?;
    let len = segments.byte_len();
    if let Some(root) = kind.root().filter(|&root| root >= seat.size) {
        return Err(Error::invalid(format!(
            "the root is rank {root}, and the group has {} members",
            seat.size
        )));
    }
    let parts = kind.parts(seat);
    if len % parts != 0 || len / parts % element.max(1) != 0 {
        let count = len / element.max(1);
        return Err(Error::invalid(format!(
            "a buffer of {count} elements does not have {parts} equal parts"
        )));
    }
    if segments
        .iter()
        // SAFETY: the caller's contract.
        .any(|segment| unsafe { segment.registration() }.is_some_and(|own| own.is_on_device))
    {
        return Err(Error::unsupported(
            "a collective would have the host copy an accelerator's memory",
        ));
    }
    let buffer = segments
        .iter()
        .map(|each| iovec {
            iov_base: each.start.cast(),
            iov_len: each.len,
        })
        .collect();
    let lane = port.transmit.lane;
    let collective = Collective::new(kind, seat, buffer, len / parts);
    let started = port.transmit.queue.with(|state| {
        state.lane(lane).usable_endpoint()?;
        if let Some(how) = kind
            .arithmetic()
            .filter(|&how| !can_reduce(port, state, how))
        {
            let provider = port.info.provider();
            let size = how.size;
            return Err(Error::unsupported(format!(
                "{provider} lacks this reduction on this type of {size} bytes"
            )));
        }
        let has_work = len > 0 || matches!(kind, Kind::Barrier);
        // SAFETY: the caller's contract.
        has_work
            .then(|| unsafe { post(state, [lane, seat.team as u32], collective, when_full) })
            .transpose()
    });
    if started
        .as_ref()
        .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    {
        port.domain.0.drivers.progress_all();
    }
    started
}

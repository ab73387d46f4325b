//! One collective, as a series of calls on the library's own memory.
//!
//! The provider never sees the user's buffer: it cannot cancel a collective, overruns a broadcast,
//! and loses every transfer that is longer than one packet. It has four calls with data, from which
//! the other kinds are made.
#![allow(unsafe_code)]

use crate::{
    error::{Error, Result, check},
    ffi::request::Arithmetic,
    os::pages::copy_shared,
};
use libc::iovec;
use libfabric_sys as sys;
use std::{ffi::c_void, ops::Range, ptr};

/// The most that one call gathers, in bytes.
const LONGEST_GATHER: usize = 1 << 20;
/// Each element's size divides it.
pub(crate) const LARGEST_ELEMENT: usize = size_of::<u128>();

/// A number is the root's rank.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Barrier,
    Broadcast(usize),
    Scatter(usize),
    AllToAll,
    /// With no root, every member gets the result.
    Gather(Option<usize>),
    Reduce(Option<usize>, Arithmetic),
    ReduceScatter(Arithmetic),
}

/// An endpoint's place in a group.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    /// Among the lane's teams.
    pub(crate) team: usize,
    pub(crate) raw: sys::fi_addr_t,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The longest transfer, in bytes. It is the same for all members, and at least
    /// `LARGEST_ELEMENT`.
    pub(crate) packet: usize,
}

impl Kind {
    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast(root) | Self::Scatter(root) => Some(root),
            Self::Gather(root) | Self::Reduce(root, _) => root,
            Self::Barrier | Self::AllToAll | Self::ReduceScatter(_) => None,
        }
    }

    pub(crate) fn arithmetic(self) -> Option<Arithmetic> {
        if let Self::Reduce(_, arithmetic) | Self::ReduceScatter(arithmetic) = self {
            Some(arithmetic)
        } else {
            None
        }
    }

    /// How many equal parts this member's buffer has.
    pub(crate) fn parts(self, seat: Seat) -> usize {
        match self {
            Self::Barrier | Self::Broadcast(_) | Self::Reduce(..) => 1,
            Self::Scatter(root) | Self::Gather(Some(root)) if root != seat.rank => 1,
            _ => seat.size,
        }
    }
}

/// The memory that the provider works on, aligned for any element.
#[derive(Default)]
pub(super) struct Stage {
    input: Vec<u128>,
    output: Vec<u128>,
}

/// Each call covers a stripe of the parts: the same stretch of each.
pub(crate) struct Collective {
    kind: Kind,
    seat: Seat,
    buffer: Vec<iovec>,
    /// In bytes.
    part: usize,
    /// Where the stripe begins in each part.
    offset: usize,
    /// Some kinds take one call for each member.
    round: usize,
}

impl Collective {
    /// `buffer` is `kind.parts(seat)` times `part` bytes, of whole elements; a root is a rank of
    /// the group.
    pub(crate) fn new(kind: Kind, seat: Seat, buffer: Vec<iovec>, part: usize) -> Self {
        Self {
            kind,
            seat,
            buffer,
            part,
            offset: 0,
            round: 0,
        }
    }

    /// The stripe's length in each part.
    fn width(&self) -> usize {
        let Seat { size, packet, .. } = self.seat;
        // A scatter goes down a tree, in transfers of up to half the parts.
        let scattered = packet / (size / 2).max(1);
        let widest = match self.kind {
            Kind::Barrier => 0,
            // A scatter, then a gather.
            Kind::Broadcast(_) => scattered * size,
            Kind::Scatter(_) | Kind::AllToAll => scattered,
            Kind::Gather(_) => packet.min(LONGEST_GATHER.div_ceil(size)),
            Kind::Reduce(..) | Kind::ReduceScatter(_) => packet - packet % LARGEST_ELEMENT,
        };
        widest.min(self.part - self.offset)
    }

    /// The parts that this call reads, and those that it fills.
    fn parts_used(&self) -> [Range<usize>; 2] {
        let rank = self.seat.rank;
        let all = 0..self.kind.parts(self.seat);
        let is_root = self.kind.root().is_none_or(|root| root == rank);
        let only = |part: usize| part..part + 1;
        let when = |is_used: bool, parts: Range<usize>| if is_used { parts } else { 0..0 };
        match self.kind {
            Kind::Barrier => [0..0, 0..0],
            Kind::Broadcast(_) | Kind::Scatter(_) => [when(is_root, all), when(!is_root, only(0))],
            // The stage keeps what the earlier rounds overwrite.
            Kind::AllToAll => [when(self.round == 0, all), only(self.round)],
            Kind::Gather(_) => [only(if is_root { rank } else { 0 }), when(is_root, all)],
            Kind::Reduce(..) => [only(0), when(is_root, all)],
            Kind::ReduceScatter(_) => [only(self.round), when(self.round == rank, only(rank))],
        }
    }

    /// Visits the stripe of these parts in contiguous runs: the address, the place in the stage,
    /// and the length.
    fn each_run(&self, parts: Range<usize>, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let width = self.width();
        for (place, part) in parts.enumerate() {
            let mut skip = part * self.part + self.offset;
            let mut done = 0;
            for piece in &self.buffer {
                let len = piece.iov_len.saturating_sub(skip).min(width - done);
                if len > 0 {
                    visit(
                        piece.iov_base.cast::<u8>().wrapping_add(skip),
                        place * width + done,
                        len,
                    );
                }
                skip = skip.saturating_sub(piece.iov_len);
                done += len;
            }
        }
    }

    /// Makes the next call.
    ///
    /// # Safety
    /// `ep` is open, serialized, and has joined the seat's group. The buffer is valid. The provider
    /// is done with `stage`, which is left alone from here until this call has completed or the
    /// endpoint has closed.
    pub(super) unsafe fn begin(
        &self,
        ep: *mut sys::fid_ep,
        stage: &mut Stage,
        context: *mut c_void,
    ) -> Result<()> {
        let width = self.width();
        let Seat { raw, size, .. } = self.seat;
        let padded = width.next_multiple_of(size);
        let [read, filled] = match self.kind {
            Kind::Broadcast(_) => [0, padded],
            Kind::Scatter(_) | Kind::AllToAll => [width * size, width],
            Kind::Gather(_) => [width, width * size],
            _ => [width, width],
        };
        let [input, output] =
            [(&mut stage.input, read), (&mut stage.output, filled)].map(|(memory, len)| {
                memory.resize(len.div_ceil(LARGEST_ELEMENT).max(memory.len()), 0);
                memory.as_mut_ptr().cast::<c_void>()
            });
        let input = if matches!(self.kind, Kind::Broadcast(_)) {
            output
        } else {
            input
        };
        let [loaded, _] = self.parts_used();
        let none = ptr::null_mut();
        let bytes = sys::FI_UINT8;
        // SAFETY: the caller's contract; the stage has just been given room for all that is copied,
        // or that the call touches.
        let (call, code) = unsafe {
            self.each_run(loaded, |from, place, len| {
                copy_shared(from, input.add(place).cast(), len)
            });
            let scatter = |root| {
                sys::fi_scatter(
                    ep, input, width, none, output, none, raw, root, bytes, 0, context,
                )
            };
            match self.kind {
                Kind::Barrier => ("fi_barrier", sys::fi_barrier(ep, raw, context)),
                Kind::Broadcast(root) => (
                    "fi_broadcast",
                    sys::fi_broadcast(
                        ep,
                        output,
                        padded,
                        none,
                        raw,
                        root as u64,
                        bytes,
                        0,
                        context,
                    ),
                ),
                Kind::Scatter(root) => ("fi_scatter", scatter(root as u64)),
                Kind::AllToAll => ("fi_scatter", scatter(self.round as u64)),
                Kind::Gather(_) => (
                    "fi_allgather",
                    sys::fi_allgather(ep, input, width, none, output, none, raw, bytes, 0, context),
                ),
                Kind::Reduce(_, how) | Kind::ReduceScatter(how) => {
                    let count = width / usize::from(how.size);
                    let datatype = how.datatype.into();
                    let op = how.op.into();
                    let code = sys::fi_allreduce(
                        ep, input, count, none, output, none, raw, datatype, op, 0, context,
                    );
                    ("fi_allreduce", code)
                }
            }
        };
        // It says `FI_EAGAIN` only when it has no memory.
        if code == -sys::FI_EAGAIN as isize {
            Err(Error::from_code(call, sys::FI_ENOMEM))
        } else {
            check(call, code as i32)
        }
    }

    /// Takes the results of the last call. True if that was all.
    ///
    /// # Safety
    /// The buffer is valid and writable, and the last `begin`, with this stage, has completed.
    pub(super) unsafe fn end(&mut self, stage: &Stage) -> bool {
        let [_, filled] = self.parts_used();
        let output = stage.output.as_ptr().cast::<u8>();
        // SAFETY: the caller's contract; `begin` gave the stage room for these parts.
        self.each_run(filled, |to, place, len| unsafe {
            copy_shared(output.add(place), to, len)
        });
        let rounds = if matches!(self.kind, Kind::AllToAll | Kind::ReduceScatter(_)) {
            self.seat.size
        } else {
            1
        };
        self.round = (self.round + 1) % rounds;
        if self.round == 0 {
            self.offset += self.width();
        }
        self.offset == self.part
    }
}

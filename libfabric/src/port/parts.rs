//! Cutting a read or a write into parts that the provider takes.

use super::{bounce::Piece, spec::LEVELS};
use crate::{
    error::{Error, Result},
    ffi::request::{Request, Verb},
    memory::Window,
};
use libfabric_sys::{self as sys, fi_rma_iov};

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    local: Piece,
    address: u64,
    key: u64,
}

impl Stretch {
    #[inline(always)]
    pub(super) fn write(&self, peer: sys::fi_addr_t) -> Request {
        Request {
            verb: Verb::Write,
            peer,
            start: self.local.start,
            len: self.local.len,
            descriptor: self.local.descriptor,
            tag_or_address: self.address,
            ignore_or_key: self.key,
            ..Request::EMPTY
        }
    }

    /// None of its bytes.
    pub(super) fn emptied(mut self) -> Self {
        self.local.len = 0;
        self
    }
}

/// The first `len` bytes of `windows`, which have that many; at least one piece.
pub(super) fn covering(windows: &[Window], mut len: usize) -> Vec<fi_rma_iov> {
    let piece = |window: &Window, len| fi_rma_iov {
        addr: window.address,
        len,
        key: window.key,
    };
    if len == 0 {
        return vec![piece(&windows[0], 0)];
    }
    let pieces = windows.iter().map(|window| {
        let taken = window.len.min(len);
        len -= taken;
        piece(window, taken)
    });
    pieces.filter(|piece| piece.len > 0).collect()
}

/// Both sides have the same length.
pub(super) fn pair_up(local: &[Piece], remote: &[fi_rma_iov]) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    let mut remote = remote.iter().copied();
    let mut there = fi_rma_iov::default();
    for mut here in local.iter().copied() {
        while here.len > 0 {
            if there.len == 0 {
                there = remote
                    .next()
                    .expect("the remote side is as long as the buffer");
            }
            let len = here.len.min(there.len);
            stretches.push(Stretch {
                local: Piece { len, ..here },
                address: there.addr,
                key: there.key,
            });
            here.start = here.start.wrapping_add(len);
            here.len -= len;
            there.addr += len as u64;
            there.len -= len;
        }
    }
    stretches
}

/// Joins pages that follow each other on both sides. With no page, there is one empty stretch.
pub(super) fn pages(
    local: &[Piece],
    window: &Window,
    len: usize,
    pairs: &[(usize, usize)],
) -> Result<Vec<Stretch>> {
    let &[buffer] = local else {
        return Err(Error::invalid("a buffer of pages must be in one piece"));
    };
    if len == 0 {
        return Err(Error::invalid("a page cannot be empty"));
    }
    let counts = (buffer.len / len, window.len / len);
    if let Some(&(here, there)) = pairs
        .iter()
        .find(|pair| pair.0 >= counts.0 || pair.1 >= counts.1)
    {
        let (page, count, side) = match here >= counts.0 {
            true => (here, counts.0, "buffer"),
            false => (there, counts.1, "remote region"),
        };
        return Err(Error::invalid(format!(
            "page {page} is not among the {count} pages of the {side}"
        )));
    }
    let stretch = |&(here, there): &(usize, usize)| Stretch {
        local: Piece {
            start: buffer.start.wrapping_add(here * len),
            len,
            ..buffer
        },
        address: window.address + (there * len) as u64,
        key: window.key,
    };
    let mut stretches: Vec<_> = pairs.iter().map(stretch).collect();
    stretches.dedup_by(|next, last| {
        let Piece {
            start, len: so_far, ..
        } = last.local;
        let follows = last.address + so_far as u64 == next.address
            && start.wrapping_add(so_far) == next.local.start;
        if follows {
            last.local.len += len;
        }
        follows
    });
    if stretches.is_empty() {
        stretches.push(Stretch {
            local: Piece { len: 0, ..buffer },
            address: window.address,
            key: window.key,
        });
    }
    Ok(stretches)
}

/// One batch of requests, none longer than `longest`. If `whole` has immediate data, only the last
/// carries it, and the others complete on delivery, so that it can be sent after them.
pub(super) fn requests(whole: Request, stretches: Vec<Stretch>, longest: usize) -> Vec<Request> {
    let mut parts = Vec::with_capacity(stretches.len());
    for Stretch {
        local,
        address,
        key,
    } in stretches
    {
        parts.extend(
            (0..local.len.max(1))
                .step_by(longest.max(1))
                .map(|offset| Request {
                    start: local.start.wrapping_add(offset),
                    len: longest.min(local.len - offset),
                    descriptor: local.descriptor,
                    tag_or_address: address + offset as u64,
                    ignore_or_key: key,
                    ..whole
                }),
        );
    }
    let count = parts.len();
    let has_data = whole.flags & sys::FI_REMOTE_CQ_DATA != 0;
    let batch = count - usize::from(has_data);
    for (place, part) in parts.iter_mut().enumerate().filter(|_| count > 1) {
        // A fence holds back all that follows it.
        part.flags &= !(sys::FI_INJECT | if place > 0 { sys::FI_FENCE } else { 0 });
        if has_data {
            part.flags &= !sys::FI_MORE;
        }
        if has_data && place < batch {
            let level = if part.flags & sys::FI_COMMIT_COMPLETE == 0 {
                sys::FI_DELIVERY_COMPLETE
            } else {
                sys::FI_COMMIT_COMPLETE
            };
            part.flags = part.flags & !(sys::FI_REMOTE_CQ_DATA | LEVELS) | level;
        }
        if place + 1 < batch {
            part.flags |= sys::FI_MORE;
        }
    }
    parts
}

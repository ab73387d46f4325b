//! Where tcp puts a message, before libfabric 1.18.
//!
//! There, tcp reads only a packet's header into rxm's buffer, and then asks rxm where the rest
//! goes. An rxm that uses this sends short tagged messages with no header of its own. One with
//! `FI_COLLECTIVE` does not use it, and takes such a message's first bytes for a header. So the
//! guard answers tcp wherever rxm does not.
#![allow(unsafe_code)]

use super::wire::{Header, kind};
use libc::iovec;
use libfabric_sys as sys;
use std::{
    cell::UnsafeCell,
    ffi::{CStr, c_char, c_void},
    ptr, slice,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
};

const NAME: &CStr = c"ofix_dynamic_rbuf_v2";

/// `struct ofi_cq_rbuf_entry`: a message whose header has arrived.
#[repr(C)]
struct Arrival {
    context: *mut c_void,
    flags: u64,
    len: usize,
    header: *mut Header,
    data: u64,
    tag: u64,
    conn: *mut c_void,
}

/// `struct ofi_ops_dynamic_rbuf`.
#[repr(C)]
struct Operations {
    size: usize,
    place: unsafe extern "C" fn(*mut Arrival, *mut iovec, *mut usize) -> isize,
}

static IN_PACKET: Operations = Operations {
    size: size_of::<Operations>(),
    place: place_in_packet,
};
static AS_RXM_SAYS: Operations = Operations {
    size: size_of::<Operations>(),
    place: place_as_rxm_says,
};
/// rxm has one for the whole process.
static RXM_OPERATIONS: AtomicPtr<Operations> = AtomicPtr::new(ptr::null_mut());
/// What follows the header in each of rxm's buffers, of which there is one size in a process.
static ROOM: AtomicUsize = AtomicUsize::new(0);

/// Answers for rxm, until `wrap`. False if the provider never asks.
///
/// # Safety
/// `domain` is the core provider's, and has just opened.
pub(super) unsafe fn take_over(domain: *mut sys::fid_domain) -> bool {
    let operations = (&raw const IN_PACKET).cast_mut().cast();
    // SAFETY: the caller's contract; the name stands for the layout of the operations, which are
    // only read.
    unsafe { sys::fi_set_ops(domain.cast(), NAME.as_ptr(), 0, operations, ptr::null_mut()) == 0 }
}

/// What to give tcp in place of rxm's own answers, if `name` says that these are such.
///
/// # Safety
/// The arguments are those of rxm's call of `fi_set_ops`.
pub(super) unsafe fn wrap(name: *const c_char, operations: *mut c_void) -> Option<*mut c_void> {
    // SAFETY: the caller's contract.
    (unsafe { CStr::from_ptr(name) } == NAME).then(|| {
        RXM_OPERATIONS.store(operations.cast(), Relaxed);
        (&raw const AS_RXM_SAYS).cast_mut().cast()
    })
}

/// How much of a buffer of `len` bytes to post, where the guard answers.
pub(super) fn header_only(len: usize) -> usize {
    ROOM.store(len.saturating_sub(size_of::<Header>()), Relaxed);
    size_of::<Header>()
}

/// A message that had no header gets one, with the address of rxm's record of its connection for an
/// `id`.
///
/// # Safety
/// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that call's or
/// the core's.
unsafe extern "C" fn place_in_packet(
    arrival: *mut Arrival,
    pieces: *mut iovec,
    count: *mut usize,
) -> isize {
    // SAFETY: tcp calls this with the start of the posted buffer, which has `ROOM` after its
    // header.
    unsafe {
        let &Arrival {
            flags,
            len,
            header,
            data,
            tag,
            conn,
            ..
        } = &*arrival;
        if flags & sys::FI_TAGGED != 0 {
            let flags = (flags & sys::FI_REMOTE_CQ_DATA) as u32;
            header.write(Header {
                id: conn.addr() as u64,
                ..Header::tagged(len as u64, tag, flags, data)
            });
        }
        pieces.write(iovec {
            iov_base: header.add(1).cast(),
            iov_len: ROOM.load(Relaxed),
        });
        count.write(1);
    }
    0
}

/// Takes what does not fit a receive that has no sink. It is never read.
struct Excess(UnsafeCell<[u8; 64 << 10]>);
// SAFETY: only C code writes it, and nothing reads it.
unsafe impl Sync for Excess {}
static EXCESS: Excess = Excess(UnsafeCell::new([0; 64 << 10]));

/// # Safety
/// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that call's or
/// the core's.
unsafe extern "C" fn place_as_rxm_says(
    arrival: *mut Arrival,
    pieces: *mut iovec,
    count: *mut usize,
) -> isize {
    // SAFETY: tcp calls this as it would rxm's, with room for `count` pieces, and the start of the
    // posted buffer.
    unsafe {
        let header = (*arrival).header;
        let most = *count;
        // rxm will be given the whole message as a rendezvous, which must take its receive now to
        // keep its turn.
        let is_last_segment = (*arrival).flags & sys::FI_TAGGED == 0 && (*header).is_last_segment();
        if is_last_segment {
            (*header).kind = kind::RENDEZVOUS;
        }
        let code = ((*RXM_OPERATIONS.load(Relaxed)).place)(arrival, pieces, count);
        if is_last_segment {
            (*header).kind = kind::SEGMENT;
        }
        // tcp would end the connection over a message that does not fit. rxm reports the whole
        // length.
        let room: usize = slice::from_raw_parts(pieces, *count)
            .iter()
            .map(|piece| piece.iov_len)
            .sum();
        if code == 0 && room < (*arrival).len && *count < most {
            pieces.add(*count).write(iovec {
                iov_base: EXCESS.0.get().cast(),
                iov_len: size_of::<Excess>(),
            });
            *count += 1;
        }
        code
    }
}

//! Completing what sockets reports of a message that arrived before its receive.
//!
//! The provider keeps the message's immediate data, but reports no flag for it; and without data,
//! the field holds some earlier message's. No call tells the two apart. So this takes the place of
//! the function through which a queue is told of a completion, and copies the flag from the
//! message's record.
//!
//! The structures mirror those of `sock.h`, which are the same in every release from 1.17 to 2.6.
#![allow(unsafe_code)]

use crate::provider::{
    dlist::{Link, are_empty_lists},
    inspect::{self, WORD},
};
use libfabric_sys as sys;
use std::{ffi::c_void, mem::offset_of};

type Report = unsafe extern "C" fn(*mut sys::fid_cq, sys::fi_addr_t, *mut Completion) -> isize;

/// Where `sock_cq` has the size of an entry, in words.
const ENTRY_SIZE_AT: usize = 5;
/// `sock_cq` ends with three lists, and then its `Report`. What comes before depends on the build.
const LIST_WORDS: usize = 6;
const MOST_WORDS: usize = 96;

/// The start of `sock_pe_entry`.
#[repr(C)]
struct Completion {
    _operation_and_headers: [u64; 140],
    flags: u64,
    context: u64,
    source: sys::fi_addr_t,
    _data: u64,
    tag: u64,
    _progress: [u64; 9],
    /// Null for an early message.
    connection: *mut c_void,
    queues: *mut Queues,
}

/// `sock_comp`.
#[repr(C)]
struct Queues {
    _transmit: [usize; 2],
    receive: *mut sys::fid_cq,
    _counters: [usize; 7],
}

/// The start of `sock_rx_ctx`.
#[repr(C)]
struct Context {
    _endpoint: [usize; 10],
    _state: [i32; 5],
    is_shared: i32,
    _sizes: [usize; 4],
    queues: Queues,
    shared: *mut Context,
    _owners: [usize; 4],
    _lists: [Link; 4],
    early: Link,
}

/// The start of `sock_rx_entry`.
#[repr(C)]
struct Message {
    _operation: [u8; 10],
    is_claimed: bool,
    is_complete: bool,
    is_tagged: bool,
    _lengths: [u64; 2],
    flags: u64,
    /// That of the last peek that found it.
    context: u64,
    source: sys::fi_addr_t,
    _data: u64,
    tag: u64,
    _rest: [u64; 26],
    link: Link,
}

/// False if the queue is not laid out as expected, and is left alone.
///
/// # Safety
/// `cq` is a new queue of sockets, bound to nothing, with entries of `entry_size` bytes and a
/// context that is unused.
pub(crate) unsafe fn complete_early_reports(cq: *mut sys::fid_cq, entry_size: usize) -> bool {
    let cq = inspect::beneath_hooks(cq);
    let words = inspect::words(cq.addr(), MOST_WORDS);
    let mut endings = words.windows(LIST_WORDS + 1).enumerate();
    let found =
        endings.find(|(at, ending)| are_empty_lists(&ending[..LIST_WORDS], cq.addr() + at * WORD));
    let Some((at, _)) = found.filter(|_| words[ENTRY_SIZE_AT] == entry_size) else {
        return false;
    };
    // SAFETY: the lists show where the queue has its function, which nothing calls until an
    // endpoint is bound.
    unsafe {
        (*cq).fid.context = cq.cast::<Report>().add(at + LIST_WORDS).replace(report) as *mut c_void
    };
    true
}

/// # Safety
/// The provider calls it, as it would the function that it replaces.
unsafe extern "C" fn report(
    cq: *mut sys::fid_cq,
    source: sys::fi_addr_t,
    completion: *mut Completion,
) -> isize {
    // SAFETY: the provider passes its own structures, and the queue's context is the function that
    // this replaced.
    unsafe {
        if let Some(message) = early_message(cq, completion) {
            (*completion).flags |= (*message).flags & sys::FI_REMOTE_CQ_DATA;
            if !(*message).is_claimed {
                // Contexts are used again.
                (*message).context = 0;
            }
        }
        std::mem::transmute::<*mut c_void, Report>((*cq).fid.context)(cq, source, completion)
    }
}

/// # Safety
/// The provider is reporting `completion`. For an early message, it does so under the lock of the
/// list that has it.
unsafe fn early_message(cq: *mut sys::fid_cq, completion: *mut Completion) -> Option<*mut Message> {
    // SAFETY: the caller's contract.
    unsafe {
        let Completion {
            flags,
            context,
            source,
            tag,
            connection,
            queues,
            ..
        } = *completion;
        if !connection.is_null() || flags & sys::FI_RECV == 0 || (*queues).receive != cq {
            return None;
        }
        let own = queues
            .byte_sub(offset_of!(Context, queues))
            .cast::<Context>();
        let owner = if (*own).is_shared != 0 && !(*own).shared.is_null() {
            (*own).shared
        } else {
            own
        };
        let is_tagged = flags & sys::FI_TAGGED != 0;
        Link::members::<Message>(&raw mut (*owner).early, offset_of!(Message, link)).find(
            |&message| {
                if flags & (sys::FI_PEEK | sys::FI_CLAIM) != 0 {
                    return (*message).context == context;
                }
                // Of the messages that look alike, the oldest is taken first.
                let is_alike = (*message).source == source
                    && (*message).tag == tag
                    && (*message).is_tagged == is_tagged;
                is_alike && (*message).is_complete && !(*message).is_claimed
            },
        )
    }
}

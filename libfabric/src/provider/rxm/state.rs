//! What a guard knows, and the completions that it passes on to rxm.

#![allow(unsafe_code)]

use super::{domain::CoreDomain, guard::Guard, incoming::Buffer, links::Link, outgoing::Request};
use crate::provider::table::call;
use crate::take::TakeIf;
use libfabric_sys as sys;
use rustc_hash::FxHashMap;
use std::{
    collections::VecDeque,
    ffi::c_void,
    mem::{self, MaybeUninit},
    ptr,
};

const BATCH: usize = 32;

pub(super) type Entry = sys::fi_cq_data_entry;

pub(super) enum Completion {
    Success(Entry),
    Failure(sys::fi_cq_err_entry),
}

impl Completion {
    pub(super) fn success(context: *mut c_void, flags: u64) -> Self {
        Self::Success(Entry {
            op_context: context,
            flags,
            ..Entry::default()
        })
    }

    /// Of a send whose connection has broken.
    pub(super) fn lost(context: *mut c_void) -> Self {
        let flags = sys::FI_MSG | sys::FI_SEND;
        Self::Failure(sys::fi_cq_err_entry {
            op_context: context,
            flags,
            err: sys::FI_ECANCELED,
            ..Default::default()
        })
    }
}

/// This and the next two are objects of the core provider, with their own functions.
pub(super) struct Completions {
    pub(super) queue: *mut sys::fid_cq,
    pub(super) calls: sys::fi_ops_cq,
    pub(super) can_sleep: bool,
}

pub(super) struct Events {
    pub(super) queue: *mut sys::fid_eq,
    pub(super) calls: sys::fi_ops_eq,
    /// The error that rxm is about to read, with its length.
    pub(super) failure: Option<(sys::fi_eq_err_entry, isize)>,
}

pub(super) struct SharedReceive {
    pub(super) receiver: *mut sys::fid_ep,
    pub(super) calls: sys::fi_ops_msg,
    pub(super) size: usize,
    pub(super) posted: usize,
}

pub(super) struct State {
    pub(super) domain: *const CoreDomain,
    pub(super) completions: Option<Completions>,
    pub(super) events: Option<Events>,
    pub(super) shared_receive: Option<SharedReceive>,
    /// What rxm has yet to read.
    pub(super) ready: VecDeque<Completion>,
    /// By the address of rxm's record of the connection, which is a link's key.
    pub(super) links: FxHashMap<u64, Link>,
    /// The keys of links, by the number that their peers put in packets.
    pub(super) senders: FxHashMap<u64, u64>,
    /// The keys of links that have broken, and that rxm still takes for connected.
    pub(super) broken: Vec<u64>,
    /// By context.
    pub(super) buffers: FxHashMap<u64, Buffer>,
    /// By context.
    pub(super) requests: FxHashMap<u64, Request>,
    /// The contexts of requests, by the id that their answers have.
    pub(super) request_ids: FxHashMap<u64, u64>,
    /// For putting the next segmented message together.
    pub(super) spare: Vec<u8>,
    /// The host cannot copy to an accelerator's memory.
    pub(super) reassembles: bool,
    pub(super) is_closing: bool,
    pub(super) cannot_close: bool,
}

pub(super) fn key<T>(pointer: *const T) -> u64 {
    pointer.addr() as u64
}

impl State {
    pub(super) fn new(reassembles: bool) -> Self {
        Self {
            domain: ptr::null(),
            completions: None,
            events: None,
            shared_receive: None,
            ready: VecDeque::new(),
            links: FxHashMap::default(),
            senders: FxHashMap::default(),
            broken: Vec::new(),
            buffers: FxHashMap::default(),
            requests: FxHashMap::default(),
            request_ids: FxHashMap::default(),
            spare: Vec::new(),
            reassembles,
            is_closing: false,
            cannot_close: false,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.ready.is_empty() || !self.broken.is_empty()
    }

    /// Gives rxm a completion that does not come from the core's queue.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn complete(&mut self, completion: Completion) {
        if let Some(core) = self
            .completions
            .as_ref()
            .filter(|core| core.can_sleep && self.ready.is_empty())
        {
            // SAFETY: the queue is open, and has a wait object, on which another thread may be
            // asleep.
            let _: i32 = unsafe { call!(core.calls, signal(core.queue)) };
        }
        self.ready.push_back(completion);
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn read_completions(
        &mut self,
        guard: &Guard,
        entries: *mut Entry,
        most: usize,
    ) -> isize {
        if self.is_closing {
            return -sys::FI_EAGAIN as isize;
        }
        if self.ready.is_empty() {
            // SAFETY: the caller's contract; rxm has handled all that it was given.
            unsafe {
                self.retire_broken_links();
                self.poll_core();
                self.break_shut_down_links(guard);
            }
        }
        let mut count = 0;
        while let Some(&Completion::Success(entry)) = self.ready.front().filter(|_| count < most) {
            // SAFETY: the caller has room for `most` entries.
            unsafe { entries.add(count).write(entry) };
            self.ready.pop_front();
            count += 1;
        }
        match count {
            0 if self.ready.is_empty() => -sys::FI_EAGAIN as isize,
            0 => -sys::FI_EAVAIL as isize,
            _ => count as isize,
        }
    }

    pub(super) fn take_failure(&mut self) -> Option<sys::fi_cq_err_entry> {
        match self
            .ready
            .take_next_if(|next| matches!(next, Completion::Failure(_)))?
        {
            Completion::Failure(entry) => Some(entry),
            Completion::Success(_) => None,
        }
    }

    /// Takes in everything that the core has completed, unless peers keep it busy for ever.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn drain_core(&mut self) {
        for _ in 0..1 << 16 {
            // SAFETY: the caller's contract.
            if self.is_closing || !unsafe { self.poll_core() } {
                break;
            }
        }
    }

    /// Takes in one batch, or one error. False if there was none.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn poll_core(&mut self) -> bool {
        let Some(core) = &self.completions else {
            return false;
        };
        let mut batch = [const { MaybeUninit::<Entry>::uninit() }; BATCH];
        // SAFETY: the queue is open, and has the format with data. Its contexts are those that rxm
        // gave.
        unsafe {
            let count: isize = call!(
                core.calls,
                read(core.queue, batch.as_mut_ptr().cast(), BATCH)
            );
            if count == -sys::FI_EAVAIL as isize {
                // Twice the room: the library in use may know a longer entry.
                let mut entries: [sys::fi_cq_err_entry; 2] = mem::zeroed();
                let count: isize = call!(core.calls, readerr(core.queue, entries.as_mut_ptr(), 0));
                if count > 0 {
                    self.take_in_failure(sys::fi_cq_err_entry {
                        err_data: ptr::null_mut(),
                        err_data_size: 0,
                        ..entries[0]
                    });
                }
                return count > 0;
            }
            for entry in &batch[..count.max(0) as usize] {
                self.take_in(entry.assume_init());
            }
            count > 0
        }
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn take_in(&mut self, entry: Entry) {
        // SAFETY: the caller's contract.
        let is_taken = entry.flags & sys::FI_REMOTE_WRITE == 0
            && (unsafe { self.complete_buffer(entry) } || self.complete_request(entry));
        if !is_taken {
            self.ready.push_back(Completion::Success(entry));
        }
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn take_in_failure(&mut self, entry: sys::fi_cq_err_entry) {
        // tcp 1.17 fails a read that has half arrived twice, the second time with no context, which
        // rxm would follow.
        // SAFETY: the caller's contract.
        let is_taken = entry.op_context.is_null() || unsafe { self.fail_buffer(&entry) };
        if !is_taken {
            // SAFETY: the caller's contract.
            unsafe { self.forget_request(key(entry.op_context)) };
            self.ready.push_back(Completion::Failure(entry));
        }
    }
}

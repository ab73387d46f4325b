//! The life of rxm's connections.
//!
//! Once a connection has been up, rxm never learns that it has ended. The guard closes the core's
//! endpoint, fails what was under way, and sets rxm's record back to idle; see `conn`.
#![allow(unsafe_code)]

use super::{
    conn::Conn,
    guard::Guard,
    proxy::Proxy,
    state::{State, key},
    wire::EMPTY_ACCEPT,
};
use crate::provider::table::call;
use libfabric_sys as sys;
use std::{mem, ptr, sync::atomic::Ordering::Relaxed};

/// One of rxm's records of a connection, through all the connections that it stands for in turn.
pub(super) struct Link {
    proxy: Box<Proxy>,
    conn: *mut Conn,
    /// What the peer was told to put in its packets.
    pub(super) number: Option<u32>,
    /// Null while there is no connection.
    pub(super) core: *mut sys::fid_ep,
    /// Counts its connections that have ended.
    generation: u64,
    /// Whether `core` has connected.
    is_up: bool,
    /// Whether early messages may point to the record, because some connection of it has been up.
    is_kept: bool,
    /// rxm is waiting to hear how a connection came out that has failed already.
    owes_event: bool,
    /// rxm's polls since the connection broke.
    polls: u8,
    /// The segments so far of the message that is arriving.
    pub(super) arriving: Vec<u8>,
    /// While rxm has more segments of a message to send: whether that completes on delivery.
    pub(super) leaving: Option<bool>,
}

/// One connection of a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Connection {
    pub(super) link: u64,
    generation: u64,
}

impl Link {
    pub(super) fn is_in(&self, connection: Connection) -> bool {
        self.generation == connection.generation
    }
}

impl State {
    /// Gives what rxm is to take for `core`.
    pub(super) fn open_link(
        &mut self,
        guard: &Guard,
        conn: *mut Conn,
        core: *mut sys::fid_ep,
    ) -> *mut sys::fid_ep {
        let link = self.links.entry(key(conn)).or_insert_with(|| Link {
            proxy: Proxy::new(guard, conn),
            conn,
            number: None,
            core,
            generation: 0,
            is_up: false,
            is_kept: false,
            owes_event: false,
            polls: 0,
            arriving: Vec::new(),
            leaving: None,
        });
        link.core = core;
        link.proxy.as_endpoint()
    }

    pub(super) fn link(&mut self, link: u64) -> &mut Link {
        self.links
            .get_mut(&link)
            .expect("a link lives as long as its proxy")
    }

    pub(super) fn connection(&mut self, link: u64) -> Connection {
        Connection {
            link,
            generation: self.link(link).generation,
        }
    }

    /// The core's endpoint, unless it is known to have lost its connection.
    pub(super) fn usable_core(&mut self, guard: &Guard, link: u64) -> Option<*mut sys::fid_ep> {
        let core = self.link(link).core;
        let has_shut_down =
            guard.has_shut_down.load(Relaxed) && guard.shut_down.lock().contains(&core.cast());
        (!core.is_null() && !has_shut_down).then_some(core)
    }

    /// Follows `fi_connect` or `fi_accept`, which has told the peer its `number` and returned
    /// `code`. Gives the code for rxm, which after a failure would forget a record that must be
    /// kept.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn begin_connection(
        &mut self,
        guard: &Guard,
        link: u64,
        number: u32,
        code: i32,
    ) -> i32 {
        // An endpoint that connects to itself has two links of one number, and rxm looks up the
        // first.
        let first = self
            .senders
            .get(&number.into())
            .and_then(|first| self.links.get(first));
        if first.is_none_or(|first| first.core.is_null() || first.number != Some(number)) {
            self.senders.insert(number.into(), link);
        }
        self.link(link).number = Some(number);
        // SAFETY: the caller's contract.
        if code != 0 && unsafe { self.hide_end(guard, link) } {
            0
        } else {
            code
        }
    }

    /// rxm is closing the link: it has failed to connect, is being replaced, or its endpoint is
    /// closing.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn close_link(&mut self, guard: &Guard, link: u64) {
        // SAFETY: the caller's contract.
        unsafe { self.end_connection(guard, link) };
        self.broken.retain(|&broken| broken != link);
        self.link(link).owes_event = false;
        self.link(link).leaving = None;
    }

    /// Closes the core's endpoint, and ends all that was under way on it.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn end_connection(&mut self, guard: &Guard, link: u64) {
        let connection = self.connection(link);
        let core = mem::replace(&mut self.link(link).core, ptr::null_mut());
        if core.is_null() {
            return;
        }
        // SAFETY: the caller's contract. rxm has only the proxy, so nothing else knows the core's
        // endpoint.
        unsafe {
            sys::fi_close(core.cast());
            guard.shut_down.lock().retain(|&each| each != core.cast());
            self.drain_core();
            if mem::take(&mut self.link(link).is_up) {
                self.fail_long_receives(connection);
            }
            self.fail_requests(connection);
        }
        let link = self.link(link);
        link.generation += 1;
        link.arriving = Vec::new();
    }

    /// Ends a connection without rxm's knowing. False if rxm may know, since nothing can point to
    /// its record.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn hide_end(&mut self, guard: &Guard, key: u64) -> bool {
        let Some(link) = self.links.get_mut(&key).filter(|link| link.is_kept) else {
            return false;
        };
        if !link.core.is_null() {
            link.owes_event = !link.is_up;
            link.polls = 0;
            self.broken.push(key);
            // SAFETY: the caller's contract.
            unsafe { self.end_connection(guard, key) };
        }
        true
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn break_shut_down_links(&mut self, guard: &Guard) {
        if !guard.has_shut_down.load(Relaxed) {
            return;
        }
        let cores = {
            let mut shut_down = guard.shut_down.lock();
            guard.has_shut_down.store(false, Relaxed);
            mem::take(&mut *shut_down)
        };
        for core in cores {
            // SAFETY: the caller's contract. An endpoint leaves the list as it closes, unless it
            // has no link.
            unsafe {
                let link = self
                    .links
                    .iter()
                    .find(|(_, link)| link.core.cast() == core && link.is_up);
                if let Some((&key, _)) = link {
                    self.hide_end(guard, key);
                }
            }
        }
    }

    /// rxm must have handled every completion that it was given.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn retire_broken_links(&mut self) {
        let links = &mut self.links;
        self.broken.retain(|key| {
            let Some(link) = links.get_mut(key) else {
                return false;
            };
            // After each poll rxm sends what it had put off, and none of that may be left for the
            // next connection.
            link.polls = link.polls.saturating_add(1);
            let is_quiet = link.polls > 1 && link.leaving.is_none() && !link.owes_event;
            // SAFETY: the caller's contract; a link that rxm closes leaves this list.
            !(is_quiet && unsafe { Conn::make_idle(link.conn, link.proxy.as_endpoint()) })
        });
    }

    /// `entry` has room for `len` bytes, which is enough for the data of an acceptance.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn read_event(
        &mut self,
        guard: &Guard,
        event: *mut u32,
        entry: *mut sys::fi_eq_cm_entry,
        len: usize,
    ) -> isize {
        // SAFETY: the caller's contract. The object of an event is open, and a link's has its key
        // for a context.
        unsafe {
            loop {
                // rxm counts the connections that it awaits, so one that has failed must seem to
                // succeed.
                if let Some(&key) = self.broken.iter().find(|key| self.links[key].owes_event) {
                    self.link(key).owes_event = false;
                    event.write(sys::FI_CONNECTED);
                    (*entry).fid = self.link(key).proxy.as_endpoint().cast();
                    (*entry).info = ptr::null_mut();
                    entry.add(1).cast::<[u8; 16]>().write(EMPTY_ACCEPT);
                    return (size_of::<sys::fi_eq_cm_entry>() + EMPTY_ACCEPT.len()) as isize;
                }
                let Some(core) = &mut self.events else {
                    return -sys::FI_EAGAIN as isize;
                };
                let code: isize = call!(core.calls, read(core.queue, event, entry.cast(), len, 0));
                if code == -sys::FI_EAVAIL as isize {
                    let mut failure = sys::fi_eq_err_entry::default();
                    let len: isize = call!(core.calls, readerr(core.queue, &mut failure, 0));
                    if len < 0 {
                        return len;
                    }
                    if failure.fid.is_null() || !self.hide_end(guard, key((*failure.fid).context)) {
                        for core in self.events.iter_mut() {
                            core.failure = Some((failure, len));
                        }
                        return code;
                    }
                } else if code <= 0
                    || *event != sys::FI_SHUTDOWN
                    || !self.hide_end(guard, key((*(*entry).fid).context))
                {
                    if code > 0 && *event == sys::FI_CONNREQ {
                        // rxm would fill out a short request with what is left of the one before.
                        entry
                            .byte_offset(code)
                            .cast::<u8>()
                            .write_bytes(0, len.saturating_sub(code as usize));
                    }
                    if code > 0 && *event == sys::FI_CONNECTED {
                        if let Some(link) = self.links.get_mut(&key((*(*entry).fid).context)) {
                            link.is_up = true;
                            link.is_kept = true;
                        }
                    }
                    return code;
                }
            }
        }
    }
}

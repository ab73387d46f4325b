//! What rxm sends.
//!
//! A long message or an atomic is a *request*: it is over when its answer comes. rxm can fail one
//! only by the completion of its packet, so the guard holds that back until then.
#![allow(unsafe_code)]

use super::{
    guard::Guard,
    links::Connection,
    state::{Completion, Entry, State, key},
    wire::{Header, Rendezvous, kind},
};
use libfabric_sys as sys;
use std::ffi::c_void;

pub(super) struct Request {
    connection: Connection,
    context: *mut c_void,
    id: u64,
    answer: u8,
    /// Whether its packet has completed.
    has_left: bool,
    /// Those of the registrations that the peer reads a long message by.
    keys: [Option<u64>; 4],
}

impl State {
    /// Passes on the packet that begins at `header`, by a function that is told whether to ask for
    /// delivery.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn send(
        &mut self,
        guard: &Guard,
        link: u64,
        header: *const Header,
        context: *mut c_void,
        send: impl FnOnce(*mut sys::fid_ep, bool) -> isize,
    ) -> isize {
        // SAFETY: the caller's contract; every packet has a header.
        let packet = unsafe { *header };
        let core = self.usable_core(guard, link);
        // SAFETY: the caller's contract.
        unsafe {
            match (packet.kind, core) {
                (kind::READ_DONE, _) => {
                    self.send_read_done(link, context, |core| send(core, false))
                }
                (kind::SEGMENT, _) => self.send_segment(guard, link, &packet, context, send),
                // What is new waits for the next connection.
                (kind::EAGER | kind::RENDEZVOUS | kind::ATOMIC, None) => -sys::FI_EAGAIN as isize,
                (kind::EAGER, Some(core)) => send(core, guard.wants_delivery()),
                (kind::RENDEZVOUS | kind::ATOMIC, Some(core)) => {
                    let code = send(core, false);
                    if code == 0 {
                        self.add_request(link, header, context);
                    }
                    code
                }
                (_, Some(core)) => send(core, false),
                (_, None) => self.lose(context),
            }
        }
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn lose(&mut self, context: *mut c_void) -> isize {
        if !context.is_null() {
            // SAFETY: the caller's contract.
            unsafe { self.complete(Completion::lost(context)) };
        }
        0
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn send_segment(
        &mut self,
        guard: &Guard,
        link: u64,
        segment: &Header,
        context: *mut c_void,
        send: impl FnOnce(*mut sys::fid_ep, bool) -> isize,
    ) -> isize {
        let wants_delivery = match segment.is_first_segment() {
            true if self.usable_core(guard, link).is_none() => return -sys::FI_EAGAIN as isize,
            true => guard.wants_delivery(),
            false => self.link(link).leaving == Some(true),
        };
        // While the core has earlier segments, it must fail this one too: rxm frees them all when
        // the last completes.
        let code = match self.link(link).core {
            // SAFETY: the caller's contract.
            core if core.is_null() => unsafe { self.lose(context) },
            core => send(core, wants_delivery && segment.is_last_segment()),
        };
        if code != -sys::FI_EAGAIN as isize {
            self.link(link).leaving =
                (code == 0 && !segment.is_last_segment()).then_some(wants_delivery);
        }
        code
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn add_request(&mut self, link: u64, header: *const Header, context: *mut c_void) {
        // SAFETY: the caller's contract; a packet is as long as its kind needs.
        let (id, rendezvous) = unsafe {
            (
                (*header).id,
                ((*header).kind == kind::RENDEZVOUS).then(|| &*header.cast::<Rendezvous>()),
            )
        };
        let answer = if rendezvous.is_some() {
            kind::READ_DONE
        } else {
            kind::ATOMIC_RESPONSE
        };
        let pieces = rendezvous.map_or(&[][..], |each| &each.pieces[..usize::from(each.count)]);
        let keys = std::array::from_fn(|place| pieces.get(place).map(|piece| piece.key));
        let connection = self.connection(link);
        self.requests.insert(
            key(context),
            Request {
                connection,
                context,
                id,
                answer,
                has_left: false,
                keys,
            },
        );
        self.request_ids.insert(id, key(context));
    }

    /// False unless the entry is that of a request's packet.
    pub(super) fn complete_request(&mut self, entry: Entry) -> bool {
        self.requests
            .get_mut(&key(entry.op_context))
            .map(|request| request.has_left = true)
            .is_some()
    }

    /// Prepares rxm for an answer. False if no request awaits it, so that rxm would apply it to
    /// another operation.
    pub(super) fn accept_answer(&mut self, answer: &Header) -> bool {
        let Some(&context) = self.request_ids.get(&answer.id) else {
            return false;
        };
        let Some(request) = self
            .requests
            .get(&context)
            .filter(|request| request.answer == answer.kind)
        else {
            return false;
        };
        if request.has_left {
            self.ready.push_back(Completion::success(
                request.context,
                sys::FI_MSG | sys::FI_SEND,
            ));
        }
        self.request_ids.remove(&answer.id);
        self.requests.remove(&context);
        true
    }

    /// For a request that rxm is about to see fail, if `context` is that of one. Its buffer leaves
    /// the peer's reach.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn forget_request(&mut self, context: u64) {
        let Some(request) = self.requests.remove(&context) else {
            return;
        };
        self.request_ids.remove(&request.id);
        for key in request.keys.into_iter().flatten() {
            // SAFETY: the domain outlives the endpoint, and rxm does not close the registrations of
            // a failed request.
            unsafe { (*self.domain).close_region(key) };
        }
    }

    /// The core must have let go of the connection.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn fail_requests(&mut self, connection: Connection) {
        let of_connection = self
            .requests
            .values()
            .filter(|request| request.connection == connection);
        let contexts: Vec<_> = of_connection.map(|request| request.context).collect();
        for context in contexts {
            // SAFETY: the caller's contract.
            unsafe {
                self.forget_request(key(context));
                self.lose(context);
            }
        }
    }
}

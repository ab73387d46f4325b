//! What rxm receives.
//!
//! A long message comes as a *rendezvous*: a packet that waits for a receive, after which rxm reads
//! the bytes from the sender, and answers. The guard makes sure that this uses the connection that
//! the packet came by, and that it ends.
//!
//! rxm never sees a segment, since it mishandles a message of which it has only some. The guard
//! puts the message together, and gives it to rxm as a rendezvous whose read is a copy.
#![allow(unsafe_code)]

use super::{
    links::Connection,
    placement,
    state::{Completion, Entry, State, key},
    wire::{Header, Piece, Rendezvous, kind},
};
use crate::provider::table::call;
use libc::iovec;
use libfabric_sys as sys;
use std::{ffi::c_void, mem, ptr, slice};

/// The length that the guard gives a message that can no longer be read. rxm frees what a receive
/// holds only if it ends without a failure of the core, and this makes it end as truncated.
const LOST: u64 = 1 << (usize::BITS - 1);

/// Whether a receive that is truncated by so many bytes has in fact lost its sender.
pub(crate) fn means_lost_sender(excess: usize) -> bool {
    excess as u64 > LOST / 2
}

/// One of rxm's buffers for packets.
pub(super) struct Buffer {
    context: *mut c_void,
    packet: *mut Header,
    len: usize,
    descriptor: *mut c_void,
    /// The link that it was posted to, unless receives are shared.
    link: Option<u64>,
    phase: Phase,
}

enum Phase {
    Posted,
    /// rxm has it, or has freed it.
    Taken,
    /// A rendezvous that awaits its receive.
    Early(Connection),
    /// The same, for a message that the guard has whole.
    Assembled(Vec<u8>),
    /// With so many reads under way.
    Reading {
        connection: Connection,
        reads: u8,
        has_failed: bool,
    },
    /// With the connection to answer by, if an answer is due.
    Read(Option<Connection>),
    Answering(Connection),
    /// rxm frees the buffer of a rendezvous, and does not post it again.
    Finished,
}

impl State {
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn post_buffer(
        &mut self,
        link: Option<u64>,
        packet: *mut Header,
        len: usize,
        descriptor: *mut c_void,
        context: *mut c_void,
    ) -> isize {
        // rxm replaces the buffer of an early rendezvous twice, so it would post one more for each.
        // It frees a new buffer that is refused, but loses one that it was posting again.
        let is_new = self
            .buffers
            .get(&key(context))
            .is_none_or(|old| matches!(old.phase, Phase::Finished));
        if is_new
            && self
                .shared_receive
                .as_ref()
                .is_some_and(|shared| shared.posted >= shared.size)
        {
            return -sys::FI_EAGAIN as isize;
        }
        // SAFETY: the domain outlives the endpoint.
        let posted_len = if unsafe { &*self.domain }.places_messages() {
            placement::header_only(len)
        } else {
            len
        };
        let source = sys::FI_ADDR_UNSPEC;
        // SAFETY: the caller's contract.
        let code = unsafe {
            match (
                link.map(|link| self.link(link).core),
                &mut self.shared_receive,
            ) {
                (Some(core), _) if !core.is_null() => {
                    sys::fi_recv(core, packet.cast(), posted_len, descriptor, source, context)
                }
                (None, Some(shared)) => {
                    let code = call!(
                        shared.calls,
                        recv(
                            shared.receiver,
                            packet.cast(),
                            posted_len,
                            descriptor,
                            source,
                            context
                        )
                    );
                    shared.posted += usize::from(code == 0);
                    code
                }
                _ => -sys::FI_EAGAIN as isize,
            }
        };
        if code == 0 {
            self.buffers.insert(
                key(context),
                Buffer {
                    context,
                    packet,
                    len,
                    descriptor,
                    link,
                    phase: Phase::Posted,
                },
            );
        }
        code
    }

    fn buffer(&mut self, context: *mut c_void) -> &mut Buffer {
        self.buffers
            .get_mut(&key(context))
            .expect("a buffer stays on record")
    }

    /// Takes a buffer back whose packet rxm is not to see.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn post_again(&mut self, context: *mut c_void) {
        let &mut Buffer {
            packet,
            len,
            descriptor,
            link,
            ..
        } = self.buffer(context);
        // SAFETY: the caller's contract; rxm takes the buffer for posted.
        if unsafe { self.post_buffer(link, packet, len, descriptor, context) } != 0 {
            // rxm frees it.
            self.ready.push_back(Completion::lost(context));
        }
    }

    fn take_buffer(&mut self, context: *mut c_void) {
        self.buffer(context).phase = Phase::Taken;
        for shared in self.shared_receive.iter_mut() {
            shared.posted -= 1;
        }
    }

    /// False unless the entry has a buffer for a context.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn complete_buffer(&mut self, entry: Entry) -> bool {
        let Some(buffer) = self.buffers.get(&key(entry.op_context)) else {
            return false;
        };
        // SAFETY: the caller's contract.
        unsafe {
            match buffer.phase {
                Phase::Posted => self.take_packet(entry),
                _ => self.end_step(entry.op_context, false),
            }
        }
        true
    }

    /// False unless the guard has dealt with the failure.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn fail_buffer(&mut self, entry: &sys::fi_cq_err_entry) -> bool {
        let context = entry.op_context;
        let Some(buffer) = self.buffers.get(&key(context)) else {
            return false;
        };
        if !matches!(buffer.phase, Phase::Posted) {
            // SAFETY: the caller's contract.
            unsafe { self.end_step(context, true) };
            return true;
        }
        // rxm would not replace a shared buffer. But one that takes only a header may have been
        // given a receive.
        let is_reusable = buffer.link.is_none() && buffer.len > size_of::<Header>();
        self.take_buffer(context);
        if is_reusable {
            // SAFETY: the caller's contract.
            unsafe { self.post_again(context) };
        }
        is_reusable
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn take_packet(&mut self, entry: Entry) {
        let context = entry.op_context;
        self.take_buffer(context);
        // SAFETY: the caller's contract. The packet is the guard's until rxm is given its
        // completion.
        unsafe {
            let header = &mut *self.buffer(context).packet;
            if entry.flags & sys::FI_TAGGED != 0 && (*self.domain).places_messages() {
                header.sender = self
                    .links
                    .get(&header.id)
                    .and_then(|link| link.number)
                    .map_or(u64::MAX, u64::from);
            }
            let link = self.senders.get(&header.sender).copied();
            let is_for_rxm = match (header.kind, link) {
                _ if self.links.is_empty() => true,
                (kind::READ_DONE | kind::ATOMIC_RESPONSE, _) => self.accept_answer(header),
                (kind::CREDIT, _) => true,
                (_, None) => false,
                (kind::RENDEZVOUS, Some(link)) => {
                    self.buffer(context).phase = Phase::Early(self.connection(link));
                    true
                }
                (kind::SEGMENT, Some(link)) if self.reassembles => self.take_segment(link, entry),
                _ => true,
            };
            if is_for_rxm {
                self.ready.push_back(Completion::Success(entry))
            } else {
                self.post_again(context)
            }
        }
    }

    /// True if the packet has become the rendezvous of a whole message.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn take_segment(&mut self, link: u64, entry: Entry) -> bool {
        let packet = self.buffer(entry.op_context).packet;
        // SAFETY: the caller's contract; the entry says how long the packet is.
        let (header, bytes) = unsafe {
            let len = entry
                .len
                .saturating_sub(size_of::<Header>())
                .min((*packet).segment_len.into());
            (
                *packet,
                slice::from_raw_parts(packet.add(1).cast::<u8>(), len),
            )
        };
        // The segments of a message follow each other on their connection.
        if header.is_first_segment() {
            let mut message = mem::take(&mut self.spare);
            message.clear();
            _ = message.try_reserve_exact(header.len as usize);
            self.link(link).arriving = message;
        }
        let message = &mut self.link(link).arriving;
        if message.capacity() - message.len() >= bytes.len() {
            message.extend_from_slice(bytes);
        }
        if !header.is_last_segment() {
            return false;
        }
        self.buffer(entry.op_context).phase =
            Phase::Assembled(mem::take(&mut self.link(link).arriving));
        let pieces = [Piece {
            len: header.len,
            ..Piece::default()
        }; 4];
        let rendezvous = Rendezvous {
            header: Header {
                kind: kind::RENDEZVOUS,
                ..header
            },
            pieces,
            count: 1,
        };
        // SAFETY: each of rxm's buffers has room for a rendezvous.
        unsafe { packet.cast::<Rendezvous>().write(rendezvous) };
        true
    }

    /// rxm reads a piece of the rendezvous in the buffer `context`, into `pieces`.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn read(
        &mut self,
        link: u64,
        pieces: &[iovec],
        context: *mut c_void,
        read: impl FnOnce(*mut sys::fid_ep) -> isize,
    ) -> isize {
        let core = self.link(link).core;
        let connection = self.connection(link);
        let Some(buffer) = self.buffers.get_mut(&key(context)) else {
            return -sys::FI_EINVAL as isize;
        };
        // SAFETY: the caller's contract; the pieces are those of the receive.
        unsafe {
            let (reads, has_failed) = match buffer.phase {
                Phase::Assembled(ref mut message) => {
                    self.spare = mem::take(message);
                    let is_whole = self.spare.len() as u64 == (*buffer.packet).len;
                    scatter(&self.spare, pieces);
                    self.end_reads(context, None, !is_whole);
                    return 0;
                }
                Phase::Early(origin)
                    if core.is_null() || !self.links[&origin.link].is_in(origin) =>
                {
                    self.end_reads(context, None, true);
                    return 0;
                }
                Phase::Early(_) => (0, false),
                Phase::Reading {
                    reads, has_failed, ..
                } => (reads, has_failed),
                // An earlier piece has failed.
                _ => return 0,
            };
            let code = read(core);
            self.buffer(context).phase = Phase::Reading {
                connection,
                reads: reads + 1,
                has_failed,
            };
            if code != 0 {
                self.end_step(context, true);
            }
        }
        0
    }

    /// The core has ended one read of a rendezvous, or its answer.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn end_step(&mut self, context: *mut c_void, is_failure: bool) {
        // SAFETY: the caller's contract.
        unsafe {
            match &mut self.buffer(context).phase {
                &mut Phase::Reading {
                    connection,
                    reads: 1,
                    has_failed,
                } => {
                    self.end_reads(context, Some(connection), has_failed || is_failure);
                }
                Phase::Reading {
                    reads, has_failed, ..
                } => {
                    *reads -= 1;
                    *has_failed |= is_failure;
                }
                // The message has arrived, whether or not its sender learns that.
                Phase::Answering(_) => self.finish(context),
                _ => {}
            }
        }
    }

    /// rxm awaits a completion for each of the sender's pieces, although it reads only those that
    /// the receive has room for.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn end_reads(
        &mut self,
        context: *mut c_void,
        answer_by: Option<Connection>,
        is_lost: bool,
    ) {
        let buffer = self.buffer(context);
        buffer.phase = Phase::Read(answer_by.filter(|_| !is_lost));
        let packet = buffer.packet.cast::<Rendezvous>();
        // SAFETY: the caller's contract. The buffer holds a rendezvous, whose length rxm next reads
        // as the receive ends.
        unsafe {
            if is_lost {
                (*packet).header.len = LOST;
            }
            for _ in 0..(*packet).count {
                self.complete(Completion::success(context, sys::FI_RMA | sys::FI_READ));
            }
        }
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn send_read_done(
        &mut self,
        link: u64,
        context: *mut c_void,
        send: impl FnOnce(*mut sys::fid_ep) -> isize,
    ) -> isize {
        let core = self.link(link).core;
        let current = self.connection(link);
        let is_due = matches!(self.buffer(context).phase, Phase::Read(Some(connection)) if connection == current);
        match (is_due && !core.is_null()).then(|| send(core)) {
            Some(0) => self.buffer(context).phase = Phase::Answering(current),
            Some(code) if code == -sys::FI_EAGAIN as isize => return code,
            // SAFETY: the caller's contract.
            _ => unsafe { self.finish(context) },
        }
        0
    }

    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    unsafe fn finish(&mut self, context: *mut c_void) {
        self.buffer(context).phase = Phase::Finished;
        // SAFETY: the caller's contract.
        unsafe { self.complete(Completion::success(context, sys::FI_MSG | sys::FI_SEND)) };
    }

    /// Ends those that the core has not, although it has let go of the connection.
    ///
    /// # Safety
    /// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that
    /// call's or the core's.
    pub(super) unsafe fn fail_long_receives(&mut self, ended: Connection) {
        let is_under_way = |buffer: &Buffer| match buffer.phase {
            Phase::Reading { connection, .. } | Phase::Answering(connection) => connection == ended,
            _ => false,
        };
        let contexts: Vec<_> = self
            .buffers
            .values()
            .filter(|each| is_under_way(each))
            .map(|each| each.context)
            .collect();
        for context in contexts {
            while is_under_way(self.buffer(context)) {
                // SAFETY: the caller's contract.
                unsafe { self.end_step(context, true) };
            }
        }
    }
}

/// # Safety
/// The pieces are writable memory of the host.
unsafe fn scatter(mut bytes: &[u8], pieces: &[iovec]) {
    for piece in pieces {
        let (first, rest) = bytes.split_at(piece.iov_len.min(bytes.len()));
        // SAFETY: the caller's contract.
        unsafe { ptr::copy_nonoverlapping(first.as_ptr(), piece.iov_base.cast(), first.len()) };
        bytes = rest;
    }
}

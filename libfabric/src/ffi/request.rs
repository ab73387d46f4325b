//! One call into the provider's data path.
#![allow(unsafe_code)]

use libc::iovec;
use libfabric_sys as sys;
use std::{ffi::c_void, ptr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd)]
pub(crate) enum Verb {
    #[default]
    Receive,
    TaggedReceive,
    Send,
    TaggedSend,
    Write,
    Read,
    Atomic,
    FetchAtomic,
    CompareAtomic,
}

impl Verb {
    pub(crate) const COUNT: usize = Self::CompareAtomic as usize + 1;

    #[inline(always)]
    pub(crate) fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::TaggedReceive)
    }

    #[inline(always)]
    pub(crate) fn is_rma(self) -> bool {
        matches!(self, Self::Write | Self::Read)
    }

    #[inline(always)]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::Atomic | Self::FetchAtomic | Self::CompareAtomic)
    }

    /// Whether the provider writes the buffer.
    pub(crate) fn fills(self) -> bool {
        self.is_receive() || matches!(self, Self::Read | Self::FetchAtomic | Self::CompareAtomic)
    }

    pub(crate) fn call(self) -> &'static str {
        match self {
            Self::Receive => "fi_recv",
            Self::TaggedReceive => "fi_trecv",
            Self::Send => "fi_send",
            Self::TaggedSend => "fi_tsend",
            Self::Write => "fi_write",
            Self::Read => "fi_read",
            Self::Atomic => "fi_atomic",
            Self::FetchAtomic => "fi_fetch_atomic",
            Self::CompareAtomic => "fi_compare_atomic",
        }
    }
}

/// An atomic's operation and element, in libfabric's numbers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arithmetic {
    pub(crate) op: u8,
    pub(crate) datatype: u8,
    pub(crate) size: u8,
}

/// The arguments of one call. For an atomic that fetches, the results follow the operands, and the
/// values to compare with follow the results; see `section`.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) verb: Verb,
    pub(crate) arithmetic: Arithmetic,
    /// What does not fit the buffer goes to the lane's sink.
    pub(crate) sinks: bool,
    /// No completion is asked for.
    pub(crate) is_quiet: bool,
    /// libfabric's; `FI_INJECT` stands for the inject calls, and comes with no other but
    /// `FI_REMOTE_CQ_DATA`.
    pub(crate) flags: u64,
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) descriptor: *mut c_void,
    pub(crate) peer: sys::fi_addr_t,
    pub(crate) tag_or_address: u64,
    pub(crate) ignore_or_key: u64,
    pub(crate) data: u64,
}

/// The pieces of a request that has several. They include the sink, if there is one.
#[derive(Default)]
pub(crate) struct Vectors {
    pub(crate) local: Vec<iovec>,
    pub(crate) descriptors: Vec<*mut c_void>,
    pub(crate) remote: Vec<sys::fi_rma_iov>,
}

/// The distance between the arrays of an atomic with `len` bytes of operands.
pub(crate) fn section(len: usize) -> usize {
    len.next_multiple_of(16)
}

/// Calls `$ep->$table->$function`, which the port found to exist.
macro_rules! call {
    ($ep:ident . $table:ident . $function:ident ($($argument:expr),*)) => {
        (*(*$ep).$table).$function.unwrap_unchecked()($ep, $($argument),*)
    };
}

impl Request {
    /// An untagged receive of nothing, from anyone.
    pub(crate) const EMPTY: Self = Self {
        verb: Verb::Receive,
        arithmetic: Arithmetic {
            op: 0,
            datatype: 0,
            size: 0,
        },
        sinks: false,
        is_quiet: false,
        flags: 0,
        start: ptr::null_mut(),
        len: 0,
        descriptor: ptr::null_mut(),
        peer: sys::FI_ADDR_UNSPEC,
        tag_or_address: 0,
        ignore_or_key: 0,
        data: 0,
    };

    /// Whether the operation is over once the provider has taken it.
    #[inline(always)]
    pub(crate) fn ends_at_once(&self) -> bool {
        self.flags & sys::FI_INJECT != 0 || self.is_quiet
    }

    /// Makes the lightest call that fits. Inlined where the verb and the flags are constants, only
    /// that call remains.
    ///
    /// # Safety
    /// `ep` is enabled, has the verb, and is serialized. The arguments are within its limits, and
    /// the memory stays valid until the operation is released.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn submit(
        &self,
        ep: *mut sys::fid_ep,
        sink: &iovec,
        context: *mut c_void,
    ) -> isize {
        const PLAIN: u64 = 0;
        const DATA: u64 = sys::FI_REMOTE_CQ_DATA;
        const INJECT: u64 = sys::FI_INJECT;
        const INJECT_DATA: u64 = INJECT | DATA;
        let Self {
            len,
            descriptor,
            peer,
            tag_or_address: at,
            ignore_or_key: key,
            data,
            ..
        } = *self;
        let start = self.start.cast::<c_void>();
        let local = [
            iovec {
                iov_base: start,
                iov_len: len,
            },
            *sink,
        ];
        let mut descriptors = [descriptor, ptr::null_mut()];
        let pieces = local.as_ptr().cast();
        let each = descriptors.as_mut_ptr();
        // SAFETY: the caller's contract; providers copy the arrays before they return.
        unsafe {
            match (self.verb, if self.is_quiet { u64::MAX } else { self.flags }) {
                (Verb::Receive, PLAIN) if self.sinks => {
                    call!(ep.msg.recvv(pieces, each, 2, peer, context))
                }
                (Verb::Receive, PLAIN) => call!(ep.msg.recv(start, len, descriptor, peer, context)),
                (Verb::TaggedReceive, PLAIN) if self.sinks => {
                    call!(ep.tagged.recvv(pieces, each, 2, peer, at, key, context))
                }
                (Verb::TaggedReceive, PLAIN) => call!(
                    ep.tagged
                        .recv(start, len, descriptor, peer, at, key, context)
                ),
                (Verb::Send, PLAIN) => call!(ep.msg.send(start, len, descriptor, peer, context)),
                (Verb::Send, DATA) => {
                    call!(ep.msg.senddata(start, len, descriptor, data, peer, context))
                }
                (Verb::Send, INJECT) => call!(ep.msg.inject(start, len, peer)),
                (Verb::Send, INJECT_DATA) => call!(ep.msg.injectdata(start, len, data, peer)),
                (Verb::TaggedSend, PLAIN) => {
                    call!(ep.tagged.send(start, len, descriptor, peer, at, context))
                }
                (Verb::TaggedSend, DATA) => call!(
                    ep.tagged
                        .senddata(start, len, descriptor, data, peer, at, context)
                ),
                (Verb::TaggedSend, INJECT) => call!(ep.tagged.inject(start, len, peer, at)),
                (Verb::TaggedSend, INJECT_DATA) => {
                    call!(ep.tagged.injectdata(start, len, data, peer, at))
                }
                (Verb::Write, PLAIN) => {
                    call!(ep.rma.write(start, len, descriptor, peer, at, key, context))
                }
                (Verb::Write, DATA) => call!(
                    ep.rma
                        .writedata(start, len, descriptor, data, peer, at, key, context)
                ),
                (Verb::Write, INJECT) => call!(ep.rma.inject(start, len, peer, at, key)),
                (Verb::Write, INJECT_DATA) => {
                    call!(ep.rma.injectdata(start, len, data, peer, at, key))
                }
                (Verb::Read, PLAIN) => {
                    call!(ep.rma.read(start, len, descriptor, peer, at, key, context))
                }
                (Verb::Atomic, INJECT) => {
                    let Arithmetic { op, datatype, size } = self.arithmetic;
                    call!(ep.atomic.inject(
                        start,
                        len / usize::from(size),
                        peer,
                        at,
                        key,
                        datatype.into(),
                        op.into()
                    ))
                }
                _ if self.verb.is_atomic() => self.submit_atomic(ep, context),
                _ => {
                    let remote = [sys::fi_rma_iov { addr: at, len, key }];
                    self.submit_message(
                        ep,
                        &local[..1 + usize::from(self.sinks)],
                        each,
                        &remote,
                        context,
                    )
                }
            }
        }
    }

    /// # Safety
    /// As `submit`.
    pub(crate) unsafe fn submit_vectors(
        &self,
        ep: *mut sys::fid_ep,
        all: &mut Vectors,
        context: *mut c_void,
    ) -> isize {
        // SAFETY: the caller's contract.
        unsafe {
            self.submit_message(
                ep,
                &all.local,
                all.descriptors.as_mut_ptr(),
                &all.remote,
                context,
            )
        }
    }

    fn message_flags(&self) -> u64 {
        if self.is_quiet {
            self.flags
        } else {
            self.flags | sys::FI_COMPLETION
        }
    }

    /// # Safety
    /// As `submit`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn submit_message(
        &self,
        ep: *mut sys::fid_ep,
        local: &[iovec],
        desc: *mut *mut c_void,
        remote: &[sys::fi_rma_iov],
        context: *mut c_void,
    ) -> isize {
        let Self {
            peer: addr,
            tag_or_address: tag,
            ignore_or_key: ignore,
            data,
            ..
        } = *self;
        let msg_iov = local.as_ptr().cast();
        let iov_count = local.len();
        let flags = self.message_flags();
        let rma_iov = remote.as_ptr();
        let rma_iov_count = remote.len();
        let plain = sys::fi_msg {
            msg_iov,
            desc,
            iov_count,
            addr,
            context,
            data,
        };
        let tagged = sys::fi_msg_tagged {
            msg_iov,
            desc,
            iov_count,
            addr,
            tag,
            ignore,
            context,
            data,
        };
        let rma = sys::fi_msg_rma {
            msg_iov,
            desc,
            iov_count,
            addr,
            rma_iov,
            rma_iov_count,
            context,
            data,
        };
        // SAFETY: `submit`'s contract.
        unsafe {
            match self.verb {
                Verb::Receive => call!(ep.msg.recvmsg(&plain, flags)),
                Verb::TaggedReceive => call!(ep.tagged.recvmsg(&tagged, flags)),
                Verb::Send => call!(ep.msg.sendmsg(&plain, flags)),
                Verb::TaggedSend => call!(ep.tagged.sendmsg(&tagged, flags)),
                Verb::Write => call!(ep.rma.writemsg(&rma, flags)),
                Verb::Read => call!(ep.rma.readmsg(&rma, flags)),
                Verb::Atomic | Verb::FetchAtomic | Verb::CompareAtomic => -libc::EINVAL as isize,
            }
        }
    }

    /// # Safety
    /// As `submit`.
    unsafe fn submit_atomic(&self, ep: *mut sys::fid_ep, context: *mut c_void) -> isize {
        let count = self.len / usize::from(self.arithmetic.size);
        let array = |index| sys::fi_ioc {
            addr: self.start.wrapping_add(index * section(self.len)).cast(),
            count,
        };
        let operands = array(0);
        let mut results = array(1);
        let compared = array(2);
        let remote = sys::fi_rma_ioc {
            addr: self.tag_or_address,
            count,
            key: self.ignore_or_key,
        };
        let mut descriptor = self.descriptor;
        let desc = &raw mut descriptor;
        let flags = self.message_flags();
        let message = sys::fi_msg_atomic {
            msg_iov: &operands,
            desc,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            datatype: self.arithmetic.datatype.into(),
            op: self.arithmetic.op.into(),
            context,
            data: self.data,
        };
        // SAFETY: `submit`'s contract.
        unsafe {
            match self.verb {
                Verb::FetchAtomic => {
                    call!(
                        ep.atomic
                            .readwritemsg(&message, &mut results, desc, 1, flags)
                    )
                }
                Verb::CompareAtomic => {
                    call!(ep.atomic.compwritemsg(
                        &message,
                        &compared,
                        desc,
                        1,
                        &mut results,
                        desc,
                        1,
                        flags
                    ))
                }
                _ => call!(ep.atomic.writemsg(&message, flags)),
            }
        }
    }
}

/// The most elements that one such atomic takes; `None` if the provider lacks it.
///
/// # Safety
/// `ep` is open, has atomics, and is serialized.
pub(crate) unsafe fn atomic_limit(
    ep: *mut sys::fid_ep,
    verb: Verb,
    arithmetic: Arithmetic,
) -> Option<usize> {
    let datatype = arithmetic.datatype.into();
    let op = arithmetic.op.into();
    let mut count = 0;
    // SAFETY: the caller's contract.
    let code = unsafe {
        match verb {
            Verb::FetchAtomic => call!(ep.atomic.readwritevalid(datatype, op, &mut count)),
            Verb::CompareAtomic => call!(ep.atomic.compwritevalid(datatype, op, &mut count)),
            _ => call!(ep.atomic.writevalid(datatype, op, &mut count)),
        }
    };
    (code == 0 && count > 0).then_some(count)
}

/// Whether `ep` has every function that this module calls for `verb`.
///
/// # Safety
/// `ep` is open.
pub(crate) unsafe fn is_implemented(ep: *mut sys::fid_ep, verb: Verb) -> bool {
    macro_rules! has {
        ($table:ident: $($function:ident),*) => {
            // SAFETY: a table is null or valid while its endpoint is open.
            unsafe { (*ep).$table.as_ref() }.is_some_and(|table| $(table.$function.is_some())&&*)
        };
    }
    match verb {
        Verb::Receive => has!(msg: recv, recvv, recvmsg),
        Verb::TaggedReceive => has!(tagged: recv, recvv, recvmsg),
        Verb::Send => has!(msg: send, senddata, inject, injectdata, sendmsg),
        Verb::TaggedSend => has!(tagged: send, senddata, inject, injectdata, sendmsg),
        Verb::Write => has!(rma: write, writedata, inject, injectdata, writemsg),
        Verb::Read => has!(rma: read, readmsg),
        Verb::Atomic => has!(atomic: writemsg, inject, writevalid),
        Verb::FetchAtomic => has!(atomic: readwritemsg, readwritevalid),
        Verb::CompareAtomic => has!(atomic: compwritemsg, compwritevalid),
    }
}

//! What rxm takes for the core provider's endpoint. It outlives each connection, so rxm's pointers
//! to it stay good.
//!
//! Each function here is called by rxm, through the tables of a proxy, as the core's own would be.
#![allow(unsafe_code)]

use super::{conn::Conn, guard::Guard, state::key, wire};
use crate::provider::table::call;
use libc::iovec;
use libfabric_sys as sys;
use std::{
    ffi::{c_int, c_void},
    mem, ptr, slice,
};

#[repr(C)]
pub(super) struct Proxy {
    endpoint: sys::fid_ep,
    guard: *const Guard,
}

impl Proxy {
    pub(super) fn new(guard: &Guard, conn: *mut Conn) -> Box<Self> {
        let fid = sys::fid {
            fclass: sys::FI_CLASS_EP,
            context: conn.cast(),
            ops: (&raw const OBJECT).cast_mut(),
        };
        let endpoint = sys::fid_ep {
            fid,
            ops: (&raw const ENDPOINT).cast_mut(),
            cm: (&raw const CONNECTION).cast_mut(),
            msg: (&raw const MESSAGES).cast_mut(),
            tagged: (&raw const TAGGED).cast_mut(),
            rma: (&raw const RMA).cast_mut(),
            ..Default::default()
        };
        Box::new(Self { endpoint, guard })
    }

    /// rxm only reads it.
    pub(super) fn as_endpoint(&self) -> *mut sys::fid_ep {
        ptr::from_ref(self).cast_mut().cast()
    }
}

/// A table with the functions that rxm calls.
macro_rules! table {
    ($name:ident: $type:ident { $($field:ident: $function:ident),* }) => {
        static $name: sys::$type = sys::$type {
            size: size_of::<sys::$type>(),
            $($field: Some($function),)*
            // SAFETY: all zeros is a table with no functions.
            ..unsafe { mem::zeroed() }
        };
    };
}

table!(OBJECT: fi_ops { close: close, bind: bind, control: control });
table!(ENDPOINT: fi_ops_ep { setopt: set_option });
table!(CONNECTION: fi_ops_cm { connect: connect, accept: accept });
table!(MESSAGES: fi_ops_msg { recv: receive, send: send, sendv: send_pieces, sendmsg: send_message, inject: inject });
table!(TAGGED: fi_ops_tagged {
    send: send_tagged,
    senddata: send_tagged_with_data,
    sendv: send_tagged_pieces,
    sendmsg: send_tagged_message,
    inject: inject_tagged,
    injectdata: inject_tagged_with_data
});
table!(RMA: fi_ops_rma {
    readv: read_rendezvous,
    readmsg: read,
    writemsg: write,
    inject: inject_write,
    injectdata: inject_write_with_data
});

const DELIVERY: u64 = sys::FI_DELIVERY_COMPLETE | sys::FI_COMPLETION;

/// The guard of a proxy, and the key of its link.
///
/// # Safety
/// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that call's or
/// the core's.
unsafe fn open<'a, T>(proxy: *mut T) -> (&'a Guard, u64) {
    // SAFETY: the pointer is to a proxy, which its guard owns.
    unsafe {
        let proxy = &*proxy.cast::<Proxy>();
        (&*proxy.guard, key(proxy.endpoint.fid.context))
    }
}

/// The core's endpoint, for the calls that rxm makes between opening it and connecting it.
///
/// # Safety
/// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that call's or
/// the core's.
unsafe fn new_core<T>(proxy: *mut T) -> *mut sys::fid_ep {
    // SAFETY: the pointer is to a proxy.
    let (guard, link) = unsafe { open(proxy) };
    guard.state().link(link).core
}

/// Starts an operation that rxm needs no help with. Without a connection, it waits for the next
/// one.
///
/// # Safety
/// It is part of a call by rxm, under the lock of its endpoint, and its pointers are that call's or
/// the core's.
unsafe fn start(
    proxy: *mut sys::fid_ep,
    start: impl FnOnce(*mut sys::fid_ep, &Guard) -> isize,
) -> isize {
    // SAFETY: the pointer is to a proxy.
    let (guard, link) = unsafe { open(proxy) };
    let core = guard.state().usable_core(guard, link);
    core.map_or(-sys::FI_EAGAIN as isize, |core| start(core, guard))
}

/// Defines functions that pass their arguments to the same one of the core's endpoint.
macro_rules! forward {
    ($($name:ident => $table:ident.$function:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" fn $name(proxy: *mut sys::fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: see the module.
            unsafe { start(proxy, |core, _| call!(*(*core).$table, $function(core, $($argument),*))) }
        }
    )*};
}

forward! {
    read => rma.readmsg(message: *const sys::fi_msg_rma, flags: u64);
    write => rma.writemsg(message: *const sys::fi_msg_rma, flags: u64);
    inject_write => rma.inject(bytes: *const c_void, len: usize, peer: u64, address: u64, key: u64);
    inject_write_with_data => rma.injectdata(bytes: *const c_void, len: usize, data: u64, peer: u64, address: u64, key: u64);
    inject_tagged => tagged.inject(bytes: *const c_void, len: usize, peer: u64, tag: u64);
    inject_tagged_with_data => tagged.injectdata(bytes: *const c_void, len: usize, data: u64, peer: u64, tag: u64);
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn close(proxy: *mut sys::fid) -> c_int {
    // SAFETY: see the module.
    unsafe {
        let (guard, link) = open(proxy);
        guard.state().close_link(guard, link);
    }
    0
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn bind(proxy: *mut sys::fid, object: *mut sys::fid, flags: u64) -> c_int {
    // SAFETY: see the module.
    unsafe { sys::fi_ep_bind(new_core(proxy), object, flags) }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn control(proxy: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: see the module.
    unsafe { sys::fi_control(new_core(proxy).cast(), command, argument) }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn set_option(
    proxy: *mut sys::fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: see the module.
    unsafe { sys::fi_setopt(new_core(proxy).cast(), level, name, value, len) }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn connect(
    proxy: *mut sys::fid_ep,
    address: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: see the module; the data is that of rxm's protocol.
    unsafe {
        let (guard, link) = open(proxy);
        let number = data
            .byte_add(wire::NUMBER_IN_CONNECT)
            .cast::<u64>()
            .read_unaligned() as u32;
        let code = sys::fi_connect(new_core(proxy), address, data, len);
        guard.state().begin_connection(guard, link, number, code)
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn accept(proxy: *mut sys::fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: see the module; the data is that of rxm's protocol.
    unsafe {
        let (guard, link) = open(proxy);
        let number = data
            .byte_add(wire::NUMBER_IN_ACCEPT)
            .cast::<u64>()
            .read_unaligned() as u32;
        let code = sys::fi_accept(new_core(proxy), data, len);
        guard.state().begin_connection(guard, link, number, code)
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn receive(
    proxy: *mut sys::fid_ep,
    packet: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    _source: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the module.
    unsafe {
        let (guard, link) = open(proxy);
        guard
            .state()
            .post_buffer(Some(link), packet.cast(), len, descriptor, context)
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send(
    proxy: *mut sys::fid_ep,
    packet: *const c_void,
    len: usize,
    mut descriptor: *mut c_void,
    peer: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let piece = iovec {
        iov_base: packet.cast_mut(),
        iov_len: len,
    };
    // SAFETY: see the module.
    unsafe {
        send_pieces(
            proxy,
            (&raw const piece).cast(),
            &mut descriptor,
            1,
            peer,
            context,
        )
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_pieces(
    proxy: *mut sys::fid_ep,
    pieces: *const sys::iovec,
    descriptors: *mut *mut c_void,
    count: usize,
    peer: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let message = sys::fi_msg {
        msg_iov: pieces,
        desc: descriptors,
        iov_count: count,
        addr: peer,
        context,
        data: 0,
    };
    // SAFETY: see the module; the first piece begins with the header.
    unsafe {
        let (guard, link) = open(proxy);
        guard.state().send(
            guard,
            link,
            (*pieces).iov_base.cast(),
            context,
            |core, wants_delivery| match wants_delivery {
                true => sys::fi_sendmsg(core, &message, DELIVERY),
                false => sys::fi_sendv(core, pieces, descriptors, count, peer, context),
            },
        )
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_message(
    proxy: *mut sys::fid_ep,
    message: *const sys::fi_msg,
    flags: u64,
) -> isize {
    // SAFETY: see the module; the first piece begins with the header.
    unsafe {
        let (guard, link) = open(proxy);
        let header = (*(*message).msg_iov).iov_base.cast();
        guard
            .state()
            .send(guard, link, header, (*message).context, |core, _| {
                sys::fi_sendmsg(core, message, flags)
            })
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn inject(
    proxy: *mut sys::fid_ep,
    packet: *const c_void,
    len: usize,
    peer: sys::fi_addr_t,
) -> isize {
    // SAFETY: see the module.
    unsafe {
        let (guard, link) = open(proxy);
        guard
            .state()
            .send(guard, link, packet.cast(), ptr::null_mut(), |core, _| {
                sys::fi_inject(core, packet, len, peer)
            })
    }
}

/// Before 1.18, a short tagged message is one of the core's, and has no header.
///
/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_tagged_message(
    proxy: *mut sys::fid_ep,
    message: *const sys::fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: see the module.
    unsafe {
        start(proxy, |core, guard| {
            let level = if guard.wants_delivery() {
                DELIVERY
            } else {
                sys::FI_COMPLETION
            };
            sys::fi_tsendmsg(core, message, flags | level)
        })
    }
}

fn tagged(
    pieces: *const sys::iovec,
    count: usize,
    tag: u64,
    data: u64,
    context: *mut c_void,
) -> sys::fi_msg_tagged {
    sys::fi_msg_tagged {
        msg_iov: pieces,
        iov_count: count,
        tag,
        data,
        context,
        ..Default::default()
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_tagged_pieces(
    proxy: *mut sys::fid_ep,
    pieces: *const sys::iovec,
    _descriptors: *mut *mut c_void,
    count: usize,
    _peer: sys::fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the module; tcp needs no descriptors.
    unsafe { send_tagged_message(proxy, &tagged(pieces, count, tag, 0, context), 0) }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_tagged(
    proxy: *mut sys::fid_ep,
    bytes: *const c_void,
    len: usize,
    _descriptor: *mut c_void,
    _peer: sys::fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    let piece = iovec {
        iov_base: bytes.cast_mut(),
        iov_len: len,
    };
    // SAFETY: see the module; tcp needs no descriptors.
    unsafe {
        send_tagged_message(
            proxy,
            &tagged((&raw const piece).cast(), 1, tag, 0, context),
            0,
        )
    }
}

/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn send_tagged_with_data(
    proxy: *mut sys::fid_ep,
    bytes: *const c_void,
    len: usize,
    _descriptor: *mut c_void,
    data: u64,
    _peer: sys::fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    let piece = iovec {
        iov_base: bytes.cast_mut(),
        iov_len: len,
    };
    let message = tagged((&raw const piece).cast(), 1, tag, data, context);
    // SAFETY: see the module; tcp needs no descriptors.
    unsafe { send_tagged_message(proxy, &message, sys::FI_REMOTE_CQ_DATA) }
}

/// rxm uses this call for nothing else.
///
/// # Safety
/// rxm calls it, on a proxy, as it would the core provider's function.
unsafe extern "C" fn read_rendezvous(
    proxy: *mut sys::fid_ep,
    pieces: *const sys::iovec,
    descriptors: *mut *mut c_void,
    count: usize,
    peer: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: see the module.
    unsafe {
        let (guard, link) = open(proxy);
        let read = |core| {
            sys::fi_readv(
                core,
                pieces,
                descriptors,
                count,
                peer,
                address,
                key,
                context,
            )
        };
        guard.state().read(
            link,
            slice::from_raw_parts(pieces.cast(), count),
            context,
            read,
        )
    }
}

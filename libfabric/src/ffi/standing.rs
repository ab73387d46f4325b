//! A receive whose arguments stay in memory from one call to the next.
#![allow(unsafe_code)]

use super::request::{Request, Verb};
use libc::iovec;
use libfabric_sys as sys;
use std::{ffi::c_void, mem, ptr};

type Post = unsafe extern "C" fn(*mut sys::fid_ep, *const c_void, u64) -> isize;

pub(crate) struct StandingReceive(*mut Arguments);

/// It points into itself.
struct Arguments {
    ep: *mut sys::fid_ep,
    post: Post,
    /// An `fi_msg` begins the same, and has its context where this has its tag.
    message: sys::fi_msg_tagged,
    context: *mut *mut c_void,
    pieces: [iovec; 2],
    descriptors: [*mut c_void; 2],
}

const _: () = assert!(
    mem::offset_of!(sys::fi_msg, context) == mem::offset_of!(sys::fi_msg_tagged, tag)
        && mem::offset_of!(sys::fi_msg, addr) == mem::offset_of!(sys::fi_msg_tagged, addr)
);

// SAFETY: it owns its arguments, and the endpoint is used only under a queue's lock.
unsafe impl Send for StandingReceive {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for StandingReceive {}

impl StandingReceive {
    /// # Safety
    /// `ep` is open, and has the verb of `request`, which is a receive with no flags.
    pub(crate) unsafe fn new(ep: *mut sys::fid_ep, request: &Request, sink: iovec) -> Self {
        let is_tagged = request.verb == Verb::TaggedReceive;
        // SAFETY: the caller's contract. The functions differ only in what a pointer points to, and
        // the box stays where it is.
        unsafe {
            let own = Box::into_raw(Box::new(Arguments {
                ep,
                post: match is_tagged {
                    true => mem::transmute::<Option<_>, Post>((*(*ep).tagged).recvmsg),
                    false => mem::transmute::<Option<_>, Post>((*(*ep).msg).recvmsg),
                },
                message: sys::fi_msg_tagged {
                    iov_count: 1 + usize::from(request.sinks),
                    addr: request.peer,
                    tag: request.tag_or_address,
                    ignore: request.ignore_or_key,
                    ..Default::default()
                },
                context: ptr::null_mut(),
                pieces: [sink; 2],
                descriptors: [ptr::null_mut(); 2],
            }));
            (*own).message.msg_iov = (&raw const (*own).pieces).cast();
            (*own).message.desc = (&raw mut (*own).descriptors).cast();
            (*own).context = match is_tagged {
                true => &raw mut (*own).message.context,
                false => (&raw mut (*own).message.tag).cast(),
            };
            Self(own)
        }
    }

    /// # Safety
    /// As `Request::submit`.
    #[inline(always)]
    pub(crate) unsafe fn submit(
        &mut self,
        buffer: iovec,
        descriptor: *mut c_void,
        context: *mut c_void,
    ) -> isize {
        let own = self.0;
        // SAFETY: the caller's contract, and `self` owns the arguments.
        unsafe {
            (*own).pieces[0] = buffer;
            (*own).descriptors[0] = descriptor;
            *(*own).context = context;
            ((*own).post)(
                (*own).ep,
                (&raw const (*own).message).cast(),
                sys::FI_COMPLETION,
            )
        }
    }
}

impl Drop for StandingReceive {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked, and providers copy a message before they return.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

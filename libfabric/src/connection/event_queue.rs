//! An event queue, and its entries as plain values.
#![allow(unsafe_code)]

use crate::{
    discovery::OwnedInfo,
    domain::DomainInner,
    error::{Error, ErrorKind, Result},
    ffi::fid::{Fid, Locking},
    progress::sleep::Sleep,
    sync::lock::Exclusive,
};
use libfabric_sys as sys;
use std::{os::fd::RawFd, ptr, slice, sync::Arc};

/// More than any provider's private data.
const ROOM: usize = 1024;

/// Reading one moves the data of the endpoints bound to it, so that takes every lock of its parent.
pub(super) struct EventQueue {
    pub(super) fid: Arc<Fid>,
    fabric: Arc<Fid>,
    descriptor: Option<RawFd>,
}

/// `subject` is the address of an endpoint that may have closed since, and is never followed.
pub(super) enum Entry {
    Request {
        info: OwnedInfo,
        data: Vec<u8>,
    },
    Connected {
        subject: usize,
        data: Vec<u8>,
    },
    Shutdown {
        subject: usize,
    },
    Failed {
        subject: usize,
        error: Error,
        data: Vec<u8>,
    },
    Other,
}

impl EventQueue {
    /// `parent` is the domain or its fabric, whose locks will cover the queue.
    pub(super) fn open(domain: &DomainInner, parent: &Arc<Fid>) -> Result<Self> {
        let fabric = domain.fabric.fid.clone();
        let open = |wait_obj| {
            let mut attributes = sys::fi_eq_attr {
                wait_obj,
                ..Default::default()
            };
            // SAFETY: the fabric is open, and `fi_eq_open` stores a new queue when it succeeds.
            unsafe {
                let open =
                    |out| sys::fi_eq_open(fabric.raw(), &mut attributes, out, ptr::null_mut());
                parent.open("fi_eq_open", Locking::Exclusive, open)
            }
        };
        // With any other wait object, tcp starts a thread that moves data outside the domain's
        // locks.
        let (fid, descriptor) = match (!domain.spins())
            .then(|| open(sys::FI_WAIT_FD).ok())
            .flatten()
        {
            Some(fid) => crate::engine::descriptor_of(&fid).map(|descriptor| (fid, descriptor))?,
            None => (open(sys::FI_WAIT_NONE)?, None),
        };
        Ok(Self {
            fid: Arc::new(fid),
            fabric,
            descriptor,
        })
    }

    /// Runs `work` with a function that reads the next entry.
    pub(super) fn reading<R>(
        &self,
        work: impl FnOnce(&mut dyn FnMut() -> Result<Option<Entry>>) -> Result<R>,
    ) -> Result<R> {
        self.fid
            .exclusively(|exclusive| work(&mut || self.read(exclusive)))
    }

    fn read(&self, _: &Exclusive) -> Result<Option<Entry>> {
        #[repr(C)]
        struct Room(sys::fi_eq_cm_entry, [u8; ROOM]);
        let mut event = 0;
        let mut room = Room(Default::default(), [0; ROOM]);
        // SAFETY: the queue is open and serialized, and the length is the room that there is.
        let len = unsafe {
            // Given a stale `EAGAIN`, tcp 1.17 takes a closed socket for one that is not ready, for
            // ever.
            *libc::__errno_location() = 0;
            sys::fi_eq_read(
                self.fid.raw(),
                &mut event,
                (&raw mut room).cast(),
                size_of::<Room>(),
                0,
            )
        };
        match -len as i32 {
            sys::FI_EAGAIN | libc::EINTR => return Ok(None),
            sys::FI_EAVAIL => return self.read_error().map(Some),
            code @ 1.. => return Err(Error::from_code("fi_eq_read", code)),
            _ => {}
        }
        let data = room.1[..(len as usize)
            .saturating_sub(size_of_val(&room.0))
            .min(ROOM)]
            .to_vec();
        let subject = room.0.fid.addr();
        Ok(Some(match event {
            sys::FI_CONNREQ => Entry::Request {
                // SAFETY: a request comes with a whole `fi_info`, which its reader must free.
                info: unsafe { OwnedInfo::from_raw(room.0.info) },
                data,
            },
            sys::FI_CONNECTED => Entry::Connected { subject, data },
            sys::FI_SHUTDOWN => Entry::Shutdown { subject },
            _ => Entry::Other,
        }))
    }

    fn read_error(&self) -> Result<Entry> {
        let mut room = [0_u8; ROOM];
        let mut entry = sys::fi_eq_err_entry {
            err_data: room.as_mut_ptr().cast(),
            err_data_size: ROOM,
            ..Default::default()
        };
        // SAFETY: as in `read`, the only caller.
        let len = unsafe { sys::fi_eq_readerr(self.fid.raw(), &mut entry, 0) };
        if len < 0 {
            return Err(Error::from_code("fi_eq_readerr", len as i32));
        }
        let data = match !entry.err_data.is_null() {
            // SAFETY: the data is in `room`, or is the provider's until the next read.
            true => unsafe {
                slice::from_raw_parts(entry.err_data.cast(), entry.err_data_size.min(ROOM))
            }
            .to_vec(),
            false => Vec::new(),
        };
        let error = match entry.err.abs() {
            libc::EIO => {
                Error::from_code("fi_eq_readerr", libc::EIO).with_kind(ErrorKind::Unreachable)
            }
            code => Error::from_code("fi_eq_readerr", code),
        };
        Ok(Entry::Failed {
            subject: entry.fid.addr(),
            error,
            data,
        })
    }

    /// Says how to sleep until there is an entry.
    pub(super) fn arm(&self, sleep: &mut Sleep) {
        let Some(descriptor) = self.descriptor else {
            return sleep.needs_timer = true;
        };
        let mut fids = [self.fid.raw::<sys::fid>()];
        match self.fid.exclusively(|_| {
            // SAFETY: the queue is open and serialized, belongs to this fabric, and has a
            // descriptor.
            Ok(-unsafe { sys::fi_trywait(self.fabric.raw(), fids.as_mut_ptr(), 1) })
        }) {
            Ok(0) => sleep.descriptors.push(descriptor),
            Ok(sys::FI_EAGAIN) => sleep.is_busy = true,
            _ => sleep.needs_timer = true,
        }
    }
}

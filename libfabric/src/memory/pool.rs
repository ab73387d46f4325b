//! Many buffers under one registration.
#![allow(unsafe_code)]

use super::{
    Buffer, Memory, RecvBuffer, Registrar, Segments, SendBuffer,
    range::byte_len,
    registered::{Span, span_buffer},
    registration::{Exposure, Registration},
};
use crate::{
    error::{Error, Result},
    os::{pages::page_size, process::Process},
    sync::{
        Handle, Shareable, Shared, Threading,
        lock::{Guarded, Locks, Width},
    },
};
use bytemuck::Pod;
use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
};

const CACHE_LINE: usize = 64;

/// A fixed number of equal buffers, registered once. Peers get no access.
///
/// ```
/// use libfabric::{Domain, Hints, Pool};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// let pool = Pool::<u8>::new(&domain, 1, 4096)?;
/// let mut buffer = pool.take().expect("one is free");
/// buffer.set_len(5)?;
/// buffer.copy_from_slice(b"hello");
/// assert!(pool.take().is_none());
/// drop(buffer);
/// assert!(pool.take().is_some());
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Pool<T: Pod = u8, M: Threading = Shared>(Handle<PoolInner<M>, M>, PhantomData<T>);

/// One of a [`Pool`]'s buffers, which goes back when it is dropped.
pub struct PoolBuffer<T: Pod = u8, M: Threading = Shared> {
    span: Span,
    pool: Handle<PoolInner<M>, M>,
    element: PhantomData<T>,
}

struct PoolInner<M> {
    free: Guarded<Vec<*mut u8>, M>,
    len: usize,
    process: Process,
    registration: Registration,
    _memory: Memory,
}

// SAFETY: the list of free buffers is guarded.
unsafe impl<M> Shareable for PoolInner<M> {}

impl<T: Pod, M: Threading> Pool<T, M> {
    /// Makes `count` zeroed buffers of `len` elements each.
    pub fn new(on: &impl Registrar<M>, count: usize, len: usize) -> Result<Self> {
        let stride = byte_len::<T>(len)?
            .max(1)
            .next_multiple_of(CACHE_LINE.max(align_of::<T>()));
        let bytes = stride
            .checked_mul(count)
            .filter(|_| align_of::<T>() <= page_size());
        let too_large = || {
            Error::invalid(format!(
                "{count} buffers of {len} elements do not fit in memory"
            ))
        };
        let memory = Memory::<u8>::zeroed(bytes.ok_or_else(too_large)?)?;
        let site = on.site();
        let backing = &memory.backing;
        let exposure = Exposure {
            owner: Some(&backing.owner),
            ..Exposure::default()
        };
        // SAFETY: the registration keeps the owner, which keeps the extent valid.
        let registration = unsafe { Registration::new(site, backing.extent, exposure) }?;
        let free = (0..count)
            .rev()
            .map(|index| memory.as_ptr().wrapping_add(index * stride))
            .collect();
        // A lock of its own: a buffer is taken without waiting for the provider.
        let free = Guarded::new(&Locks::new(Width::Domain), free);
        let inner = PoolInner {
            free,
            len,
            process: site.domain.process,
            registration,
            _memory: memory,
        };
        Ok(Self(Handle::new(inner), PhantomData))
    }

    /// A free buffer at its full length, holding what it last held. `None` if all are in use, or in
    /// a child of `fork`.
    #[inline]
    pub fn take(&self) -> Option<PoolBuffer<T, M>> {
        let start = self
            .0
            .process
            .is_current()
            .then(|| self.0.free.lock().pop())??;
        let span = Span {
            start,
            len: self.0.len,
            capacity: self.0.len,
        };
        Some(PoolBuffer {
            span,
            pool: self.0.clone(),
            element: PhantomData,
        })
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        if self.0.process.is_current() {
            self.0.free.lock().len()
        } else {
            0
        }
    }
}

impl<T: Pod, M: Threading> PoolBuffer<T, M> {
    #[inline(always)]
    fn registration(&self) -> &Registration {
        &self.pool.registration
    }
}

span_buffer!([T: Pod, M: Threading] PoolBuffer<T, M>, T);

impl<T: Pod, M: Threading> Drop for PoolBuffer<T, M> {
    #[inline]
    fn drop(&mut self) {
        if self.pool.process.is_current() {
            self.pool.free.lock().push(self.span.start);
        }
    }
}

impl<T: Pod, M: Threading> Clone for Pool<T, M> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Pod, M: Threading> fmt::Debug for Pool<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("len", &self.0.len)
            .field("available", &self.available())
            .finish()
    }
}

impl<T: Pod, M: Threading> fmt::Debug for PoolBuffer<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuffer")
            .field("len", &self.span.len)
            .field("capacity", &self.span.capacity)
            .finish()
    }
}

//! Where a buffer's bytes are.
#![allow(unsafe_code)]

use super::registration::Registration;
use crate::sync::Threading;
use std::{fmt, marker::PhantomData, ptr::NonNull};

/// Collects the pieces of a buffer, in order. Only implementations of
/// [`SendBuffer`](super::SendBuffer) and [`RecvBuffer`](super::RecvBuffer) use it.
pub struct Segments<M: Threading> {
    /// Empty until something is added.
    pub(crate) first: Segment,
    is_started: bool,
    pub(crate) rest: Vec<Segment>,
    mode: PhantomData<*const M>,
}

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    registration: Option<NonNull<Registration>>,
}

impl Segment {
    /// # Safety
    /// The buffer that gave this segment is alive, and has not been used since.
    #[inline(always)]
    pub(crate) unsafe fn registration<'a>(self) -> Option<&'a Registration> {
        // SAFETY: by the buffer traits' contract, such a buffer keeps its region alive.
        self.registration
            .map(|registration| unsafe { registration.as_ref() })
    }
}

impl<M: Threading> Segments<M> {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        let first = Segment {
            start: NonNull::<u128>::dangling().as_ptr().cast(),
            len: 0,
            registration: None,
        };
        Self {
            first,
            is_started: false,
            rest: Vec::new(),
            mode: PhantomData,
        }
    }

    /// Adds ordinary memory.
    #[inline(always)]
    pub fn host(&mut self, bytes: *const [u8]) {
        self.push(Segment {
            start: bytes.cast::<u8>().cast_mut(),
            len: bytes.len(),
            registration: None,
        });
    }

    #[inline(always)]
    pub(super) fn registered(&mut self, start: *mut u8, len: usize, registration: &Registration) {
        self.push(Segment {
            start,
            len,
            registration: Some(registration.into()),
        });
    }

    /// Leaves out empty pieces, unless there is no other.
    #[inline(always)]
    fn push(&mut self, segment: Segment) {
        if !self.is_started || self.first.len == 0 {
            self.first = segment;
            self.is_started = true;
        } else if segment.len > 0 {
            self.rest.push(segment);
        }
    }

    /// The same value in a new place, so that only the code that needs it in memory puts it there.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        let Segment {
            start,
            len,
            registration,
        } = self.first;
        Self {
            first: Segment {
                start,
                len,
                registration,
            },
            is_started: true,
            rest: self.rest,
            mode: PhantomData,
        }
    }

    /// There is always at least one.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Segment> + Clone {
        [self.first].into_iter().chain(self.rest.iter().copied())
    }

    pub(crate) fn count(&self) -> usize {
        1 + self.rest.len()
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.rest.iter().fold(self.first.len, |len, segment| {
            len.saturating_add(segment.len)
        })
    }
}

impl<M: Threading> fmt::Debug for Segments<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segments")
            .field("count", &self.count())
            .field("byte_len", &self.byte_len())
            .finish()
    }
}

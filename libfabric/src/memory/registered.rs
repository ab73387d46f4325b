//! A buffer with one owner, registered once.
#![allow(unsafe_code)]

use super::{
    Buffer, RecvBuffer, Registrar, Segments, SendBuffer,
    device::Extent,
    registration::{Exposure, Registration},
};
use crate::{
    error::{Error, Result},
    sync::{Handle, Shared, Threading},
};
use bytemuck::Pod;
use std::{
    fmt,
    mem::{ManuallyDrop, MaybeUninit},
    ops::{Deref, DerefMut},
    slice,
};

/// Registered elements that one value has to itself.
pub(super) struct Span {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) capacity: usize,
}

// SAFETY: it stands for a `&mut` slice of plain data.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

/// Makes `$type`, which has a `span` of `$item` and a `registration()`, a slice and a buffer.
macro_rules! span_buffer {
    ([$($generics:tt)*] $type:ty, $item:ty) => {
        impl<$($generics)*> $type {
            /// The most elements that [`set_len`](Self::set_len) allows.
            pub fn capacity(&self) -> usize {
                self.span.capacity
            }

            /// Chooses how many elements are sent, or may be received. It does not change them.
            pub fn set_len(&mut self, len: usize) -> Result<()> {
                if len > self.span.capacity {
                    return Err(Error::invalid(format!("the buffer holds {} elements, not {len}", self.span.capacity)));
                }
                self.span.len = len;
                Ok(())
            }
        }

        impl<$($generics)*> Deref for $type {
            type Target = [$item];

            #[inline]
            fn deref(&self) -> &[$item] {
                // SAFETY: the span is initialised, and ours; an operation that uses it holds or
                // borrows `self`.
                unsafe { slice::from_raw_parts(self.span.start.cast(), self.span.len) }
            }
        }

        impl<$($generics)*> DerefMut for $type {
            #[inline]
            fn deref_mut(&mut self) -> &mut [$item] {
                // SAFETY: as for `deref`.
                unsafe { slice::from_raw_parts_mut(self.span.start.cast(), self.span.len) }
            }
        }

        impl<$($generics)*> AsRef<[$item]> for $type {
            fn as_ref(&self) -> &[$item] {
                self
            }
        }

        impl<$($generics)*> AsMut<[$item]> for $type {
            fn as_mut(&mut self) -> &mut [$item] {
                self
            }
        }

        span_buffer!(@buffer [$($generics)*] $type, $item, Self, true, |this| this);
        span_buffer!(@buffer [$($generics)*] &$type, $item, (), false, |_this| ());
        span_buffer!(@buffer [$($generics)*] &mut $type, $item, (), false, |_this| ());
        span_buffer!(@writable [$($generics)*] $type, true);
        span_buffer!(@writable [$($generics)*] &mut $type, false);
    };
    (@buffer [$($generics:tt)*] $type:ty, $item:ty, $owned:ty, $is_static:literal, |$this:ident| $into:expr) => {
        impl<$($generics)*> Buffer for $type {
            type Item = $item;
            type Owned = $owned;

            fn into_owned(self) -> Self::Owned {
                let $this = self;
                $into
            }
        }

        // SAFETY: the span and its registration are on the heap, and only `&mut` access writes the
        // span.
        unsafe impl<$($generics)*> SendBuffer<M> for $type {
            const IS_STATIC: bool = $is_static;

            #[inline(always)]
            fn segments(&self, out: &mut Segments<M>) {
                out.registered(self.span.start, self.span.len * size_of::<$item>(), self.registration());
            }
        }
    };
    (@writable [$($generics:tt)*] $type:ty, $is_static:literal) => {
        // SAFETY: as for `SendBuffer`; the access is exclusive, and any bytes are valid elements.
        unsafe impl<$($generics)*> RecvBuffer<M> for $type {
            const IS_STATIC: bool = $is_static;

            #[inline(always)]
            fn segments_mut(&mut self, out: &mut Segments<M>) {
                self.segments(out);
            }
        }
    };
}
pub(super) use span_buffer;

mod sealed {
    pub trait Sealed {}
}

/// What [`Registered`] can hold: a `Vec<T>` or a `Box<[T]>`.
pub trait HeapBuffer: Buffer + AsMut<[Self::Item]> + sealed::Sealed + 'static {}

impl<T: Pod> sealed::Sealed for Vec<T> {}
impl<T: Pod> HeapBuffer for Vec<T> {}
impl<T: Pod> sealed::Sealed for Box<[T]> {}
impl<T: Pod> HeapBuffer for Box<[T]> {}

/// A `Vec` or boxed slice that stays registered, so that no provider has to copy or register it for
/// each operation. Peers get no access.
///
/// ```
/// use libfabric::{Domain, Hints, Registered};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// let mut gradients = Registered::new(&domain, vec![0.0f32; 1 << 20])?;
/// gradients[0] = 1.5;
/// assert_eq!(gradients.into_inner()[0], 1.5);
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Registered<B, M: Threading = Shared> {
    span: Span,
    /// Dropped before the elements.
    registration: Handle<Registration, M>,
    elements: Untouched<B>,
}

/// Holds a value without claiming that what it points to is unique.
struct Untouched<B>(MaybeUninit<B>);

impl<B> Untouched<B> {
    fn into_inner(self) -> B {
        // SAFETY: it is initialised, and `self` is not dropped.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Untouched<B> {
    fn drop(&mut self) {
        // SAFETY: it is initialised.
        unsafe { self.0.assume_init_drop() };
    }
}

impl<B: HeapBuffer, M: Threading> Registered<B, M> {
    /// Registers the elements of `buffer`. A failure hands it back.
    pub fn new(on: &impl Registrar<M>, buffer: B) -> Result<Self, crate::Failed<B>> {
        let mut elements = Untouched(MaybeUninit::new(buffer));
        // SAFETY: initialised just above.
        let slice = unsafe { elements.0.assume_init_mut() }.as_mut();
        let len = slice.len();
        let bytes = size_of_val(slice);
        let span = Span {
            start: slice.as_mut_ptr().cast(),
            len,
            capacity: len,
        };
        // SAFETY: the elements are on the heap, and outlive the registration.
        match unsafe {
            Registration::new(
                on.site(),
                Extent::host(span.start, bytes),
                Exposure::default(),
            )
        } {
            Ok(registration) => Ok(Self {
                span,
                registration: Handle::new(registration),
                elements,
            }),
            Err(error) => Err(crate::Failed::new(error, Some(elements.into_inner()))),
        }
    }

    /// Ends the registration, and gives back every element.
    pub fn into_inner(self) -> B {
        drop(self.registration);
        self.elements.into_inner()
    }

    #[inline(always)]
    fn registration(&self) -> &Registration {
        &self.registration
    }
}

span_buffer!([B: HeapBuffer, M: Threading] Registered<B, M>, B::Item);

impl<B, M: Threading> fmt::Debug for Registered<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registered")
            .field("len", &self.span.len)
            .field("capacity", &self.span.capacity)
            .finish()
    }
}

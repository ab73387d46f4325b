//! What can be sent from, and received into.
#![allow(unsafe_code)]

use super::Segments;
use crate::sync::{Shared, Threading};
use bytemuck::Pod;
use std::{ptr, sync::Arc};

/// Initialised plain data at a stable address.
///
/// | Buffers | Sent from | Received into |
/// |---|---|---|
/// | `Vec<T>`, `Box<[T]>`, `&mut [T]`, `&mut [T; N]`, `&mut Vec<T>`, `&mut Box<[T]>`, `()` | yes | yes |
/// | `Arc<[T]>`, `Arc<Vec<T>>`, `&[T]`, `&[T; N]`, `&Vec<T>`, `&Box<[T]>` | yes | no |
/// | [`RegionSlice`](super::RegionSlice), [`PoolBuffer`](super::PoolBuffer), [`Registered`](super::Registered) | yes | yes |
/// | a tuple, an array or a [`Vectored`] of buffers: one message in several pieces | as its parts | as its parts |
///
/// A receive fills a buffer up to its length, and never resizes it.
pub trait Buffer: Sized {
    /// The type of the elements.
    type Item: Pod;
    /// What a failure hands back: `Self` if owned, `()` for a reference.
    type Owned: 'static;
    /// Ends a borrow, so that an error can outlive it.
    fn into_owned(self) -> Self::Owned;
}

/// A buffer that an operation can read.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::MSG).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// struct Text(String);
///
/// impl Buffer for Text {
///     type Item = u8;
///     type Owned = Self;
///
///     fn into_owned(self) -> Self {
///         self
///     }
/// }
///
/// // SAFETY: the bytes are on the heap, and only `self` reaches them.
/// unsafe impl<M: Threading> SendBuffer<M> for Text {
///     fn segments(&self, out: &mut Segments<M>) {
///         out.host(self.0.as_bytes());
///     }
/// }
///
/// a.send(to_b, Text("hello".into())).post()?.wait()?;
/// assert_eq!(b.recv(vec![0u8; 64]).wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
///
/// # Safety
/// The segments are initialised and stay valid, however `self` is moved or leaked, until it is
/// dropped or used again. Unless they lie in a region, nothing writes them meanwhile. With
/// `M = Shared`, any thread may drop `self`. The hidden items keep their defaults.
#[diagnostic::on_unimplemented(
    note = "a buffer is a `Vec`, `Box<[T]>`, `Arc<[T]>` or slice of plain data, or registered memory of the same mode"
)]
pub unsafe trait SendBuffer<M: Threading = Shared>: Buffer {
    /// True only if `Self: 'static`. No part of the API.
    #[doc(hidden)]
    const IS_STATIC: bool = false;

    /// Lists the bytes to send.
    fn segments(&self, out: &mut Segments<M>);
}

/// A buffer that an operation can fill.
///
/// # Safety
/// As [`SendBuffer`]; also, the segments are writable with any bytes and, unless they lie in a
/// region, nothing else reads or writes them.
#[diagnostic::on_unimplemented(
    note = "a `RecvBuffer` is a `Vec`, `Box<[T]>` or `&mut` slice of plain data, or registered memory of the same mode"
)]
pub unsafe trait RecvBuffer<M: Threading = Shared>: Buffer {
    /// True only if `Self: 'static`.
    #[doc(hidden)]
    const IS_STATIC: bool = false;

    /// Lists the bytes to fill.
    fn segments_mut(&mut self, out: &mut Segments<M>);
}

/// Implements `Buffer` for `[generic parameters] type`, where `T` is the element.
macro_rules! buffer {
    (owned: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)* T: Pod> Buffer for $type {
            type Item = T;
            type Owned = Self;

            fn into_owned(self) -> Self {
                self
            }
        }
    )*};
    (borrowed: $([$($generics:tt)*] $type:ty),*) => {$(
        impl<$($generics)* T: Pod> Buffer for $type {
            type Item = T;
            type Owned = ();

            fn into_owned(self) {}
        }
    )*};
}
pub(super) use buffer;

buffer!(owned: [] Vec<T>, [] Box<[T]>, [] Arc<[T]>, [] Arc<Vec<T>>);
buffer!(borrowed: [] &[T], [] &mut [T], [] &Vec<T>, [] &mut Vec<T>, [] &Box<[T]>, [] &mut Box<[T]>);
buffer!(borrowed: [const N: usize,] &[T; N], [const N: usize,] &mut [T; N]);

macro_rules! readable {
    ($is_static:literal: $([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: the elements are on the heap or borrowed, so they do not move with `self`, and
        // holding `self` keeps writers away. Dropping plain data is the same on any thread.
        unsafe impl<$($generics)* T: Pod, M: Threading> SendBuffer<M> for $type {
            const IS_STATIC: bool = $is_static;

            #[inline(always)]
            fn segments(&self, out: &mut Segments<M>) {
                let elements: &[T] = &self[..];
                out.host(ptr::slice_from_raw_parts(elements.as_ptr().cast(), size_of_val(elements)));
            }
        }
    )*};
}

macro_rules! writable {
    ($is_static:literal: $([$($generics:tt)*] $type:ty),*) => {$(
        readable!($is_static: [$($generics)*] $type);

        // SAFETY: as for `SendBuffer`; the access is exclusive, and any bytes are a valid `Pod`.
        unsafe impl<$($generics)* T: Pod, M: Threading> RecvBuffer<M> for $type {
            const IS_STATIC: bool = $is_static;

            #[inline(always)]
            fn segments_mut(&mut self, out: &mut Segments<M>) {
                let elements: &mut [T] = &mut self[..];
                let len = size_of_val(elements);
                out.host(ptr::slice_from_raw_parts_mut(elements.as_mut_ptr().cast(), len));
            }
        }
    )*};
}

readable!(true: [] Arc<[T]>, [] Arc<Vec<T>>);
readable!(false: [] &[T], [] &Vec<T>, [] &Box<[T]>, [const N: usize,] &[T; N]);
writable!(true: [] Vec<T>, [] Box<[T]>);
writable!(false: [] &mut [T], [] &mut Vec<T>, [] &mut Box<[T]>, [const N: usize,] &mut [T; N]);

/// No bytes, as in a barrier.
impl Buffer for () {
    type Item = u8;
    type Owned = ();

    fn into_owned(self) {}
}

// SAFETY: there are no segments.
unsafe impl<M: Threading> SendBuffer<M> for () {
    const IS_STATIC: bool = true;

    fn segments(&self, _: &mut Segments<M>) {}
}

// SAFETY: there are no segments.
unsafe impl<M: Threading> RecvBuffer<M> for () {
    const IS_STATIC: bool = true;

    fn segments_mut(&mut self, _: &mut Segments<M>) {}
}

/// One message in a number of pieces that is known only at run time.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::MSG).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// a.send(to_b, Vectored(vec![&b"head"[..], b"body"])).wait()?;
/// assert_eq!(b.recv(vec![0u8; 64]).wait()?.message(), b"headbody");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Vectored<B>(pub Vec<B>);

impl<B: Buffer> Buffer for Vectored<B> {
    type Item = B::Item;
    type Owned = Vectored<B::Owned>;

    fn into_owned(self) -> Self::Owned {
        Vectored(self.0.into_iter().map(B::into_owned).collect())
    }
}

impl<B: Buffer, const N: usize> Buffer for [B; N] {
    type Item = B::Item;
    type Owned = [B::Owned; N];

    fn into_owned(self) -> Self::Owned {
        self.map(B::into_owned)
    }
}

macro_rules! sequence {
    ([$($generics:tt)*] $type:ty $(, $field:tt)?) => {
        // SAFETY: each part keeps the contract for its own segments.
        unsafe impl<$($generics)* B: SendBuffer<M>, M: Threading> SendBuffer<M> for $type {
            const IS_STATIC: bool = B::IS_STATIC;

            fn segments(&self, out: &mut Segments<M>) {
                self$(.$field)?.iter().for_each(|part| part.segments(out));
            }
        }

        // SAFETY: as for `SendBuffer`.
        unsafe impl<$($generics)* B: RecvBuffer<M>, M: Threading> RecvBuffer<M> for $type {
            const IS_STATIC: bool = B::IS_STATIC;

            fn segments_mut(&mut self, out: &mut Segments<M>) {
                self$(.$field)?.iter_mut().for_each(|part| part.segments_mut(out));
            }
        }
    };
}
sequence!([] Vectored<B>, 0);
sequence!([const N: usize,] [B; N]);

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        impl<A: Buffer, $($part: Buffer<Item = A::Item>),*> Buffer for (A, $($part),*) {
            type Item = A::Item;
            type Owned = (A::Owned, $($part::Owned),*);

            fn into_owned(self) -> Self::Owned {
                (self.0.into_owned(), $(self.$field.into_owned()),*)
            }
        }

        // SAFETY: each part keeps the contract for its own segments.
        unsafe impl<M: Threading, A: SendBuffer<M>, $($part),*> SendBuffer<M> for (A, $($part),*)
        where
            $($part: SendBuffer<M, Item = A::Item>),*
        {
            const IS_STATIC: bool = A::IS_STATIC $(&& $part::IS_STATIC)*;

            fn segments(&self, out: &mut Segments<M>) {
                self.0.segments(out);
                $(self.$field.segments(out);)*
            }
        }

        // SAFETY: as for `SendBuffer`.
        unsafe impl<M: Threading, A: RecvBuffer<M>, $($part),*> RecvBuffer<M> for (A, $($part),*)
        where
            $($part: RecvBuffer<M, Item = A::Item>),*
        {
            const IS_STATIC: bool = A::IS_STATIC $(&& $part::IS_STATIC)*;

            fn segments_mut(&mut self, out: &mut Segments<M>) {
                self.0.segments_mut(out);
                $(self.$field.segments_mut(out);)*
            }
        }
    };
}
tuple!(B 1);
tuple!(B 1, C 2);
tuple!(B 1, C 2, D 3);

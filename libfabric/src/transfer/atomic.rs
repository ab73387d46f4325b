//! The operations and element types of remote atomics.
//!
//! An operation that means nothing for a type, such as [`Xor`] on floats, does not compile. One
//! that a provider lacks is [`Unsupported`](crate::ErrorKind::Unsupported). Each element is updated
//! atomically, not the whole buffer.
//!
//! ```
//! use libfabric::{Access, Caps, Domain, Endpoint, Hints, Memory, MemoryRegion, atomic};
//!
//! let endpoint = Endpoint::open(&Domain::open(&Hints::rdm().provider("shm").caps(Caps::ATOMIC).first()?)?)?;
//! let itself = endpoint.insert(&endpoint.address()?)?;
//! let memory = Memory::from_vec(vec![40u64]);
//! let region = MemoryRegion::new(&endpoint, &memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
//!
//! let before = endpoint.fetch_atomic(itself, atomic::Sum, vec![2], &region.remote()).wait()?;
//! assert_eq!((before, memory.to_vec(..)?), (vec![40], vec![42]));
//! endpoint.compare_atomic(itself, atomic::IfEqual, &[42], &mut [7], &region.remote()).wait()?;
//! assert_eq!(memory.to_vec(..)?, [7]);
//! # Ok::<(), libfabric::Error>(())
//! ```
//!
//! This does not compile:
//!
//! ```compile_fail,E0277
//! # use libfabric::*;
//! fn meaningless(endpoint: &Endpoint, peer: Peer, remote: &RemoteRegion<f64>) {
//!     let _ = endpoint.atomic(peer, atomic::Xor, &[1.0], remote);
//! }
//! ```
//!
//! Nor does an operation in a call that is not meant for it:
//!
//! ```compile_fail,E0277
//! # use libfabric::*;
//! fn misplaced(endpoint: &Endpoint, peer: Peer, remote: &RemoteRegion<u64>) {
//!     let _ = endpoint.atomic(peer, atomic::IfEqual, &[1], remote);
//! }
//! ```
#![allow(unsafe_code)]

use crate::ffi::request::{Arithmetic, Verb};
use bytemuck::{Pod, Zeroable};
use libfabric_sys as sys;

pub(crate) mod sealed {
    pub trait Element {
        const DATATYPE: u32;
    }

    pub trait Operation {
        const OP: u32;
    }
}

/// A number that libfabric can compute with.
pub trait Element: Pod + sealed::Element {}
/// An [`Element`] that has an order: an integer or a float.
pub trait Ordered: Element {}
/// An [`Element`] that is an integer.
pub trait Integer: Ordered {}

/// An operation that combines an operand with a peer's element of type `T`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an atomic update of `{T}`")]
pub trait Update<T: Element>: Fetch<T> {}
/// An [`Update`], or [`Read`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a fetching atomic on `{T}`")]
pub trait Fetch<T: Element>: sealed::Operation + Copy {}
/// A condition on which a peer's element of type `T` is replaced.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an atomic comparison of `{T}`")]
pub trait Compare<T: Element>: sealed::Operation + Copy {}

/// A complex number, laid out as in C.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct Complex<F> {
    /// The real part.
    pub re: F,
    /// The imaginary part.
    pub im: F,
}

// SAFETY: two fields of one type leave no padding.
unsafe impl<F: Pod> Pod for Complex<F> {}
// SAFETY: as for `Pod`.
unsafe impl<F: Zeroable> Zeroable for Complex<F> {}

macro_rules! elements {
    ($traits:tt: $($type:ty = $datatype:ident),*) => {$(
        impl sealed::Element for $type {
            const DATATYPE: u32 = sys::$datatype;
        }
        elements!(@mark $type, $traits);
    )*};
    (@mark $type:ty, [$($trait:ident),*]) => { $(impl $trait for $type {})* };
}
elements!([Element, Ordered, Integer]: i8 = FI_INT8, i16 = FI_INT16, i32 = FI_INT32, i64 = FI_INT64, i128 = FI_INT128);
elements!([Element, Ordered, Integer]: u8 = FI_UINT8, u16 = FI_UINT16, u32 = FI_UINT32, u64 = FI_UINT64, u128 = FI_UINT128);
elements!([Element, Ordered, Integer]: isize = FI_INT64, usize = FI_UINT64);
elements!([Element, Ordered]: f32 = FI_FLOAT, f64 = FI_DOUBLE);
elements!([Element]: Complex<f32> = FI_FLOAT_COMPLEX, Complex<f64> = FI_DOUBLE_COMPLEX);

macro_rules! operations {
    ($traits:tt: $($(#[$doc:meta])* $name:ident = $op:ident for $bound:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name;
        impl sealed::Operation for $name {
            const OP: u32 = sys::$op;
        }
        operations!(@mark $name, $bound, $traits);
    )*};
    (@mark $name:ident, $bound:ident, [$($trait:ident),*]) => { $(impl<T: $bound> $trait<T> for $name {})* };
}

operations! { [Update, Fetch]:
    /// Keeps the smaller.
    Min = FI_MIN for Ordered,
    /// Keeps the larger.
    Max = FI_MAX for Ordered,
    /// Adds.
    Sum = FI_SUM for Element,
    /// Multiplies.
    Product = FI_PROD for Element,
    /// Bitwise or.
    Or = FI_BOR for Integer,
    /// Bitwise and.
    And = FI_BAND for Integer,
    /// Bitwise exclusive or.
    Xor = FI_BXOR for Integer,
    /// 1 if either is not zero, otherwise 0.
    LogicalOr = FI_LOR for Integer,
    /// 1 if neither is zero, otherwise 0.
    LogicalAnd = FI_LAND for Integer,
    /// 1 if just one is zero, otherwise 0.
    LogicalXor = FI_LXOR for Integer,
    /// Replaces the element; fetched, it is a swap.
    Write = FI_ATOMIC_WRITE for Element,
}

operations! { [Fetch]:
    /// Only fetches; the operand is not used.
    Read = FI_ATOMIC_READ for Element,
}

operations! { [Compare]:
    /// The compared value equals the element.
    IfEqual = FI_CSWAP for Element,
    /// The compared value differs from the element.
    IfNotEqual = FI_CSWAP_NE for Element,
    /// The compared value is at most the element.
    IfLessOrEqual = FI_CSWAP_LE for Ordered,
    /// The compared value is less than the element.
    IfLess = FI_CSWAP_LT for Ordered,
    /// The compared value is at least the element.
    IfGreaterOrEqual = FI_CSWAP_GE for Ordered,
    /// The compared value is greater than the element.
    IfGreater = FI_CSWAP_GT for Ordered,
    /// Replaces just the bits that are set in the compared value.
    Masked = FI_MSWAP for Integer,
}

pub(crate) fn arithmetic<T: Element, O: sealed::Operation>(_: O) -> Arithmetic {
    Arithmetic {
        op: O::OP as u8,
        datatype: T::DATATYPE as u8,
        size: size_of::<T>() as u8,
    }
}

/// The most elements that one such atomic takes on `port`.
pub(crate) fn limit<M: crate::Threading>(
    port: &crate::port::Port<M>,
    verb: Verb,
    arithmetic: Arithmetic,
) -> crate::Result<usize> {
    port.0.domain.0.check()?;
    port.0.limits.check_available(&port.0.info, verb)?;
    port.0
        .transmit
        .queue
        .briefly(|state| port.0.atomic_limit(state, verb, arithmetic))
}

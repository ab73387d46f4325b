//! What an operation yields.
#![allow(unsafe_code)]

use crate::{
    address::{Address, Peer},
    engine::slot::Report,
    error::Failed,
    memory::Buffer,
};
use libfabric_sys as sys;
use std::{fmt, mem::MaybeUninit};

/// What an operation yields: its buffer, or [`Received`].
pub trait Outcome: sealed::Sealed<Inner = Self::Buffer> {
    /// The buffer that the operation was given.
    type Buffer: Buffer;
}

/// The result of an operation. A failure holds the buffer too, unless that was a reference.
pub type OpResult<T> = Result<T, Failed<<<T as Outcome>::Buffer as Buffer>::Owned>>;

pub(crate) mod sealed {
    #[expect(missing_debug_implementations, reason = "users cannot name it")]
    pub struct News<'a>(pub(crate) &'a super::Report);

    pub trait Sealed {
        type Inner;
        const IS_RECEIVED: bool = false;
        /// # Safety
        /// `record` is called before users get the result.
        unsafe fn around(buffer: Self::Inner) -> Self;
        /// Where the buffer is, in a value that may be in the provider's use.
        fn inner_offset() -> usize;
        fn record(&mut self, news: News<'_>);
        fn record_stranger(&mut self, _: Option<Box<super::Address>>) {}
        fn into_inner(self) -> Self::Inner;
    }
}

impl<B: Buffer> Outcome for B {
    type Buffer = B;
}

impl<B: Buffer> sealed::Sealed for B {
    type Inner = B;

    #[inline(always)]
    unsafe fn around(buffer: B) -> B {
        buffer
    }

    #[inline(always)]
    fn inner_offset() -> usize {
        0
    }

    #[inline(always)]
    fn record(&mut self, _: sealed::News<'_>) {}

    fn into_inner(self) -> B {
        self
    }
}

/// A message, in the buffer that it was received into.
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::MSG).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// a.send(to_b, b"hi").data(42).wait()?;
/// let received = b.recv(vec![0u8; 64]).wait()?;
/// assert_eq!((received.message(), received.data()), (&b"hi"[..], Some(42)));
/// assert_eq!(received.into_buffer().len(), 64);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fi_cq_tagged_entry", "fi_cq_data_entry"))]
pub struct Received<B> {
    buffer: B,
    /// Unset while the operation is under way, so that moving an `Op` need not copy it.
    report: MaybeUninit<Report>,
    stranger: Option<Box<Address>>,
}

impl<B: Buffer> Outcome for Received<B> {
    type Buffer = B;
}

impl<B: Buffer> sealed::Sealed for Received<B> {
    type Inner = B;
    const IS_RECEIVED: bool = true;

    #[inline(always)]
    unsafe fn around(buffer: B) -> Self {
        Self {
            buffer,
            report: MaybeUninit::uninit(),
            stranger: None,
        }
    }

    #[inline(always)]
    fn inner_offset() -> usize {
        std::mem::offset_of!(Self, buffer)
    }

    #[inline(always)]
    fn record(&mut self, news: sealed::News<'_>) {
        self.report.write(*news.0);
    }

    fn record_stranger(&mut self, address: Option<Box<Address>>) {
        self.stranger = address;
    }

    fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: Buffer> Received<B> {
    #[inline(always)]
    fn report(&self) -> &Report {
        // SAFETY: `around`'s contract.
        unsafe { self.report.assume_init_ref() }
    }

    /// The elements that the message filled completely.
    #[inline]
    pub fn message(&self) -> &[B::Item]
    where
        B: AsRef<[B::Item]>,
    {
        let elements = self.buffer.as_ref();
        &elements[..self
            .report()
            .len
            .checked_div(size_of::<B::Item>())
            .unwrap_or(0)
            .min(elements.len())]
    }

    /// The length of the message, in bytes.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.report().len
    }

    /// The sender's tag; 0 for an untagged message.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.report().tag
    }

    /// The immediate data, if the sender gave any.
    #[inline]
    pub fn data(&self) -> Option<u64> {
        (self.report().flags & sys::FI_REMOTE_CQ_DATA != 0).then_some(self.report().data)
    }

    /// The sender, with [`Caps::SOURCE`](crate::Caps::SOURCE), if it is in the address vector.
    #[inline]
    pub fn source(&self) -> Option<Peer> {
        self.report().source
    }

    /// The address of a sender that is not in the address vector, with
    /// [`Caps::SOURCE_ERR`](crate::Caps::SOURCE_ERR). Insert it to answer.
    #[doc(alias = "FI_SOURCE_ERR")]
    pub fn unknown_source(&self) -> Option<&Address> {
        self.stranger.as_deref()
    }

    /// The whole buffer.
    #[inline]
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// The whole buffer, to use again.
    #[inline]
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<B: Buffer> fmt::Debug for Received<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Received");
        fields
            .field("byte_len", &self.byte_len())
            .field("tag", &self.tag())
            .field("data", &self.data());
        fields
            .field("source", &self.source())
            .finish_non_exhaustive()
    }
}

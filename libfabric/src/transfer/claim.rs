//! A message that has been reserved, and its receive.
#![allow(unsafe_code)]

use super::{Preview, builder::Draft};
use crate::{
    completion::{Launch, Op, OpResult, Received, Scope},
    engine::{
        Patience,
        slot::{Report, Token},
    },
    error::{Failed, Result},
    memory::RecvBuffer,
    port::{
        Port,
        spec::{Shape, Spec},
    },
    sync::{Shared, Threading},
};
use std::fmt;

/// The sole right to one message, from [`PeekBuilder::claim`](crate::PeekBuilder::claim). Dropping it discards the
/// message. It keeps its endpoint open.
///
/// ```compile_fail,E0382
/// fn twice(claim: libfabric::Claim) {
///     let first = claim.recv(vec![0u8; 8]);
///     let second = claim.recv(vec![0u8; 8]);
/// }
/// ```
#[doc(alias = "FI_CLAIM")]
#[must_use = "dropping a claim discards its message"]
pub struct Claim<M: Threading = Shared> {
    port: Port<M>,
    /// Its slot holds the context by which the provider knows the message, until an operation takes that over.
    token: Token,
    preview: Preview,
}

impl<M: Threading> Claim<M> {
    pub(super) fn new(port: &Port<M>, report: Report, token: Token) -> Self {
        Self { port: port.clone(), token, preview: Preview(report) }
    }

    /// What is known of the message.
    pub fn preview(&self) -> Preview {
        self.preview
    }

    /// Receives the message. That cannot be cancelled, and if it fails the message is lost.
    pub fn recv<B: RecvBuffer<M>>(self, buffer: B) -> ClaimedRecvBuilder<B, M> {
        ClaimedRecvBuilder { claim: self, buffer }
    }

    /// Throws the message away, without blocking. Its send completes as if it had been received.
    #[doc(alias = "FI_DISCARD")]
    pub fn discard(self) -> Result<()> {
        self.port.0.domain.0.check()?;
        self.discard_unless_spent()
    }

    fn discard_unless_spent(&self) -> Result<()> {
        let is_unspent = self.port.0.receive.queue.briefly(|state| state.is_unspent(self.token));
        if is_unspent { self.port.0.discard(self.token, &self.preview.0) } else { Ok(()) }
    }
}

impl<M: Threading> Drop for Claim<M> {
    fn drop(&mut self) {
        let queue = &self.port.0.receive.queue;
        if queue.process.is_usable() {
            // If this fails, the provider keeps the message until the endpoint closes.
            let _ = self.discard_unless_spent();
            queue.with(|state| state.end_claim(self.token));
        }
    }
}

impl<M: Threading> fmt::Debug for Claim<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.preview).finish()
    }
}

/// The receive of a claimed message, from [`Claim::recv`]. It is finished like a [`RecvBuilder`](crate::RecvBuilder).
#[must_use = "dropping it discards the message"]
pub struct ClaimedRecvBuilder<B, M: Threading = Shared> {
    claim: Claim<M>,
    buffer: B,
}

impl<B: RecvBuffer<M>, M: Threading> ClaimedRecvBuilder<B, M> {
    /// # Safety
    /// If the buffer borrows, the caller sees to it that the operation is released before the borrow ends.
    unsafe fn start(claim: &Claim<M>, buffer: B) -> Launch<Received<B>, M> {
        let (spec, shape) = (Spec::claimed(claim.preview.tag()), Some(Shape::Claimed(claim.token)));
        // SAFETY: the caller's contract. The claim is unspent, since this builder owned it, and is its port's.
        unsafe { Draft { port: &claim.port, buffer, spec, shape }.start(Patience::Queue, B::segments_mut) }
    }

    /// Blocks until the message is in the buffer, which may be borrowed.
    pub fn wait(self) -> OpResult<Received<B>> {
        // SAFETY: unless the buffer is `'static`, this returns only after release.
        let op = unsafe { Self::start(&self.claim, self.buffer) }.posted()?;
        if B::IS_STATIC { op.wait() } else { op.wait_for_release() }
    }

    /// Starts the receive, without blocking.
    pub fn post(self) -> Result<Op<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        // SAFETY: the buffer is `'static`.
        unsafe { Self::start(&self.claim, self.buffer) }.posted()
    }

    /// Like [`post`](Self::post), for a buffer that is borrowed until the end of a [`scope`](crate::scope).
    pub fn post_in<'scope>(self, scope: &'scope Scope<'scope, '_>) -> Result<Op<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'scope,
    {
        // SAFETY: the buffer outlives the scope, which waits for the release of what it has on record.
        unsafe { Self::start(&self.claim, self.buffer) }.posted().inspect(|op| scope.record(op))
    }
}

impl<B: RecvBuffer<M> + 'static, M: Threading> IntoFuture for ClaimedRecvBuilder<B, M> {
    type Output = OpResult<Received<B>>;
    type IntoFuture = Op<Received<B>, M>;

    fn into_future(self) -> Self::IntoFuture {
        // SAFETY: the buffer is `'static`.
        unsafe { Self::start(&self.claim, self.buffer) }.into_op()
    }
}

impl<B, M: Threading> fmt::Debug for ClaimedRecvBuilder<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimedRecvBuilder").field("claim", &self.claim).finish_non_exhaustive()
    }
}

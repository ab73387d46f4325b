//! A message that has been reserved, and its receive.

use super::{
    preview::Preview,
    search::{discard, end_claim, is_unspent},
};
use crate::{
    completion::{Op, OpResult, Received, Scope},
    engine::{
        WhenFull,
        slot::{Report, Token},
    },
    error::{Failed, Result},
    memory::RecvBuffer,
    port::{
        Port,
        spec::{Shape, Spec},
    },
    sync::{Shared, Threading},
    transfer::builder::{Builder, Receives, Unposted},
};
use std::fmt;

/// The sole right to one message, from [`PeekBuilder::claim`](crate::PeekBuilder::claim). Dropping
/// it discards the message. It keeps its endpoint open.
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
    /// Its slot holds the context by which the provider knows the message, until an operation takes
    /// that over.
    token: Token,
    preview: Preview,
}

impl<M: Threading> Claim<M> {
    pub(super) fn new(port: &Port<M>, report: Report, token: Token) -> Self {
        Self {
            port: port.clone(),
            token,
            preview: Preview(report),
        }
    }

    /// What is known of the message.
    pub fn preview(&self) -> Preview {
        self.preview
    }

    /// Receives the message. That cannot be cancelled, and if it fails the message is lost.
    pub fn recv<B: RecvBuffer<M>>(self, buffer: B) -> ClaimedRecvBuilder<B, M> {
        ClaimedRecvBuilder {
            claim: self,
            buffer,
        }
    }

    /// Throws the message away, without blocking. Its send completes as if it had been received.
    #[doc(alias = "FI_DISCARD")]
    pub fn discard(self) -> Result<()> {
        self.port.0.domain.0.check()?;
        self.discard_unless_spent()
    }

    fn discard_unless_spent(&self) -> Result<()> {
        let is_unspent = self
            .port
            .0
            .receive
            .queue
            .briefly(|state| is_unspent(state, self.token));
        if is_unspent {
            discard(&self.port.0, self.token, &self.preview.0)
        } else {
            Ok(())
        }
    }
}

impl<M: Threading> Drop for Claim<M> {
    fn drop(&mut self) {
        let queue = &self.port.0.receive.queue;
        if queue.process.is_usable() {
            // If this fails, the provider keeps the message until the endpoint closes.
            let _ = self.discard_unless_spent();
            queue.with(|state| end_claim(state, self.token));
        }
    }
}

impl<M: Threading> fmt::Debug for Claim<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.preview).finish()
    }
}

/// The receive of a claimed message, from [`Claim::recv`]. It is finished like a
/// [`RecvBuilder`](crate::RecvBuilder).
#[must_use = "dropping it discards the message"]
pub struct ClaimedRecvBuilder<B, M: Threading = Shared> {
    claim: Claim<M>,
    buffer: B,
}

/// The claim is unspent, since a `ClaimedRecvBuilder` owned it.
fn receive<B: RecvBuffer<M>, M: Threading>(
    claim: &Claim<M>,
    buffer: B,
) -> Builder<'_, B, M, Receives> {
    Builder::new(
        &claim.port,
        buffer,
        Spec::claimed(claim.preview.tag()),
        Some(Shape::Inherits(claim.token)),
    )
}

impl<B: RecvBuffer<M>, M: Threading> ClaimedRecvBuilder<B, M> {
    /// Blocks until the message is in the buffer, which may be borrowed.
    pub fn wait(self) -> OpResult<Received<B>> {
        receive(&self.claim, self.buffer).wait()
    }

    /// Starts the receive, without blocking.
    pub fn post(self) -> Result<Op<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'static,
    {
        receive(&self.claim, self.buffer).post(WhenFull::Queue)
    }

    /// Like [`post`](Self::post), for a buffer that is borrowed until the end of a
    /// [`scope`](crate::scope).
    pub fn post_in<'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<Op<Received<B>, M>, Failed<B::Owned>>
    where
        B: 'scope,
    {
        receive(&self.claim, self.buffer).post_in(scope)
    }
}

impl<B: RecvBuffer<M> + 'static, M: Threading> IntoFuture for ClaimedRecvBuilder<B, M> {
    type Output = OpResult<Received<B>>;
    type IntoFuture = Op<Received<B>, M>;

    fn into_future(self) -> Self::IntoFuture {
        receive(&self.claim, self.buffer).into_op()
    }
}

impl<B, M: Threading> fmt::Debug for ClaimedRecvBuilder<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimedRecvBuilder")
            .field("claim", &self.claim)
            .finish_non_exhaustive()
    }
}

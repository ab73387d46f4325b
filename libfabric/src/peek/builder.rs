//! Looking at a tagged message before receiving it.

use super::{claim::Claim, preview::Preview, search::peek};
use crate::{
    address::Peer,
    engine::slot::{Report, Token},
    error::{Error, Result},
    ffi::request::Verb,
    port::{Port, spec::Spec},
    progress::wait::Wait,
    sync::{Shared, Threading},
};
use libfabric_sys as sys;
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

/// A search among the tagged messages that have arrived and that no receive has taken, from
/// [`Endpoint::peek`](crate::Endpoint::peek). It yields a [`Preview`], or a [`Claim`].
///
/// Awaiting it is like [`wait`](Self::wait), and dropping it meanwhile loses no message.
///
/// ```
/// use libfabric::{Caps, Domain, Endpoint, Hints};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// assert!(b.peek(7).try_wait()?.is_none());
///
/// let _sent = a.send(a.insert(&b.address()?)?, b"hello".to_vec()).tag(7).post()?;
/// let claim = b.peek(7).claim().wait()?;
/// let buffer = vec![0u8; claim.preview().byte_len()];
/// assert_eq!(claim.recv(buffer).wait()?.message(), b"hello");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "FI_PEEK")]
#[must_use = "nothing happens until it is tried, waited for or awaited"]
pub struct PeekBuilder<'a, T = Preview, M: Threading = Shared> {
    port: &'a Port<M>,
    spec: Spec,
    make: fn(&Port<M>, Report, Token) -> T,
}

impl<'a, M: Threading> PeekBuilder<'a, Preview, M> {
    pub(crate) fn new(port: &'a Port<M>, tag: u64) -> Self {
        let spec = Spec {
            verb: Verb::TaggedReceive,
            flags: sys::FI_PEEK,
            tag,
            ..Spec::default()
        };
        Self {
            port,
            spec,
            make: |_, report, _| Preview(report),
        }
    }

    /// Also reserves the message, so that no other receive or peek finds it.
    #[doc(alias = "FI_CLAIM")]
    pub fn claim(self) -> PeekBuilder<'a, Claim<M>, M> {
        let spec = Spec {
            flags: self.spec.flags | sys::FI_CLAIM,
            ..self.spec
        };
        PeekBuilder {
            port: self.port,
            spec,
            make: Claim::new,
        }
    }
}

impl<T, M: Threading> PeekBuilder<'_, T, M> {
    /// Finds a message whatever these bits of its tag are; `u64::MAX` finds any.
    pub fn ignore(mut self, bits: u64) -> Self {
        self.spec.ignore = bits;
        self
    }

    /// Finds only a message from `peer`. This needs
    /// [`Caps::DIRECTED_RECV`](crate::Caps::DIRECTED_RECV).
    pub fn source(mut self, peer: Peer) -> Self {
        self.spec.peer = Some(peer);
        self
    }

    fn look(&self) -> Result<Option<T>> {
        Ok(peek(&self.port.0, &self.spec)?
            .map(|(report, token)| (self.make)(self.port, report, token)))
    }

    /// Looks once, and polls the domain if there is no such message, so it can be called in a loop.
    pub fn try_wait(&self) -> Result<Option<T>> {
        let found = self.look()?;
        let queue = &self.port.0.receive.queue;
        if found.is_none() {
            queue
                .domain
                .0
                .drivers
                .progress_others(Some(&queue.attendance));
        }
        Ok(found)
    }

    /// Blocks until there is such a message.
    pub fn wait(&self) -> Result<T> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), but fails with [`TimedOut`](crate::ErrorKind::TimedOut) at the
    /// deadline.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<T> {
        // A message that no receive takes has no completion to wake a wait.
        let queue = &self.port.0.receive.queue;
        let mut wait = Wait::on_timer(Some(timeout));
        loop {
            if let Some(found) = self.look()? {
                return Ok(found);
            }
            if !wait.idle(
                false,
                [(&*queue.domain.0.drivers, Some(&*queue.attendance))],
            ) {
                return Err(Error::timed_out("no such message arrived", timeout));
            }
        }
    }
}

impl<T, M: Threading> Future for PeekBuilder<'_, T, M> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Some(found) = self.try_wait().transpose() else {
            self.port.0.domain.0.drivers.keep_polling(context);
            return Poll::Pending;
        };
        Poll::Ready(found)
    }
}

impl<T, M: Threading> fmt::Debug for PeekBuilder<'_, T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeekBuilder")
            .field("tag", &self.spec.tag)
            .field("peer", &self.spec.peer)
            .finish_non_exhaustive()
    }
}

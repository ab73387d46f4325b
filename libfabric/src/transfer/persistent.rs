//! Operations that are started again and again.
#![allow(unsafe_code)]

use super::builder::{Builder, Reads, Receives, Use};
use crate::{
    completion::{Held, Outcome, Received},
    engine::Queue,
    error::{Error, Failed, Result},
    memory::{Buffer, RecvBuffer, Segments, SendBuffer},
    port::{Port, Prepared},
    sync::{Handle, Shared, Threading, cold},
};
use std::{fmt, time::Duration};

/// A send, a receive or a write that keeps its buffer, and is started again and again, like a
/// persistent request of MPI. It is checked once and moves nothing, so it is the fastest form.
///
/// Waiting lends the buffer until the next start. It keeps its endpoint open, and dropping it is
/// like dropping an [`Op`](crate::Op).
///
/// ```
/// # use libfabric::*;
/// # let domain = Domain::open(&Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?)?;
/// # let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// # let to_b = a.insert(&b.address()?)?;
/// let mut receive = b.recv(vec![0u64]).tag(7).persistent()?;
/// let mut send = a.send(to_b, vec![0u64]).tag(7).persistent()?;
/// for step in 0..3 {
///     receive.start()?;
///     send.wait()?[0] = step;
///     send.start()?;
///     assert_eq!(receive.wait()?.message(), [step]);
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Persistent<T, M: Threading = Shared> {
    held: Held<T>,
    prepared: Prepared,
    queue: Handle<Queue<M>, M>,
    port: Port<M>,
}

impl<'a, B: Buffer + 'static, M: Threading, U: Use<B, M>> Builder<'a, B, M, U> {
    pub(super) fn persistent(self) -> Result<Persistent<U::Outcome, M>, Failed<B::Owned>> {
        let Self {
            port,
            mut buffer,
            spec,
            shape,
            ..
        } = self;
        let segments = segments::<U, B, M>(&mut buffer);
        let checked = match shape {
            Some(_) => Err(Error::invalid(
                "a persistent operation cannot have pages, several regions, a trigger or a group",
            )),
            None => port.0.domain.0.check().and_then(|()| {
                port.0
                    .limits
                    .check(&port.0.info, &spec, segments.byte_len(), segments.count())
            }),
        };
        match checked {
            Ok(()) => Ok(Persistent {
                held: Held::new(buffer),
                prepared: port.0.prepare(spec),
                queue: port.0.side(spec.verb).queue.clone(),
                port: port.clone(),
            }),
            Err(error) => Err(Failed::new(error, Some(buffer.into_owned()))),
        }
    }
}

impl<B: Buffer + SendBuffer<M>, M: Threading> Persistent<B, M> {
    /// Starts it, with the buffer as it is now. It never blocks.
    ///
    /// # Errors
    /// `InvalidInput` unless the result of the last start has been waited for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start(&mut self) -> Result<()> {
        // SAFETY: it is idle, and an injected buffer is free at once.
        let is_injected = self.held.is_idle()
            && unsafe {
                let segments = segments::<Reads, B, M>(self.held.buffer());
                self.port.0.inject_again(&self.prepared, &segments)
            };
        if is_injected {
            Ok(())
        } else {
            cold(self.restart::<Reads>())
        }
    }
}

impl<B: RecvBuffer<M>, M: Threading> Persistent<Received<B>, M> {
    /// Posts the receive again. It never blocks.
    ///
    /// # Errors
    /// `InvalidInput` unless the result of the last start has been waited for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start(&mut self) -> Result<()> {
        // SAFETY: only what is idle has a former receive. The buffer is `'static`, and `held`
        // leaves it untouched until release.
        let token = self.held.former().and_then(
            #[inline(always)]
            |former| unsafe {
                let segments = segments::<Receives, B, M>(self.held.buffer());
                self.port
                    .0
                    .receive_again(&mut self.prepared, &segments, former)
            },
        );
        if token.is_none() {
            return cold(self.restart::<Receives>());
        }
        self.held.begin(token);
        Ok(())
    }
}

impl<T: Outcome, M: Threading> Persistent<T, M> {
    /// `U` is what the builder had.
    #[inline(never)]
    fn restart<U: Use<T::Buffer, M>>(&mut self) -> Result<()> {
        if !self.held.is_idle() {
            return Err(Error::invalid(
                "the operation is still under way: wait for it first",
            ));
        }
        self.held.free_former(&self.queue);
        // SAFETY: it is idle. The buffer is `'static`, and `held` leaves it untouched until
        // release.
        let token = unsafe {
            let segments = segments::<U, _, M>(self.held.buffer());
            self.port.0.restart(&self.prepared, segments)
        }?;
        self.held.begin(token);
        Ok(())
    }

    /// Blocks until it is over, and lends the buffer, or the [`Received`] message. If it is not
    /// under way, that is at once.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait(&mut self) -> Result<&mut T> {
        self.held.wait(&self.queue, None)
    }

    /// Like [`wait`](Self::wait), but cancels the operation at the deadline, as
    /// [`Op::wait_timeout`](crate::Op::wait_timeout) does. If that fails, it is still under way.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<&mut T> {
        self.held.wait(&self.queue, Some(timeout))
    }

    /// Polls once; `None` if it is still under way.
    #[inline]
    pub fn try_wait(&mut self) -> Result<Option<&mut T>> {
        self.held.try_wait(&self.queue)
    }

    /// Like [`wait`](Self::wait), for a task. Dropping the future loses nothing.
    pub async fn done(&mut self) -> Result<&mut T> {
        std::future::poll_fn(|context| self.held.poll(&self.queue, context)).await?;
        self.wait()
    }
}

impl<T, M: Threading> Drop for Persistent<T, M> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.held.release(&self.queue) };
    }
}

impl<T: Outcome, M: Threading> fmt::Debug for Persistent<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Persistent")
            .field("is_under_way", &!self.held.is_idle())
            .finish()
    }
}

#[inline(always)]
fn segments<U: Use<B, M>, B, M: Threading>(buffer: &mut B) -> Segments<M> {
    let mut segments = Segments::new();
    U::list(buffer, &mut segments);
    segments
}

//! A byte stream under tokio's traits.

use super::{ByteStream, flow::Flow};
use crate::sync::Threading;
use parking_lot::Mutex;
use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The reader and the writer can be two tasks, which wait for the same receive; an operation keeps
/// one waker.
#[derive(Default)]
pub(super) struct Tasks(Mutex<[Option<Waker>; 2]>);

enum Half {
    Reading,
    Writing,
}

impl Wake for Tasks {
    fn wake(self: Arc<Self>) {
        let wakers = std::mem::take(&mut *self.0.lock());
        for each in wakers.into_iter().flatten() {
            Waker::wake(each);
        }
    }
}

impl<M: Threading> ByteStream<M> {
    fn poll<R>(
        &mut self,
        half: Half,
        context: &Context<'_>,
        attempt: impl FnOnce(&mut Flow<M>) -> io::Result<Option<R>>,
    ) -> Poll<io::Result<R>> {
        if let Some(result) = attempt(&mut self.flow)? {
            return Poll::Ready(Ok(result));
        }
        let waker = context.waker().clone();
        let _former = self.tasks.0.lock()[half as usize].replace(waker);
        let is_fresh = self.flow.watch(&self.tasks.clone().into());
        self.connection().domain().0.drivers.park(context, is_fresh);
        Poll::Pending
    }
}

impl<M: Threading> AsyncRead for ByteStream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = into.initialize_unfilled_to(
            into.remaining()
                .min(crate::connection::stream::flow::WINDOW),
        );
        self.get_mut()
            .poll(Half::Reading, context, |flow| flow.try_read(room))
            .map_ok(|len| into.advance(len))
    }
}

impl<M: Threading> AsyncWrite for ByteStream<M> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut()
            .poll(Half::Writing, context, |flow| flow.try_write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(Half::Writing, context, Flow::try_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut()
            .poll(Half::Writing, context, Flow::try_shutdown)
    }
}

//! The inbox as a program sees it.

use super::{
    buffers::{Area, add_packed, inbox_layout, open_packed, open_ring},
    message::Message,
    state::{Arrival, Layout, Locked},
};
use crate::{
    engine::Queue,
    error::{Error, Result},
    port::Port,
    sync::{Handle, Shared, Threading},
};
use std::{
    fmt,
    task::{Context, Poll},
    time::Duration,
};

const MOST_BUFFERS: usize = 1 << 20;

/// Chooses the buffers of an [`Inbox`]; from [`Endpoint::inbox`](crate::Endpoint::inbox).
#[must_use = "nothing is posted until `open`"]
pub struct InboxBuilder<'a, M: Threading = Shared> {
    port: &'a Port<M>,
    longest: usize,
    count: usize,
    buffer_len: usize,
    multi_receive: Option<bool>,
}

impl<'a, M: Threading> InboxBuilder<'a, M> {
    pub(crate) fn new(port: &'a Port<M>, longest: usize) -> Self {
        Self {
            port,
            longest,
            count: 16,
            buffer_len: 256 << 10,
            multi_receive: None,
        }
    }

    /// Keeps this many buffers; 16 by default. Holding fewer messages than that never stalls the
    /// inbox.
    pub fn buffers(mut self, count: usize) -> Self {
        self.count = count;
        self
    }

    /// A multi-receive buffer takes messages until it holds this many bytes; 256 KiB by default. A
    /// ring ignores it.
    #[doc(alias = "FI_OPT_MIN_MULTI_RECV")]
    pub fn buffer_len(mut self, len: usize) -> Self {
        self.buffer_len = len;
        self
    }

    /// Insists on multi-receive buffers, or on a ring. By default, a ring is used where the former
    /// would be refused.
    pub fn multi_receive(mut self, is_wanted: bool) -> Self {
        self.multi_receive = Some(is_wanted);
        self
    }

    /// Posts the buffers.
    pub fn open(self) -> Result<Inbox<M>> {
        let Self {
            port,
            longest,
            count,
            buffer_len,
            multi_receive,
        } = self;
        if !(1..=MOST_BUFFERS).contains(&count) {
            return Err(Error::invalid(format!(
                "an inbox has from 1 to {MOST_BUFFERS} buffers, not {count}"
            )));
        }
        let layout = inbox_layout(&port.0, longest, buffer_len)?;
        let packed = match multi_receive {
            Some(true) => Some(open_packed(&port.0, layout, count)?),
            Some(false) => None,
            None => open_packed(&port.0, layout, count).ok(),
        };
        let id = packed.map_or_else(|| open_ring(&port.0, layout, count), Ok)?;
        Ok(Inbox {
            port: port.clone(),
            id,
            layout,
            is_multi_receive: packed.is_some(),
            has_ended: false,
        })
    }
}

impl<M: Threading> fmt::Debug for InboxBuilder<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InboxBuilder")
            .field("longest", &self.longest)
            .field("buffers", &self.count)
            .finish_non_exhaustive()
    }
}

/// The untagged messages of an endpoint, read where they landed. A buffer is posted again once all
/// its [`Message`]s have been dropped.
///
/// With [`Caps::MULTI_RECV`](crate::Caps::MULTI_RECV), each buffer takes many messages; otherwise
/// the buffers are a ring of ordinary receives. Either way, messages come in the order in which
/// they finish arriving, and an error such as [`Truncated`](crate::ErrorKind::Truncated) stands for
/// one message, after which the stream goes on.
///
/// An inbox keeps its endpoint open. Dropping it cancels the buffers, and loses the messages that
/// were not taken.
///
/// ```
/// use libfabric::{Caps, Domain, Endpoint, Hints};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::rdm().provider("shm").caps(Caps::MSG | Caps::MULTI_RECV).first()?)?;
/// let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
/// let (to_b, mut inbox) = (a.insert(&b.address()?)?, b.inbox(1024).open()?);
///
/// a.send(to_b, b"one").wait()?;
/// a.send(to_b, b"two").wait()?;
/// assert_eq!(*inbox.wait_message(Duration::from_secs(10))?, *b"one");
/// assert_eq!(*inbox.wait_message(Duration::from_secs(10))?, *b"two");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "FI_MULTI_RECV")]
pub struct Inbox<M: Threading = Shared> {
    port: Port<M>,
    id: u32,
    layout: Layout,
    is_multi_receive: bool,
    /// An error has said that no more messages can come.
    has_ended: bool,
}

impl<M: Threading> Inbox<M> {
    /// Whether the buffers are multi-receive buffers, and not a ring.
    pub fn is_multi_receive(&self) -> bool {
        self.is_multi_receive
    }

    /// Blocks until there is a message. `Duration::MAX` means no deadline.
    pub fn wait_message(&mut self, timeout: Duration) -> Result<Message<M>> {
        if let Some(arrival) = self
            .queue()
            .wait_for(Some(timeout), |state| Locked::of(state, self.id).collect())?
        {
            return self.unwrap(arrival);
        }
        let error = Error::timed_out("no message arrived", timeout);
        let is_starved = self
            .queue()
            .briefly(|state| Locked::of(state, self.id).is_starved());
        Err(if is_starved {
            error.with_note("every buffer holds a message that has not been dropped")
        } else {
            error
        })
    }

    /// Polls once, and gives a message if there is one.
    pub fn try_message(&mut self) -> Result<Option<Message<M>>> {
        self.queue()
            .try_for(|state| Locked::of(state, self.id).collect())?
            .map(|arrival| self.unwrap(arrival))
            .transpose()
    }

    /// Awaits a message. Dropping the future loses none.
    pub async fn message(&mut self) -> Result<Message<M>> {
        std::future::poll_fn(|context| self.poll_message(context)).await
    }

    fn poll_message(&mut self, context: &Context<'_>) -> Poll<Result<Message<M>>> {
        let Some(result) = self.try_message().transpose() else {
            let waker = context.waker().clone();
            let is_fresh = self
                .queue()
                .with(|state| Locked::of(state, self.id).watch(waker));
            self.port.0.domain.0.drivers.park(context, is_fresh);
            return Poll::Pending;
        };
        Poll::Ready(result)
    }

    fn queue(&self) -> &Handle<Queue<M>, M> {
        &self.port.0.receive.queue
    }

    fn unwrap(&mut self, arrival: Arrival) -> Result<Message<M>> {
        match arrival {
            Arrival::Message(delivery) => Ok(Message {
                delivery,
                queue: self.queue().clone(),
            }),
            Arrival::Failure(error) => Err(error),
            Arrival::End(reason) => {
                self.has_ended = true;
                Err(reason)
            }
            Arrival::Spoiled(error) => match Area::new(self.layout.full_at) {
                Ok(area) => {
                    add_packed(&self.port.0, self.id, self.layout, area);
                    Err(error)
                }
                Err(cause) => {
                    Err(error.with_note(format_args!("the inbox has lost a buffer: {cause}")))
                }
            },
        }
    }
}

/// Once the endpoint has ended, as a connection does, the last item is the error that says why.
#[cfg(feature = "stream")]
impl<M: Threading> futures_core::Stream for Inbox<M> {
    type Item = Result<Message<M>>;

    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        let inbox = self.get_mut();
        if inbox.has_ended {
            return Poll::Ready(None);
        }
        inbox.has_ended = !inbox.queue().process.is_usable();
        inbox.poll_message(context).map(Some)
    }
}

impl<M: Threading> Drop for Inbox<M> {
    fn drop(&mut self) {
        if self.queue().process.is_usable() {
            self.queue()
                .with(|state| Locked::of(state, self.id).abandon());
        }
    }
}

impl<M: Threading> fmt::Debug for Inbox<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Inbox");
        fields
            .field("longest", &self.layout.longest)
            .field("is_multi_receive", &self.is_multi_receive);
        fields.field("has_ended", &self.has_ended).finish()
    }
}

//! A connection as a stream of bytes.

#[cfg(feature = "tokio")]
mod asynchronous;
mod flow;
mod frame;

use super::established::Connection;
use crate::{
    discovery::{Caps, Order},
    error::{Error, Result},
    progress::wait::Wait,
    sync::{Shared, Threading},
};
use flow::Flow;
use std::{fmt, io, time::Duration};

/// How long dropping a stream waits for the peer to have it all.
const LINGER: Duration = Duration::from_millis(250);

/// A [`Connection`] as a stream of bytes: `Read` and `Write`, and with the `tokio` feature,
/// `AsyncRead` and `AsyncWrite`. Both ends must be one.
///
/// At most 256 KiB are written and not yet read, so a reader that stops reading stops the writer.
/// Reading gives 0 only after the peer's [`finish`](Self::finish) or tokio's `shutdown`; a
/// connection that ends without one is `ConnectionReset`. Dropping a stream finishes it, but waits
/// at most 250 ms for that.
///
/// ```
/// use libfabric::{ByteStream, Connection, Domain, Hints, Listener};
/// use std::{io::Write, time::Duration};
///
/// let domain = Domain::open(&Hints::msg().provider("tcp").loopback().first()?)?;
/// let listener = Listener::open(&domain)?;
/// let connecting = Connection::connect(&domain, &listener.address()?, &[]);
/// let server = ByteStream::new(listener.wait_request(Duration::from_secs(10))?.accept(&domain, &[]).wait()?)?;
/// let mut client = ByteStream::new(connecting.wait()?)?;
///
/// write!(client, "hello, {}", "world")?;
/// client.finish()?;
/// assert_eq!(std::io::read_to_string(server)?, "hello, world");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ByteStream<M: Threading = Shared> {
    flow: Flow<M>,
    timeout: Option<Duration>,
    #[cfg(feature = "tokio")]
    tasks: std::sync::Arc<asynchronous::Tasks>,
}

impl<M: Threading> Unpin for ByteStream<M> {}

impl<M: Threading> ByteStream<M> {
    /// Takes over the connection's untagged messages. Its other operations can still be used.
    pub fn new(connection: Connection<M>) -> Result<Self> {
        let info = connection.info();
        let needed = Caps::MSG | Caps::SEND | Caps::RECV;
        if !info.caps().with_directions().contains(needed)
            || !info.transmit_order().contains(Order::SAS)
        {
            return Err(Error::unsupported(format!(
                "a byte stream needs {needed} and {} in the hints",
                Order::SAS
            )));
        }
        Ok(Self {
            flow: Flow::new(connection)?,
            timeout: None,
            #[cfg(feature = "tokio")]
            tasks: Default::default(),
        })
    }

    /// Has each blocking call fail with `TimedOut` after this long, which loses nothing. At first
    /// there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Ends the writing half, and waits until all that was written has reached the peer, whose
    /// stream may have to be in use for that. Reading goes on.
    pub fn finish(&mut self) -> io::Result<()> {
        self.block(
            "the peer did not take the end of the stream",
            Flow::try_shutdown,
        )
    }

    /// The connection underneath.
    pub fn connection(&self) -> &Connection<M> {
        &self.flow.connection
    }

    fn block<R>(
        &mut self,
        late: &str,
        mut attempt: impl FnMut(&mut Flow<M>) -> io::Result<Option<R>>,
    ) -> io::Result<R> {
        let mut wait = Wait::new(self.timeout);
        loop {
            let before = self.flow.position();
            if let Some(result) = attempt(&mut self.flow)? {
                return Ok(result);
            }
            if let Some(alarm) = wait.waker() {
                self.flow.watch(alarm);
            }
            if !wait.idle(
                self.flow.position() != before,
                [(&*self.connection().domain().0.drivers, None)],
            ) {
                return Err(Error::timed_out(late, self.timeout.unwrap_or_default()).into());
            }
        }
    }
}

impl<M: Threading> io::Read for ByteStream<M> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.block("the peer wrote nothing", |flow| flow.try_read(into))
    }
}

/// Each write is sent at once, as one message; put a `BufWriter` before many small ones.
impl<M: Threading> io::Write for ByteStream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.block("the peer made no room", |flow| flow.try_write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.block("what was written did not leave", Flow::try_flush)
    }
}

impl<M: Threading> Drop for ByteStream<M> {
    fn drop(&mut self) {
        // What a panic has cut short must not look whole.
        if !std::thread::panicking() {
            self.timeout = Some(LINGER);
            let _ = self.finish();
        }
    }
}

impl<M: Threading> fmt::Debug for ByteStream<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream")
            .field(self.connection())
            .finish()
    }
}

//! A buffered socket that never blocks.

use super::{
    os::{self, Watch},
    wait::Wait,
};
use crate::Result;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{collections::VecDeque, io, sync::Arc, time::Duration};

/// What a parser makes of the bytes so far: a message and its length on the wire, or `None` if it
/// needs more.
pub(super) type Parsed<T> = Result<Option<(T, usize)>>;

/// The result of looking for the next message.
pub(super) enum Next<T> {
    Message(T),
    NotYet,
    Closed,
}

pub(super) struct Link {
    socket: OwnedFd,
    inbox: Vec<u8>,
    /// Shared, because rank 0 sends one table to every rank.
    outbox: VecDeque<Arc<[u8]>>,
    /// How much of the first item of `outbox` has gone.
    sent: usize,
}

impl Link {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into(),
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            sent: 0,
        }
    }

    pub(super) fn send(&mut self, bytes: Arc<[u8]>) {
        self.outbox.push_back(bytes);
        self.flush();
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Sends what the socket will take. A failure is left for reading to find, after the peer's
    /// last words.
    pub(super) fn flush(&mut self) {
        while let Some(bytes) = self.outbox.front() {
            match os::send(&self.socket, &bytes[self.sent..]) {
                Ok(count) if self.sent + count < bytes.len() => self.sent += count,
                Err(error) if is_transient(&error) => return,
                Ok(_) | Err(_) => {
                    self.outbox.pop_front();
                    self.sent = 0;
                }
            }
        }
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The address by which the other side knows this host.
    pub(super) fn local_host(&self) -> Option<IpAddr> {
        let socket = TcpStream::from(self.socket.try_clone().ok()?);
        socket.local_addr().ok().map(|address| address.ip())
    }

    pub(super) fn watch(&self, read: bool) -> Watch {
        Watch::new(self.socket.as_fd(), read, self.is_sending())
    }

    /// Whether bytes have been read and not yet parsed, which polling the socket would not reveal.
    pub(super) fn has_unparsed(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Reads only while `parse` asks for more, so its limit on a message also limits our memory.
    pub(super) fn try_next<T>(&mut self, parse: impl Fn(&[u8]) -> Parsed<T>) -> Result<Next<T>> {
        self.flush();
        let mut buffer = [0; 16 << 10];
        loop {
            if let Some((message, len)) = parse(&self.inbox)? {
                self.inbox = self.inbox.split_off(len);
                return Ok(Next::Message(message));
            }
            match os::receive(&self.socket, &mut buffer) {
                Err(error) if is_transient(&error) => return Ok(Next::NotYet),
                Ok(0) | Err(_) => return Ok(Next::Closed),
                Ok(count) => self.inbox.extend_from_slice(&buffer[..count]),
            }
        }
    }

    /// Waits for the next message; `NotYet` means that the moment `until` has passed.
    pub(super) fn next<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Parsed<T>,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<Next<T>> {
        // Even a message that is ready costs a poll, so that a long run of them does not starve
        // progress.
        let mut wake = if self.has_unparsed() {
            Duration::ZERO
        } else {
            until
        };
        loop {
            wait.poll(&mut [self.watch(true)], wake)?;
            match self.try_next(&parse)? {
                Next::NotYet if wait.now() < until => wake = until,
                next => return Ok(next),
            }
        }
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
    )
}

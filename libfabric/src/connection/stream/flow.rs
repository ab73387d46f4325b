//! The state of a byte stream. Nothing here blocks: each attempt gives `None` if it must be made
//! again later.
//!
//! A writer spends *credit* on each frame, and the reader returns it as the application takes the
//! bytes. So what has been written and not read, wherever it is, never exceeds the window.

use super::frame::{HEADER_LEN, Header, Kind};
use crate::{
    completion::{Op, Received},
    connection::established::Connection,
    error::{Error, ErrorKind, Result},
    memory::{Pool, PoolBuffer},
    sync::Threading,
    take::TakeIf,
};
use std::{collections::VecDeque, io, task::Waker};

// These three are part of the protocol.
pub(super) const WINDOW: usize = 256 << 10;
const LONGEST_FRAME: usize = 32 << 10;
/// What a frame costs besides its bytes, which bounds how many small ones a provider has to keep.
const FRAME_COST: usize = 64;

const FRAMES_EACH_WAY: usize = 8;

type Frame<M> = PoolBuffer<u8, M>;

/// Why one direction has stopped for good.
struct Fault(io::ErrorKind, Error);

impl Fault {
    fn report<T>(&self) -> io::Result<T> {
        Err(io::Error::new(self.0, self.1.clone()))
    }

    fn of_receive(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Unreachable => Self(io::ErrorKind::ConnectionReset, error),
            _ => Self(io::Error::from(error.clone()).kind(), error),
        }
    }
}

pub(super) struct Flow<M: Threading> {
    /// In the order of posting.
    receives: VecDeque<Op<Received<Frame<M>>, M>>,
    unread: VecDeque<u8>,
    /// Credit that is due to the peer.
    owed: usize,
    /// Credit that the peer has left, as far as it has been heard from.
    granted: usize,
    next_in: u8,
    has_peer_ended: bool,
    /// It counts once no receive is left.
    read_fault: Option<Fault>,

    sends: VecDeque<(Kind, Op<Frame<M>, M>)>,
    spare: Pool<u8, M>,
    credit: usize,
    next_out: u8,
    has_ended: bool,
    write_fault: Option<Fault>,
    end_fault: Option<Fault>,

    pub(super) connection: Connection<M>,
}

impl<M: Threading> Flow<M> {
    pub(super) fn new(connection: Connection<M>) -> Result<Self> {
        let incoming = Pool::new(&connection, FRAMES_EACH_WAY, LONGEST_FRAME)?;
        let mut flow = Self {
            receives: VecDeque::new(),
            unread: VecDeque::new(),
            owed: 0,
            granted: WINDOW,
            next_in: 0,
            has_peer_ended: false,
            read_fault: None,
            sends: VecDeque::new(),
            spare: Pool::new(&connection, FRAMES_EACH_WAY, LONGEST_FRAME)?,
            credit: WINDOW,
            next_out: 0,
            has_ended: false,
            write_fault: None,
            end_fault: None,
            connection,
        };
        for frame in std::iter::from_fn(|| incoming.take()) {
            flow.post_receive(frame);
        }
        Ok(flow)
    }

    pub(super) fn try_read(&mut self, into: &mut [u8]) -> io::Result<Option<usize>> {
        if self.unread.is_empty() {
            self.advance()?;
        }
        let len = io::Read::read(&mut self.unread, into)?;
        self.owed += len;
        self.return_credit();
        match &self.read_fault {
            _ if len > 0 || into.is_empty() || self.has_peer_ended => Ok(Some(len)),
            Some(fault) if self.receives.is_empty() => fault.report(),
            _ => Ok(None),
        }
    }

    pub(super) fn try_write(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        self.advance()?;
        if self.has_ended {
            return Err(io::Error::new(
                io::ErrorKind::BrokenPipe,
                "this stream has been shut down for writing",
            ));
        }
        if let Some(Fault(_, error)) = &self.read_fault {
            return Fault(io::ErrorKind::BrokenPipe, error.clone()).report();
        }
        let len = bytes
            .len()
            .min(LONGEST_FRAME - HEADER_LEN)
            .min(self.credit.saturating_sub(FRAME_COST));
        let is_sent = len > 0 && self.write_fault.is_none() && self.send(Kind::Data, &bytes[..len]);
        self.credit -= if is_sent { len + FRAME_COST } else { 0 };
        self.unless_broken((is_sent || bytes.is_empty()).then_some(len))
    }

    pub(super) fn try_flush(&mut self) -> io::Result<Option<()>> {
        self.advance()?;
        self.unless_broken(
            self.sends
                .iter()
                .all(|(kind, _)| *kind != Kind::Data)
                .then_some(()),
        )
    }

    /// Over once the peer has the end, and so all before it: closing any sooner could discard bytes
    /// on their way.
    pub(super) fn try_shutdown(&mut self) -> io::Result<Option<()>> {
        self.advance()?;
        self.has_ended =
            self.has_ended || (self.write_fault.is_none() && self.send(Kind::End, &[]));
        let is_over = self.has_ended && self.sends.iter().all(|(kind, _)| *kind == Kind::Credit);
        match &self.end_fault {
            // A peer that has ended its own stream and gone has no use for our end.
            Some(_) if self.has_peer_ended => self.unless_broken(Some(())),
            Some(fault) if self.receives.is_empty() => fault.report(),
            Some(_) => Ok(None),
            None => self.unless_broken(is_over.then_some(())),
        }
    }

    fn unless_broken<T>(&self, value: T) -> io::Result<T> {
        self.write_fault.as_ref().map_or(Ok(value), Fault::report)
    }

    /// Has `waker` woken when another attempt may get further. True if no waker was there.
    pub(super) fn watch(&self, waker: &Waker) -> bool {
        let oldest = [
            self.receives.front().and_then(Op::pending),
            self.sends.front().and_then(|(_, op)| op.pending()),
        ];
        if oldest[1].is_none() && !self.sends.is_empty() {
            waker.wake_by_ref();
        }
        oldest
            .into_iter()
            .flatten()
            .fold(false, |is_fresh, (queue, token)| {
                let waker = waker.clone();
                queue.with(|state| state.watch(token, waker)) | is_fresh
            })
    }

    /// Changes whenever a frame comes or goes.
    pub(super) fn position(&self) -> (u8, u8, usize) {
        (self.next_in, self.next_out, self.sends.len())
    }

    fn advance(&mut self) -> Result<()> {
        self.connection.domain().0.check()?;
        // The window bounds this, since a frame that brings nothing is an error.
        while let Some(receive) = self.receives.take_next_if(|receive| receive.is_done()) {
            let absorbed = receive
                .wait()
                .map_err(|failed| Fault::of_receive(failed.into()))
                .and_then(|received| {
                    self.absorb(received.message())
                        .map_err(|error| Fault(io::ErrorKind::InvalidData, error))?;
                    Ok(received.into_buffer())
                });
            match absorbed {
                Ok(frame) => self.post_receive(frame),
                Err(fault) => {
                    self.read_fault = Some(fault);
                    self.receives.clear();
                }
            }
        }
        while let Some((kind, send)) = self.sends.take_next_if(|(_, send)| send.is_done()) {
            if let Some(failed) = send.wait().err() {
                self.lose(kind, failed.into());
            }
        }
        self.return_credit();
        Ok(())
    }

    fn post_receive(&mut self, frame: Frame<M>) {
        match self.connection.recv(frame).post() {
            Ok(receive) => self.receives.push_back(receive),
            Err(failed) => self.read_fault = Some(Fault::of_receive(failed.into())),
        }
    }

    fn absorb(&mut self, message: &[u8]) -> Result<()> {
        let (header, payload) = Header::parse(message)?;
        let cost = if header.kind == Kind::Data {
            payload.len() + FRAME_COST
        } else {
            0
        };
        let offence = match header.kind {
            _ if header.number != self.next_in => "is out of order",
            _ if cost > self.granted => "overruns the window",
            _ if header.credit > WINDOW - self.credit => "returns credit that was never spent",
            Kind::Credit if header.credit == 0 => "brings nothing",
            Kind::Data | Kind::End if self.has_peer_ended => "follows the end",
            kind => {
                self.next_in = self.next_in.wrapping_add(1);
                self.granted -= cost;
                self.credit += header.credit;
                self.owed += cost - payload.len();
                self.has_peer_ended |= kind == Kind::End;
                self.unread.extend(payload);
                return Ok(());
            }
        };
        Err(Error::invalid(format!(
            "a message of the peer's byte stream {offence}"
        )))
    }

    fn return_credit(&mut self) {
        if self.owed >= WINDOW / 4 && !self.has_peer_ended {
            self.send(Kind::Credit, &[]);
        }
    }

    /// False if every buffer is in use.
    fn send(&mut self, kind: Kind, payload: &[u8]) -> bool {
        let Some(mut frame) = self.spare.take() else {
            return false;
        };
        let header = Header {
            kind,
            number: self.next_out,
            credit: std::mem::take(&mut self.owed),
        };
        self.next_out = self.next_out.wrapping_add(1);
        self.granted += header.credit;
        frame
            .set_len(HEADER_LEN + payload.len())
            .expect("a payload is cut to fit");
        frame[..HEADER_LEN].copy_from_slice(&header.to_bytes());
        frame[HEADER_LEN..].copy_from_slice(payload);
        let send = self.connection.send(frame);
        match if kind == Kind::End {
            send.delivered().post()
        } else {
            send.post()
        } {
            Ok(send) => self.sends.push_back((kind, send)),
            Err(failed) => self.lose(kind, failed.into()),
        }
        true
    }

    fn lose(&mut self, kind: Kind, error: Error) {
        let fault = match kind {
            Kind::Data => &mut self.write_fault,
            Kind::End => &mut self.end_fault,
            Kind::Credit => return,
        };
        fault.get_or_insert(Fault(io::ErrorKind::BrokenPipe, error));
    }
}

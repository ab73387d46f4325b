//! One step of a collective, and what happens when a rank has gone.
//!
//! A message's tag is its sender's rank: every rank makes the same calls in the same order, and
//! messages keep theirs. A rank that fails sends every other a *notice*, under a tag of its own,
//! with the kind of error and its text; then it closes its endpoint.

use libfabric::{
    Endpoint, Error, ErrorKind, Op, OpSet, Outcome, Peer, Received, RecvBuffer, RecvBuilder,
    Result, Threading, scope, wait_until,
};
use std::{
    mem, slice,
    time::{Duration, Instant},
};

const NOTICE: u64 = 1 << 32;
const NOTICE_LEN: usize = 512;
const KINDS: [ErrorKind; 5] = [
    ErrorKind::Other,
    ErrorKind::Unreachable,
    ErrorKind::TimedOut,
    ErrorKind::InvalidInput,
    ErrorKind::Unsupported,
];
/// Up to here, a copy costs less than borrowing does.
const LONGEST_COPY: usize = 1024;
/// How often a wait looks for a notice, and how long one is given to arrive or to leave.
const GLANCE: Duration = Duration::from_millis(100);

pub(super) struct Exchanger<M: Threading> {
    notice: Option<Op<Received<Vec<u8>>, M>>,
    endpoint: Endpoint<M>,
    peers: Vec<Peer>,
    rank: usize,
    longest: usize,

    pub(super) timeout: Duration,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    /// The failure came in a notice, so every rank has been told.
    was_told: bool,
}

fn blame(rank: usize, error: impl Into<Error>) -> Error {
    let error = error.into();
    match error.kind() {
        ErrorKind::Truncated => out_of_step(rank),
        ErrorKind::Unreachable => error.context(format_args!("rank {rank} has gone")),
        _ => error.context(format_args!("rank {rank}")),
    }
}

fn out_of_step(rank: usize) -> Error {
    crate::invalid(format!(
        "rank {rank} is in another collective, or has another length"
    ))
}

fn check_len(rank: usize, len: usize, expected: usize) -> Result<()> {
    if len == expected {
        Ok(())
    } else {
        Err(out_of_step(rank))
    }
}

impl<M: Threading> Exchanger<M> {
    pub(super) fn new(
        endpoint: Endpoint<M>,
        peers: Vec<Peer>,
        rank: usize,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            notice: Some(endpoint.recv(vec![0; NOTICE_LEN]).tag(NOTICE).post()?),
            longest: endpoint.info().max_message_size().min(1 << 30),

            endpoint,
            peers,
            rank,
            timeout,
            outgoing: Vec::new(),
            incoming: Vec::new(),
            was_told: false,
        })
    }

    /// Sends to one rank and receives from another at once.
    pub(super) fn exchange(
        &mut self,
        send: Option<(usize, &[u8])>,
        mut recv: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        let longest = self.longest;
        let lens = [
            send.map(|(_, bytes)| bytes.len()),
            recv.as_ref().map(|(_, bytes)| bytes.len()),
        ];
        let len = lens.into_iter().flatten().max().unwrap_or(0);
        if len <= LONGEST_COPY {
            return self.exchange_copies(send, recv);
        }
        for start in (0..len).step_by(longest) {
            let part =
                |len: usize| (start == 0 || start < len).then(|| start..len.min(start + longest));
            let send = send.and_then(|(to, bytes)| Some((to, &bytes[part(bytes.len())?])));
            let recv = recv
                .as_mut()
                .and_then(|(from, bytes)| part(bytes.len()).map(|part| (*from, &mut bytes[part])));
            self.exchange_in_place(send, recv)?;
        }
        Ok(())
    }

    fn recv<B: RecvBuffer<M>>(&self, from: usize, buffer: B) -> RecvBuilder<'_, B, M> {
        // With the source named, the library looks whether that rank still lives.
        self.endpoint
            .recv(buffer)
            .tag(from as u64)
            .source(self.peers[from])
    }

    fn exchange_copies(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        // The send goes first, since its peer may be waiting.
        let mut sent = None;
        if let Some((to, bytes)) = send {
            let mut buffer = mem::take(&mut self.outgoing);
            bytes.clone_into(&mut buffer);
            let posted = self
                .endpoint
                .send(self.peers[to], buffer)
                .tag(self.rank as u64)
                .post();
            sent = Some((to, posted.map_err(|failed| blame(to, failed))?));
        }
        if let Some((from, bytes)) = recv {
            let mut buffer = mem::take(&mut self.incoming);
            buffer.resize(bytes.len(), 0);
            let receive = self
                .recv(from, buffer)
                .post()
                .map_err(|failed| blame(from, failed))?;
            let received = self.finish(from, receive)?;
            check_len(from, received.byte_len(), bytes.len())?;
            bytes.copy_from_slice(received.message());
            self.incoming = received.into_buffer();
        }
        if let Some((to, sent)) = sent {
            self.outgoing = self.finish(to, sent)?;
        }
        Ok(())
    }

    fn exchange_in_place(
        &mut self,
        send: Option<(usize, &[u8])>,
        recv: Option<(usize, &mut [u8])>,
    ) -> Result<()> {
        scope(|scope| {
            let mut receive = None;
            if let Some((from, bytes)) = recv {
                let len = bytes.len();
                receive = Some((
                    from,
                    len,
                    self.recv(from, bytes)
                        .post_in(scope)
                        .map_err(|failed| blame(from, failed))?,
                ));
            }
            let mut sent = None;
            if let Some((to, bytes)) = send {
                let posted = self
                    .endpoint
                    .send(self.peers[to], bytes)
                    .tag(self.rank as u64)
                    .post_in(scope);
                sent = Some((to, posted.map_err(|failed| blame(to, failed))?));
            }
            let received = receive.map_or(Ok(()), |(from, len, receive)| {
                check_len(from, self.finish(from, receive)?.byte_len(), len)
            });
            let Some((to, sent)) = sent else {
                return received;
            };
            match received.and_then(|()| self.watch(to, &sent)) {
                Ok(()) => sent.wait().map(drop).map_err(|failed| blame(to, failed)),
                Err(error) => {
                    let error = self.give_notice(error);
                    self.drain_until(&sent);
                    Err(error)
                }
            }
        })
    }

    #[inline]
    fn finish<T: Outcome>(&mut self, rank: usize, op: Op<T, M>) -> Result<T> {
        self.watch(rank, &op)?;
        op.wait().map_err(|failed| blame(rank, failed))
    }

    /// Waits until `op` is over, unless a notice or the deadline comes first.
    #[inline]
    fn watch<T: Outcome>(&mut self, rank: usize, op: &Op<T, M>) -> Result<()> {
        // A prompt answer is spared the clock.
        if (0..64).any(|_| op.is_done()) {
            return Ok(());
        }
        let start = Instant::now();
        while !op.done_within(GLANCE) {
            self.take_notice(Duration::ZERO)?;
            if start.elapsed() >= self.timeout {
                // It may itself be waiting for another, and about to say so.
                self.take_notice(GLANCE)?;
                let message = format!("rank {rank} did not answer within {:?}", self.timeout);
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
        }
        Ok(())
    }

    /// Fails with what another rank has told, if that comes within `patience`.
    fn take_notice(&mut self, patience: Duration) -> Result<()> {
        let notice = self
            .notice
            .take_if(|notice| notice.done_within(patience))
            .and_then(|notice| notice.wait().ok());
        let Some((&kind, text)) = notice
            .as_ref()
            .and_then(|notice| notice.message().split_first())
        else {
            return Ok(());
        };
        self.was_told = true;
        Err(Error::new(
            *KINDS.get(usize::from(kind)).unwrap_or(&KINDS[0]),
            String::from_utf8_lossy(text),
        ))
    }

    /// Tells every rank of `error`, unless one has done so. Gives the first cause: a rank that
    /// seems to have gone may only have failed before this one.
    pub(super) fn give_notice(&mut self, error: Error) -> Error {
        if self.was_told {
            return error;
        }
        if let Err(earlier) = self.take_notice(GLANCE) {
            return earlier;
        }
        self.was_told = true;
        let kind = KINDS
            .iter()
            .position(|&kind| kind == error.kind())
            .unwrap_or(0);
        let mut notice = [&[kind as u8], error.to_string().as_bytes()].concat();
        notice.truncate(NOTICE_LEN);
        let others = self
            .peers
            .iter()
            .enumerate()
            .filter(|&(rank, _)| rank != self.rank);
        let posted = others.filter_map(|(_, &peer)| {
            self.endpoint
                .send(peer, notice.clone())
                .tag(NOTICE)
                .post()
                .ok()
        });
        let mut sends: OpSet<_, _, M> = posted.map(|send| ((), send)).collect();
        while let Ok(Some(_)) = sends.wait_next_timeout(5 * GLANCE) {}
        error
    }

    /// A borrowed buffer is in use until its receiver takes it or closes, and that rank may be here
    /// for the same reason. So this one takes whatever it is sent.
    fn drain_until<T: Outcome>(&self, sent: &Op<T, M>) {
        sent.cancel();
        let drain = |rank: usize| {
            Some((
                rank,
                self.endpoint.recv(vec![0u8]).tag(rank as u64).post().ok()?,
            ))
        };
        let mut drains: OpSet<_, _, M> = (0..self.peers.len()).filter_map(drain).collect();
        let _ = wait_until(
            slice::from_ref(self.endpoint.domain()),
            Some(self.timeout),
            || {
                let taken = drains.try_next().and_then(|(rank, _)| drain(rank));
                drains.extend(taken);
                sent.is_done().then_some(())
            },
        );
    }
}

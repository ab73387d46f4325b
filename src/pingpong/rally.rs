//! The round trips themselves.

use super::{
    Role,
    channel::{Channel, Slice},
    control::Control,
    wire::{Kind, Message},
};
use crate::Outcome;
use libfabric::{Local, MemoryRegion, Op, Received};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// With one to spare, an answer leaves before the next receive is posted. They share a buffer,
/// since only one message is ever under way.
const RECEIVES: usize = 2;
/// How long an operation may take before we look whether the other end is still there.
const UNDISTURBED: Duration = Duration::from_millis(250);
const FAREWELL: &[u8] = b"fin\0";

/// Checked messages repeat these characters. Each starts `STRIDE` further on than the one before.
const ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const STRIDE: u32 = 7;

pub struct Rally {
    receives: VecDeque<Op<Received<Slice>, Local>>,
    outbox: MemoryRegion<u8, Local>,
    inbox: MemoryRegion<u8, Local>,
    /// The alphabet again and again, if messages are checked.
    text: Option<Vec<u8>>,
    round: u32,
    role: Role,
    channel: Channel,
    control: Control,
}

impl Rally {
    pub fn new(
        channel: Channel,
        control: Control,
        role: Role,
        longest: usize,
        is_checked: bool,
    ) -> Outcome<Self> {
        let len = longest.max(FAREWELL.len());
        let outbox = channel.region(len)?;
        let inbox = channel.region(len)?;
        let receives = (0..RECEIVES)
            .map(|_| channel.receive(inbox.slice(..)?))
            .collect::<Outcome<_>>()?;
        let text = is_checked.then(|| ALPHABET.repeat(len / ALPHABET.len() + 2));
        Ok(Self {
            receives,
            outbox,
            inbox,
            text,
            round: 0,
            role,
            channel,
            control,
        })
    }

    /// How long `count` round trips of `len` bytes take.
    pub fn time(&mut self, len: usize, count: u32) -> Outcome<Duration> {
        self.exchange(Message::Ready, Kind::Ready, Message::Go, Kind::Go)?;
        let mut message = self.outbox.slice(..len)?;
        let start = Instant::now();
        for _ in 0..count {
            message = self.round_trip(message)?;
            self.round = self.round.wrapping_add(1);
        }
        let elapsed = start.elapsed();
        match self.exchange(
            Message::Count(count),
            Kind::Count,
            Message::Counted,
            Kind::Counted,
        )? {
            Message::Count(theirs) if theirs != count => {
                Err(format!("the client received {theirs} of {count} messages").into())
            }
            _ => Ok(elapsed),
        }
    }

    /// Each end sends a last message, and stays until the other has it.
    pub fn end(mut self) -> Outcome {
        self.outbox.memory().write(0, FAREWELL)?;
        let _farewell = self.channel.send(self.outbox.slice(..FAREWELL.len())?)?;
        self.take(FAREWELL.len())?;
        self.control.close(&|| self.channel.domain.progress())
    }

    #[inline]
    fn round_trip(&mut self, message: Slice) -> Outcome<Slice> {
        let len = message.len();
        let ping = if self.role == Role::Server {
            Some(self.take_checked(len)?)
        } else {
            None
        };
        if let Some(text) = self.expected(len) {
            self.outbox.memory().write(0, text)?;
        }
        let send = self.channel.send(message)?;
        if self.receives.len() < RECEIVES {
            let buffer = ping.map_or_else(|| self.inbox.slice(..), Ok)?;
            self.receives.push_back(self.channel.receive(buffer)?);
        }
        let message = self.complete(send)?;
        if self.role == Role::Client {
            self.take_checked(len)?;
        }
        Ok(message)
    }

    /// What this round's messages hold, if they are checked.
    fn expected(&self, len: usize) -> Option<&[u8]> {
        self.text
            .as_ref()
            .map(|text| &text[self.round.wrapping_mul(STRIDE) as usize % ALPHABET.len()..][..len])
    }

    #[inline]
    fn take_checked(&mut self, len: usize) -> Outcome<Slice> {
        let buffer = self.take(len)?;
        if let Some(expected) = self.expected(len) {
            let found = self.inbox.memory().to_vec(..len)?;
            if found != expected {
                let place = found
                    .iter()
                    .zip(expected)
                    .take_while(|(found, expected)| found == expected)
                    .count();
                let round = self.round;
                return Err(format!(
                    "byte {place} of message {round} is wrong; does the other end have -c?"
                )
                .into());
            }
        }
        Ok(buffer)
    }

    #[inline]
    fn take(&mut self, len: usize) -> Outcome<Slice> {
        let receive = self
            .receives
            .pop_front()
            .expect("a receive is posted in every round");
        let received = self.complete(receive)?;
        match received.byte_len() {
            found if found == len => Ok(received.into_buffer()),
            found => Err(format!(
                "a message has {found} bytes, not {len}; both ends need the same -S and -I"
            )
            .into()),
        }
    }

    #[inline]
    fn complete<T: libfabric::Outcome>(&mut self, op: Op<T, Local>) -> Outcome<T> {
        if !op.done_within(UNDISTURBED.min(self.control.timeout)) {
            let start = Instant::now();
            while !op.done_within(UNDISTURBED) {
                self.control.check(start)?;
            }
        }
        Ok(op.wait().map_err(libfabric::Error::from)?)
    }

    /// The client asks and the server answers. Gives what the other end said.
    fn exchange(
        &mut self,
        question: Message,
        asked: Kind,
        answer: Message,
        answered: Kind,
    ) -> Outcome<Message> {
        let idle = || self.channel.domain.progress();
        if self.role == Role::Client {
            self.control.send(&question)?;
            return self.control.receive(answered, &idle);
        }
        let heard = self.control.receive(asked, &idle)?;
        self.control.send(&answer)?;
        Ok(heard)
    }
}

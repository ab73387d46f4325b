//! Numbered messages that another host sends back. Both ends check every byte, and that none is
//! repeated or skipped.

use crate::network::{Host, Part, ip};
use libfabric::{Caps, Domain, Endpoint, Error, Hints, Op, Peer, Received, Result};
use std::{collections::VecDeque, process, thread, time::Duration};
use support::{LONG, SHORT, TestResult, pattern};

/// More than the sockets of both hosts can hold.
pub const LARGE: usize = 8 << 20;
/// On either side of the sizes at which providers change protocol.
const LENGTHS: [usize; 3] = [8, 20_000, 300_000];
/// The low half of a tag counts the messages, and the high half is the other host's number.
const ANY_COUNT: u64 = u32::MAX as u64;

pub fn endpoint(provider: &str, host: u8) -> Result<Endpoint> {
    let info = Hints::rdm()
        .provider(provider)
        .caps(Caps::TAGGED)
        .source(&ip(host), "")
        .first()?;
    Endpoint::open(&Domain::open(&info)?)
}

/// Answers until the test ends this process, or ends itself.
pub fn serve(
    Part {
        number,
        provider,
        mut line,
    }: Part,
) -> TestResult {
    let endpoint = endpoint(&provider, number)?;
    let peer = endpoint.insert(&line.receive()?.parse()?)?;
    line.send(endpoint.address()?)?;
    thread::spawn(move || process::exit(line.receive().is_err().into()));
    let mut buffer = vec![0u8; LARGE];
    for tag in u64::from(number) << 32.. {
        let received = endpoint.recv(&mut buffer).ignore(u64::MAX).wait()?;
        assert_eq!(received.tag(), tag, "a message was repeated or skipped");
        assert!(
            received.message() == pattern(received.byte_len(), tag as u8),
            "message {tag:#x} is wrong"
        );
        endpoint.send(peer, received.message()).tag(tag).wait()?;
    }
    Ok(())
}

pub struct Conversation {
    awaited: VecDeque<Awaited>,
    next_tag: u64,
    endpoint: Endpoint,
    peer: Peer,
}

struct Awaited {
    tag: u64,
    len: usize,
    send: Option<Op<Vec<u8>>>,
    answer: Op<Received<Vec<u8>>>,
}

impl Conversation {
    pub fn open(endpoint: &Endpoint, host: &mut Host) -> Result<Self, Box<dyn std::error::Error>> {
        host.line.send(endpoint.address()?)?;
        let peer = endpoint.insert(&host.line.receive()?.parse()?)?;
        let next_tag = u64::from(host.number) << 32;
        let mut this = Self {
            awaited: VecDeque::new(),
            next_tag,
            endpoint: endpoint.clone(),
            peer,
        };
        this.chat(1)?;
        Ok(this)
    }

    /// Sends a message, and expects its answer.
    pub fn say(&mut self, len: usize) -> Result<()> {
        let answer = self.listen(len)?;
        let send = self
            .endpoint
            .send(self.peer, pattern(len, self.next_tag as u8))
            .tag(self.next_tag)
            .post()?;
        self.expect(len, Some(send), answer);
        Ok(())
    }

    /// Waits for a message to be delivered. One whose buffer comes back with an error must never
    /// arrive, so the next takes its number.
    pub fn say_within(&mut self, deadline: Duration) -> Result<()> {
        let len = LENGTHS[2];
        let send = self
            .endpoint
            .send(self.peer, pattern(len, self.next_tag as u8))
            .tag(self.next_tag)
            .delivered();
        match send
            .post()?
            .wait_timeout(deadline)
            .map_err(|failed| failed.into_parts())
        {
            Err((error, Some(_))) => Err(error),
            outcome => {
                self.expect(len, None, self.listen(len)?);
                outcome.map(drop).map_err(|(error, _)| error)
            }
        }
    }

    pub fn has_answer(&self, within: Duration) -> bool {
        self.awaited[0].answer.done_within(within)
    }

    /// Takes the oldest answer, if one is expected. It is an error, or else exactly right.
    pub fn hear_within(&mut self, deadline: Duration) -> Option<Result<()>> {
        let Awaited {
            tag,
            len,
            send,
            answer,
        } = self.awaited.pop_front()?;
        let answered = answer
            .wait_timeout(deadline)
            .map_err(Error::from)
            .map(|received| {
                assert_eq!(received.tag(), tag, "an answer was repeated or skipped");
                assert!(
                    received.message() == pattern(len, tag as u8),
                    "answer {tag:#x} is wrong"
                );
            });
        let sent = send.map_or(Ok(()), |send| send.wait_timeout(deadline).map(drop));
        Some(answered.and(sent.map_err(Error::from)))
    }

    /// Sends this many more messages at once, and takes every answer.
    pub fn chat(&mut self, count: usize) -> TestResult {
        LENGTHS
            .into_iter()
            .cycle()
            .take(count)
            .try_for_each(|len| self.say(len))?;
        while let Some(answer) = self.hear_within(LONG) {
            answer?;
        }
        Ok(())
    }

    pub fn assert_nothing_more(&self) -> TestResult {
        assert!(
            !self.listen(LARGE)?.done_within(SHORT),
            "an answer came that no message asked for"
        );
        Ok(())
    }

    /// Takes any answer from this host, so that one out of turn shows.
    fn listen(&self, len: usize) -> Result<Op<Received<Vec<u8>>>> {
        Ok(self
            .endpoint
            .recv(vec![0; len])
            .tag(self.next_tag)
            .ignore(ANY_COUNT)
            .post()?)
    }

    fn expect(&mut self, len: usize, send: Option<Op<Vec<u8>>>, answer: Op<Received<Vec<u8>>>) {
        self.awaited.push_back(Awaited {
            tag: self.next_tag,
            len,
            send,
            answer,
        });
        self.next_tag += 1;
    }
}

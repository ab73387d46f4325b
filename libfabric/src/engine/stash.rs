//! The early messages of one kind, in the order in which they came.

use crate::{
    address::Peer,
    ffi::request::{Request, Verb},
    os::pages::Mapping,
};
use libfabric_sys as sys;
use std::collections::VecDeque;

/// Past this, messages stay in their sockets and slow their senders down, unless that keeps an
/// operation waiting.
const FIRST_ALLOWANCE: usize = 16 << 20;

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub(super) is_tagged: bool,
    pub(super) peer: sys::fi_addr_t,
    pub(super) tag: u64,
    pub(super) ignore: u64,
}

impl Pattern {
    pub(super) const ANY_TAGGED: Self = Self {
        is_tagged: true,
        peer: sys::FI_ADDR_UNSPEC,
        tag: 0,
        ignore: u64::MAX,
    };
    pub(super) const UNTAGGED: Self = Self {
        is_tagged: false,
        ..Self::ANY_TAGGED
    };

    pub(super) fn of(request: &Request) -> Self {
        let Request {
            verb,
            peer,
            tag_or_address: tag,
            ignore_or_key: ignore,
            ..
        } = *request;
        if verb == Verb::TaggedReceive {
            Self {
                is_tagged: true,
                peer,
                tag,
                ignore,
            }
        } else {
            Self::UNTAGGED
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) len: usize,
    pub(super) tag: u64,
    pub(super) data: u64,
    pub(super) flags: u64,
    pub(super) sender: Option<Peer>,
}

impl Header {
    /// `wanted` is the peer that the pattern names, if it names one.
    pub(super) fn matches(&self, pattern: &Pattern, wanted: Option<Peer>) -> bool {
        let is_from_wanted =
            pattern.peer == sys::FI_ADDR_UNSPEC || (wanted.is_some() && wanted == self.sender);
        is_from_wanted && (self.tag ^ pattern.tag) & !pattern.ignore == 0
    }
}

pub(super) enum Body {
    Short(Box<[u8]>),
    Long(Mapping),
}

pub(super) struct Message {
    pub(super) header: Header,
    pub(super) body: Body,
}

impl Message {
    /// Where the bytes are, and how many there can be.
    pub(super) fn bytes(&self) -> (*const u8, usize) {
        match &self.body {
            Body::Short(bytes) => (bytes.as_ptr(), bytes.len()),
            Body::Long(pages) => (pages.start(), pages.len()),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.bytes().1
    }
}

#[derive(Default)]
pub(super) struct Stash {
    messages: VecDeque<Message>,
    size: usize,
    doublings: u32,
    /// A message has been taken since the last patrol.
    has_moved: bool,
}

impl Stash {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The provider would keep 64 messages of any size for each peer, and programs may count on
    /// that.
    pub(super) fn has_room(&self, peers: usize) -> bool {
        self.messages.len() < 64 * peers || self.size >> self.doublings < FIRST_ALLOWANCE
    }

    /// Called at each patrol. An operation that waits while nothing is taken may be waiting behind
    /// a blocked message.
    pub(super) fn review(&mut self, is_waited_on: bool) {
        let has_moved = std::mem::take(&mut self.has_moved);
        if is_waited_on && !has_moved && self.size >> self.doublings >= FIRST_ALLOWANCE {
            self.doublings += 1;
        }
    }

    pub(super) fn push(&mut self, message: Message) {
        self.size += message.size();
        self.messages.push_back(message);
    }

    pub(super) fn find(&self, pattern: &Pattern, wanted: Option<Peer>) -> Option<usize> {
        self.messages
            .iter()
            .position(|message| message.header.matches(pattern, wanted))
    }

    pub(super) fn header(&self, place: usize) -> Header {
        self.messages[place].header
    }

    pub(super) fn take(&mut self, place: usize) -> Message {
        let message = self.messages.remove(place).expect("`find` gave the place");
        self.size -= message.size();
        self.has_moved = true;
        if self.is_empty() {
            self.doublings = 0;
            self.messages.shrink_to(1024);
        }
        message
    }
}

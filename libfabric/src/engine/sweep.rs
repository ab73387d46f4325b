//! Moving blocked messages out of their sockets.
//!
//! A *drain* is a receive of the library's own that is cancelled as soon as it is posted: it takes
//! a message that is blocked on this endpoint, or nothing. A peek comes first, since that costs
//! less, but it sees the whole domain.
#![allow(unsafe_code)]

use super::{
    State, early,
    slot::Phase,
    stash::{Body, Header, Message, Pattern},
    stashes::{Drain, Question},
};
use crate::{
    ffi::request::{Request, Verb},
    os::{
        pages::{Mapping, MmapAdvise},
        process::PerProcess,
    },
    sync::unique_id,
};
use libc::iovec;
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{ffi::c_void, ptr};

/// In idle polls. Each sweep that finds nothing doubles the interval, up to this.
const LONGEST_INTERVAL: u32 = 256;
/// What one peek costs, in idle polls.
const PEEK_COST: u32 = 8;
const MOST_DRAINS_PER_SWEEP: usize = 256;
/// Enough to reach the end of a queue.
const MOST_READS: usize = 1 << 16;
/// A longer message keeps the pages that it was drained into.
const LONGEST_COPY: usize = 1 << 20;
/// No peek tells the length of an untagged message.
const ROOM_FOR_UNTAGGED: usize = 4 << 30;

/// Addresses to drain the next message into.
static SPARE: PerProcess<Mutex<Option<Mapping>>> = PerProcess::new();

/// Even, unlike a token, and above every address of a process.
fn new_context() -> usize {
    1 << (usize::BITS - 1) | (unique_id() as usize) << 1
}

fn is_own(context: usize) -> bool {
    context & (1 << (usize::BITS - 1) | 1) == 1 << (usize::BITS - 1)
}

/// As many addresses as are to be had: the message that is drained need not be the one that a peek
/// saw.
fn take_pages(least: usize) -> Option<Mapping> {
    let spare = SPARE
        .get()
        .ok()?
        .lock()
        .take_if(|spare| spare.len() >= least);
    let mut lens = [64 << 30, 4 << 30, 256 << 20, 16 << 20, least]
        .into_iter()
        .filter(|&len| len >= least);
    spare.or_else(|| {
        lens.find_map(|len| Mapping::unreserved(len).ok())
            .inspect(|new| _ = new.advise(MmapAdvise::MADV_DONTDUMP))
    })
}

fn give_back(pages: Mapping) {
    if let Ok(spare) = SPARE.get() {
        spare.lock().get_or_insert(pages);
    }
}

/// For a poll in which nothing moved.
#[inline]
pub(super) fn if_due(state: &mut State) -> bool {
    state.sweeper.countdown = state.sweeper.countdown.saturating_sub(1);
    state.sweeper.countdown == 0 && run(state)
}

/// Unblocks the connections that tagged messages block, as far as there is room. True if any was.
#[inline(never)]
pub(super) fn run(state: &mut State) -> bool {
    state.sweeper.question.count = 0;
    let mut found = false;
    for lane in open_early_lanes(state) {
        rouse_untagged(state, lane);
        found |= sweep_for_parked(state, lane) | sweep_tagged(state, lane);
    }
    let sweeper = &mut state.sweeper;
    sweeper.interval = if found {
        1
    } else {
        (2 * sweeper.interval).clamp(1, LONGEST_INTERVAL)
    };
    sweeper.countdown = sweeper.interval
        + if found {
            0
        } else {
            PEEK_COST * sweeper.question.count
        };
    early::finish(state) | found
}

/// Untagged messages wait for this: a program that posts its receives late is then slowed down, not
/// copied for.
pub(super) fn on_patrol(state: &mut State) {
    if state.sweeper.lanes.is_empty() {
        return;
    }
    let is_waited_on = state
        .slots
        .iter()
        .any(|slot| matches!(slot.phase, Phase::Queued | Phase::Submitted));
    for lane in open_early_lanes(state) {
        let early = state.early(lane);
        early.tagged.stash.review(is_waited_on);
        early.untagged.stash.review(is_waited_on);
        while state.early(lane).untagged.stash.has_room(0)
            && take_blocked(state, lane, Pattern::UNTAGGED)
        {}
    }
    run(state);
}

/// Brings into the stash what a program's peek would have found in a socket.
pub(crate) fn before_peek(state: &mut State, lane: u32, request: &Request) {
    if state
        .lane(lane)
        .early
        .as_ref()
        .is_some_and(|early| early.takes_tagged)
        && !state.lane(lane).is_dead
    {
        let pattern = Pattern::of(request);
        let sender = state.lane(lane).sender(pattern.peer);
        if state
            .early(lane)
            .tagged
            .stash
            .find(&pattern, sender)
            .is_none()
        {
            sweep_tagged(state, lane);
            take_blocked(state, lane, pattern);
            early::finish(state);
        }
    }
}

fn open_early_lanes(state: &mut State) -> smallvec::SmallVec<[u32; 4]> {
    let is_open = |lane: &u32| {
        state.lanes[*lane as usize]
            .as_ref()
            .is_some_and(|lane| !lane.is_dead)
    };
    state
        .sweeper
        .lanes
        .iter()
        .copied()
        .filter(is_open)
        .collect()
}

/// A parked receive must not wait for the drain that it is parked behind, whose sender may have
/// stopped.
fn sweep_for_parked(state: &mut State, lane: u32) -> bool {
    let early = state.lanes[lane as usize]
        .iter()
        .flat_map(|lane| &lane.early);
    let parked = early.flat_map(|early| early.tagged.parked.iter().chain(&early.untagged.parked));
    let waiting = parked.filter(|(token, _)| state.phase(*token) == Phase::Queued);
    let patterns: Vec<_> = waiting.map(|(_, request)| Pattern::of(request)).collect();
    patterns.into_iter().fold(false, |found, pattern| {
        take_blocked(state, lane, pattern) | found
    })
}

fn sweep_tagged(state: &mut State, lane: u32) -> bool {
    let peers = state.lane(lane).peer_count();
    let mut drained = 0;
    while drained < MOST_DRAINS_PER_SWEEP {
        let early = state.early(lane);
        if !(early.takes_tagged && early.tagged.stash.has_room(peers)) {
            break;
        }
        let is_taken = match early.is_directed {
            true => take_from_a_peer(state, lane, peers),
            false => take_blocked(state, lane, Pattern::ANY_TAGGED),
        };
        if !is_taken {
            break;
        }
        drained += 1;
    }
    drained > 0
}

/// A stranger's message is left, because only the provider can tell that it is from a peer that is
/// inserted later.
fn take_from_a_peer(state: &mut State, lane: u32, peers: usize) -> bool {
    if peek_blocked(state, lane, Pattern::ANY_TAGGED).is_none() {
        return false;
    }
    let first = state.early(lane).last_sender;
    (0..peers).map(|step| (first + step) % peers).any(|place| {
        state.early(lane).last_sender = place;
        let peer = state.lane(lane).raw_peer(place);
        peer.is_some_and(|peer| {
            take_blocked(
                state,
                lane,
                Pattern {
                    peer,
                    ..Pattern::ANY_TAGGED
                },
            )
        })
    })
}

/// True if a message is now in the stash, or on its way there.
fn take_blocked(state: &mut State, lane: u32, pattern: Pattern) -> bool {
    let len = if pattern.is_tagged {
        peek_blocked(state, lane, pattern)
    } else {
        Some(ROOM_FOR_UNTAGGED)
    };
    let Some(pages) = len.and_then(take_pages) else {
        return false;
    };
    let context = new_context();
    let sink = state.lane(lane).sink;
    let request = Request {
        start: pages.start(),
        len: pages.len(),
        sinks: sink.iov_len > 0,
        ..request(pattern, 0)
    };
    let ep = state.lane(lane).setup.ep;
    // SAFETY: the endpoint is open and serialized. The lane keeps the pages until the drain ends,
    // or it has closed.
    if unsafe { request.submit(ep, &sink, ptr::without_provenance_mut(context)) } != 0 {
        give_back(pages);
        return false;
    }
    state
        .early(lane)
        .kind(pattern.is_tagged)
        .drains
        .push(Drain { context, pages });
    early::count_detour(state, lane);
    // SAFETY: the endpoint is open and serialized.
    unsafe { sys::fi_cancel(ep.cast(), ptr::without_provenance_mut::<c_void>(context)) };
    // No answer means that the rest of the message is still to come.
    await_answer(state, context) != Some(None)
}

/// The length of a message that blocks some connection of the domain.
fn peek_blocked(state: &mut State, lane: u32, pattern: Pattern) -> Option<usize> {
    let context = new_context();
    let ep = state.lane(lane).setup.ep;
    let no_sink = iovec {
        iov_base: ptr::null_mut(),
        iov_len: 0,
    };
    // SAFETY: the endpoint is open and serialized, and a peek has no buffer.
    let code = unsafe {
        request(pattern, sys::FI_PEEK).submit(ep, &no_sink, ptr::without_provenance_mut(context))
    };
    (code == 0).then(|| await_answer(state, context))??
}

/// The provider answers during the call, so the answer is in the queue if there is one.
fn await_answer(state: &mut State, context: usize) -> Option<Option<usize>> {
    let question = &mut state.sweeper.question;
    *question = Question {
        context,
        answer: None,
        is_open: true,
        count: question.count.saturating_add(1),
    };
    // "Nothing" comes as an error, which can be read without the system call that progress takes.
    state.read_error(-sys::FI_EAVAIL as isize);
    for _ in 0..MOST_READS {
        if state.sweeper.question.answer.is_some() || !state.read_batch() {
            break;
        }
    }
    state.sweeper.question.is_open = false;
    state.sweeper.question.answer
}

/// A new untagged receive rouses only the first blocked connection of the domain, which may be
/// another endpoint's. One for several messages rouses all, also on a context that has no
/// connections and so can take nothing.
fn rouse_untagged(state: &mut State, lane: u32) {
    let domain = state.early(lane).domain;
    let mut attributes = sys::fi_rx_attr {
        op_flags: sys::FI_MULTI_RECV,
        ..Default::default()
    };
    let mut context = ptr::null_mut();
    let mark = ptr::without_provenance_mut(new_context());
    // SAFETY: the domain outlives its open endpoint, and is either serialized by the queue's lock
    // or safe for threads. The receive has no buffer, and its context has no queue to report it to.
    unsafe {
        if sys::fi_srx_context(domain, &mut attributes, &mut context, mark) == 0 {
            sys::fi_recv(
                context,
                ptr::null_mut(),
                0,
                ptr::null_mut(),
                sys::FI_ADDR_UNSPEC,
                ptr::null_mut(),
            );
            sys::fi_close(context.cast());
        }
    }
}

/// Looks at a completion before it is recorded.
///
/// # Safety
/// `raw` is an entry in this queue's format.
#[inline]
pub(super) unsafe fn screen(
    state: &mut State,
    raw: *const sys::fi_cq_data_entry,
    source: sys::fi_addr_t,
) {
    // SAFETY: the caller's contract.
    let sys::fi_cq_data_entry {
        op_context,
        len,
        data,
        flags,
        ..
    } = unsafe { *raw };
    if !is_own(op_context.addr()) {
        if state.sweeper.counts && flags & sys::FI_RECV != 0 {
            if let Some(index) = state.find(op_context.addr()) {
                early::count_receive(state, index, true);
            }
        }
        return;
    }
    let Some((lane, is_tagged, mut pages)) = end_drain(state, op_context.addr(), Some(len)) else {
        return;
    };
    let tag = if is_tagged {
        // SAFETY: a queue with tagged receives has the tagged format.
        unsafe { (*raw.cast::<sys::fi_cq_tagged_entry>()).tag }
    } else {
        0
    };
    let body = if len > LONGEST_COPY.min(pages.len()) {
        pages.truncate(len);
        Body::Long(pages)
    } else {
        // SAFETY: the provider has written so many bytes, and is done with the pages.
        let bytes = unsafe { std::slice::from_raw_parts(pages.start(), len) }.into();
        give_back(pages);
        Body::Short(bytes)
    };
    let header = Header {
        len,
        tag,
        data,
        flags,
        sender: state.lane(lane).sender(source),
    };
    state.lane(lane).note_contact(source);
    state
        .waiters
        .debug(|| format!("keeping an early message of {len} bytes, which blocked its connection"));
    early::admit(state, lane, is_tagged, Message { header, body });
}

/// Whether an error is that of a peek or drain. A message whose connection broke halfway was never
/// sent.
pub(super) fn absorb_error(state: &mut State, context: usize) -> bool {
    if !is_own(context) {
        return false;
    }
    // Any other may have filled many pages.
    let was_cancelled = state.sweeper.question.context == context && state.sweeper.question.is_open;
    if let Some((_, _, pages)) = end_drain(state, context, None).filter(|_| was_cancelled) {
        give_back(pages);
    }
    true
}

/// Notes the answer, and gives the lane, the kind and the pages if the context is a drain's.
fn end_drain(
    state: &mut State,
    context: usize,
    len: Option<usize>,
) -> Option<(u32, bool, Mapping)> {
    if state.sweeper.question.context == context {
        state.sweeper.question.answer = Some(len);
    }
    for place in 0..state.sweeper.lanes.len() {
        let lane = state.sweeper.lanes[place];
        for is_tagged in [true, false] {
            let drains = &mut state.early(lane).kind(is_tagged).drains;
            if let Some(place) = drains.iter().position(|drain| drain.context == context) {
                return Some((lane, is_tagged, drains.swap_remove(place).pages));
            }
        }
    }
    None
}

fn request(pattern: Pattern, flags: u64) -> Request {
    let verb = if pattern.is_tagged {
        Verb::TaggedReceive
    } else {
        Verb::Receive
    };
    Request {
        verb,
        flags,
        peer: pattern.peer,
        tag_or_address: pattern.tag,
        ignore_or_key: pattern.ignore,
        ..Request::EMPTY
    }
}

//! What an endpoint can do, and the checks that keep everything else from the provider.
#![allow(unsafe_code)]

use super::spec::Spec;
use crate::{
    discovery::{Caps, EndpointType, Info, Limit, Mode},
    error::{Error, Result},
    ffi::{
        option::EndpointOption,
        request::{Verb, is_implemented},
    },
    memory::{Access, Window},
    provider::shm::Transfers,
};
use libfabric_sys as sys;

const VERBS: [Verb; Verb::COUNT] = {
    use Verb::*;
    [
        Receive,
        TaggedReceive,
        Send,
        TaggedSend,
        Write,
        Read,
        Atomic,
        FetchAtomic,
        CompareAtomic,
    ]
};

pub(crate) struct Limits {
    pub(super) verbs: [VerbLimits; Verb::COUNT],
    /// The largest immediate data; 0 if there is none.
    pub(super) largest_data: u64,
    pub(super) remote_pieces: usize,
    /// How many transmits `try_post` may have under way, if the provider itself never refuses one.
    pub(super) most_tried: Option<usize>,
    /// The bits that the provider lacks, or that mark the messages of collectives, whose contexts
    /// it takes for its own.
    pub(crate) reserved_tags: u64,
    pub(super) takes_masks: bool,
    pub(crate) needs_registration: bool,
    pub(super) needs_real_contexts: bool,
}

/// Lengths are in bytes. A length *below* 0 means never.
#[derive(Clone, Copy, Default)]
pub(crate) struct VerbLimits {
    /// The fast path takes ordinary memory below this length.
    pub(super) fast_host_below: usize,
    pub(super) fast_registered_below: usize,
    /// It takes a read, or a transmit that completes on delivery, above this length.
    pub(super) fast_answered_above: usize,
    pub(super) inject_below: usize,
    /// Zero unless `really_injects`.
    pub(super) fast_inject_below: usize,
    /// Injecting is the better way below this length.
    pub(super) inject_unasked_below: usize,
    /// Otherwise an inject goes as a plain transmit: the provider has no such call, or closing must
    /// know of it.
    pub(super) really_injects: bool,
    pub(super) is_directed: bool,
    pub(super) is_available: bool,
    pub(crate) longest: usize,
    pub(super) pieces: usize,
    /// What the provider needs before each message.
    pub(crate) prefix: usize,
}

fn caps_for(verb: Verb) -> Caps {
    match verb {
        Verb::Receive => Caps::MSG | Caps::RECV,
        Verb::TaggedReceive => Caps::TAGGED | Caps::RECV,
        Verb::Send => Caps::MSG | Caps::SEND,
        Verb::TaggedSend => Caps::TAGGED | Caps::SEND,
        Verb::Write => Caps::RMA | Caps::WRITE,
        Verb::Read => Caps::RMA | Caps::READ,
        Verb::Atomic => Caps::ATOMIC | Caps::WRITE,
        Verb::FetchAtomic | Verb::CompareAtomic => Caps::ATOMIC | Caps::READ,
    }
}

fn breaks_tags(info: &Info) -> bool {
    info.endpoint_type() == EndpointType::Msg && info.quirks().has_no_tags_on_connections
}

fn breaks_fetching(info: &Info, verb: Verb) -> bool {
    matches!(verb, Verb::FetchAtomic | Verb::CompareAtomic)
        && info.quirks().breaks_on_fetching_atomics
}

fn has_collective_tags(info: &Info) -> bool {
    info.quirks().has_software_collectives && info.caps().contains(Caps::COLLECTIVE)
}

fn reserved_tags(info: &Info) -> u64 {
    // From libfabric 2.0 the smallest values name formats (`FI_TAG_MPI`, `FI_TAG_CCL`), and are no
    // masks.
    let lacking = if info.tag_format() > 2 {
        !(u64::MAX >> info.tag_format().leading_zeros())
    } else {
        0
    };
    lacking | u64::from(has_collective_tags(info)) << 63
}

impl Limits {
    /// `caps` are those of `info` that this endpoint has.
    ///
    /// # Safety
    /// `ep` is enabled and serialized.
    pub(super) unsafe fn of(ep: *mut sys::fid_ep, info: &Info, caps: Caps) -> Self {
        let mode = info.mode();
        let quirks = info.quirks();
        let caps = if breaks_tags(info) {
            caps - Caps::TAGGED
        } else {
            caps
        };
        let needs_registration = info.needs_registration();
        let needs_real_contexts = mode.intersects(Mode::CONTEXT | Mode::CONTEXT2);
        let ask = |option: EndpointOption<usize>, stated: usize| {
            // SAFETY: the caller's contract.
            unsafe { option.get(ep.cast()) }.map_or(stated, |own| own.min(stated))
        };
        let verbs = VERBS.map(|verb| {
            if !caps.contains(caps_for(verb))
                || breaks_fetching(info, verb)
                // SAFETY: the caller's contract.
                || !unsafe { is_implemented(ep, verb) }
            {
                return VerbLimits::default();
            }
            let (longest, inject) = match verb {
                Verb::Receive | Verb::Send => (
                    EndpointOption::MAX_MESSAGE_SIZE,
                    EndpointOption::INJECT_MESSAGE_SIZE,
                ),
                Verb::TaggedReceive | Verb::TaggedSend => (
                    EndpointOption::MAX_TAGGED_SIZE,
                    EndpointOption::INJECT_TAGGED_SIZE,
                ),
                Verb::Write | Verb::Read => (
                    EndpointOption::MAX_RMA_SIZE,
                    EndpointOption::INJECT_RMA_SIZE,
                ),
                _ => (
                    EndpointOption::MAX_ATOMIC_SIZE,
                    EndpointOption::INJECT_ATOMIC_SIZE,
                ),
            };
            let longest = ask(longest, info.max_message_size()).clamp(1, isize::MAX as usize);
            let is_capped = verb == Verb::Send && quirks.overruns_multi_receive;
            let longest = if is_capped {
                longest.min(crate::port::multi_receive::TAIL)
            } else {
                longest
            };
            let longest = match (verb, quirks.longest_atomic) {
                (Verb::CompareAtomic, Some(most)) => longest.min(most / 2),
                (Verb::Atomic | Verb::FetchAtomic, Some(most)) => longest.min(most),
                _ => longest,
            };
            let injects = matches!(
                verb,
                Verb::Send | Verb::TaggedSend | Verb::Write | Verb::Atomic
            );
            let own_size = if injects {
                ask(inject, info.inject_size())
            } else {
                0
            };
            // A provider that injects only messages still takes a write of the stated size, as a
            // plain one.
            let inject_size = if injects && own_size == 0 {
                info.inject_size()
            } else {
                own_size
            }
            .min(longest);
            let is_request = verb.is_atomic() && quirks.cannot_close_on_request;
            let really_injects = own_size > 0 && !quirks.cannot_close_on_inject && !is_request;
            let inject_below = if inject_size > 0 { inject_size + 1 } else { 0 };
            let has_prefix = mode.contains(Mode::MSG_PREFIX)
                && (verb.is_receive() || !info.sends_without_prefix());
            let prefix = if has_prefix {
                info.limit(Limit::MessagePrefixSize)
            } else {
                0
            };
            let is_used_up = verb.is_receive() && mode.contains(Mode::RX_CQ_DATA);
            let is_rationed =
                quirks.drops_transmits_when_full || quirks.transmits_per_domain.is_some();
            let is_mediated = if verb.is_receive() {
                info.cannot_cancel() || quirks.needs_repairs
            } else {
                is_rationed
            };
            let is_fast = !is_mediated
                && prefix == 0
                && !needs_real_contexts
                && !is_used_up
                && !verb.is_atomic();
            let directed = match verb {
                Verb::TaggedReceive => Caps::DIRECTED_RECV | Caps::TAGGED_DIRECTED_RECV,
                _ if quirks.ignores_untagged_source => Caps::empty(),
                _ => Caps::DIRECTED_RECV,
            };
            VerbLimits {
                fast_host_below: if is_fast && !needs_registration {
                    longest + 1
                } else {
                    0
                },
                fast_registered_below: if is_fast { longest + 1 } else { 0 },
                fast_answered_above: 0,
                inject_below,
                fast_inject_below: if really_injects { inject_below } else { 0 },
                inject_unasked_below: if quirks.injects_at_once && really_injects {
                    inject_below
                } else {
                    0
                },
                really_injects,
                is_directed: caps.intersects(directed),
                is_available: true,
                longest,
                pieces: info
                    .limit(if verb.is_receive() {
                        Limit::ReceiveIovLimit
                    } else {
                        Limit::TransmitIovLimit
                    })
                    .max(1),
                prefix,
            }
        });
        let data_bits = 8 * info.limit(Limit::ImmediateDataSize).min(8) as u32;
        let largest_data = u64::MAX.checked_shr(64 - data_bits).unwrap_or(0);
        let remote_pieces = info.limit(Limit::RmaIovLimit).max(1);
        let most_tried = quirks
            .is_never_full
            .then(|| info.limit(Limit::TransmitQueueSize).max(1));
        Self {
            verbs,
            largest_data,
            remote_pieces,
            most_tried,
            takes_masks: !quirks.mixes_up_masks,
            reserved_tags: reserved_tags(info),
            needs_registration,
            needs_real_contexts,
        }
    }

    /// Sends down the slow path what `transfers` must see.
    pub(super) fn defer_to(&mut self, transfers: &Transfers, info: &Info) {
        let always_delivers = info.transmit_flags().bits() & sys::FI_DELIVERY_COMPLETE != 0;
        let sees_all = transfers.sees_answered_transmits();
        for (limits, verb) in self
            .verbs
            .iter_mut()
            .zip(VERBS)
            .filter(|(_, verb)| !verb.is_receive())
        {
            if sees_all || (verb.is_rma() && transfers.misses_refusals()) {
                limits.fast_answered_above = usize::MAX;
                if sees_all || always_delivers {
                    let below = if always_delivers {
                        0
                    } else {
                        limits.inject_unasked_below
                    };
                    limits.fast_host_below = limits.fast_host_below.min(below);
                    limits.fast_registered_below = limits.fast_registered_below.min(below);
                }
            }
        }
    }

    /// Sends every transmit down the slow path.
    pub(super) fn without_fast_transmits(mut self) -> Self {
        for (limits, _) in self
            .verbs
            .iter_mut()
            .zip(VERBS)
            .filter(|(_, verb)| !verb.is_receive())
        {
            limits.fast_host_below = 0;
            limits.fast_registered_below = 0;
        }
        self
    }

    /// Makes an injected write go as a plain one.
    pub(super) fn without_injected_writes(mut self) -> Self {
        let limits = &mut self.verbs[Verb::Write as usize];
        limits.really_injects = false;
        limits.fast_inject_below = 0;
        self
    }

    #[inline(always)]
    pub(crate) fn of_verb(&self, verb: Verb) -> &VerbLimits {
        &self.verbs[verb as usize]
    }

    #[inline(always)]
    pub(super) fn carries(&self, data: u64) -> bool {
        self.largest_data != 0 && data <= self.largest_data
    }

    fn transmits(&self) -> bool {
        VERBS
            .iter()
            .any(|&verb| !verb.is_receive() && self.of_verb(verb).is_available)
    }

    pub(crate) fn check_available(&self, info: &Info, verb: Verb) -> Result<()> {
        let provider = info.provider();
        let call = verb.call();
        let needed = caps_for(verb);
        Err(Error::unsupported(match self.of_verb(verb).is_available {
            true => return Ok(()),
            false if needed.contains(Caps::TAGGED) && breaks_tags(info) => {
                format!("on a {provider} connection, a tagged message would crash its receiver")
            }
            false if breaks_fetching(info, verb) => {
                format!("before libfabric 2.6, {call} crashes {provider}")
            }
            false if verb.is_receive() && info.receive_contexts().is_none() && self.transmits() => {
                "this endpoint's messages arrive in its `SharedReceiveContext`".into()
            }
            false => format!(
                "{call} needs {needed}, which this {provider} endpoint lacks; ask for it in the hints"
            ),
        }))
    }

    /// `len` and `pieces` are the buffer's.
    pub(crate) fn check(&self, info: &Info, spec: &Spec, len: usize, pieces: usize) -> Result<()> {
        let verb = spec.verb;
        let limits = self.of_verb(spec.verb);
        let provider = info.provider();
        let lacks = |what: &str| {
            Err(Error::unsupported(format!(
                "this {provider} endpoint {what}"
            )))
        };
        let exceeds = |what: &str, most: usize, given: usize| {
            Err(Error::invalid(format!(
                "{} on {provider} takes at most {most} {what}, not {given}",
                verb.call()
            )))
        };
        self.check_available(info, verb)?;
        match () {
            () if len > limits.longest && !verb.is_receive() && !verb.is_rma() => {
                exceeds("bytes", limits.longest, len)
            }
            () if pieces > limits.pieces && !spec.is_remote() => {
                exceeds("pieces", limits.pieces, pieces)
            }
            () if spec.has(sys::FI_INJECT) && limits.inject_below == 0 => lacks("cannot inject"),
            () if spec.has(sys::FI_INJECT) && len >= limits.inject_below => {
                exceeds("bytes to inject", limits.inject_below - 1, len)
            }
            () if spec.has(sys::FI_REMOTE_CQ_DATA) && self.largest_data == 0 => {
                lacks("carries no immediate data")
            }
            () if spec.has(sys::FI_REMOTE_CQ_DATA)
                && verb.is_atomic()
                && info.quirks().has_no_data_on_atomics =>
            {
                lacks("carries no immediate data on atomics")
            }
            () if spec.has(sys::FI_REMOTE_CQ_DATA) && !self.carries(spec.data) => {
                let data = spec.data;
                let bits = self.largest_data.count_ones();
                Err(Error::invalid(format!(
                    "immediate data {data:#x} is wider than the {bits} bits that {provider} carries"
                )))
            }
            () if verb.is_receive() && spec.peer.is_some() && !limits.is_directed => {
                match info.caps().contains(Caps::DIRECTED_RECV) {
                    true => lacks("would ignore the source of an untagged receive; use a tag"),
                    false => lacks("needs FI_DIRECTED_RECV in the hints to receive from one peer"),
                }
            }
            () if spec.ignore != 0 && !self.takes_masks => lacks(
                "cannot ignore bits of a tag: before libfabric 1.22, receives then take the wrong messages",
            ),
            () if spec.tag >> 63 != 0 && has_collective_tags(info) => Err(Error::invalid(format!(
                "tag {:#x} has bit 63, which {provider} keeps for collectives",
                spec.tag
            ))),
            () if spec.tag & self.reserved_tags != 0 => {
                let tag = spec.tag;
                let bits = self.reserved_tags.count_zeros();
                Err(Error::invalid(format!(
                    "tag {tag:#x} is wider than the {bits} bits that {provider} matches"
                )))
            }
            () if spec.has(sys::FI_MULTICAST) && verb != Verb::Send => {
                lacks("sends no tagged message to a group")
            }
            () if spec.has(sys::FI_FENCE) && !info.caps().contains(Caps::FENCE) => {
                lacks("needs FI_FENCE in the hints for a fence")
            }
            () if spec.has(sys::FI_COMMIT_COMPLETE) && !info.caps().contains(Caps::RMA_PMEM) => {
                lacks("needs FI_RMA_PMEM in the hints to report a commit")
            }
            () if spec.has(sys::FI_MATCH_COMPLETE) && info.quirks().ignores_match_complete => {
                lacks("cannot report that a message has been matched")
            }
            () => Ok(()),
        }
    }
}

/// What a peer must allow for this operation.
#[inline(always)]
pub(super) fn access_for(spec: &Spec) -> Access {
    match spec.verb {
        Verb::Write | Verb::Atomic => Access::REMOTE_WRITE,
        Verb::Read => Access::REMOTE_READ,
        Verb::FetchAtomic if u32::from(spec.arithmetic.op) == sys::FI_ATOMIC_READ => {
            Access::REMOTE_READ
        }
        _ => Access::REMOTE_READ | Access::REMOTE_WRITE,
    }
}

pub(super) fn check_access(spec: &Spec, window: &Window) -> Result<()> {
    let missing = access_for(spec) - window.access;
    match missing.iter_names().next() {
        None => Ok(()),
        Some((name, _)) => {
            let message = format!(
                "{} needs {name}, which the remote region does not grant",
                spec.verb.call()
            );
            Err(Error::new(crate::ErrorKind::AccessDenied, message))
        }
    }
}

pub(super) fn check_fits(len: usize, room: usize) -> Result<()> {
    if len <= room {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the buffer has {len} bytes, and the remote region only {room}"
    )))
}

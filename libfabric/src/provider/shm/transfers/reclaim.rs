//! Taking back the buffers in an endpoint's file that a refused write, or a peer that has ended,
//! never returns.
//!
//! Nothing records whose a buffer is. So this waits for a moment when no peer that lives can have
//! any.

use super::{
    Provider,
    parts::{COMMAND_CREDIT, Pool, SEGMENT_CREDIT, Transfer},
};
use crate::provider::shm::{layout::Protocol, region::Region};

fn is_low(pool: Pool) -> bool {
    pool.free() <= pool.capacity() / 2
}

pub(super) fn reclaim(provider: &Provider, mut progress: impl FnMut()) {
    let own = provider.endpoint.region;
    if own.layout.is_early_v10 {
        return;
    }
    let protocol = provider.protocol();
    let lacks_credit = protocol == Protocol::V4
        && own.start.get::<usize>(COMMAND_CREDIT) <= own.command_ring().capacity() / 2;
    if !(lacks_credit || is_low(own.inject_pool()) || is_low(own.segment_pool())) {
        return;
    }
    let mut ended = Vec::new();
    provider
        .peers
        .visit_ended(|_| true, |peer| ended.push((peer.start, peer.pid())));
    // Each step that those peers left for this side is taken now, so their transfers touch no
    // buffer again.
    for _ in 0..2 {
        own.signal();
        progress();
    }
    let Some(_held) = own.lock().try_lock() else {
        return;
    };
    let is_idle = match own.command_queue() {
        Some(queue) => queue.has_handled(queue.reserved()),
        None => own.command_ring().read() == own.command_ring().written(),
    };
    let is_settled = |region: Region| region.transmits().is_empty();
    // From 2.5, a buffer that awaits an answer is in its sender's own file.
    let are_settled = || match protocol {
        Protocol::V10 => is_settled(own),
        _ => provider
            .peers
            .all(|peer| ended.contains(&(peer.start, peer.pid())) || is_settled(peer)),
    };
    if !(is_idle && are_settled()) {
        return;
    }
    // From 1.22, a message that awaits its receive has been copied out.
    let kept = if protocol == Protocol::V4 {
        provider.endpoint.kept_commands()
    } else {
        Vec::new()
    };
    let unread: Vec<_> = kept
        .into_iter()
        .map(Transfer)
        .filter(|transfer| transfer.is_message())
        .collect();
    let segments: Vec<_> = unread
        .iter()
        .flat_map(|message| message.segment_buffers())
        .collect();
    own.segment_pool().refill(&segments);
    own.inject_pool().refill(
        &unread
            .iter()
            .filter_map(|message| message.inject_buffer(own))
            .collect::<Vec<_>>(),
    );
    if protocol == Protocol::V4 {
        own.start.set(
            COMMAND_CREDIT,
            own.command_ring().capacity().saturating_sub(unread.len()),
        );
        own.start.set(SEGMENT_CREDIT, own.segment_pool().free());
    }
}

/// Before 1.22, a peer that has credit takes a buffer without looking whether there is one, and a
/// refusal returns only the credit. The provider stops after each refusal, so a small margin is
/// enough.
pub(super) fn limit_credit(own: Region) {
    const MARGIN: usize = 16;
    let most = || own.inject_pool().free().saturating_sub(MARGIN);
    let is_over = || own.start.get::<usize>(COMMAND_CREDIT) > most();
    while own.layout.protocol == Protocol::V4 && is_low(own.inject_pool()) && is_over() {
        if let Some(_held) = own.lock().try_lock().filter(|_| is_over()) {
            own.start.set(COMMAND_CREDIT, most());
        }
    }
}

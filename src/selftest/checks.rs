//! The checks. Both sides run the same code, and each ends by meeting the other.

use super::side::Side;
use libfabric::{
    Caps, Error, ErrorKind, Failed, Result,
    atomic::{IfEqual, Sum},
};

pub struct Check {
    pub name: &'static str,
    pub caps: Caps,
    pub run: fn(Side) -> Result<()>,
}

const fn check(name: &'static str, caps: Caps, run: fn(Side) -> Result<()>) -> Check {
    Check { name, caps, run }
}

pub const CHECKS: [Check; 11] = [
    check("sizes", Caps::MSG, sizes),
    check("tags", Caps::TAGGED, tags),
    check("early messages", Caps::TAGGED, early_messages),
    check("truncation", Caps::MSG, truncation),
    check("immediates on sends", Caps::MSG, immediates_on_sends),
    check("immediates on writes", Caps::RMA, immediates_on_writes),
    check("remote access", Caps::RMA, remote_access),
    check("dropped region", Caps::RMA, dropped_region),
    check("atomics", Caps::ATOMIC, atomics),
    check("cancellation", Caps::MSG, cancellation),
    check("close", Caps::MSG, close),
];

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|place| (place % 251 + len) as u8).collect()
}

fn expect(holds: bool, otherwise: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Other, otherwise))
    }
}

fn expect_failure<T, B>(result: Result<T, Failed<B>>, kind: ErrorKind) -> Result<()> {
    match result {
        Ok(_) => expect(
            false,
            &format!("an operation succeeded that should be {kind:?}"),
        ),
        Err(failed) => expect(
            failed.kind() == kind,
            &format!("expected {kind:?}, not {failed:?}"),
        ),
    }
}

/// One for each of the usual protocols, as far as the provider goes.
fn lengths(side: &Side) -> impl Iterator<Item = usize> + Clone {
    let info = side.endpoint.info();
    let all = [
        0,
        1,
        info.inject_size(),
        info.inject_size() + 1,
        60_000,
        4 << 20,
    ];
    all.into_iter()
        .filter(|&len| len <= info.max_message_size())
}

/// Sends `len` bytes each way, into buffers of `room`.
fn exchange(side: &Side, len: usize, room: usize) -> Result<()> {
    let incoming = side.endpoint.recv(vec![0u8; room]).post()?;
    side.partner.meet()?;
    let sent = side.endpoint.send(side.peer, pattern(len)).post()?;
    let received = incoming.wait_timeout(side.timeout);
    if len > room {
        expect_failure(received, ErrorKind::Truncated)?;
        // The sender may be told too, or not.
        drop(sent.wait_timeout(side.timeout));
    } else {
        expect(
            received?.message() == pattern(len),
            &format!("a message of {len} bytes has changed"),
        )?;
        sent.wait_timeout(side.timeout)?;
    }
    side.partner.meet()
}

fn sizes(side: Side) -> Result<()> {
    lengths(&side).try_for_each(|len| exchange(&side, len, len + 1))
}

fn tags(side: Side) -> Result<()> {
    let receive = |tag| side.endpoint.recv(vec![0u64]).tag(tag).post();
    let incoming = [(1, receive(1)?), (2, receive(2)?)];
    side.partner.meet()?;
    for tag in [2, 1] {
        side.endpoint
            .send(side.peer, vec![tag])
            .tag(tag)
            .post()?
            .wait_timeout(side.timeout)?;
    }
    for (tag, incoming) in incoming {
        let received = incoming.wait_timeout(side.timeout)?;
        expect(
            received.tag() == tag && received.message() == [tag],
            "a receive took another tag's message",
        )?;
    }
    side.partner.meet()
}

fn early_messages(side: Side) -> Result<()> {
    let messages: Vec<_> = (0..).zip(lengths(&side)).collect();
    for &(tag, len) in &messages {
        drop(
            side.endpoint
                .send(side.peer, pattern(len))
                .tag(tag)
                .post()?,
        );
    }
    side.partner.meet()?;
    for &(tag, len) in messages.iter().rev() {
        let received = side
            .endpoint
            .recv(vec![0u8; len])
            .tag(tag)
            .post()?
            .wait_timeout(side.timeout)?;
        expect(
            received.message() == pattern(len),
            &format!("an early message of {len} bytes has changed"),
        )?;
    }
    side.endpoint.flush(side.timeout)?;
    side.partner.meet()
}

fn truncation(side: Side) -> Result<()> {
    for len in lengths(&side).filter(|&len| len > 8) {
        exchange(&side, len, 8)?;
        exchange(&side, 8, 8)?;
    }
    Ok(())
}

fn immediates_on_sends(side: Side) -> Result<()> {
    let incoming = side.endpoint.recv(vec![0u8; 8]).post()?;
    side.partner.meet()?;
    side.endpoint
        .send(side.peer, pattern(8))
        .data(42)
        .post()?
        .wait_timeout(side.timeout)?;
    expect(
        incoming.wait_timeout(side.timeout)?.data() == Some(42),
        "the immediate data was lost",
    )?;
    side.partner.meet()
}

fn immediates_on_writes(side: Side) -> Result<()> {
    // Some providers use up a receive for it.
    let _spare = side.endpoint.recv(vec![0u8; 8]).post();
    let (own, theirs) = side.share(&[0])?;
    side.endpoint
        .write(side.peer, vec![7], &theirs)
        .data(42)
        .post()?
        .wait_timeout(side.timeout)?;
    side.endpoint
        .receive_queue()
        .wait_immediates(42, 1, side.timeout)?;
    expect(
        own.memory().to_vec(..)? == [7],
        "the immediate data came before its write",
    )?;
    side.partner.meet()
}

fn remote_access(side: Side) -> Result<()> {
    for len in [1, 1000, 200_000] {
        let elements: Vec<u64> = (1..=len).collect();
        let zeros = vec![0; elements.len()];
        let (own, theirs) = side.share(&zeros)?;
        side.endpoint
            .write(side.peer, elements.clone(), &theirs)
            .delivered()
            .post()?
            .wait_timeout(side.timeout)?;
        side.partner.meet()?;
        expect(
            own.memory().to_vec(..)? == elements,
            "a delivered write has not arrived",
        )?;
        let read = side
            .endpoint
            .read(side.peer, zeros, &theirs)
            .post()?
            .wait_timeout(side.timeout)?;
        expect(read == elements, "a read gave other bytes")?;
        side.partner.meet()?;
    }
    Ok(())
}

fn dropped_region(side: Side) -> Result<()> {
    let (own, theirs) = side.share(&[7])?;
    let read = || {
        side.endpoint
            .read(side.peer, vec![0], &theirs)
            .post()?
            .wait_timeout(side.timeout)
    };
    read()?;
    side.partner.meet()?;
    drop(own);
    side.partner.meet()?;
    let is_refused = read().is_err_and(|failed| failed.kind() != ErrorKind::TimedOut);
    expect(
        is_refused,
        "a read of a region that was dropped was not refused",
    )?;
    side.partner.meet()
}

fn atomics(side: Side) -> Result<()> {
    let (own, theirs) = side.share(&[40])?;
    let added_to = side
        .endpoint
        .fetch_atomic(side.peer, Sum, vec![2], &theirs)
        .post()?
        .wait_timeout(side.timeout)?;
    let replaced = side
        .endpoint
        .compare_atomic(side.peer, IfEqual, &[42], vec![7], &theirs)
        .post()?
        .wait_timeout(side.timeout)?;
    side.partner.meet()?;
    expect(
        [added_to, replaced, own.memory().to_vec(..)?] == [[40], [42], [7]],
        "an atomic gave a wrong value",
    )
}

fn cancellation(side: Side) -> Result<()> {
    let unwanted = side.endpoint.recv(vec![0u8; 8]).post()?;
    unwanted.cancel();
    expect_failure(unwanted.wait_timeout(side.timeout), ErrorKind::Cancelled)?;
    exchange(&side, 8, 8)
}

fn close(side: Side) -> Result<()> {
    exchange(&side, 8, 8)?;
    let pending = side.endpoint.recv(vec![0u8; 8]).post()?;
    drop(side.endpoint);
    expect_failure(pending.wait_timeout(side.timeout), ErrorKind::Closed)?;
    side.partner.meet()
}

//! The backlog and `more`, with the test layer deciding what the provider has room for.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

#[test]
fn batches_end_and_backlogs_keep_their_order() {
    with_layer(|layer| {
        for test in [
            a_batch_is_never_left_open,
            a_backlog_can_be_cancelled_in_part,
            refusals_reorder_nothing,
        ] {
            each(Caps::MSG, |info| test(layer, info));
        }
        assert_eq!(layer.get("more.closed"), 0);
        Ok(())
    });
}

fn expect(endpoint: &Endpoint, bytes: impl IntoIterator<Item = u8>) -> TestResult {
    for byte in bytes {
        assert_eq!(
            endpoint
                .recv(vec![0u8])
                .post()?
                .wait_timeout(LONG)?
                .message(),
            [byte]
        );
    }
    Ok(())
}

fn a_batch_is_never_left_open(layer: Layer, info: &Info) -> TestResult {
    let Pair {
        a, b, to_a, to_b, ..
    } = acquainted::<Shared>(info)?;
    let more = |byte: u8| a.send(to_b, vec![byte]).more().post();

    // The next operation never comes.
    drop([more(1)?, more(2)?]);
    assert_eq!(
        layer.get("more.open"),
        i64::from(info.provider() != "efa"),
        "all but efa are told of the batch"
    );
    expect(&b, [1, 2])?;
    assert_eq!(layer.get("more.open"), 0);

    // It is bad input.
    drop([more(3)?, more(4)?]);
    assert_fails(a.send(to_a, b"x").post(), InvalidInput, "");
    expect(&b, [3, 4])?;
    assert_eq!(layer.get("more.open"), 0);

    // The provider has no room for it at first.
    drop([more(5)?, more(6)?]);
    layer.set("eagain.next", 3);
    expect(&b, [5, 6])?;
    assert_eq!(layer.get("more.open"), 0);

    // It is cancelled, which is too late.
    let [_first, last] = [more(7)?, more(8)?];
    last.cancel();
    assert_eq!(layer.get("more.open"), 0);
    expect(&b, [7, 8])?;

    // It is for a peer with a backlog.
    let stalled = a.insert(&a.address()?)?;
    layer.set("eagain.peer", a.address_vector().raw_peer(stalled)? as i64);
    drop((
        a.send(stalled, b"x").post()?,
        more(9)?,
        more(10)?,
        a.send(stalled, b"x").post()?,
    ));
    assert_eq!(layer.get("more.open"), 0);
    expect(&b, [9, 10])?;

    // The endpoint closes.
    drop([more(11)?, more(12)?]);
    drop(a);
    layer.set("eagain.peer", -1);
    Ok(())
}

fn a_backlog_can_be_cancelled_in_part(layer: Layer, info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = acquainted::<Shared>(info)?;
    let itself = a.insert(&a.address()?)?;
    layer.set("eagain.peer", a.address_vector().raw_peer(to_b)? as i64);
    let mut sends: OpSet<_, _> = (0..200_u8)
        .map(|byte| (byte, a.send(to_b, vec![byte]).post().unwrap()))
        .collect();
    assert_delivers(&a, itself, &a);
    sends.cancel(|byte| byte % 2 == 0);
    for _ in 0..100 {
        let (byte, result) = sends
            .try_next()
            .expect("a cancel in the backlog takes effect at once");
        assert_eq!(returned(result, Cancelled, ""), [byte]);
    }
    layer.set("eagain.peer", -1);
    returned(a.send(to_b, vec![0u8]).try_post(), WouldBlock, "");
    expect(&b, (1..200).step_by(2))?;
    Ok(a.flush(LONG)?)
}

fn refusals_reorder_nothing(layer: Layer, info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(info)?;
    layer.set("eagain.percent", 40);
    let mut incoming = Vec::new();
    for number in 0..300_u32 {
        let send = a.send(to_b, vec![number]);
        let receive = b.recv(vec![0_u32]);
        incoming.push(
            if number % 4 == 0 {
                receive.more()
            } else {
                receive
            }
            .post()?,
        );
        drop(match number % 5 {
            0 | 1 => send.more().post(),
            2 => send.inject().post(),
            _ => send.post(),
        }?);
        if number % 7 == 0 {
            a.domain().progress()?;
        }
    }
    for (number, op) in (0..).zip(incoming) {
        assert_eq!(op.wait_timeout(LONG)?.message(), [number]);
    }
    layer.set("eagain.percent", 0);
    assert_eq!(layer.get("more.open"), 0);
    Ok(())
}

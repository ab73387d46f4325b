//! Several endpoints in one process.

use crate::exchange;
use libfabric::*;
use support::*;

#[test]
fn a_wait_can_sleep_on_a_queue_that_has_lost_an_endpoint() {
    // The variable makes a use of freed memory crash.
    isolated_under(&[], &[("MALLOC_PERTURB_", "165")], || {
        on(&["tcp;ofi_rxm", "tcp", "sockets", "shm"], Caps::MSG, |info| {
            let pair = Pair::open(info)?;
            let queue = pair.b.receive_queue();
            drop(Endpoint::builder(&pair.domain).queue(&queue).open()?);
            assert_fails(queue.wait_event(SHORT), ErrorKind::TimedOut, "no event");
            exchange(&pair)
        });
        Ok(())
    });
}

#[test]
fn a_long_reply_reaches_the_endpoint_that_spoke_first() {
    on(&["shm"], Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV, |info| {
        let Pair { a, b, to_a, to_b, .. } = Pair::open(info)?;
        let itself = a.insert(&a.address()?)?;
        for (from, to, peer, source, len) in
            [(&a, &b, to_b, to_a, 4), (&b, &a, to_a, to_b, 1 << 20), (&a, &a, itself, itself, 1 << 20)]
        {
            let incoming = to.recv(vec![0u8; len]).tag(1).source(source).post()?;
            from.send(peer, pattern(len, 1)).tag(1).post()?.wait_timeout(LONG)?;
            let received = incoming.wait_timeout(LONG)?;
            assert!(received.message() == pattern(len, 1));
            assert_eq!(received.source(), Some(source));
        }
        Ok(())
    });
}

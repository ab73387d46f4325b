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

#[test]
fn a_neighbour_is_not_inserted_under_another_scheme() {
    on(&["shm"], Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let (a, b) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
        let own = b.address()?.to_string();
        assert_fails(a.insert(&own.replace("fi_shm", "fi_ns").parse()?), ErrorKind::InvalidInput, &own);
        Ok(())
    });
}

#[test]
fn an_endpoint_whose_file_cannot_be_made_is_refused() {
    isolated(|| {
        for name in ["a/b", &"n".repeat(255)] {
            let domain = Domain::open(&hints("shm").source(name, "1").first()?)?;
            assert_fails(Endpoint::open(&domain), ErrorKind::InvalidInput, "1 to 200 bytes, and no `/`");
        }
        let domain = Domain::open(&info("shm", Caps::MSG))?;
        // SAFETY: the limit is a whole structure.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 64 }) }, 0);
        let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).take(64).collect();
        assert_contains(Endpoint::open(&domain).unwrap_err(), "cannot make a file in /dev/shm");
        Ok(())
    });
}

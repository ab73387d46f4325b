//! Peek, claim and discard.

use crate::{RXD, RXM, reliable};
use libfabric::*;
use support::*;

const LENS: [usize; 6] = [0, 5, 3000, 20_000, 100_000, 1 << 20];

fn can_peek(info: &Info) -> bool {
    info.provider() != "shm" || version() >= Version::new(1, 22)
}

fn where_peek_works(caps: Caps, test: impl Fn(&Pair) -> TestResult) {
    on(&reliable(), Caps::TAGGED | caps, |info| {
        let pair = Pair::open(info)?;
        if can_peek(info) {
            return test(&pair);
        }
        assert_fails(
            pair.b.peek(1).try_wait(),
            ErrorKind::Unsupported,
            "reports no miss",
        );
        assert_fails(
            pair.b.peek(1).claim().wait(),
            ErrorKind::Unsupported,
            "reports no miss",
        );
        Ok(())
    });
}

fn where_claims_work(test: impl Fn(&Pair) -> TestResult) {
    where_peek_works(Caps::empty(), |pair| {
        let sends_segments = match pair.b.info().provider() {
            RXM => version() >= Version::new(1, 18),
            other => other == "verbs;ofi_rxm",
        };
        if !sends_segments || version() >= Version::new(2, 0) {
            return test(pair);
        }
        assert_fails(
            pair.b.peek(1).claim().try_wait(),
            ErrorKind::Unsupported,
            "only the first segment",
        );
        Ok(())
    });
}

#[test]
fn a_peek_shows_a_message_and_leaves_it() {
    where_peek_works(Caps::empty(), |Pair { a, b, to_b, .. }| {
        assert!(b.peek(0x17).try_wait()?.is_none());
        assert_fails(
            b.peek(0x17).wait_timeout(SHORT),
            ErrorKind::TimedOut,
            "no such message",
        );
        for len in LENS {
            let sent = a.send(*to_b, pattern(len, 1)).tag(0x17).post()?;
            let seen = b.peek(0x10).ignore(0xf).wait_timeout(LONG)?;
            assert_eq!(
                (seen.byte_len(), seen.tag(), seen.data()),
                (len, 0x17, None)
            );
            assert!(b.peek(0x18).try_wait()?.is_none());
            assert_eq!(smol::block_on(b.peek(0x17))?.byte_len(), len);
            assert!(
                b.recv(vec![0u8; len])
                    .tag(0x17)
                    .post()?
                    .wait_timeout(LONG)?
                    .message()
                    == pattern(len, 1)
            );
            sent.wait_timeout(LONG)?;
        }
        assert!(b.receive_queue().try_event().is_none());
        Ok(())
    });
}

#[test]
fn rxm_claims_only_where_it_sends_no_segments() -> TestResult {
    let endpoint = Endpoint::open(&Domain::open(&info(RXM, Caps::TAGGED | Caps::COLLECTIVE))?)?;
    match endpoint.peek(1).claim().try_wait() {
        claim if version() >= Version::new(2, 0) => assert!(claim?.is_none()),
        refused => assert_fails(refused, ErrorKind::Unsupported, "only the first segment"),
    }
    Ok(())
}

#[test]
fn rxd_peeks_and_is_refused_a_claim() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&info(RXD, Caps::TAGGED))?;
    for len in [5, 100_000] {
        let sent = a.send(to_b, pattern(len, 1)).tag(3).post()?;
        assert_eq!(b.peek(3).wait_timeout(LONG)?.byte_len(), len);
        assert_fails(
            b.peek(3).claim().try_wait(),
            ErrorKind::Unsupported,
            "crashes with several claims",
        );
        assert!(
            b.recv(vec![0u8; len])
                .tag(3)
                .post()?
                .wait_timeout(LONG)?
                .message()
                == pattern(len, 1)
        );
        sent.wait_timeout(LONG)?;
    }
    Ok(())
}

#[test]
fn a_claimed_message_goes_only_to_its_claim() {
    where_claims_work(|Pair { a, b, to_b, .. }| {
        for len in LENS {
            let sent = a.send(*to_b, pattern(len, 1)).tag(3).post()?;
            let claim = b.peek(0).ignore(0xff).claim().wait_timeout(LONG)?;
            assert_eq!(claim.preview().byte_len(), len);
            assert!(b.peek(3).try_wait()?.is_none());
            let rival = b.recv(vec![0u8; 8]).tag(3).post()?;

            let received = claim.recv(vec![0u8; len + 1]).post()?.wait_timeout(LONG)?;
            assert!(
                received.message() == pattern(len, 1) && received.tag() == 3,
                "{len} bytes"
            );
            sent.wait_timeout(LONG)?;
            let _next = a.send(*to_b, b"next".to_vec()).tag(3).post()?;
            assert_eq!(rival.wait_timeout(LONG)?.message(), b"next");
        }
        Ok(())
    });
}

#[test]
fn claims_are_received_in_any_order_and_in_every_way() {
    where_claims_work(|Pair { a, b, to_b, .. }| {
        let _sent = (0..4u8)
            .map(|index| a.send(*to_b, vec![index; 4]).tag(3).post())
            .collect::<Result<Vec<_>, _>>()?;
        let [first, second, third, fourth] =
            [(); 4].map(|()| b.peek(3).claim().wait_timeout(LONG).unwrap());
        let mut borrowed = [9u8; 4];
        let mut scoped = [9u8; 4];
        assert_fails(
            fourth.recv(vec![0u8; 2]).wait(),
            ErrorKind::Truncated,
            "the buffer has 2 bytes",
        );
        third.recv(&mut borrowed).wait()?;
        scope(|scope| first.recv(&mut scoped).post_in(scope)?.wait().map(drop))?;
        let awaited = smol::block_on(second.recv(vec![0u8; 4]).into_future())?;
        assert_eq!(
            (scoped, awaited.message(), borrowed),
            ([0; 4], &[1; 4][..], [2; 4])
        );
        Ok(())
    });
}

#[test]
fn a_discarded_message_is_gone_and_its_send_completes() {
    where_claims_work(|Pair { a, b, to_b, .. }| {
        let ways: [fn(Claim); 3] = [
            |claim| claim.discard().unwrap(),
            drop,
            |claim| drop(claim.recv(vec![0u8; 1 << 20]).post()),
        ];
        for (len, discard) in LENS.into_iter().flat_map(|len| ways.map(|way| (len, way))) {
            let sent = a.send(*to_b, pattern(len, 1)).tag(3).post()?;
            discard(b.peek(3).claim().wait_timeout(LONG)?);
            sent.wait_timeout(LONG)
                .map_err(|failed| format!("{len} bytes: {failed}"))?;
            let _next = a.send(*to_b, b"next".to_vec()).tag(3).post()?;
            assert_eq!(
                b.recv(vec![0u8; 8])
                    .tag(3)
                    .post()?
                    .wait_timeout(LONG)?
                    .message(),
                b"next"
            );
        }
        assert!(b.receive_queue().try_event().is_none());
        Ok(())
    });
}

#[test]
fn a_peek_can_name_its_sender() {
    where_peek_works(
        Caps::DIRECTED_RECV,
        |Pair {
             domain,
             a,
             b,
             to_a,
             to_b,
         }| {
            let silent = Endpoint::open(domain)?;
            let to_silent = b.insert(&silent.address()?)?;
            let _sent = a.send(*to_b, vec![1u8]).tag(3).post()?;
            assert_eq!(b.peek(3).source(*to_a).wait_timeout(LONG)?.byte_len(), 1);
            assert!(b.peek(3).source(to_silent).try_wait()?.is_none());
            assert_fails(
                b.peek(3).source(*to_b).try_wait(),
                ErrorKind::InvalidInput,
                "another address vector",
            );
            Ok(())
        },
    );
}

#[test]
fn a_claim_keeps_its_endpoint_and_its_context() {
    with_layer(|layer| {
        layer.set("demand.mr_local", 1).set("demand.context2", 1);
        for provider in ["tcp", "sockets"] {
            let Pair { a, b, to_b, .. } = Pair::open(&info(provider, Caps::TAGGED))?;
            let _sent = [1u8, 2].map(|byte| a.send(to_b, vec![byte; 4]).tag(3).post().unwrap());
            let [kept, dropped] = [(); 2].map(|()| b.peek(3).claim().wait_timeout(LONG).unwrap());
            // More than there are contexts at first.
            for _ in 0..2000 {
                assert!(b.peek(3).claim().try_wait()?.is_none());
            }
            drop((b, dropped));
            layer.set("eagain.next", 3);
            let op = kept.recv(vec![0u8; 4]).post()?;
            op.cancel();
            assert_eq!(op.wait_timeout(LONG)?.message(), [1; 4]);
        }
        Ok(())
    });
}

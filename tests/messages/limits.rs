//! What is past a limit is refused with its buffer, and what is just within it works.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

fn with_datagrams(test: impl Fn(&Info) -> TestResult) {
    everywhere(Caps::MSG, &test);
    test(&udp().unwrap()).unwrap();
}

#[test]
fn injection_ends_at_its_limit() {
    with_datagrams(|info| {
        let Pair { a, b, to_b, .. } = acquainted::<Shared>(info)?;
        let most = info.inject_size();
        for len in [most + 1, 1 << 20] {
            let send = || a.send(to_b, pattern(len, 1)).inject();
            let why = format!("not {len}");
            assert!(returned(send().post(), InvalidInput, &why) == pattern(len, 1));
            returned(send().delivered().more().try_post(), InvalidInput, &why);
            returned(
                a.send(to_b, (vec![0u8], vec![0; len - 1])).inject().wait(),
                InvalidInput,
                &why,
            );
        }
        let incoming = b.recv(vec![0u8; most]).post()?;
        let mut message = pattern(most, 2);
        a.send(to_b, &message).inject().wait()?;
        message.fill(0);
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(most, 2));
        Ok(())
    });
}

#[test]
fn pieces_end_at_their_limit() {
    with_datagrams(|info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let sent = info.limit(Limit::TransmitIovLimit);
        let filled = info.limit(Limit::ReceiveIovLimit);
        let pieces = |count| Vectored(vec![vec![0u8; 4]; count]);
        for extra in [1, 200] {
            let why = |most| format!("at most {most} pieces, not {}", most + extra);
            assert_eq!(
                returned(
                    a.send(to_b, pieces(sent + extra)).post(),
                    InvalidInput,
                    &why(sent)
                ),
                pieces(sent + extra)
            );
            returned(
                b.recv(pieces(filled + extra)).post(),
                InvalidInput,
                &why(filled),
            );
        }
        for len in [840, 84_000, 840_000]
            .into_iter()
            .filter(|&len| len <= info.max_message_size())
        {
            for count in [2, filled] {
                let message = pattern(len, 3);
                let incoming = b
                    .recv(Vectored(vec![vec![0u8; len / count]; count]))
                    .post()?;
                a.send(to_b, Vectored(message.chunks(len / sent).collect()))
                    .wait()?;
                assert!(
                    incoming.wait_timeout(LONG)?.into_buffer().0.concat() == message,
                    "{len} in {count}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn an_empty_message_is_a_message() {
    with_datagrams(|info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let no_pieces = || Vectored(Vec::<Vec<u8>>::new());
        let incoming = [
            b.recv(no_pieces()).post()?,
            b.recv(Vectored(vec![vec![]; 200])).post()?,
        ];
        a.send(to_b, no_pieces()).post()?.wait_timeout(LONG)?;
        a.send(to_b, Vec::<u64>::new()).inject().wait()?;
        for op in incoming {
            assert_eq!(op.wait_timeout(LONG)?.byte_len(), 0);
        }
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn truncation_reads_the_same_everywhere_and_stays_in_the_buffer() {
    with_datagrams(|info| {
        let Pair { a, b, to_b, .. } = acquainted::<Shared>(info)?;
        let cases = [
            (0, 1, 100),
            (99, 1, 100),
            (24, 4, 100),
            (100, 1, 65_536),
            (32_768, 1, 65_536),
            (4096, 4, 1 << 20),
        ];
        for (piece, count, len) in cases
            .into_iter()
            .filter(|&(.., len)| len <= info.max_message_size())
        {
            for is_early in [false, true] {
                let room = piece * count;
                let mut memory = vec![0xee_u8; len];
                let sent = a.send(to_b, pattern(len, 1)).post()?;
                if is_early {
                    sent.done_within(SHORT / 10);
                }
                let pieces = Vectored(memory[..room].chunks_mut(piece.max(1)).collect());
                let result = scope(|s| b.recv(pieces).post_in(s)?.wait_timeout(LONG).map(drop));
                let text = "fi_recv: the message is longer than the buffer (libfabric error 265); the buffer has";
                assert_fails(result, Truncated, &format!("{text} {room} bytes"));
                assert!(sent.done_within(LONG));
                assert!(memory[room..] == vec![0xee; len - room]);
                assert_delivers(&a, to_b, &b);
            }
        }
        Ok(())
    });
}

#[test]
fn a_long_message_from_another_process_does_not_hang_its_receiver() {
    const LENS: [usize; 3] = [100, 64 << 10, 4 << 20];
    two_processes(
        &["shm"],
        Caps::MSG,
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            link.introduce(&endpoint)?;
            for len in LENS {
                let result = endpoint.recv(vec![0u8; 50]).post()?.wait_timeout(LONG);
                returned(result, Truncated, &format!("the message had {len}"));
            }
            link.meet_while_polling(endpoint.domain())
        },
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            let peer = link.introduce(&endpoint)?;
            for len in LENS {
                endpoint
                    .send(peer, pattern(len, 1))
                    .post()?
                    .wait_timeout(LONG)?;
            }
            link.meet()?;
            Ok(())
        },
    );
}

#[test]
fn what_the_hints_did_not_ask_for_is_refused_by_name() {
    with_datagrams(|info| {
        let Pair {
            a, b, to_a, to_b, ..
        } = Pair::open(info)?;
        let lacks = |caps| !info.caps().contains(caps);
        if lacks(Caps::TAGGED) {
            returned(
                a.send(to_b, vec![0u8]).tag(1).post(),
                Unsupported,
                "FI_TAGGED",
            );
            returned(b.recv(vec![0u8]).tag(1).post(), Unsupported, "FI_TAGGED");
        }
        if lacks(Caps::FENCE) {
            returned(
                a.send(to_b, vec![0u8]).fence().post(),
                Unsupported,
                "FI_FENCE",
            );
        }
        if lacks(Caps::DIRECTED_RECV) {
            returned(
                b.recv(vec![0u8]).source(to_a).post(),
                Unsupported,
                "FI_DIRECTED_RECV",
            );
        }
        if lacks(Caps::RMA_PMEM) {
            returned(
                a.send(to_b, vec![0u8])
                    .completion(CompletionLevel::Committed)
                    .post(),
                Unsupported,
                "FI_RMA_PMEM",
            );
        }
        returned(
            a.send(to_b, vec![0u8])
                .completion(CompletionLevel::Matched)
                .post(),
            Unsupported,
            "matched",
        );
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn udp_refuses_what_it_has_no_functions_for() -> TestResult {
    let (Pair { a, b, to_b, .. }, shm) =
        (Pair::open(&udp()?)?, Pair::open(&info("shm", Caps::RMA))?);
    let remote =
        MemoryRegion::new(&shm.a, &Memory::<u8>::zeroed(1)?, Access::REMOTE_WRITE)?.remote();
    returned(
        a.send(to_b, vec![0u8]).tag(1).post(),
        Unsupported,
        "FI_TAGGED",
    );
    returned(
        a.write(to_b, vec![0u8], &remote).post(),
        Unsupported,
        "FI_RMA",
    );
    returned(
        a.atomic(to_b, atomic::Sum, vec![0u8], &remote).post(),
        Unsupported,
        "FI_ATOMIC",
    );
    returned(
        a.send(to_b, vec![0u8]).data(0).post(),
        Unsupported,
        "no immediate data",
    );
    returned(
        a.send(to_b, vec![0u8; 1473]).post(),
        InvalidInput,
        "at most 1472 bytes, not 1473",
    );
    assert_delivers(&a, to_b, &b);
    Ok(())
}

#[test]
fn asking_for_one_piece_leaves_room_for_a_message_that_is_too_long() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(
        &hints("shm")
            .caps(Caps::MSG)
            .at_least(Limit::ReceiveIovLimit, 1)
            .first()?,
    )?;
    assert!(b.info().limit(Limit::ReceiveIovLimit) > 1);
    let _sent = a.send(to_b, pattern(1 << 20, 1)).post()?;
    returned(
        b.recv(vec![0u8; 50]).post()?.wait_timeout(LONG),
        Truncated,
        "50 bytes",
    );
    Ok(())
}

#[test]
fn the_delivery_of_no_bytes_is_reported_or_refused() {
    on(&["tcp", "shm"], Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = acquainted::<Shared>(info)?;
        let incoming = b.recv(()).post()?;
        let sent = a.send(to_b, ()).delivered().post();
        if info.provider() == "shm" && version() < Version::new(1, 22) {
            assert_fails(sent, Unsupported, "the delivery of no bytes");
            return Ok(());
        }
        sent?.wait_timeout(LONG)?;
        assert_eq!(incoming.wait_timeout(LONG)?.byte_len(), 0);
        Ok(())
    });
}

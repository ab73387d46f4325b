//! An inbox behaves the same with multi-receive buffers and with a ring.

use crate::{RXD, RXM, manual_sockets, reliable};
use libfabric::*;
use support::*;

fn has_multi_receive(info: &Info) -> bool {
    match info.provider() {
        "tcp" | RXM => version() >= Version::new(1, 22),
        "sockets" => info.data_progress() == Some(ProgressModel::Manual),
        provider => provider == "shm",
    }
}

/// Runs `test` on each provider with a ring and, where it has them, with multi-receive buffers.
fn both_ways(test: impl Fn(&Info, bool) -> TestResult) {
    on(&reliable(), Caps::MSG | Caps::MULTI_RECV, |info| {
        test(info, false)?;
        if has_multi_receive(info) {
            test(info, true)
        } else {
            Ok(())
        }
    });
    test(&manual_sockets(Caps::MSG | Caps::MULTI_RECV).unwrap(), true).unwrap();
}

#[test]
fn multi_receive_is_used_where_it_works_and_refused_with_the_reason_elsewhere() {
    on(
        &[reliable(), vec![RXD.into()]].concat(),
        Caps::MSG | Caps::MULTI_RECV,
        |info| {
            let Pair { a, b, to_b, .. } = Pair::open(info)?;
            if !has_multi_receive(info) {
                let reason = if info.provider() == RXD {
                    "writes past the end"
                } else {
                    "no multi-receive buffers: "
                };
                assert_fails(
                    b.inbox(8).multi_receive(true).open(),
                    ErrorKind::Unsupported,
                    reason,
                );
            }
            let mut inbox = b.inbox(8).open()?;
            assert_eq!(inbox.is_multi_receive(), has_multi_receive(info));
            let mut receive = |text: &[u8]| -> Result<Message> {
                let _sent = a.send(to_b, text.to_vec()).data(7).post()?;
                inbox.wait_message(LONG)
            };
            let first = receive(b"abc")?;
            let second = receive(b"de")?;
            assert_eq!(
                (&*first, &*second, first.data()),
                (&b"abc"[..], &b"de"[..], Some(7))
            );
            assert_eq!(
                first.as_ptr_range().end == second.as_ptr(),
                has_multi_receive(info)
            );
            Ok(())
        },
    );
}

/// Far more goes through than the buffers hold, so much of it arrives while none is posted.
fn stream<M: Threading>(info: &Info, multi_receive: bool) -> TestResult {
    const LENS: [usize; 8] = [1, 0, 100, 5000, 3, 20_000, 64, 200_000];
    let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
    let mut inbox = b
        .inbox(200_000)
        .buffers(3)
        .buffer_len(30_000)
        .multi_receive(multi_receive)
        .open()?;
    let mut expected: Vec<_> = (0..96)
        .map(|index| pattern(LENS[index % LENS.len()], index as u8))
        .collect();
    let sent = expected
        .iter()
        .map(|message| a.send(to_b, message.clone()).post())
        .collect::<Result<Vec<_>, _>>()?;
    let mut previous = None::<(Message<M>, Vec<u8>)>;
    let mut copies = Vec::new();
    for _ in &expected {
        let message = inbox.wait_message(LONG)?;
        let copy = message.to_vec();
        if let Some((held, copy)) = previous.replace((message, copy)) {
            assert!(*held == copy);
            copies.push(copy);
        }
    }
    copies.extend(previous.map(|(_, copy)| copy));
    copies.sort();
    expected.sort();
    assert!(copies == expected);
    Ok(sent
        .into_iter()
        .try_for_each(|op| op.wait_timeout(LONG).map(drop))?)
}

#[test]
fn every_message_arrives_once_as_the_buffers_go_round() {
    both_ways(|info, is_multi| {
        stream::<Shared>(info, is_multi).and_then(|()| stream::<Local>(info, is_multi))
    });
}

#[test]
fn a_buffer_is_posted_again_when_its_last_message_is_dropped() {
    both_ways(|info, multi_receive| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let mut inbox = b
            .inbox(8)
            .buffers(1)
            .buffer_len(16)
            .multi_receive(multi_receive)
            .open()?;
        let count = if multi_receive { 2 } else { 1 };
        let _sent = (0..=count)
            .map(|index| a.send(to_b, vec![index; 8]).post())
            .collect::<Result<Vec<_>, _>>()?;
        let mut held = (0..count)
            .map(|_| inbox.wait_message(LONG))
            .collect::<Result<Vec<_>>>()?;
        let start = held[0].as_ptr();
        while let Some(message) = held.pop() {
            assert_fails(
                inbox.wait_message(SHORT),
                ErrorKind::TimedOut,
                "no message arrived",
            );
            assert_eq!(*message, [held.len() as u8; 8]);
        }
        let last = inbox.wait_message(LONG)?;
        assert_eq!((&*last, last.as_ptr()), (&[count; 8][..], start));
        Ok(())
    });
}

#[test]
fn an_overlong_message_is_one_error_and_harms_no_other() {
    both_ways(|info, multi_receive| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let mut inbox = b
            .inbox(50)
            .buffers(2)
            .buffer_len(200)
            .multi_receive(multi_receive)
            .open()?;
        for len in [51, 300, 64 << 10, 1 << 20] {
            let _long = a.send(to_b, pattern(len, 1)).post()?;
            assert_fails(
                inbox.wait_message(LONG),
                ErrorKind::Truncated,
                "the buffer has 50 bytes",
            );
            let _next = a.send(to_b, pattern(50, 2)).post()?;
            assert_eq!(*inbox.wait_message(LONG)?, pattern(50, 2));
        }
        Ok(())
    });
}

#[test]
fn a_message_outlives_everything_and_the_endpoint_outlives_its_inbox() {
    both_ways(|info, multi_receive| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let mut inbox = b.inbox(8).multi_receive(multi_receive).open()?;
        assert!(inbox.try_message()?.is_none());
        a.send(to_b, b"kept").wait()?;
        let kept = inbox.wait_message(LONG)?;
        drop(inbox);

        let incoming = b.recv(vec![0u8; 8]).post()?;
        a.send(to_b, b"plain").wait()?;
        assert_eq!(incoming.wait_timeout(LONG)?.message(), b"plain");
        let mut second = b.inbox(8).open()?;
        drop(b);
        a.send(to_b, b"second").wait()?;
        assert_eq!(*second.wait_message(LONG)?, *b"second");
        drop((second, a, domain));
        assert_eq!(
            std::thread::spawn(move || kept.to_vec()).join().unwrap(),
            b"kept"
        );
        Ok(())
    });
}

#[test]
fn a_task_is_woken_by_a_message() {
    both_ways(|info, multi_receive| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let mut inbox = b
            .inbox(8)
            .buffers(2)
            .buffer_len(8)
            .multi_receive(multi_receive)
            .open()?;
        let _driver = smol::spawn(domain.drive());
        let reader = smol::spawn(async move {
            let mut sum = 0;
            for _ in 0..20 {
                sum += smol::stream::StreamExt::next(&mut inbox)
                    .await
                    .expect("it never ends")?[0];
                sum += inbox.message().await?[0];
            }
            Ok::<_, Error>(sum)
        });
        for _ in 0..40 {
            a.send(to_b, vec![3u8; 4]).post()?.wait_timeout(LONG)?;
        }
        let hang = async {
            smol::Timer::after(LONG).await;
            panic!("the task was not woken")
        };
        assert_eq!(smol::block_on(smol::future::or(reader, hang))?, 120);
        Ok(())
    });
}

#[test]
fn bad_sizes_are_refused_and_a_stall_is_explained() {
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        assert_fails(
            b.inbox(8).buffers(0).open(),
            ErrorKind::InvalidInput,
            "buffers, not 0",
        );
        assert_fails(
            b.inbox(8).buffers(usize::MAX).open(),
            ErrorKind::InvalidInput,
            "buffers, not",
        );
        assert_fails(
            b.inbox(8).buffer_len(0).open(),
            ErrorKind::InvalidInput,
            "bytes, not 0",
        );
        assert_fails(
            b.inbox(usize::MAX).open(),
            ErrorKind::InvalidInput,
            "messages of at most",
        );
        let mut inbox = b.inbox(8).buffers(1).multi_receive(false).open()?;
        a.send(to_b, b"held").wait()?;
        let _held = inbox.wait_message(LONG)?;
        assert_fails(
            inbox.wait_message(SHORT),
            ErrorKind::TimedOut,
            "has not been dropped",
        );
        Ok(())
    });
}

#[test]
fn dropping_an_inbox_under_traffic_is_safe() {
    both_ways(|info, multi_receive| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let mut inbox = b
            .inbox(1 << 20)
            .buffers(2)
            .buffer_len(4 << 20)
            .multi_receive(multi_receive)
            .open()?;
        let _sent = (0..4)
            .map(|_| a.send(to_b, pattern(1 << 20, 1)).post())
            .collect::<Result<Vec<_>, _>>()?;
        let first = inbox.wait_message(LONG)?;
        drop(inbox);
        let mut rest = b.inbox(1 << 20).buffers(4).open()?;
        let _last = a.send(to_b, pattern(1 << 20, 2)).post()?;
        assert!((0..4).any(|_| *rest.wait_message(LONG).unwrap() == pattern(1 << 20, 2)));
        assert!(*first == pattern(1 << 20, 1));
        Ok(())
    });
}

#[test]
fn an_inbox_on_a_connection_yields_what_was_sent_and_then_the_end() -> TestResult {
    for provider in ["tcp", "sockets"] {
        let domain = Domain::open(
            &Hints::msg()
                .provider(provider)
                .caps(Caps::MSG)
                .loopback()
                .first()?,
        )?;
        let listener = Listener::open(&domain)?;
        let connecting = Connection::connect(&domain, &listener.address()?, b"");
        let server = listener
            .wait_request(LONG)?
            .accept(&domain, b"")
            .wait_timeout(LONG)?;
        let client = connecting.wait_timeout(LONG)?;
        let mut inbox = server.inbox(8).buffers(4).open()?;
        for index in 0..3u8 {
            client
                .send(vec![index])
                .delivered()
                .post()?
                .wait_timeout(LONG)?;
        }
        drop(client);
        for index in 0..3u8 {
            assert_eq!(*inbox.wait_message(LONG)?, [index]);
        }
        for _ in 0..8 {
            let error = inbox.wait_message(LONG).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Closed),
                "{error:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_stream_of_an_inbox_ends_with_its_connection() -> TestResult {
    use smol::stream::StreamExt;
    let domain = Domain::open(
        &Hints::msg()
            .provider("tcp")
            .caps(Caps::MSG)
            .loopback()
            .first()?,
    )?;
    let listener = Listener::open(&domain)?;
    let connecting = Connection::connect(&domain, &listener.address()?, b"");
    let server = listener
        .wait_request(LONG)?
        .accept(&domain, b"")
        .wait_timeout(LONG)?;
    let inbox = server.inbox(8).buffers(4).open()?;
    connecting
        .wait_timeout(LONG)?
        .send(b"last")
        .delivered()
        .wait()?;
    let items: Vec<_> = smol::block_on(inbox.take(100).collect());
    assert_eq!(items[0].as_deref().ok(), Some(&b"last"[..]));
    assert!(
        items.len() > 1 && items.len() < 100 && items[1..].iter().all(Result::is_err),
        "{items:?}"
    );
    Ok(())
}

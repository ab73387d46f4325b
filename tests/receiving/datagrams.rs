//! Datagram endpoints, and multicast.

use crate::udp;
use libfabric::*;
use std::{net::SocketAddr, process::Command, time::Duration};
use support::*;

fn exchange(info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(info)?;
    let most = info.max_message_size();
    for len in [0, 1, 100, most] {
        let incoming = b.recv(vec![0u8; len]).post()?;
        a.send(to_b, &pattern(len, 1)).wait()?;
        assert!(
            incoming.wait_timeout(LONG)?.message() == pattern(len, 1),
            "{len} bytes"
        );
    }
    let incoming = b.recv((vec![0u8; 2], vec![0u8; 3])).post()?;
    let hello = a.send(to_b, b"hello");
    if info.inject_size() > 0 {
        hello.inject()
    } else {
        hello
    }
    .wait()?;
    assert_eq!(
        incoming.wait_timeout(LONG)?.into_buffer(),
        (b"he".to_vec(), b"llo".to_vec())
    );

    assert_fails(
        a.send(to_b, vec![0u8; most + 1]).wait(),
        ErrorKind::InvalidInput,
        &format!("at most {most} bytes"),
    );
    assert_fails(
        a.send(to_b, b"").tag(1).wait(),
        ErrorKind::Unsupported,
        "FI_TAGGED",
    );
    assert_fails(b.peek(1).try_wait(), ErrorKind::Unsupported, "FI_TAGGED");
    assert_fails(
        b.inbox(8).multi_receive(true).open(),
        ErrorKind::Unsupported,
        "FI_MULTI_RECV",
    );

    let mut inbox = b.inbox(most).buffers(2).open()?;
    for len in [0, 1, 100, most, 7] {
        a.send(to_b, &pattern(len, 2)).wait()?;
        assert!(*inbox.wait_message(LONG)? == pattern(len, 2), "{len} bytes");
    }
    Ok(())
}

#[test]
fn datagrams_arrive_whole() -> TestResult {
    if tested().iter().any(|provider| provider.starts_with("efa")) {
        let info = Hints::dgram().provider("efa").caps(Caps::MSG).first()?;
        assert!(info.limit(Limit::MessagePrefixSize) > 0);
        exchange(&info)?;
    }
    exchange(&udp(Caps::MSG)?)
}

#[test]
fn the_prefix_is_hidden() {
    with_layer(|layer| {
        layer.set("demand.msg_prefix", 40);
        assert_eq!(udp(Caps::MSG)?.limit(Limit::MessagePrefixSize), 40);
        exchange(&udp(Caps::MSG)?)?;
        layer.set("demand.mr_local", 1).set("demand.context2", 1);
        exchange(&udp(Caps::MSG)?)?;
        layer.set("demand.bare_sends", 1);
        exchange(&udp(Caps::MSG)?)
    });
}

#[test]
fn a_datagram_is_not_cut_in_silence() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&udp(Caps::MSG)?)?;
    a.send(to_b, &[1u8; 100]).wait()?;
    assert_fails(
        b.recv(vec![0u8; 10]).post()?.wait_timeout(LONG),
        ErrorKind::Truncated,
        "the message had 100",
    );
    Ok(())
}

/// No provider here can cancel a receive itself.
fn end_receives(info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(info)?;
    let most = info.max_message_size().min(8000);
    let send = |len| a.send(to_b, &pattern(len, 3)).wait().map(drop);
    let expect = |receive: Op<_, _>, len| -> TestResult {
        let received: Received<Vec<u8>> = receive.wait_timeout(LONG)?;
        assert!(received.message() == pattern(len, 3), "{len} bytes");
        Ok(())
    };

    let failed = b
        .recv(vec![0u8; 1])
        .post()?
        .wait_timeout(Duration::from_millis(1))
        .unwrap_err();
    assert_eq!(failed.kind(), ErrorKind::TimedOut);
    drop([
        b.recv(vec![0u8; 1]).post()?,
        b.recv(vec![0u8; 0]).post()?,
        b.recv(vec![0u8; 1]).post()?,
    ]);
    let mut borrowed = [0u8; 1];
    scope(|scope| {
        b.recv(&mut borrowed[..])
            .post_in(scope)
            .map(drop)
            .map_err(Error::from)
    })?;
    [most, 0, 100].into_iter().try_for_each(send)?;
    for _ in 0..100 {
        b.domain().progress()?;
    }
    expect(b.recv(vec![0u8; most]).post()?, most)?;
    expect(b.recv(vec![0u8; most]).post()?, 0)?;
    assert_fails(
        b.recv(vec![0u8; 10]).post()?.wait_timeout(LONG),
        ErrorKind::Truncated,
        "the message had 100",
    );

    // The receives that are left keep their order.
    let [first, second, third, fourth] =
        [1, most, 1, most].map(|len| b.recv(vec![0u8; len]).post());
    drop((first?, third?));
    [most, 5, 6].into_iter().try_for_each(send)?;
    expect(second?, most)?;
    expect(fourth?, 5)?;

    let mut inbox = b.inbox(most).buffers(3).open()?;
    assert!(*inbox.wait_message(LONG)? == pattern(6, 3));
    drop(inbox);
    for len in 7..12 {
        // A device drops a datagram for which it has no receive at all.
        let receive = b.recv(vec![0u8; most]).post()?;
        send(len)?;
        expect(receive, len)?;
    }
    Ok(())
}

#[test]
fn a_receive_that_ends_swallows_nothing() -> TestResult {
    if tested().iter().any(|provider| provider.starts_with("efa")) {
        end_receives(&Hints::dgram().provider("efa").caps(Caps::MSG).first()?)?;
        match hints("efa-direct").caps(Caps::MSG).first() {
            Ok(direct) => end_receives(&direct)?,
            Err(_) => skip("this version has no efa-direct"),
        }
    }
    end_receives(&udp(Caps::MSG)?)
}

#[test]
fn nor_does_one_on_a_device() {
    with_layer(|layer| {
        layer
            .set("demand.msg_prefix", 40)
            .set("demand.mr_local", 1)
            .set("demand.context2", 1);
        end_receives(&udp(Caps::MSG)?)
    });
}

fn address(text: &str) -> Address {
    text.parse::<SocketAddr>().expect("it is an address").into()
}

#[test]
fn multicast_reaches_members_until_they_leave() {
    isolated_under(&["with-own-network", "with-test-layer"], &[], || {
        let addresses = Command::new("ip").args(["-oneline", "address"]).output()?;
        assert!(
            addresses.status.success() && addresses.stdout.is_empty(),
            "this is not a new namespace"
        );
        for setting in [
            "link set lo up multicast on",
            "route add 239.0.0.0/8 dev lo src 127.0.0.1",
        ] {
            assert!(
                Command::new("ip")
                    .args(setting.split(' '))
                    .status()?
                    .success()
            );
        }
        let layer = Layer::loaded();
        let open = |port| -> Result<Endpoint> {
            let hints = Hints::dgram()
                .provider("udp")
                .caps(Caps::MSG | Caps::MULTICAST)
                .source("0.0.0.0", port);
            Endpoint::open(&Domain::open(&hints.first()?)?)
        };
        let speaker = open("4710")?;
        let listener = open("4711")?;
        let group = address("239.1.2.3:4711");
        let to_group = speaker.join_multicast(&group)?;
        let membership = listener.join_multicast(&group)?;
        assert_eq!(membership.address(), &group);
        let mut inbox = listener.inbox(64).open()?;
        to_group.send(b"to all").wait()?;
        to_group.send(b"injected").inject().wait()?;
        assert_eq!(*inbox.wait_message(LONG)?, *b"to all");
        assert_eq!(*inbox.wait_message(LONG)?, *b"injected");

        assert_fails(
            listener.join_multicast(&address("239.1.2.3:1")),
            ErrorKind::InvalidInput,
            "already",
        );
        assert_fails(
            listener.join_multicast(&address("127.0.0.1:1")),
            ErrorKind::InvalidInput,
            "no multicast address",
        );
        assert_fails(
            listener.join_multicast(&address("[ff01::1]:1")),
            ErrorKind::InvalidInput,
            "address format",
        );
        assert_fails(
            open("4712")?.join_multicast(&address("238.1.2.3:1")),
            ErrorKind::Other,
            "no route",
        );
        let confined = Endpoint::open(&Domain::open(&udp(Caps::MSG | Caps::MULTICAST)?)?)?;
        assert_fails(
            confined.join_multicast(&group),
            ErrorKind::InvalidInput,
            "loopback",
        );
        let reliable = Endpoint::open(&Domain::open(&info("tcp", Caps::MSG))?)?;
        assert_fails(
            reliable.join_multicast(&group),
            ErrorKind::Unsupported,
            "FI_MULTICAST",
        );

        // The provider's number for a group is a pointer, which leaving frees.
        layer.set("eagain.percent", 100);
        let stalled = to_group.send(b"late".to_vec()).post()?;
        drop((to_group, membership));
        layer.set("eagain.percent", 0);
        assert_eq!(
            stalled.wait_timeout(LONG).unwrap_err().kind(),
            ErrorKind::Cancelled
        );

        let rejoined = listener.join_multicast(&group)?;
        let other = speaker.join_multicast(&address("239.1.2.4:4711"))?;
        rejoined.send(b"back").wait()?;
        assert_eq!(*inbox.wait_message(LONG)?, *b"back");
        let open_before = layer.get("open.ep");
        drop((speaker, listener, inbox, rejoined, other));
        assert_eq!(
            (layer.get("open.ep"), layer.get("violations")),
            (open_before - 2, 0)
        );
        Ok(())
    });
}

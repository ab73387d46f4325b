//! Who sent a message, removing a peer, and what traffic asks of the network.

use crate::{manual_sockets, reliable, udp};
use libfabric::*;
use support::*;

#[test]
fn an_unknown_sender_is_a_success_with_an_address_to_answer() {
    with_layer(|layer| {
        let caps = Caps::MSG | Caps::SOURCE | Caps::SOURCE_ERR;
        assert_fails(udp(caps), ErrorKind::NoMatch, "FI_SOURCE_ERR");
        layer.set("cq.unknown_sender", 1);
        for info in [udp(caps)?, manual_sockets(caps | Caps::MULTI_RECV)?] {
            let domain = Domain::open(&info)?;
            let client = Endpoint::open(&domain)?;
            let server = Endpoint::open(&domain)?;
            let to_server = client.insert(&server.address()?)?;
            let own = client.address()?;
            layer.set(
                "cq.unknown_sender",
                own.socket_address()
                    .expect("it is an IP address")
                    .port()
                    .into(),
            );

            let incoming = server.recv(vec![0u8; 8]).post()?;
            client.send(to_server, b"first").wait()?;
            let first = incoming.wait_timeout(LONG)?;
            assert_eq!(
                (first.message(), first.source(), first.unknown_source()),
                (&b"first"[..], None, Some(&own))
            );

            let mut inbox = server.inbox(8).open()?;
            client.send(to_server, b"second").wait()?;
            let second = inbox.wait_message(LONG)?;
            assert_eq!(
                (&*second, second.source(), second.unknown_source()),
                (&b"second"[..], None, Some(&own))
            );

            let to_client =
                server.insert(second.unknown_source().expect("it was just compared"))?;
            client.send(to_server, b"third").wait()?;
            let third = inbox.wait_message(LONG)?;
            assert_eq!(
                (third.source(), third.unknown_source()),
                (Some(to_client), None)
            );
            let answer = client.recv(vec![0u8; 8]).post()?;
            server.send(to_client, b"answer").wait()?;
            assert_eq!(answer.wait_timeout(LONG)?.message(), b"answer");
            assert!(server.receive_queue().try_event().is_none());
        }
        Ok(())
    });
}

#[test]
fn a_removed_peer_is_refused_and_what_is_under_way_goes_on() {
    on(&reliable(), Caps::MSG | Caps::SOURCE, |info| {
        let Pair {
            a, b, to_a, to_b, ..
        } = Pair::open(info)?;
        let sent = a.send(to_b, pattern(1 << 20, 1)).post()?;
        a.address_vector().remove(to_b)?;
        b.address_vector().remove(to_a)?;
        let received = b.recv(vec![0u8; 1 << 20]).post()?.wait_timeout(LONG)?;
        assert!(received.message() == pattern(1 << 20, 1) && received.source().is_none());
        sent.wait_timeout(LONG)?;
        assert_fails(
            a.address_vector().remove(to_b),
            ErrorKind::InvalidInput,
            "has been removed",
        );

        let again = a.insert(&b.address()?)?;
        let from_a = b.insert(&a.address()?)?;
        assert_fails(
            a.send(to_b, b"stale").wait(),
            ErrorKind::InvalidInput,
            "has been removed",
        );
        let mut inbox = b.inbox(8).open()?;
        a.send(again, b"again").wait()?;
        assert_eq!(inbox.wait_message(LONG)?.source(), Some(from_a));
        Ok(())
    });
}

#[test]
fn an_endpoint_has_the_traffic_class_that_it_is_given() {
    on(&["tcp"], Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        for class in [
            TrafficClass::BULK_DATA,
            TrafficClass::LOW_LATENCY,
            TrafficClass::from_dscp(46)?,
        ] {
            let open = || Endpoint::builder(&domain).traffic_class(class).open();
            let Pair { a, b, to_b, .. } = Pair::of(open()?, open()?)?;
            assert_eq!(a.info().traffic_class(), class);
            let incoming = b.recv(vec![0u8; 8]).post()?;
            a.send(to_b, b"classy").wait()?;
            assert_eq!(incoming.wait_timeout(LONG)?.message(), b"classy");
        }
        Ok(())
    });
}

#[test]
fn an_authorization_key_is_never_ignored() {
    // Alone, because on efa in 1.17 a query that fails disturbs other threads.
    isolated(|| {
        for provider in reliable() {
            let domain = Domain::open(&info(&provider, Caps::MSG))?;
            assert_fails(
                hints(&provider).domain_auth_key(b"secret").first(),
                ErrorKind::NoMatch,
                "key",
            );
            assert_fails(
                hints(&provider).endpoint_auth_key(b"secret").first(),
                ErrorKind::NoMatch,
                "key",
            );
            Endpoint::open(&domain)?;
        }
        Ok(())
    });
}

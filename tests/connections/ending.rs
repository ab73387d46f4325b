//! Shutting down, and losing the peer.

use crate::*;
use std::{fs::File, io::Read, sync::Arc};

#[test]
fn shutdown_fails_what_is_pending_on_both_sides_and_returns_the_buffers() {
    each_connected(Caps::MSG, |info| {
        let (client, server) = connect(&Domain::open(info)?)?;
        assert_carries(&client, &server, 8)?;
        let own = client.recv(vec![0u8; 8]).post()?;
        let theirs = server.recv(vec![0u8; 9]).post()?;
        assert!(client.is_connected() && server.is_connected());
        assert_fails(
            server.wait_closed(SHORT),
            ErrorKind::TimedOut,
            "did not end",
        );
        client.clone().shutdown()?;
        client.shutdown()?;

        for (op, kind, len) in [
            (own, ErrorKind::Closed, 8),
            (theirs, ErrorKind::Unreachable, 9),
        ] {
            let failed = op.wait_timeout(LONG).unwrap_err();
            assert_eq!(failed.kind(), kind, "{failed}");
            assert_eq!(failed.into_buffer(), Some(vec![0; len]));
        }
        server.wait_closed(LONG)?;
        for (side, kind) in [
            (&client, ErrorKind::Closed),
            (&server, ErrorKind::Unreachable),
        ] {
            assert!(!side.is_connected());
            assert_fails(side.send(b"late").post(), kind, "closed");
            assert_fails(
                side.recv(vec![0u8; 8])
                    .post()
                    .and_then(|op| op.wait_timeout(LONG)),
                kind,
                "",
            );
        }
        Ok(server.shutdown()?)
    });
}

#[test]
fn a_receive_that_cannot_be_cancelled_still_fails_when_the_peer_goes() {
    with_layer(|layer| {
        layer
            .set("fail.fi_cancel", libc::ENOSYS.into())
            .set("fail_percent.fi_cancel", 100);
        each_connected(Caps::MSG, |info| {
            let (client, server) = connect(&Domain::open(info)?)?;
            let incoming = server.recv(vec![0u8; 8]).post()?;
            drop(client);
            let failed = incoming.wait_timeout(LONG).unwrap_err();
            assert_eq!(
                (failed.kind(), failed.into_buffer()),
                (ErrorKind::Unreachable, Some(vec![0; 8]))
            );
            Ok(server.wait_closed(LONG)?)
        });
        assert!(layer.get("faults") > 0);
        Ok(())
    });
}

#[test]
fn what_was_sent_before_the_peer_went_can_still_be_received() {
    each_connected(Caps::MSG, |info| {
        let (client, server) = connect(&Domain::open(info)?)?;
        (0..3).try_for_each(|seed| {
            client
                .send(pattern(100, seed))
                .post()?
                .wait_timeout(LONG)
                .map(drop)
        })?;
        drop(client);
        // Whether this sees the end depends on the provider.
        let _ = server.wait_closed(SHORT);
        for seed in 0..3 {
            assert_eq!(
                server
                    .recv(vec![0u8; 100])
                    .post()?
                    .wait_timeout(LONG)?
                    .message(),
                pattern(100, seed)
            );
        }
        Ok(server.wait_closed(LONG)?)
    });
}

#[test]
fn shutdown_in_the_middle_of_a_transfer_ends_it_on_both_sides() {
    each_connected(Caps::MSG, |info| {
        let big: Arc<[u8]> = vec![1; info.max_message_size().min(32 << 20)].into();
        let (client, server) = connect(&Domain::open(info)?)?;
        let incoming = server.recv(vec![0u8; big.len()]).post()?;
        let outgoing = client.send(big).post()?;
        client.domain().progress()?;
        client.shutdown()?;
        assert!(outgoing.done_within(LONG));
        server.wait_closed(LONG)?;
        assert!(incoming.done_within(LONG));
        Ok(())
    });
}

#[test]
fn shutdown_leaves_other_descriptors_alone() {
    each_connected(Caps::MSG, |info| {
        let (client, server) = connect(&Domain::open(info)?)?;
        drop(client);
        server.wait_closed(LONG)?;
        let (first, second) = connect(server.domain())?;
        first.shutdown()?;
        // These take the numbers that the provider has just given up.
        let files = (0..64)
            .map(|_| File::open("/dev/zero"))
            .collect::<Result<Vec<_>, _>>()?;
        server.shutdown()?;
        drop((server, first, second));
        Ok(files
            .iter()
            .try_for_each(|mut file| file.read_exact(&mut [1]))?)
    });
}

#[test]
fn a_peer_that_is_killed_is_noticed() {
    let domain = |info: &Info| {
        Domain::open(&connected_hints(info.provider().split(';').next().unwrap_or("")).first()?)
    };
    two_processes(
        &PROVIDERS,
        Caps::MSG,
        |info, link| {
            let listener = Listener::open(&domain(info)?)?;
            link.send(&listener.address()?.to_bytes())?;
            let server = listener
                .wait_request(LONG)?
                .accept(listener.domain(), &[])
                .wait_timeout(LONG)?;
            assert_eq!(
                server
                    .recv(vec![0u8; 8])
                    .post()?
                    .wait_timeout(LONG)?
                    .message(),
                b"alive"
            );
            let pending = server.recv(vec![0u8; 8]).post()?;
            link.kill();
            assert_fails(pending.wait_timeout(LONG), ErrorKind::Unreachable, "");
            Ok(server.wait_closed(LONG)?)
        },
        |info, link| {
            let address = Address::from_bytes(&link.receive()?)?;
            let client = Connection::connect(&domain(info)?, &address, &[]).wait_timeout(LONG)?;
            client.send(b"alive").wait()?;
            Ok(link.meet()?)
        },
    );
}

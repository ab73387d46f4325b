//! Messages arrive whole.

use libfabric::*;
use support::*;

fn sizes<M: Threading>(info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
    for len in [0, 1, 8, 200, 4096, 4097, 64 << 10, 4 << 20] {
        let incoming = b.recv(vec![0u8; len + 3]).tag(7).post()?;
        a.send(to_b, pattern(len, 1))
            .tag(7)
            .post()?
            .wait_timeout(LONG)?;
        assert!(
            incoming.wait_timeout(LONG)?.message() == pattern(len, 1),
            "{len} bytes"
        );
    }
    Ok(())
}

#[test]
fn every_size_arrives_in_both_modes() {
    each(Caps::TAGGED, |info| {
        sizes::<Shared>(info).and_then(|()| sizes::<Local>(info))
    });
}

#[test]
fn a_message_longer_than_its_buffer_spoils_nothing_else() {
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        for len in [100, 64 << 10, 1 << 20] {
            let short = b.recv(vec![0u8; 50]).post()?;
            let next = b.recv(vec![0u8; 50]).post()?;
            let long = a.send(to_b, pattern(len, 2)).post()?;
            assert_fails(
                short.wait_timeout(LONG),
                ErrorKind::Truncated,
                "the buffer has 50 bytes",
            );
            a.send(to_b, b"next").post()?.wait_timeout(LONG)?;
            assert_eq!(next.wait_timeout(LONG)?.message(), b"next");
            assert!(long.done_within(LONG));
        }
        Ok(())
    });
}

#[test]
fn messages_cross_between_processes() {
    two_processes(
        &tested(),
        Caps::MSG,
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            let peer = link.introduce(&endpoint)?;
            endpoint
                .send(peer, pattern(1 << 20, 3))
                .post()?
                .wait_timeout(LONG)?;
            link.meet_while_polling(endpoint.domain())
        },
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            link.introduce(&endpoint)?;
            assert!(
                endpoint
                    .recv(vec![0u8; 1 << 20])
                    .post()?
                    .wait_timeout(LONG)?
                    .message()
                    == pattern(1 << 20, 3)
            );
            link.meet_while_polling(endpoint.domain())
        },
    );
}

#[test]
fn the_demands_of_hardware_are_met_unseen() {
    with_layer(|layer| {
        layer
            .set("demand.mr_local", 1)
            .set("demand.mr_endpoint", 1)
            .set("demand.context2", 1)
            .set("eagain.percent", 30);
        each(Caps::TAGGED, sizes::<Shared>);
        Ok(())
    });
}

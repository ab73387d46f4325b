//! What a connection does besides messages, and what it refuses.

use crate::*;

#[test]
fn remote_memory_is_written_and_read() {
    each_connected(Caps::MSG | Caps::RMA, |info| {
        let (client, server) = connect(&Domain::open(info)?)?;
        let memory = Memory::<u8>::zeroed(1 << 20)?;
        let region =
            MemoryRegion::new(&server, &memory, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        let ticket = client.recv(vec![0u8; 256]).post()?;
        server
            .send(region.remote().to_bytes())
            .post()?
            .wait_timeout(LONG)?;
        let remote = RemoteRegion::<u8>::from_bytes(ticket.wait_timeout(LONG)?.message())?;

        let needs_receive = info.mode().contains(Mode::RX_CQ_DATA);
        let _receive = needs_receive
            .then(|| server.recv(vec![0u8; 8]).post())
            .transpose()?;
        client
            .write(pattern(1 << 20, 5), &remote)
            .data(42)
            .post()?
            .wait_timeout(LONG)?;
        server.receive_queue().wait_immediates(42, 1, LONG)?;
        assert!(memory.to_vec(..)? == pattern(1 << 20, 5));
        let part = client
            .read(vec![0u8; 5000], &remote.slice(7..)?)
            .post()?
            .wait_timeout(LONG)?;
        assert!(part == pattern(5007, 5)[7..]);
        Ok(())
    });
}

#[test]
fn an_operation_that_was_not_asked_for_is_refused() {
    each_connected(Caps::MSG | Caps::RMA, |info| {
        let (client, server) = connect(&Domain::open(info)?)?;
        let region = MemoryRegion::new(&server, &Memory::<u64>::zeroed(1)?, Access::REMOTE_WRITE)?;
        assert_fails(
            client
                .atomic(atomic::Sum, vec![1u64], &region.remote())
                .wait(),
            ErrorKind::Unsupported,
            "FI_ATOMIC",
        );
        assert_fails(
            client.send(b"tagged").tag(1).wait(),
            ErrorKind::Unsupported,
            "",
        );
        assert_carries(&client, &server, 8)
    });
}

#[test]
fn tags_work_or_are_refused_and_never_crash_the_peer() -> TestResult {
    let caps = Caps::MSG | Caps::TAGGED;
    let (client, server) = connect(&Domain::open(
        &connected_hints("sockets").caps(caps).first()?,
    )?)?;
    let incoming = server.recv(vec![0u8; 8]).tag(3).post()?;
    client.send(b"tagged").tag(3).wait()?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"tagged");

    let (client, server) = connect(&Domain::open(&connected_hints("tcp").first()?)?)?;
    assert_fails(
        client.send(b"tagged").tag(3).wait(),
        ErrorKind::Unsupported,
        "would crash its receiver",
    );
    assert_carries(&client, &server, 8)
}

#[test]
fn what_a_connection_is_bound_to_outlives_its_handles() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let queue = CompletionQueue::open(&domain)?;
        let counter = Counter::open(&domain)?;
        let listener = Listener::open(&domain)?;
        let builder = || {
            Connection::builder(&domain)
                .queue(&queue)
                .counter(&counter, Counted::RECV)
        };
        let connecting = builder().connect(&listener.address()?, &[]);
        let accepting = builder().accept(listener.wait_request(LONG)?, &[]);
        drop((listener, queue, counter, domain));
        let server = accepting.wait_timeout(LONG)?;
        let client = connecting.wait_timeout(LONG)?;
        assert_carries(&client, &server, 4097)?;
        drop(client);
        Ok(server.wait_closed(LONG)?)
    });
}

#[test]
fn a_failure_at_any_step_of_accepting_tells_the_peer_and_leaks_nothing() {
    with_layer(|layer| {
        each_connected(Caps::MSG, |info| {
            let domain = Domain::open(info)?;
            let clients = Domain::open(info)?;
            let listener = Listener::open(&domain)?;
            let _moving = clients.progress_thread()?;
            for call in [
                "fi_eq_open",
                "fi_cq_open",
                "fi_endpoint",
                "fi_ep_bind",
                "fi_enable",
                "fi_accept",
            ] {
                let attempt = Connection::connect(&clients, &listener.address()?, b"please");
                let request = listener.wait_request(LONG)?;
                layer
                    .set(&format!("fail_times.{call}"), 2)
                    .set(&format!("fail.{call}"), 12);
                assert_fails(
                    request.accept(&domain, &[]).wait_timeout(LONG),
                    ErrorKind::Exhausted,
                    call,
                );
                layer.set(&format!("fail.{call}"), 0);
                let failure = attempt.wait_timeout(LONG).unwrap_err();
                assert_ne!(failure.kind(), ErrorKind::TimedOut, "after {call}");
                assert_eq!(failure.private_data(), [0u8; 0], "after {call}");
            }
            Ok(())
        });
        assert_eq!(layer.get("open"), 0);
        Ok(())
    });
}

#[test]
fn a_failure_that_is_done_has_seen_is_the_result_of_the_wait() {
    with_layer(|layer| {
        each_connected(Caps::MSG, |info| {
            let listener = Listener::open(&Domain::open(info)?)?;
            let attempt = Connection::connect(&Domain::open(info)?, &listener.address()?, b"");
            layer.set("fail.fi_eq_read", libc::EIO.into());
            assert!(attempt.is_done());
            assert_fails(attempt.wait_timeout(SHORT), ErrorKind::Other, "fi_eq_read");
            Ok(())
        });
        Ok(())
    });
}

//! Asking for a connection, and answering.

use crate::*;
use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

fn most_private_data(info: &Info) -> usize {
    if info.provider() == "verbs" { 55 } else { 256 }
}

fn greet<M: Threading>(info: &Info) -> TestResult {
    let domain = Domain::open_as::<M>(info)?;
    let listener = Listener::open(&domain)?;
    let [question, answer] = [1, 2].map(|seed| pattern(listener.max_private_data(), seed));
    assert_eq!(question.len(), most_private_data(info));
    let connecting = Connection::connect(&domain, &listener.address()?, &question);
    let request = listener.wait_request(LONG)?;
    assert_eq!(request.private_data(), question);
    assert!(!connecting.is_done());

    let origin = request.peer_address().clone();
    let server = request.accept(&domain, &answer).wait_timeout(LONG)?;
    let client = connecting.wait_timeout(LONG)?;
    assert_eq!(
        (client.private_data(), server.private_data()),
        (&answer[..], &question[..])
    );
    assert_eq!(
        (client.peer_address(), server.peer_address()),
        (&listener.address()?, &origin)
    );
    assert_eq!(origin, client.address()?);
    drop((listener, domain));
    for len in [0, 1, 4097, 4 << 20] {
        assert_carries(&client, &server, len)?;
        assert_carries(&server, &client, len)?;
    }
    Ok(())
}

#[test]
fn private_data_and_messages_cross_both_ways_in_both_modes() {
    each_connected(Caps::MSG, |info| {
        greet::<Shared>(info).and_then(|()| greet::<Local>(info))
    });
}

#[test]
fn a_rejection_carries_its_data_though_the_listener_has_gone() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let listener = Listener::open(&domain)?;
        let connecting = Connection::connect(&domain, &listener.address()?, b"please");
        let request = listener.wait_request(LONG)?;
        drop(listener);
        request.reject(b"full")?;
        let failure = connecting.wait_timeout(LONG).unwrap_err();
        assert_eq!(
            (failure.kind(), failure.private_data()),
            (ErrorKind::Refused, &b"full"[..])
        );
        Ok(())
    });
}

#[test]
fn a_dropped_request_is_rejected() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let listener = Listener::open(&domain)?;
        let connecting = Connection::connect(&domain, &listener.address()?, b"please");
        drop(listener.wait_request(LONG)?);
        let failure = connecting.wait_timeout(LONG).unwrap_err();
        assert_eq!(
            (failure.kind(), failure.private_data()),
            (ErrorKind::Refused, &[][..])
        );
        Ok(())
    });
}

#[test]
fn a_listener_that_closes_rejects_the_requests_that_nobody_took() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let listener = Listener::open(&domain)?;
        let address = listener.address()?;
        let attempts: Vec<_> = (0..4)
            .map(|_| Connection::connect(&domain, &address, b"please"))
            .collect();
        // The requests go out as the domain moves.
        let idle = Listener::open(&domain)?;
        assert_fails(
            idle.wait_request(10 * SHORT),
            ErrorKind::TimedOut,
            "no request to connect came",
        );
        drop(listener);
        for attempt in attempts {
            assert_fails(attempt.wait_timeout(LONG), ErrorKind::Refused, "refused");
        }
        Ok(())
    });
}

#[test]
fn a_port_where_nothing_listens_refuses() {
    each_connected(Caps::MSG, |info| {
        // The port of a connected socket stays taken, and does not listen.
        let other = std::net::TcpListener::bind("127.0.0.1:0")?;
        let holder = std::net::TcpStream::connect(other.local_addr()?)?;
        let address = Address::from(holder.local_addr()?);
        let attempt = Connection::connect(&Domain::open(info)?, &address, b"please");
        assert_fails(
            attempt.wait_timeout(LONG),
            ErrorKind::Refused,
            &format!("no connection with {address}"),
        );
        Ok(())
    });
}

#[test]
fn a_server_that_hangs_up_without_an_answer_fails_the_attempt() {
    each_connected(Caps::MSG, |info| {
        let server = std::net::TcpListener::bind("127.0.0.1:0")?;
        let attempt = Connection::connect(
            &Domain::open(info)?,
            &server.local_addr()?.into(),
            b"please",
        );
        let (socket, _) = server.accept()?;
        socket.set_nonblocking(true)?;
        let start = Instant::now();
        while socket.peek(&mut [0]).is_err() {
            assert!(!attempt.is_done() && start.elapsed() < LONG);
        }
        socket.shutdown(std::net::Shutdown::Write)?;
        // This leaves `EAGAIN` in `errno`, where tcp 1.17 looks although its call has succeeded.
        server.set_nonblocking(true)?;
        assert!(server.accept().is_err());
        let failure = attempt.wait_timeout(LONG).unwrap_err();
        assert!(
            matches!(failure.kind(), ErrorKind::Unreachable | ErrorKind::Refused),
            "{failure:?}"
        );
        assert_eq!(failure.private_data(), [0u8; 0]);
        Ok(())
    });
}

#[test]
fn an_attempt_ends_at_its_deadline_and_the_listener_goes_on() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let listener = Listener::open(&domain)?;
        assert!(listener.try_request()?.is_none());
        let attempt = Connection::connect(&domain, &listener.address()?, &[]);
        let late = listener.wait_request(LONG)?;
        assert_fails(
            attempt.wait_timeout(Duration::ZERO),
            ErrorKind::TimedOut,
            "did not answer",
        );
        match late.accept(&domain, &[]).wait_timeout(LONG) {
            // sockets forgets a shutdown that it sees while `fi_accept` is running; the manual says
            // so.
            Ok(_) if info.provider() == "sockets" => {}
            Ok(connection) => connection.wait_closed(LONG)?,
            Err(failure) => assert_eq!(failure.kind(), ErrorKind::Unreachable, "{failure}"),
        }

        let attempt = Connection::connect(&domain, &listener.address()?, &[]);
        let server = listener
            .wait_request(LONG)?
            .accept(&domain, &[])
            .wait_timeout(LONG)?;
        assert_carries(&attempt.wait_timeout(LONG)?, &server, 8)
    });
}

#[test]
fn too_much_private_data_is_refused_before_the_provider_copies_it() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let excess = vec![7; 60_000];
        let listener = Listener::open(&domain)?;
        let address = listener.address()?;
        let complaint = &format!(
            "at most {} bytes of private data, not 60000",
            most_private_data(info)
        );
        assert_fails(
            Connection::connect(&domain, &address, &excess).wait(),
            ErrorKind::InvalidInput,
            complaint,
        );
        for accepts in [true, false] {
            let attempt = Connection::connect(&domain, &address, &[]);
            let request = listener.wait_request(LONG)?;
            match accepts {
                true => assert_fails(
                    request.accept(&domain, &excess).wait(),
                    ErrorKind::InvalidInput,
                    complaint,
                ),
                false => assert_fails(request.reject(&excess), ErrorKind::InvalidInput, complaint),
            }
            assert_fails(attempt.wait_timeout(LONG), ErrorKind::Refused, "refused");
        }
        Ok(())
    });
}

#[test]
fn a_listener_takes_the_address_that_it_is_given() {
    each_connected(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let at = |text: &str| text.parse::<SocketAddr>().map(Address::from);
        let listener = Listener::bind(&domain, &at("127.0.0.2:0")?)?;
        let address = listener.address()?;
        assert_eq!(
            address
                .socket_address()
                .map(|at| at.ip().to_string())
                .as_deref(),
            Some("127.0.0.2")
        );
        assert_contains(
            Listener::bind(&domain, &address).unwrap_err(),
            &format!("cannot listen on {address}"),
        );
        assert_fails(
            Listener::bind(&domain, &at("[::1]:0")?),
            ErrorKind::InvalidInput,
            "addresses",
        );

        let attempt = Connection::connect(&domain, &address, &[]);
        let server = listener
            .wait_request(LONG)?
            .accept(&domain, &[])
            .wait_timeout(LONG)?;
        assert_carries(&attempt.wait_timeout(LONG)?, &server, 8)
    });
}

#[test]
fn a_domain_that_names_a_port_listens_there_and_connects_from_another() {
    each_connected(Caps::MSG, |info| {
        // No other test uses this address, so the port stays free.
        let port = std::net::TcpListener::bind("127.0.0.3:0")?
            .local_addr()?
            .port();
        let domain = Domain::open(
            &connected_hints(info.provider())
                .source("127.0.0.3", &port.to_string())
                .first()?,
        )?;
        let (client, server) = connect(&domain)?;
        assert_eq!(
            client.peer_address().socket_address(),
            Some(([127, 0, 0, 3], port).into())
        );
        assert_carries(&client, &server, 8)
    });
}

#[test]
fn the_two_kinds_of_endpoint_do_not_mix() -> TestResult {
    let connected = Domain::open(&connected_hints("tcp").first()?)?;
    let other = Domain::open(&info("tcp", Caps::MSG))?;
    let listener = Listener::open(&connected)?;
    assert_fails(
        Endpoint::open(&connected),
        ErrorKind::InvalidInput,
        "is for connections",
    );
    assert_fails(
        Listener::open(&other),
        ErrorKind::InvalidInput,
        "has no connections",
    );
    let attempt = Connection::connect(&other, &listener.address()?, &[]);
    assert_fails(
        attempt.wait(),
        ErrorKind::InvalidInput,
        "has no connections",
    );
    Ok(())
}

#[test]
fn a_request_cannot_be_accepted_by_another_provider() -> TestResult {
    let [tcp, sockets] =
        PROVIDERS.map(|provider| Domain::open(&connected_hints(provider).first()?));
    let tcp = tcp?;
    let sockets = sockets?;
    for (own, foreign) in [(&tcp, &sockets), (&sockets, &tcp)] {
        let listener = Listener::open(own)?;
        let attempt = Connection::connect(own, &listener.address()?, &[]);
        let accepting = listener.wait_request(LONG)?.accept(foreign, &[]);
        assert_fails(
            accepting.wait(),
            ErrorKind::InvalidInput,
            &format!("cannot be accepted on {foreign:?}"),
        );
        assert_fails(attempt.wait_timeout(LONG), ErrorKind::Refused, "refused");
    }
    Ok(())
}

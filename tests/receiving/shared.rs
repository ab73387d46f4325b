//! Shared receive and transmit contexts.

use libfabric::*;
use std::sync::Arc;
use support::*;

fn sockets() -> Hints {
    hints("sockets")
        .caps(Caps::MSG | Caps::TAGGED | Caps::SOURCE)
        .data_progress(ProgressModel::Manual)
}

fn member(receives: &SharedReceiveContext) -> EndpointBuilder {
    Endpoint::builder(receives.domain()).shared_receive_context(receives)
}

/// Connections to a listener whose side shares its receives. The clients have a domain of their
/// own.
struct Server {
    receives: SharedReceiveContext,
    accepted: Vec<Connection>,
    clients: Vec<Connection>,
}

impl Server {
    fn open() -> Result<Self, Box<dyn std::error::Error>> {
        let hints = Hints::msg().provider("tcp").caps(Caps::MSG).loopback();
        let domain = Domain::open(&hints.clone().shared_receive_context().first()?)?;
        let theirs = Domain::open(&hints.first()?)?;
        let listener = Listener::open(&domain)?;
        let receives = SharedReceiveContext::open(&domain)?;
        let mut accepted = Vec::new();
        let mut clients = Vec::new();
        for _ in 0..2 {
            let connecting = Connection::connect(&theirs, &listener.address()?, b"");
            std::thread::scope(|threads| {
                let client = threads.spawn(|| connecting.wait());
                accepted.push(
                    member(&receives)
                        .accept(listener.wait_request(LONG)?, b"")
                        .wait()?,
                );
                clients.push(client.join().expect("waiting does not panic")?);
                TestResult::Ok(())
            })?;
        }
        Ok(Self {
            receives,
            accepted,
            clients,
        })
    }

    /// Posts a receive, and has a client send only the start of its message.
    fn half_receive(&self) -> Result<Op<Received<Vec<u8>>>> {
        let incoming = self.receives.recv(vec![0u8; 32 << 20]).post()?;
        drop(self.clients[0].send(vec![1u8; 32 << 20]).post()?);
        self.clients[0].domain().progress()?;
        let start = std::time::Instant::now();
        while start.elapsed() < SHORT {
            self.receives.domain().progress()?;
        }
        assert!(!incoming.is_done());
        Ok(incoming)
    }
}

#[test]
fn connections_fill_one_pool_of_receives() -> TestResult {
    let Server {
        receives,
        mut accepted,
        clients,
    } = Server::open()?;
    assert_fails(
        accepted[0].recv(vec![0u8; 8]).wait(),
        ErrorKind::Unsupported,
        "SharedReceiveContext",
    );
    // The other side may have no shared context.
    assert_fails(
        accepted[0].send(b"x").tag(1).wait(),
        ErrorKind::Unsupported,
        "would crash",
    );
    let cancelled = receives.recv(vec![0u8; 8]).post()?;
    cancelled.cancel();
    assert_fails(
        cancelled.wait_timeout(LONG),
        ErrorKind::Cancelled,
        "fi_recv",
    );

    let mut inbox = receives.inbox(8).open()?;
    for (client, number) in clients.iter().zip(1u8..) {
        client.send(vec![number]).wait()?;
        assert_eq!(*inbox.wait_message(LONG)?, [number]);
    }
    accepted.remove(0);
    clients[0].wait_closed(LONG)?;
    clients[1].send(b"too long for it").wait()?;
    clients[1].send(b"goes on").wait()?;
    assert_fails(inbox.wait_message(LONG), ErrorKind::Truncated, "8");
    assert_eq!(&*inbox.wait_message(LONG)?, b"goes on");

    drop(inbox);
    let pending = receives.recv(vec![0u8; 8]).post()?;
    drop(receives);
    assert_fails(pending.wait_timeout(LONG), ErrorKind::Closed, "closed");
    accepted[0].send(b"answer").wait()?;
    assert_eq!(
        clients[1]
            .recv(vec![0u8; 8])
            .post()?
            .wait_timeout(LONG)?
            .message(),
        b"answer"
    );
    Ok(())
}

#[test]
fn a_connection_that_closes_during_a_message_fails_only_that_receive() -> TestResult {
    let mut server = Server::open()?;
    let incoming = server.half_receive()?;
    server.accepted.remove(0);
    assert_fails(
        incoming.wait_timeout(LONG),
        ErrorKind::Unreachable,
        "connection broke",
    );
    for number in 0..4 {
        server.clients[1].send(vec![number]).wait()?;
        assert_eq!(
            server
                .receives
                .recv(vec![0u8; 8])
                .post()?
                .wait_timeout(LONG)?
                .message(),
            [number]
        );
    }
    Ok(())
}

#[test]
fn a_context_that_closes_during_a_message_withholds_the_buffer() -> TestResult {
    let server = Server::open()?;
    let incoming = server.half_receive()?;
    drop(server.receives);
    let failed = incoming
        .wait_timeout(LONG)
        .expect_err("its context has closed");
    assert_eq!(failed.error().kind(), ErrorKind::Closed);
    assert!(failed.into_buffer().is_none());
    server.accepted[0].domain().progress()?;
    Ok(())
}

#[test]
fn endpoints_fill_one_pool_of_receives_even_after_they_have_gone() -> TestResult {
    let domain = Domain::open(&sockets().shared_receive_context().first()?)?;
    let receives = SharedReceiveContext::open(&domain)?;
    let a = member(&receives).open()?;
    let b = member(&receives).open()?;
    let client = Endpoint::builder(&domain)
        .info(&sockets().first()?)
        .open()?;
    let from_client = a.insert(&client.address()?)?;
    let to_a = client.insert(&a.address()?)?;
    let to_b = client.insert(&b.address()?)?;

    let cancelled = receives.recv(vec![0u8; 8]).tag(2).post()?;
    cancelled.cancel();
    assert_fails(
        cancelled.wait_timeout(LONG),
        ErrorKind::Cancelled,
        "fi_trecv",
    );
    drop(receives.inbox(8).open()?);

    client
        .send(to_a, b"to a")
        .tag(1)
        .post()?
        .wait_timeout(LONG)?;
    client
        .send(to_b, b"to b")
        .tag(2)
        .post()?
        .wait_timeout(LONG)?;
    drop(a);
    for (tag, message) in [(2, b"to b"), (1, b"to a")] {
        let received = receives
            .recv(vec![0u8; 8])
            .tag(tag)
            .post()?
            .wait_timeout(LONG)?;
        assert_eq!(
            (received.message(), received.source()),
            (&message[..], Some(from_client))
        );
    }

    let pending = receives.recv(vec![0u8; 8]).post()?;
    drop(receives);
    let failed = pending
        .wait_timeout(LONG)
        .expect_err("its context has closed");
    assert_eq!(
        (failed.error().kind(), failed.into_buffer()),
        (ErrorKind::Closed, Some(vec![0; 8]))
    );
    b.send(from_client, b"answer").post()?.wait_timeout(LONG)?;
    assert_eq!(
        client
            .recv(vec![0u8; 8])
            .post()?
            .wait_timeout(LONG)?
            .message(),
        b"answer"
    );

    let long: Arc<[u8]> = pattern(8 << 20, 1).into();
    drop(b.send(from_client, long.clone()).post()?);
    drop(b);
    assert_eq!(Arc::strong_count(&long), 1);
    Ok(())
}

#[test]
fn the_hints_and_the_contexts_must_agree() -> TestResult {
    let domain = Domain::open(&sockets().shared_receive_context().first()?)?;
    let receives = SharedReceiveContext::open(&domain)?;
    assert_fails(
        Endpoint::open(&domain),
        ErrorKind::InvalidInput,
        "needs `EndpointBuilder::shared_receive_context`",
    );
    assert_fails(
        member(&receives).info(&sockets().first()?).open(),
        ErrorKind::InvalidInput,
        "takes no",
    );
    let queue = CompletionQueue::open(&domain)?;
    let vector = AddressVector::open(&domain)?;
    assert_fails(
        member(&receives).queue(&queue).open(),
        ErrorKind::InvalidInput,
        "receive queue",
    );
    assert_fails(
        member(&receives).address_vector(&vector).open(),
        ErrorKind::InvalidInput,
        "address vector",
    );
    let stranger =
        Endpoint::builder(&Domain::open(domain.info())?).shared_receive_context(&receives);
    assert_fails(
        stranger.open(),
        ErrorKind::InvalidInput,
        "shared receive context belongs to",
    );

    let domain = Domain::open(&sockets().shared_transmit_context().first()?)?;
    assert_fails(
        Endpoint::open(&domain),
        ErrorKind::InvalidInput,
        "needs `EndpointBuilder::shared_transmit_context`",
    );
    let tcp = Domain::open(
        &Hints::msg()
            .provider("tcp")
            .loopback()
            .shared_receive_context()
            .first()?,
    )?;
    let unshared = Connection::connect(&tcp, &Listener::open(&tcp)?.address()?, b"").wait();
    assert_fails(unshared, ErrorKind::InvalidInput, "shared_receive_context");
    Ok(())
}

#[test]
fn a_shared_context_that_is_missing_or_faulty_is_unsupported() -> TestResult {
    let open = |hints: Hints| Domain::open(&hints.first()?);
    let faulty = open(sockets().shared_transmit_context())?;
    assert_fails(
        SharedTransmitContext::open(&faulty),
        ErrorKind::Unsupported,
        "crashes if a peer goes away",
    );
    let automatic = open(hints("sockets").shared_receive_context())?;
    assert_fails(
        SharedReceiveContext::open(&automatic),
        ErrorKind::Unsupported,
        "ProgressModel::Manual",
    );
    let connected = open(
        Hints::msg()
            .provider("sockets")
            .loopback()
            .shared_receive_context(),
    )?;
    assert_fails(
        SharedReceiveContext::open(&connected),
        ErrorKind::Unsupported,
        "one connection",
    );
    on(&crate::reliable(), Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        assert_fails(
            SharedReceiveContext::open(&domain),
            ErrorKind::Unsupported,
            "no shared receive context",
        );
        assert_fails(
            SharedTransmitContext::open(&domain),
            ErrorKind::Unsupported,
            "no shared transmit context",
        );
        Ok(())
    });
    // These may match the hint, for the sake of contexts that only other providers can use.
    for provider in ["tcp", crate::RXM, crate::RXD, "shm"] {
        match open(hints(provider).shared_receive_context()) {
            Ok(domain) => assert_fails(
                SharedReceiveContext::open(&domain),
                ErrorKind::Unsupported,
                "",
            ),
            Err(error) => assert_eq!(error.kind(), ErrorKind::NoMatch, "{error}"),
        }
    }
    Ok(())
}

#[test]
fn a_shared_receive_context_opens_where_it_takes_no_queue() {
    with_layer(|layer| {
        layer.set("enable", 1);
        let domain = Domain::open(
            &Hints::msg()
                .provider("tcp")
                .loopback()
                .shared_receive_context()
                .first()?,
        )?;
        layer.set("fail.fi_ep_bind", libc::ENOSYS.into());
        SharedReceiveContext::open(&domain)?;
        assert_eq!(layer.get("faults"), 1);
        layer.set("fail.fi_ep_bind", libc::EIO.into());
        assert_fails(
            SharedReceiveContext::open(&domain),
            ErrorKind::Other,
            "fi_ep_bind",
        );
        Ok(())
    });
}

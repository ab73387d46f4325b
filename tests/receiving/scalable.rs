//! Scalable endpoints.

use crate::reliable;
use libfabric::*;
use support::*;

const CAPS: Caps = Caps::MSG
    .union(Caps::TAGGED)
    .union(Caps::RMA)
    .union(Caps::SOURCE)
    .union(Caps::NAMED_RX_CTX);

fn plain() -> Hints {
    hints("sockets")
        .caps(CAPS)
        .data_progress(ProgressModel::Manual)
}

fn scalable() -> Result<Info> {
    plain().transmit_contexts(2).receive_contexts(3).first()
}

#[test]
fn each_thread_talks_through_contexts_of_its_own() -> TestResult {
    let domain = Domain::open(&scalable()?)?;
    let a = ScalableEndpoint::open(&domain)?;
    let b = ScalableEndpoint::open(&domain)?;
    assert_eq!(
        (a.transmit_contexts().len(), a.receive_contexts().len()),
        (2, 3)
    );
    let to_a = b.insert(&a.address()?)?;
    let to_b = a.insert(&b.address()?)?;
    // Without this, a message may overtake the greeting of another context, and have no source; see
    // docs/providers.md.
    let greeting = b.receive_contexts()[0].recv(vec![0u8; 8]).post()?;
    a.transmit_contexts()[0]
        .send(to_b, b"hello")
        .post()?
        .wait_timeout(LONG)?;
    assert_eq!(greeting.wait_timeout(LONG)?.source(), Some(to_a));
    std::thread::scope(|threads| {
        let lanes = [0, 1].map(|lane| {
            let transmit = a.transmit_contexts()[lane].clone();
            let receive = b.receive_contexts()[lane + 1].clone();
            let to_lane = a.address_vector().receive_context(to_b, lane + 1);
            threads.spawn(move || {
                for round in 0..10 {
                    let incoming = receive.recv(vec![0u8; 5000]).tag(round).post()?;
                    let sent = transmit
                        .send(to_lane.clone()?, pattern(5000, lane as u8))
                        .tag(round)
                        .post()?;
                    let received = incoming.wait_timeout(LONG)?;
                    assert!(received.message() == sent.wait_timeout(LONG)?);
                    assert_eq!(received.source(), Some(to_a));
                }
                Ok::<(), Error>(())
            })
        });
        lanes
            .into_iter()
            .try_for_each(|lane| lane.join().expect("its assertions hold"))
    })?;
    Ok(())
}

#[test]
fn a_plain_endpoint_names_a_context_until_its_peer_is_removed() -> TestResult {
    let domain = Domain::open_as::<Local>(&scalable()?)?;
    let server = ScalableEndpoint::open(&domain)?;
    let client = Endpoint::builder(&domain).info(&plain().first()?).open()?;
    let to_server = client.insert(&server.address()?)?;
    let vector = client.address_vector();
    let last = vector.receive_context(to_server, 2)?;
    assert_eq!(
        (
            vector.receive_context(last, 0)?,
            vector.receive_context(to_server, 2)?
        ),
        (to_server, last)
    );
    assert_eq!(vector.address(last)?, server.address()?);

    let first = &server.receive_contexts()[0];
    let mut inbox = server.receive_contexts()[2].inbox(8).open()?;
    client.send(last, b"last").post()?.wait_timeout(LONG)?;
    client
        .send(to_server, b"first")
        .tag(7)
        .post()?
        .wait_timeout(LONG)?;
    assert_eq!(&*inbox.wait_message(LONG)?, b"last");
    assert_eq!(
        first
            .recv(vec![0u8; 8])
            .tag(7)
            .post()?
            .wait_timeout(LONG)?
            .message(),
        b"first"
    );

    assert_fails(
        vector.receive_context(to_server, 16),
        ErrorKind::InvalidInput,
        "at most 16 receive contexts",
    );
    assert_fails(
        vector.remove(last),
        ErrorKind::InvalidInput,
        "removed with its endpoint",
    );
    vector.remove(to_server)?;
    let again = client.insert(&server.address()?)?;
    assert_fails(
        client.send(last, b"stale").wait(),
        ErrorKind::InvalidInput,
        "has been removed",
    );
    client
        .send(vector.receive_context(again, 2)?, b"again")
        .post()?
        .wait_timeout(LONG)?;
    assert_eq!(&*inbox.wait_message(LONG)?, b"again");
    Ok(())
}

#[test]
fn one_queue_and_one_counter_can_serve_every_context() -> TestResult {
    let domain = Domain::open(&scalable()?)?;
    let queue = CompletionQueue::open(&domain)?;
    let counter = Counter::open(&domain)?;
    let builder = Endpoint::builder(&domain)
        .queue(&queue)
        .counter(&counter, Counted::WRITE | Counted::RECV);
    let endpoint = builder.open_scalable()?;
    let itself = endpoint.insert(&endpoint.address()?)?;
    let region = MemoryRegion::new(
        &domain,
        &Memory::<u8>::zeroed(4)?,
        Access::REMOTE_READ | Access::REMOTE_WRITE,
    )?;
    for (context, value) in endpoint.transmit_contexts().iter().zip(1u8..) {
        assert_eq!(context.transmit_queue().as_raw(), queue.as_raw());
        context
            .write(itself, vec![value; 4], &region.remote())
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        assert_eq!(
            context
                .read(itself, vec![0; 4], &region.remote())
                .post()?
                .wait_timeout(LONG)?,
            [value; 4]
        );
    }
    let _incoming = endpoint.receive_contexts()[0].recv(vec![0u8; 8]).post()?;
    endpoint.transmit_contexts()[1]
        .send(itself, b"one")
        .post()?
        .wait_timeout(LONG)?;
    assert_eq!(counter.wait_reached(3, LONG)?, 3);
    Ok(())
}

#[test]
fn a_context_outlives_the_others_and_the_last_gives_every_buffer_back() {
    // Another test's child process would inherit the listening socket.
    isolated(outlive_and_give_back);
}

fn outlive_and_give_back() -> TestResult {
    let domain = Domain::open(&scalable()?)?;
    let endpoint = ScalableEndpoint::open(&domain)?;
    let address = endpoint.address()?;
    let itself = endpoint.insert(&endpoint.address()?)?;
    let transmit = endpoint.transmit_contexts()[1].clone();
    let receive = endpoint.receive_contexts()[0].clone();
    let to_gone = endpoint.address_vector().receive_context(itself, 2)?;
    let abandoned = endpoint.receive_contexts()[1].recv(vec![0u8; 8]).post()?;
    let long: std::sync::Arc<[u8]> = pattern(8 << 20, 1).into();
    drop(
        endpoint.transmit_contexts()[0]
            .send(to_gone, long.clone())
            .post()?,
    );
    drop(endpoint);
    assert_fails(abandoned.wait_timeout(LONG), ErrorKind::Closed, "closed");

    transmit.send(itself, b"still").post()?.wait_timeout(LONG)?;
    assert_eq!(
        receive
            .recv(vec![0u8; 8])
            .post()?
            .wait_timeout(LONG)?
            .message(),
        b"still"
    );
    drop(transmit.send(itself, long.clone()).post()?);
    drop((transmit, receive));
    assert_eq!(std::sync::Arc::strong_count(&long), 1);
    let socket = address.socket_address().expect("it is an IP address");
    std::net::TcpListener::bind(socket)?;
    Ok(())
}

#[test]
fn a_scope_that_unwinds_closes_every_context_to_get_its_buffer_back() -> TestResult {
    let endpoint = ScalableEndpoint::open(&Domain::open(&scalable()?)?)?;
    let never_polled = ScalableEndpoint::open(&Domain::open(&scalable()?)?)?;
    let peer = endpoint.insert(&never_polled.address()?)?;
    let contexts = endpoint.transmit_contexts();
    let message = [1u8; 8];
    let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        scope(|s| {
            let _sent = contexts[0].send(peer, &message[..]).post_in(s);
            std::panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(unwound.is_err());
    assert_fails(
        contexts[1].send(peer, b"late").wait(),
        ErrorKind::Closed,
        "closed",
    );
    Ok(())
}

#[test]
fn what_cannot_be_scalable_says_why() -> TestResult {
    assert_fails(
        Endpoint::open(&Domain::open(&scalable()?)?),
        ErrorKind::InvalidInput,
        "use `ScalableEndpoint`",
    );
    let automatic = Domain::open(&hints("sockets").receive_contexts(2).first()?)?;
    assert_fails(
        ScalableEndpoint::open(&automatic),
        ErrorKind::Unsupported,
        "ProgressModel::Manual",
    );
    let shared = Domain::open(&plain().shared_receive_context().first()?)?;
    assert_fails(
        ScalableEndpoint::open(&shared),
        ErrorKind::InvalidInput,
        "shares none",
    );

    let domain = Domain::open(&scalable()?)?;
    let other = Domain::open(&scalable()?)?;
    let half_opened = Endpoint::builder(&domain)
        .receive_queue(&CompletionQueue::open(&other)?)
        .open_scalable();
    assert_fails(
        half_opened,
        ErrorKind::InvalidInput,
        "completion queue belongs to",
    );

    let others: Vec<_> = reliable()
        .into_iter()
        .filter(|provider| provider != "sockets")
        .collect();
    on(&others, Caps::MSG, |info| {
        let Pair {
            domain, a, to_b, ..
        } = Pair::open(info)?;
        assert_fails(
            ScalableEndpoint::open(&domain),
            ErrorKind::Unsupported,
            "no scalable endpoints",
        );
        assert_fails(
            a.address_vector().receive_context(to_b, 1),
            ErrorKind::Unsupported,
            "FI_NAMED_RX_CTX",
        );
        Ok(())
    });
    Ok(())
}

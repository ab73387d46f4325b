//! The faults of sockets, and those that rxd shares with it.

use crate::fixtures::*;
use libfabric::*;
use socket2::{Socket, Type};
use std::{
    io::Write,
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};
use support::*;

/// Sends a message that the provider has taken in, but no receive has.
fn send_early(from: &Endpoint, to: Peer, tag: Option<u64>, data: Option<u64>) -> TestResult {
    let mut send = from.send(to, pattern(8, 0));
    if let Some(tag) = tag {
        send = send.tag(tag);
    }
    if let Some(data) = data {
        send = send.data(data);
    }
    send.post()?.wait_timeout(LONG)?;
    Ok(())
}

/// Connections that say nothing, a little, or nonsense. Some have closed, and the others stay open
/// with the result.
fn stray_connections(address: &Address) -> std::io::Result<Vec<TcpStream>> {
    let address = address.socket_address().expect("it is an IP address");
    let http = b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a scanner\r\nAccept: */*\r\n\r\n";
    let mut open = Vec::new();
    for bytes in [
        &b""[..],
        &[2],
        &[0; 9],
        &[1; 8],
        &[2, 12, 0],
        http,
        &[0; 400],
        &[2; 400],
        &[255; 400],
    ] {
        TcpStream::connect(address)?.write_all(bytes)?;
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(bytes)?;
        open.push(stream);
    }
    Ok(open)
}

cases! {
    #[on(sockets, rxd)]
    fn early_data_is_kept(provider: &str) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open(&info(provider, Caps::MSG | Caps::TAGGED))?;
        let all = [Some(42), None, Some(0), None, Some(42), Some(u64::MAX)];
        for data in all {
            send_early(&a, to_b, Some(1), data)?;
            send_early(&a, to_b, None, data)?;
        }
        for data in all {
            assert_eq!(b.recv(vec![0u8; 8]).tag(1).post()?.wait_timeout(LONG)?.data(), data);
            assert_eq!(b.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?.data(), data);
        }
        Ok(())
    }

    #[on(sockets)]
    fn a_claim_has_the_data_and_the_source(provider: &str) -> TestResult {
        let [us, first, second] = endpoints(provider, Caps::SOURCE)?;
        let senders = [(&first, Some(7)), (&second, None), (&second, Some(7))];
        for (sender, data) in senders {
            us.insert(&sender.address()?)?;
            send_early(sender, sender.insert(&us.address()?)?, Some(1), data)?;
        }
        for (sender, data) in senders {
            let source = Some(us.insert(&sender.address()?)?);
            let seen = us.peek(1).try_wait()?.expect("it has arrived");
            assert_eq!(seen.data(), data);
            let claim = us.peek(1).claim().try_wait()?.expect("it has arrived");
            let received = claim.recv(vec![0u8; 8]).wait()?;
            assert_eq!((received.source(), received.data()), (source, data));
        }
        Ok(())
    }

    #[on(sockets, rxd)]
    fn a_receive_from_one_peer_takes_no_other(provider: &str) -> TestResult {
        let [us, friend, stranger] = endpoints(provider, Caps::DIRECTED_RECV | Caps::SOURCE)?;
        let from_friend = us.insert(&friend.address()?)?;
        let posted_first = us.recv(vec![0u8; 8]).tag(1).source(from_friend).post()?;
        let to_us = stranger.insert(&us.address()?)?;
        for data in [1, 2] {
            send_early(&stranger, to_us, Some(1), Some(data))?;
        }
        let posted_later = us.recv(vec![0u8; 8]).tag(1).source(from_friend).post()?;
        for (data, receive) in [(3, posted_first), (4, posted_later)] {
            send_early(&friend, friend.insert(&us.address()?)?, Some(1), Some(data))?;
            assert_eq!(receive.wait_timeout(LONG)?.data(), Some(data));
        }
        let unnamed = us.recv(vec![0u8; 8]).tag(1).post()?.wait_timeout(LONG)?;
        assert_eq!((unnamed.data(), unnamed.source()), (Some(1), None));

        let from_stranger = us.insert(&stranger.address()?)?;
        let named = us.recv(vec![0u8; 8]).tag(1).source(from_stranger).post()?.wait_timeout(LONG)?;
        assert_eq!((named.data(), named.source()), (Some(2), (provider == "sockets").then_some(from_stranger)));
        exchange(&us, from_stranger, &stranger, 8, 2)
    }

    #[on(sockets, rxd)]
    fn stopped_peers_hold_up_nobody(provider: &str) -> TestResult {
        let [us, neighbour] = endpoints(provider, Caps::empty())?;
        let (healthy, mut doomed, slow) = (Other::start(&us)?, Other::start(&us)?, Other::start(&us)?);
        let mut to_slow = Vec::new();
        for other in [&doomed, &slow] {
            Other::call(&us, us.insert(&other.address)?, 8)?;
            other.stop()?;
        }
        for sender in [&us, &neighbour] {
            let (doomed, slow) = (sender.insert(&doomed.address)?, sender.insert(&slow.address)?);
            for _ in 0..1100 {
                drop(sender.send(doomed, pattern(8, 9)).tag(9).post()?);
                to_slow.push(sender.send(slow, pattern(8, 9)).tag(9).post()?);
            }
        }
        let to_healthy = us.insert(&healthy.address)?;
        Other::call(&us, to_healthy, 100_000)?;
        doomed.kill();
        Other::call(&us, to_healthy, 100_000)?;
        slow.resume()?;
        to_slow.into_iter().try_for_each(|send| send.wait_timeout(LONG).map(drop))?;
        Ok(())
    }

    #[on(sockets)]
    fn a_peer_that_accepts_nothing_holds_up_nobody(provider: &str) -> TestResult {
        let [a, b] = endpoints(provider, Caps::empty())?;
        // With its backlog full, a port ignores further connections, as a host that has gone does.
        let deaf = Socket::new(socket2::Domain::IPV4, Type::STREAM, None)?;
        deaf.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())?;
        deaf.listen(0)?;
        let address = deaf.local_addr()?.as_socket().expect("it is an IP address");
        let _backlog = TcpStream::connect(address)?;
        let start = Instant::now();
        let stuck = a.send(a.insert(&address.into())?, pattern(8, 0)).tag(0).post()?;
        exchange(&a, a.insert(&b.address()?)?, &b, 8, 0)?;
        assert!(start.elapsed() < Duration::from_secs(5), "the connection blocked");
        drop(deaf);
        assert_eq!(stuck.wait_timeout(LONG).unwrap_err().kind(), ErrorKind::Unreachable);
        Ok(())
    }

    #[on(sockets)]
    fn stray_connections_do_no_harm(provider: &str) -> TestResult {
        let [us, old, new] = endpoints(provider, Caps::empty())?;
        let to_us = old.insert(&us.address()?)?;
        exchange(&old, to_us, &us, 8, 0)?;
        let _strays = stray_connections(&us.address()?)?;
        exchange(&new, new.insert(&us.address()?)?, &us, 1 << 20, 1)?;
        exchange(&old, to_us, &us, 8, 2)
    }

    #[on(sockets)]
    fn stray_connections_do_not_stop_a_listener(provider: &str) -> TestResult {
        let domain = Domain::open(&Hints::msg().provider(provider).caps(Caps::MSG).loopback().first()?)?;
        let listener = Listener::open(&domain)?;
        let _strays = stray_connections(&listener.address()?)?;
        let connecting = Connection::connect(&domain, &listener.address()?, b"a peer");
        let request = listener.wait_request(LONG)?;
        assert_eq!(request.private_data(), b"a peer");
        let server = request.accept(&domain, &[]).wait_timeout(LONG)?;
        let client = connecting.wait_timeout(LONG)?;
        let incoming = server.recv(vec![0u8; 8]).post()?;
        client.send(pattern(8, 0)).wait()?;
        assert_eq!(incoming.wait_timeout(LONG)?.message(), pattern(8, 0));
        Ok(())
    }
}

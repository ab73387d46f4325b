//! What is particular to verbs. `scripts/test-verbs` runs these.

use libfabric::{
    Access, Caps, Connection, Domain, ErrorKind, Hints, Listener, Memory, MemoryRegion,
};
use support::{LONG, Pair, SHORT, TestResult, assert_fails, info, pattern, verbs_address};

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn regions_have_keys_of_their_own_until_they_are_dropped() -> TestResult {
    for caps in [Caps::RMA, Caps::RMA | Caps::ATOMIC] {
        let pair = Pair::open(&info("verbs;ofi_rxm", caps))?;
        let memory = Memory::from_vec(vec![7u64; 4096]);
        let register = || MemoryRegion::new(&pair.b, &memory, Access::REMOTE_READ);
        let [first, second] = [register()?, register()?];
        let read = |ticket| {
            pair.a
                .read(pair.to_b, vec![0], ticket)
                .post()?
                .wait_timeout(LONG)
        };
        let tickets = [first.remote(), second.remote()];
        assert_eq!(read(&tickets[0])?, [7]);
        drop(first);
        assert_eq!(read(&tickets[1])?, [7]);
        assert!(read(&tickets[0]).is_err());
    }
    Ok(())
}

/// The client's and the server's end.
fn connect() -> libfabric::Result<(Connection, Connection)> {
    let hints = Hints::msg()
        .provider("verbs")
        .caps(Caps::MSG | Caps::RMA)
        .source(&verbs_address(), "");
    let domain = Domain::open(&hints.first()?)?;
    let listener = Listener::open(&domain)?;
    let connecting = Connection::connect(&domain, &listener.address()?, &[]);
    let accepting = listener.wait_request(LONG)?.accept(&domain, &[]);
    Ok((
        connecting.wait_timeout(LONG)?,
        accepting.wait_timeout(LONG)?,
    ))
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_connection_carries_messages_writes_and_reads() -> TestResult {
    let (client, server) = connect()?;

    for len in [1, 1000, 1 << 20] {
        let incoming = server.recv(vec![0u8; len]).post()?;
        client.send(pattern(len, 1)).post()?.wait_timeout(LONG)?;
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(len, 1));

        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region = MemoryRegion::new(&server, &Memory::<u8>::zeroed(len)?, access)?;
        client
            .write(pattern(len, 2), &region.remote())
            .post()?
            .wait_timeout(LONG)?;
        assert!(
            client
                .read(vec![0; len], &region.remote())
                .post()?
                .wait_timeout(LONG)?
                == pattern(len, 2)
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn a_dropped_receive_of_any_length_loses_no_message() -> TestResult {
    for len in [100, 100_000] {
        let (client, server) = connect()?;
        let receive = || server.recv(vec![0u8; len]).post();
        let send = |seed| client.send(pattern(len, seed)).post();
        assert_fails(receive()?.wait_timeout(SHORT), ErrorKind::TimedOut, "");
        let again = receive()?;
        send(1)?.wait_timeout(LONG)?;
        assert!(again.wait_timeout(LONG)?.message() == pattern(len, 1));

        let [dropped, second] = [receive()?, receive()?];
        drop(dropped);
        let _sends = [send(2)?, send(3)?];
        assert!(second.wait_timeout(LONG)?.message() == pattern(len, 2));
        assert!(receive()?.wait_timeout(LONG)?.message() == pattern(len, 3));
    }
    Ok(())
}

//! Peers that end, that are slow, that start late and that come back.

use crate::fixtures::*;
use libfabric::*;
use std::{
    net::{SocketAddr, TcpListener},
    time::{Duration, Instant},
};
use support::*;

const PROMISED: Duration = Duration::from_secs(5);
/// More than it takes to give up on a peer.
const SEVERAL_PATROLS: Duration = Duration::from_millis(1200);
const LARGE: usize = 16 << 20;

#[track_caller]
fn assert_unreachable<T: Outcome>(posted: Result<Op<T>, Failed<<T::Buffer as Buffer>::Owned>>) {
    let result = posted.and_then(|op| op.wait_timeout(PROMISED));
    assert_fails(result, ErrorKind::Unreachable, "");
}

/// A port that nothing else is given while a test leaves it closed: the system hands out only
/// higher ones.
pub fn free_port() -> String {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let candidate = || {
        10_000
            + (std::process::id() * 16 + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
                % 20_000
    };
    let is_free = |&port: &u32| {
        let address = ("127.0.0.1", port as u16);
        TcpListener::bind(address).is_ok() && std::net::UdpSocket::bind(address).is_ok()
    };
    std::iter::repeat_with(candidate)
        .take(100)
        .find(is_free)
        .expect("a port is free")
        .to_string()
}

cases! {
    /// Whether they were posted before its end or after, and borrowed or not.
    #[on(tcp, rxm, sockets, rxd)]
    fn operations_with_a_killed_peer_fail(provider: &str) -> TestResult {
        let us = open(provider, Caps::RMA | Caps::DIRECTED_RECV)?;
        let healthy = Other::start(&us)?;
        let mut doomed = Other::start(&us)?;
        let to_healthy = us.insert(&healthy.address)?;
        let peer = us.insert(&doomed.address)?;
        let remote = doomed.region.clone().expect("it has RMA");
        Other::call(&us, peer, 8)?;
        doomed.stop()?;
        let earlier_receive = us.recv(vec![0u8; 8]).tag(5).source(peer).post();
        let earlier_send = us.send(peer, vec![0u8; LARGE]).tag(5).post();
        let earlier_read = us.read(peer, vec![0u8; 100_000], &remote).post();
        doomed.kill();

        let start = Instant::now();
        poll(&us, SOON)?;
        let receive = us.recv(vec![0u8; 8]).tag(6).source(peer).post();
        let write = us.write(peer, vec![0u8; 100_000], &remote).delivered().post();
        assert_fails(us.send(peer, &vec![0u8; 1 << 20]).tag(6).wait(), ErrorKind::Unreachable, "");
        assert_unreachable(earlier_receive);
        assert_unreachable(earlier_send);
        assert_unreachable(earlier_read);
        assert_unreachable(receive);
        assert_unreachable(write);
        assert!(start.elapsed() < PROMISED, "it took {:?}", start.elapsed());
        Other::call(&us, to_healthy, 100_000)
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn a_peer_that_ends_before_first_contact_is_unreachable(provider: &str) -> TestResult {
        let us = open(provider, Caps::DIRECTED_RECV)?;
        let mut doomed = Other::start(&us)?;
        let peer = us.insert(&doomed.address)?;
        doomed.kill();
        let receive = us.recv(vec![0u8; 8]).tag(5).source(peer).post();
        let sent = smol::block_on(us.send(peer, vec![0u8; 100_000]).tag(5).into_future());
        assert_fails(sent, ErrorKind::Unreachable, "");
        assert_unreachable(receive);
        Ok(())
    }

    /// `TEST_STOPPED_SECONDS` makes the pause longer.
    #[on(tcp, rxm, sockets, shm, rxd)]
    fn a_peer_that_does_not_poll_is_not_failed(provider: &str) -> TestResult {
        let pause = std::env::var("TEST_STOPPED_SECONDS").map_or(Ok(SEVERAL_PATROLS), |text| text.parse().map(Duration::from_secs))?;
        let us = open(provider, Caps::DIRECTED_RECV)?;
        let slow = Other::start(&us)?;
        let peer = us.insert(&slow.address)?;
        Other::call(&us, peer, 8)?;
        slow.stop()?;
        let answer = us.recv(vec![0u8; 100_000]).tag(2).source(peer).post()?;
        let request = us.send(peer, pattern(100_000, 1)).tag(1).post()?;
        assert!(!answer.done_within(pause), "the receive ended");
        slow.resume()?;
        assert!(answer.wait_timeout(LONG)?.message() == pattern(100_000, 1));
        request.wait_timeout(LONG)?;
        Ok(())
    }

    #[on(tcp, rxm, sockets, rxd)]
    fn a_client_may_start_before_its_server(provider: &str) -> TestResult {
        let us = open(provider, Caps::DIRECTED_RECV)?;
        let port = free_port();
        let peer = us.insert(&format!("127.0.0.1:{port}").parse::<SocketAddr>()?.into())?;
        let answer = us.recv(vec![0u8; 8]).tag(2).source(peer).post()?;
        let request = us.send(peer, pattern(8, 1)).tag(1).post()?;
        assert!(!answer.done_within(SEVERAL_PATROLS), "the receive ended");
        let _server = Other::start_at(&us, "127.0.0.1", &port)?;
        request.wait_timeout(LONG)?;
        assert_eq!(answer.wait_timeout(LONG)?.message(), pattern(8, 1));
        Ok(())
    }

    #[on(tcp, rxm, sockets, rxd)]
    fn a_server_that_restarts_on_its_port_is_reached_again(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let port = free_port();
        let mut first = Other::start_at(&us, "127.0.0.1", &port)?;
        let peer = us.insert(&first.address)?;
        Other::call(&us, peer, 8)?;
        first.kill();
        poll(&us, SOON)?;
        assert_unreachable(us.send(peer, vec![0u8; 100_000]).tag(1).post());
        let _second = Other::start_at(&us, "127.0.0.1", &port)?;
        Other::call(&us, peer, 100_000)
    }
}

//! Mistakes on the command line, and another end that does not keep to the protocol.

use crate::run::{client, free_port, ofi, server};
use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};
use support::assert_contains;

/// Each case mostly waits for libfabric to load, so they run together.
fn at_once<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        cases
            .into_iter()
            .for_each(|case| drop(scope.spawn(|| check(case))))
    });
}

#[test]
fn bad_options_are_named() {
    let cases = [
        ("pingpong --loopback -p tpc", "tcp"),
        ("pingpong --loopback -p shm -e msg", "FI_EP_MSG"),
        (
            "pingpong --loopback -p udp -S 64k",
            "64 KiB is too long for udp",
        ),
        ("pingpong --loopback -I 0", "--iterations"),
        ("pingpong --loopback 127.0.0.1", "cannot be used with"),
        ("perf latency", "add --loopback"),
        ("perf latency --loopback -s 4x", "such as 4096, 64k or 4MiB"),
        ("perf latency --loopback -s 1m..1k", "from the smaller size"),
        ("perf latency --loopback --timeout 0", "seconds above zero"),
        (
            "perf bandwidth --loopback -p tcp -s 1g --verify",
            "the limit is 4 GiB",
        ),
    ];
    at_once(cases, |(arguments, cause)| {
        assert_contains(ofi(arguments).fails(), cause)
    });
}

#[test]
fn a_port_that_is_taken_or_closed_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let closed = free_port();
    let server = ofi(&format!("pingpong -s 127.0.0.1 -B {port}"));
    let client = client(closed, "--timeout 0.1");
    assert_contains(
        server.fails(),
        &format!("cannot listen on 127.0.0.1:{port}"),
    );
    assert_contains(
        client.fails(),
        &format!("cannot connect to 127.0.0.1:{closed}"),
    );
}

#[test]
fn a_server_says_what_is_wrong_with_its_client() {
    let name = |format: u32, address: &[u8]| {
        [
            &(address.len() as u32).to_be_bytes()[..],
            &format.to_ne_bytes(),
            address,
        ]
        .concat()
    };
    let cases = [
        (
            b"GET / HTTP/1.1\r\n".to_vec(),
            "an address has from 1 to 1024 bytes",
        ),
        (name(2, b"ab"), "wrong length or family"),
        (name(2, &[0; 16])[..10].to_vec(), "the other end has gone"),
    ];
    at_once(cases, |(bytes, cause)| {
        let (server, port) = server("-p tcp -e rdm");
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream
            .write_all(&bytes)
            .and_then(|()| stream.shutdown(Shutdown::Write))
            .unwrap();
        assert_contains(server.fails(), cause);
    });
}

#[test]
fn a_silent_client_times_out() {
    let (server, port) = server("-p tcp -e rdm --timeout 0.2");
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    assert_contains(server.fails(), "nothing came from the other end for 200ms");
    assert_eq!(
        stream.read_to_end(&mut Vec::new()).unwrap(),
        8 + 16,
        "it had sent its address"
    );
}

#[test]
fn ends_that_disagree_both_fail() {
    let cases = [
        ("-S 64 -c", "-S 64", "byte 0 of message 0 is wrong"),
        ("-S 64", "-S 8", "has 8 bytes, not 64"),
    ];
    at_once(cases, |(of_server, of_client, cause)| {
        let (server, port) = server(&format!("-p udp {of_server}"));
        assert_contains(
            client(port, &format!("-p udp {of_client}")).fails(),
            "the other end has gone",
        );
        assert_contains(server.fails(), cause);
    });
}

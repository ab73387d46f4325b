//! `ofi pingpong` against libfabric's `fi_pingpong`, and against itself.

use crate::run::{Running, client, free_port, ofi, server, start};
use std::{fs, process::Command, thread, time::Duration};
use support::assert_contains;

/// The size and the two counts of each row, which both programs write alike.
fn counts(table: &str) -> Vec<String> {
    table
        .lines()
        .skip(1)
        .map(|row| row.split_whitespace().take(3).collect::<Vec<_>>().join(" "))
        .collect()
}

fn c_client(port: u16, options: &str) -> Running {
    start(
        &Command::new("fi_pingpong"),
        &format!("{options} -P {port} 127.0.0.1"),
    )
}

/// It listens on every interface, and cannot be told otherwise.
fn c_server(options: &str) -> (Running, u16) {
    let port = free_port();
    let server = start(
        &Command::new("fi_pingpong"),
        &format!("{options} -B {port}"),
    );
    let entry = format!(":{port:04X} 00000000:0000 0A");
    let listens = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        fs::read_to_string("/proc/net/tcp")
            .unwrap()
            .contains(&entry)
    });
    assert!(listens, "fi_pingpong does not listen on port {port}");
    (server, port)
}

type Server = fn(&str) -> (Running, u16);
type Client = fn(u16, &str) -> Running;

/// Both ends check every byte.
fn assert_plays(server: Server, client: Client, options: &str, rows: usize) {
    let options = format!("{options} -c -I 2");
    let (server, port) = server(&options);
    let [of_client, of_server] =
        [client(port, &options), server].map(|end| counts(&end.succeeds()));
    assert_eq!(of_client.len(), rows, "{of_client:?}");
    assert_eq!(of_client, of_server);
}

fn assert_interoperates(options: &str, rows: usize) {
    assert_plays(server, c_client, options, rows);
    assert_plays(c_server, client, options, rows);
}

#[test]
fn the_server_may_be_named_with_its_port() {
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        let (server, port) = server("-p shm -S 8");
        ofi(&format!("pingpong -p SHM -S 8 --timeout 20s {host}:{port}")).succeeds();
        server.succeeds();
    }
    assert_contains(ofi("pingpong -p shm -P 2 [::1]:1").fails(), "another port");
}

#[test]
fn tcp_reliable() {
    assert_interoperates("-p tcp -e rdm -m tagged", 6);
}

#[test]
fn tcp_connected() {
    assert_interoperates("-p tcp -e msg", 6);
}

#[test]
fn sockets_reliable() {
    assert_interoperates("-p sockets -e rdm", 6);
}

#[test]
fn sockets_connected() {
    let options = "-p sockets -e msg -m tagged -S 100000";
    assert_plays(server, c_client, options, 1);

    // On later libraries, the C server refuses even the C client.
    let (_server, port) = c_server(options);
    let (code, _, errors) = c_client(port, options).finish();
    if code == Some(0) {
        return assert_plays(c_server, client, options, 1);
    }
    assert!(
        libfabric::version() >= libfabric::Version::new(1, 18),
        "{errors}"
    );
    assert_contains(errors, "Connection refused");
    let (_server, port) = c_server(options);
    assert_contains(client(port, options).fails(), "Connection refused");
}

#[test]
fn sockets_datagram() {
    assert_interoperates("-p sockets -e dgram -S 1000", 1);
}

#[test]
fn shm_reliable_at_every_size() {
    assert_interoperates("-p shm -e rdm -S all", 46);
}

#[test]
fn udp_datagram_is_the_default() {
    assert_interoperates("-p udp", 3);
}

#[test]
fn udp_reliable() {
    assert_interoperates("-p udp -e rdm -S 4096", 1);
}

#[test]
fn loopback_starts_the_other_end() {
    for (options, row) in [
        ("-S 1k", "1k 10 =10"),
        ("-p shm -S 0", "0 10 =10"),
        ("-p tcp -e msg -S 1.5m", "1.5m 10 =10"),
    ] {
        assert_eq!(
            counts(&ofi(&format!("pingpong --loopback -c {options}")).succeeds()),
            [row]
        );
    }
}

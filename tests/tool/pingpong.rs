//! `ofi pingpong` against libfabric's `fi_pingpong`, and against itself.

use crate::run::{client, free_port, ofi, server, start};
use std::{fs, process::Command, thread, time::Duration};

/// The size and the two counts of each row, which both programs write alike.
fn counts(table: &str) -> Vec<String> {
    table.lines().skip(1).map(|row| row.split_whitespace().take(3).collect::<Vec<_>>().join(" ")).collect()
}

fn await_listener(port: u16) {
    let entry = format!(":{port:04X} 00000000:0000 0A");
    let listens = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        fs::read_to_string("/proc/net/tcp").unwrap().contains(&entry)
    });
    assert!(listens, "fi_pingpong does not listen on port {port}");
}

/// With each program in each role, both checking every byte.
fn assert_interoperates(options: &str, rows: usize) {
    let (options, c_program) = (format!("{options} -c -I 2"), Command::new("fi_pingpong"));
    let (ours, port) = server(&options);
    let theirs = start(&c_program, &format!("{options} -P {port} 127.0.0.1"));
    let as_server = [ours.succeeds(), theirs.succeeds()];

    let port = free_port();
    let theirs = start(&c_program, &format!("{options} -B {port}"));
    await_listener(port);
    let as_client = [client(port, &options).succeeds(), theirs.succeeds()];

    for [ours, theirs] in [as_server, as_client] {
        assert_eq!(counts(&ours).len(), rows, "{ours}");
        assert_eq!(counts(&ours), counts(&theirs));
    }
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
    assert_interoperates("-p sockets -e msg -m tagged -S 100000", 1);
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
    for (options, row) in
        [("-S 1k", "1k 10 =10"), ("-p shm -S 0", "0 10 =10"), ("-p tcp -e msg -S 1.5m", "1.5m 10 =10")]
    {
        assert_eq!(counts(&ofi(&format!("pingpong --loopback -c {options}")).succeeds()), [row]);
    }
}

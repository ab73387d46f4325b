//! `ofi perf`, by itself and under the launchers.

use crate::run::{OFI, Running, free_port, ofi, start};
use serde_json::Value;
use std::process::Command;
use support::{assert_contains, mpiexec, mpirun, script};

/// Checks what every report has, and gives its results.
#[track_caller]
fn results(perf: Running, ranks: u64, sizes: &[u64]) -> Vec<Value> {
    let report: Value = serde_json::from_str(&perf.succeeds()).unwrap();
    assert_eq!(report["ranks"], ranks);
    let results = report["results"].as_array().unwrap().clone();
    assert_eq!(
        results
            .iter()
            .map(|result| result["bytes"].as_u64().unwrap())
            .collect::<Vec<_>>(),
        sizes
    );
    for result in &results {
        let times = ["min", "p50", "p90", "p99", "max"]
            .map(|name| result["microseconds"][name].as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted(), "{result}");
        assert!(
            result["messages_per_second"].as_f64().unwrap() > 0.0,
            "{result}"
        );
        let [first, second] =
            [0, 1].map(|end| result["slowest_pair"]["ranks"][end].as_u64().unwrap());
        assert!(first < second && second < ranks, "{result}");
    }
    results
}

fn rank(rank: usize, size: usize, port: u16, mut command: Command, arguments: &str) -> Running {
    command
        .env("RANK", rank.to_string())
        .env("WORLD_SIZE", size.to_string());
    start(
        command
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", port.to_string()),
        arguments,
    )
}

#[test]
fn every_mode_carries_verified_data() {
    for (test, mode, provider) in [
        ("latency", "write", "tcp"),
        ("bandwidth", "message", "tcp"),
        ("bandwidth", "read", "shm"),
        ("rate", "write", "sockets"),
    ] {
        let options = format!("{test} -m {mode} -p {provider} -s 0,5,64k -w 4 -n 3 --wait sleep");
        let results = results(
            ofi(&format!("perf {options} --loopback --verify --json")),
            2,
            &[0, 5, 65536],
        );
        assert!(results.iter().all(|result| result["rounds"] == 3));
    }
}

#[test]
fn the_table_has_a_row_for_each_size() {
    let table = ofi("perf latency --loopback -p shm -s 8,1k..3k -n 5").succeeds();
    let lines: Vec<_> = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(
        lines[0],
        "latency of 2 ranks on shm (shm): microseconds for half a round trip"
    );
    assert_eq!(
        lines[1],
        "SIZE ROUNDS MIN P50 P90 P99 MAX MB/S MESSAGES/S SLOWEST PAIR"
    );
    assert_eq!(lines.len(), 6, "{table}");
    for (line, start) in lines[2..]
        .iter()
        .zip(["8 B 5 ", "1 KiB 5 ", "2 KiB 5 ", "3 KiB 5 "])
    {
        assert!(
            line.starts_with(start) && line.contains(" 0 and 1: "),
            "{line}"
        );
    }
}

#[test]
fn a_launcher_decides_the_number_of_ranks() {
    let options = "--loopback --json -s 8,20k";
    results(
        start(
            mpiexec(5).arg(OFI),
            &format!("perf rate -p tcp -n 4 {options}"),
        ),
        5,
        &[8, 20480],
    );
    results(
        start(
            mpirun(3).arg(OFI),
            &format!("perf alltoall -p tcp -n 4 -c {options}"),
        ),
        3,
        &[8, 20480],
    );
    results(
        start(
            mpiexec(3).arg(OFI),
            &format!("perf alltoall -p shm -c -m write {options}"),
        ),
        3,
        &[8, 20480],
    );
    assert_contains(
        start(mpiexec(1).arg(OFI), "perf latency --loopback").fails(),
        "the launcher started one",
    );
}

#[test]
fn alltoall_finds_the_rank_that_is_slow() {
    // The first use compiles the layer, which the other ranks must not wait for.
    assert!(
        Command::new(script("with-test-layer"))
            .arg("true")
            .status()
            .unwrap()
            .success()
    );
    let port = free_port();
    let arguments = "perf alltoall --loopback -p tcp -s 8 -n 2 --json --wait sleep";
    let mut slow = Command::new(script("with-test-layer"));
    // Several time slices, since on a busy machine any pair waits for one or two.
    slow.arg(OFI).env("TEST_LAYER", "linger_us=25000");
    let [first, second, third] = [(0, Command::new(OFI)), (1, Command::new(OFI)), (2, slow)]
        .map(|(number, command)| rank(number, 3, port, command, arguments));
    let row = &results(first, 3, &[8])[0];
    assert_eq!(row["slowest_pair"]["ranks"][1], 2, "{row}");
    assert_eq!(
        [second.succeeds(), third.succeeds()],
        ["", ""],
        "only rank 0 prints"
    );
}

#[test]
fn a_rank_with_other_options_is_named() {
    let port = free_port();
    let ranks = [(0, "8"), (1, "16")].map(|(number, len)| {
        rank(
            number,
            2,
            port,
            Command::new(OFI),
            &format!("perf latency --loopback -p tcp -s {len}"),
        )
    });
    for rank in ranks {
        assert_contains(rank.fails(), "rank 1 has other options");
    }
}

#[test]
fn rows_come_as_they_are_measured_and_a_lost_rank_is_named() {
    let port = free_port();
    let arguments = "perf latency --loopback -p tcp -s 1..64k,1..64k --timeout 3 --wait sleep";
    let [mut first, second] =
        [0, 1].map(|number| rank(number, 2, port, Command::new(OFI), arguments));
    assert_contains([(); 3].map(|()| first.next_line())[2].trim_start(), "1 B");
    drop(second);
    assert_contains(first.fails(), "rank 1");
}

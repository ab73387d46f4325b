//! Meeting at `MASTER_ADDR` and `MASTER_PORT`.

use crate::launch::{Launcher, Run, eventually, launched_rank, ranks};
use libfabric::job::Job;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{self, Command};
use std::{thread, time::Duration};

fn ranks_gather_their_numbers() {
    ranks(|| {
        let job = Job::from_env()?;
        Ok(format!(
            "{:?}",
            job.all_gather(&[job.rank() as u8])?.concat()
        ))
    });
}

/// A connection to rank 0, once that is listening.
fn stray(run: &Run) -> TcpStream {
    let mut stream = None;
    eventually("rank 0 to listen", || {
        stream = TcpStream::connect(run.master).ok();
        stream.is_some()
    });
    stream.unwrap()
}

#[test]
fn rank_0_may_start_last() {
    ranks_gather_their_numbers();
    let mut run = Run::expecting(2);
    run.start_rank(1, 2, &[]);
    thread::sleep(Duration::from_millis(400));
    run.start_rank(0, 2, &[]);
    assert_eq!(run.reports(), ["[0, 1]"; 2]);
}

#[test]
fn the_launchers_local_rank_is_kept_and_localhost_is_resolved() {
    ranks(|| Ok(Job::from_env()?.local_rank().to_string()));
    // torchrun's arrangement: the ranks leave `MASTER_PORT` to its store, and meet at a port that
    // we know to be free.
    let port = TcpListener::bind("localhost:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let port = (port - 1000).to_string();
    let torchrun = [
        ("MASTER_ADDR", "localhost"),
        ("MASTER_PORT", &port),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
    ];
    let mut run = Run::expecting(2);
    run.start_rank(0, 2, &[&torchrun[..], &[("LOCAL_RANK", "5")]].concat());
    run.start_rank(1, 2, &torchrun);
    assert_eq!(run.reports(), ["1", "5"]);
}

#[test]
fn a_store_on_the_port_is_left_alone() {
    ranks_gather_their_numbers();
    for announced in ["True", "False"] {
        let mut run = Run::expecting(3);
        let store = TcpListener::bind(run.master).unwrap();
        for rank in 0..3 {
            run.start_rank(rank, 3, &[("TORCHELASTIC_USE_AGENT_STORE", announced)]);
        }
        assert_eq!(run.reports(), ["[0, 1, 2]"; 3]);
        store.set_nonblocking(true).unwrap();
        let received: Vec<_> = store
            .incoming()
            .map_while(Result::ok)
            .map(|mut s| s.read(&mut [0]).unwrap())
            .collect();
        assert_eq!(
            received,
            if announced == "True" {
                &[][..]
            } else {
                &[0; 3]
            }
        );
    }
}

#[test]
fn stray_connections_do_not_break_the_job() {
    ranks_gather_their_numbers();
    let mut run = Run::expecting(3);
    run.start_rank(0, 3, &[]);
    run.start_rank(1, 3, &[]);
    drop(stray(&run));
    let another_jobs_rank_1 = b"H\x18\0\0\0ofi-job2-another\x01\0\0\0\x03\0\0\0";
    let words = [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"H\x18\0\0\0ofi",
        b"E\xff\xff\xff\xff",
        b"B\0\0\0\0",
        another_jobs_rank_1,
    ];
    // The silent ones are more than rank 0 will hold at once.
    let mut strays: Vec<_> = (0..300).map(|_| stray(&run)).collect();
    for (stream, bytes) in strays.iter_mut().zip(words) {
        stream.write_all(bytes).unwrap();
    }
    run.start_rank(2, 3, &[]);
    assert_eq!(run.reports(), ["[0, 1, 2]"; 3]);
}

#[test]
fn a_duplicate_rank_is_named_to_both_claimants() {
    ranks_gather_their_numbers();
    for (twin, others) in [(1, &[1, 1][..]), (0, &[0])] {
        let mut run = Run::expecting(1 + others.len());
        run.start_rank(0, 3, &[]);
        drop(stray(&run));
        for &rank in others.iter() {
            run.start_rank(rank, 3, &[]);
        }
        let expected =
            format!("InvalidInput: joining the job: two processes claim to be rank {twin}");
        assert_eq!(run.reports(), vec![expected; 1 + others.len()]);
    }
}

#[test]
fn a_rank_with_another_size_is_turned_away() {
    ranks_gather_their_numbers();
    let mut run = Run::expecting(2);
    run.start_rank(1, 3, &[]);
    run.start_rank(0, 2, &[("LIBFABRIC_JOB_TIMEOUT", "2")]);
    let expected = [
        "InvalidInput: joining the job: rank 1 has WORLD_SIZE=3, but rank 0 has 2",
        "TimedOut: joining the job: rank 1 did not arrive within 2s",
    ];
    assert_eq!(run.reports(), expected);
}

#[test]
fn the_most_impatient_rank_learns_who_is_missing() {
    ranks_gather_their_numbers();
    let mut run = Run::expecting(2);
    run.start_rank(0, 20, &[]);
    drop(stray(&run));
    run.start_rank(1, 20, &[("LIBFABRIC_JOB_TIMEOUT", "0.5")]);
    let missing = "rank 2, rank 3, rank 4, rank 5, rank 6, rank 7, rank 8, rank 9 and others";
    assert_eq!(
        run.reports(),
        vec![format!("TimedOut: joining the job: {missing} did not arrive within 500ms"); 2]
    );
}

#[test]
fn both_ports_taken_is_an_error_that_names_them() {
    ranks_gather_their_numbers();
    let mut run = Run::expecting(1);
    let ports = [run.master.port(), run.master.port() + 1000];
    let _listeners = ports.map(|port| TcpListener::bind((run.master.ip(), port)).unwrap());
    run.start_rank(0, 2, &[]);
    let report = run.reports().concat();
    assert!(
        ports
            .iter()
            .all(|port| report.contains(&format!("port {port}: Address already in use"))),
        "{report}"
    );
}

#[test]
fn too_few_descriptors_at_rank_0_is_an_error_that_says_what_to_do() {
    ranks(|| {
        if launched_rank() == 0 {
            let limited = Command::new("prlimit")
                .args(["--nofile=8", "--pid", &process::id().to_string()])
                .status();
            assert!(limited.unwrap().success());
        }
        Job::from_env_timeout(Duration::from_secs(3)).map(|job| format!("{job:?}"))
    });
    let reports = Run::expecting(8).launch(Launcher::Variables, 8).reports();
    assert!(
        reports[0].starts_with("Exhausted: ") && reports[0].ends_with("raise `ulimit -n`"),
        "{reports:?}"
    );
}

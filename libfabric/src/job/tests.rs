//! What needs a job's insides: above all the progress closure, which only this crate can pass.

use super::*;
use std::io::{BufRead, BufReader, Write};
use std::os::{fd::AsRawFd, unix::net::UnixStream};

/// Rank 0 of 2 under PMI, and the launcher's end of its socket.
fn job_and_launcher() -> (Job, UnixStream) {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    let replies = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=a\ncmd=maxes vallen_max=64\n";
    launcher.write_all(replies.as_bytes()).unwrap();
    let place = Place { rank: 0, size: 2 };
    let timeout = Duration::from_secs(20);
    let pmi = pmi::Pmi::connect(
        ours.as_raw_fd(),
        place,
        &mut Wait::new(timeout, &mut no_progress),
    )
    .unwrap();
    (
        Job {
            place,
            local_rank: 0,
            timeout,
            process: process::id(),
            exchange: Mutex::new(Ok(Box::new(pmi))),
        },
        launcher,
    )
}

#[test]
fn a_barrier_can_depend_on_our_own_progress() {
    let (job, mut launcher) = job_and_launcher();
    let mut calls = 0;
    let mut progress = || {
        calls += 1;
        assert!(
            job.barrier()
                .unwrap_err()
                .to_string()
                .contains("already in a collective")
        );
        if calls == 50 {
            launcher
                .write_all(b"cmd=barrier_out\ncmd=finalize_ack\n")
                .unwrap();
        }
        Ok(Duration::from_micros(100))
    };
    job.barrier_with(&mut progress).unwrap();
    assert_eq!(calls, 50);
    drop(job);
    assert_eq!(
        BufReader::new(launcher).lines().last().unwrap().unwrap(),
        "cmd=finalize"
    );
}

#[test]
fn an_error_from_progress_ends_the_job_without_a_farewell() {
    let (job, launcher) = job_and_launcher();
    let error = job
        .barrier_with(&mut || Err(Error::new(ErrorKind::Closed, "the domain failed")))
        .unwrap_err();
    assert_eq!(error.to_string(), "barrier: the domain failed");
    assert_eq!(
        job.all_gather(b"").unwrap_err().to_string(),
        error.to_string()
    );
    drop(job);
    assert_eq!(
        BufReader::new(launcher).lines().last().unwrap().unwrap(),
        "cmd=barrier_in"
    );
}

#[test]
fn a_blocking_call_does_not_stop_progress() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let task = wait::Task::start(move || receiver.iter().take(50).count()).unwrap();
    let mut progress = || {
        let _ = sender.send(());
        Ok(Duration::from_micros(100))
    };
    let timeout = Duration::from_secs(20);
    assert_eq!(
        task.result(&mut Wait::new(timeout, &mut progress), timeout)
            .unwrap(),
        Some(50)
    );
}

#[test]
fn a_job_from_another_process_leaves_the_launcher_alone() {
    let (mut job, launcher) = job_and_launcher();
    job.process += 1;
    assert_eq!(job.barrier().unwrap_err().kind(), ErrorKind::Forked);
    drop(job);
    assert_eq!(
        BufReader::new(launcher).lines().last().unwrap().unwrap(),
        "cmd=get_maxes"
    );
}

fn master_and_listener() -> (tcp::Master, std::net::TcpListener) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let master = tcp::Master {
        host: "127.0.0.1".into(),
        port,
        port_has_store: false,
        one_host: true,
        job: port.into(),
    };
    (master, listener)
}

/// Runs a gather of 32 bytes from each of `size` threads. Gives the bytes that rank 0 sent.
fn meet(size: usize, is_behind_firewall: fn(usize) -> bool) -> usize {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
    let (master, listener) = master_and_listener();
    drop(listener);
    let master = &master;
    let entry = |rank: usize| rank.to_le_bytes().repeat(4);
    let run = move |rank| {
        os::IS_BEHIND_FIREWALL.set(is_behind_firewall(rank));
        let mut idle = no_progress;
        let wait = &mut Wait::new(Duration::from_secs(120), &mut idle);
        let mut exchange = tcp::connect(master, Place { rank, size }, wait).unwrap();
        exchange.barrier(wait).unwrap();
        let (before, start) = (os::SENT.get(), wait.now());
        let table = exchange.all_gather(&entry(rank), wait).unwrap();
        let cost = (os::SENT.get() - before, wait.now() - start);
        assert!(
            table.len() == size && table[size - 1] == entry(size - 1) && table[rank] == entry(rank)
        );
        exchange.barrier(wait).map(|()| cost).unwrap()
    };
    let (sent, time) = thread::scope(|threads| {
        let root = threads.spawn(move || run(0));
        for rank in 1..size {
            threads.spawn(move || run(rank));
        }
        root.join().unwrap()
    });
    println!("{size} ranks: rank 0 sent {sent} bytes in {time:.0?}");
    sent
}

#[test]
fn rank_0_sends_in_proportion_to_the_size_of_the_job() {
    for size in [128, 1024] {
        assert!(meet(size, |_| false) < 330 * size);
    }
}

#[test]
fn a_rank_that_cannot_reach_its_parent_asks_rank_0() {
    let table = 128 * 32;
    assert!(meet(128, |rank| rank % 2 == 0) > 59 * table);
}

#[test]
fn another_version_of_the_rendezvous_is_named() {
    let (master, listener) = master_and_listener();
    let greeting = [&b"G\x10\0\0\0ofi-job1"[..], &master.job.to_le_bytes()].concat();
    let root = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(&greeting).map(|()| stream)
    });
    let mut idle = no_progress;
    let wait = &mut Wait::new(Duration::from_secs(20), &mut idle);
    let error = tcp::connect(&master, Place { rank: 1, size: 2 }, wait)
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("version 1 of the protocol"),
        "{error}"
    );
    root.join().unwrap().unwrap();
}

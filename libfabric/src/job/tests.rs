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

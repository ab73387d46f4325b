//! No launcher, bad variables, and a launcher that misbehaves.

use crate::launch::{Run, ranks};
use libfabric::job::Job;
use std::io::Write;
use std::net::Shutdown;
use std::os::{fd::OwnedFd, unix::net::UnixStream};
use std::process::Stdio;

fn report_with(variables: &str, input: Stdio) -> String {
    let mut run = Run::expecting(1);
    run.start(
        &variables
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .collect::<Vec<_>>(),
        input,
    );
    run.reports().concat()
}

#[test]
fn without_a_launcher_there_is_a_job_of_one() {
    ranks(|| {
        let job = Job::from_env()?;
        let _second = Job::from_env()?;
        job.barrier()?;
        Ok(format!(
            "{} {job:?} {:?}",
            Job::is_launched(),
            job.all_gather(&[7])?
        ))
    });
    let expected = |timeout| {
        format!("false Job {{ rank: 0, size: 1, local_rank: 0, timeout: {timeout}, .. }} [[7]]")
    };
    assert_eq!(report_with("", Stdio::null()), expected("60s"));
    assert_eq!(
        report_with("SLURM_NTASKS=4 LIBFABRIC_JOB_TIMEOUT=1.5", Stdio::null()),
        expected("1.5s")
    );
}

#[test]
fn a_bad_variable_is_named() {
    ranks(|| Job::from_env().map(|job| format!("{job:?}")));
    for (variables, expected) in [
        ("RANK=0", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        (
            "RANK=-1 WORLD_SIZE=2",
            "RANK must be a whole number from 0, not \"-1\"",
        ),
        (
            "RANK=2 WORLD_SIZE=2",
            "RANK and WORLD_SIZE: there is no rank 2 in a job of 2",
        ),
        ("RANK=0 WORLD_SIZE=0", "from 1 to 1048576 ranks, not 0"),
        (
            "RANK=0 WORLD_SIZE=1048577",
            "from 1 to 1048576 ranks, not 1048577",
        ),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_PORT=1",
            "MASTER_ADDR is not set",
        ),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=65536",
            "MASTER_PORT must be from 1 to 65535",
        ),
        (
            "PMI_FD=999 PMI_RANK=0 PMI_SIZE=2",
            "PMI_FD is 999, which is not an open socket",
        ),
        (
            "PMI_FD=0 PMI_RANK=0 PMI_SIZE=2",
            "PMI_FD is 0, which is not an open socket",
        ),
        ("PMI_RANK=0 PMI_SIZE=2", "the launcher gave no PMI_FD"),
        (
            "SLURM_STEP_NUM_TASKS=2",
            "srun needs --mpi=pmi2 or --mpi=pmix",
        ),
        (
            "LIBFABRIC_JOB_TIMEOUT=NaN",
            "LIBFABRIC_JOB_TIMEOUT must be a positive number of seconds",
        ),
    ] {
        let report = report_with(variables, Stdio::null());
        assert!(
            report.starts_with("InvalidInput: ") && report.contains(expected),
            "{variables}: {report}"
        );
    }
}

#[test]
fn a_launcher_that_misbehaves_is_an_error() {
    ranks(|| Job::from_env().map(|job| format!("{job:?}")));
    for (words, then_close, expected) in [
        ("", true, "the launcher has closed PMI_FD"),
        ("cmd=respon", false, "sent no response_to_init within 100ms"),
        ("hello\n", false, "sent \"hello\""),
        ("cmd=response_to_init rc=-1\n", false, "sent a refusal"),
        (&"a".repeat(5000), false, "a line of over 4096 bytes"),
        (
            "cmd=response_to_init\ncmd=my_kvsname kvsname=a\ncmd=maxes vallen_max=2\n",
            false,
            "no room for values",
        ),
    ] {
        let (mut launcher, rank) = UnixStream::pair().unwrap();
        launcher.write_all(words.as_bytes()).unwrap();
        if then_close {
            launcher.shutdown(Shutdown::Both).unwrap();
        }
        let report = report_with(
            "PMI_FD=0 PMI_RANK=0 PMI_SIZE=2 LIBFABRIC_JOB_TIMEOUT=0.1",
            OwnedFd::from(rank).into(),
        );
        assert!(report.contains(expected), "{words}: {report}");
    }
}

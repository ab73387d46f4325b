//! Ranks that are missing, dead or out of step.

use crate::launch::{LAUNCHERS, Launcher, Run, await_reports, launched_rank, ranks};
use libfabric::job::Job;
use std::time::{Duration, Instant};
use std::{env, process};

/// Long enough for a few processes to start on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Stays alive, so that the launcher sees nothing wrong, until the others have given up.
fn hang() -> ! {
    await_reports();
    process::exit(0)
}

/// Runs the launchers side by side, since each spends its time waiting.
fn assert_all_report(size: usize, reports: usize, expected: &str) {
    for (launcher, run) in
        LAUNCHERS.map(|launcher| (launcher, Run::expecting(reports).launch(launcher, size)))
    {
        for report in run.reports() {
            assert!(report.starts_with(expected), "{launcher:?}: {report}");
        }
    }
}

#[test]
fn a_rank_that_never_joins_is_named() {
    ranks(|| {
        if launched_rank() == 2 {
            hang();
        }
        Job::from_env_timeout(TIMEOUT).map(|job| format!("{job:?}"))
    });
    assert_all_report(
        4,
        3,
        "TimedOut: joining the job: rank 2 did not arrive within 2s",
    );
}

#[test]
fn a_missing_rank_0_is_named() {
    ranks(|| {
        if launched_rank() == 0 {
            hang();
        }
        Job::from_env_timeout(TIMEOUT).map(|job| format!("{job:?}"))
    });
    assert_all_report(
        3,
        2,
        "TimedOut: joining the job: rank 0 did not arrive within 2s",
    );
}

#[test]
fn ranks_that_miss_a_collective_are_named_by_the_deadline_and_the_error_stays() {
    ranks(|| {
        let mut job = Job::from_env()?;
        if job.rank() % 2 == 1 {
            hang();
        }
        job.set_timeout(TIMEOUT);
        let start = Instant::now();
        let error = job.all_gather(b"here").unwrap_err();
        assert_eq!(job.barrier().unwrap_err().to_string(), error.to_string());
        assert!(start.elapsed() < 2 * TIMEOUT);
        Err(error)
    });
    assert_all_report(
        4,
        2,
        "TimedOut: all_gather: rank 1, rank 3 did not arrive within 2s",
    );
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    ranks(|| {
        let mut job = Job::from_env()?;
        if job.rank() == 1 {
            drop(job);
            process::exit(0);
        }
        job.set_timeout(TIMEOUT);
        job.barrier().map(|()| "passed".into())
    });
    for (launcher, run) in
        LAUNCHERS.map(|launcher| (launcher, Run::expecting(2).launch(launcher, 3)))
    {
        for report in run.reports() {
            assert!(
                report.contains("barrier: rank 1 "),
                "{launcher:?}: {report}"
            );
        }
    }
}

#[test]
fn a_dead_rank_is_named_at_once() {
    ranks(|| {
        let job = Job::from_env()?;
        if env::var("VICTIM") == Ok(job.rank().to_string()) {
            process::exit(9);
        }
        job.barrier().map(|()| "passed".into())
    });
    for victim in ["0", "2"] {
        let mut run = Run::expecting(2);
        for rank in 0..3 {
            run.start_rank(rank, 3, &[("VICTIM", victim)]);
        }
        assert_eq!(
            run.reports(),
            vec![format!("Unreachable: barrier: rank {victim} has gone"); 2]
        );
    }
}

#[test]
fn an_mpi_launcher_ends_the_job_when_a_rank_fails() {
    ranks(|| {
        let job = Job::from_env_timeout(Duration::MAX)?;
        assert_ne!(job.rank(), 1, "this rank fails on purpose");
        // The launcher kills this rank, though its barrier may fail first.
        job.barrier().unwrap_err();
        process::exit(0)
    });
    for launcher in [Launcher::Mpich, Launcher::OpenMpi] {
        assert_eq!(
            Run::expecting(0).launch(launcher, 3).finish(),
            (vec![], false),
            "{launcher:?}"
        );
    }
}

#[test]
fn a_rank_in_another_collective_is_named() {
    ranks(|| {
        let job = Job::from_env()?;
        if job.rank() == 0 {
            return job
                .all_gather(b"here")
                .map(|entries| format!("{entries:?}"));
        }
        let _ = job.barrier();
        hang()
    });
    let report = |launcher| Run::expecting(1).launch(launcher, 2).reports().concat();
    assert_eq!(
        report(Launcher::Variables),
        "InvalidInput: all_gather: rank 1 is not in the same collective as rank 0"
    );
    assert_eq!(
        report(Launcher::Mpich),
        "InvalidInput: all_gather: rank 1 gave nothing: it is in another collective"
    );
}

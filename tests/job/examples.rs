//! The examples that need a launcher. Each checks its own result.
#![expect(dead_code, reason = "an example's `main` only chooses the provider")]

#[path = "../../examples/histogram.rs"]
mod histogram;
#[path = "../../examples/jacobi.rs"]
mod jacobi;
#[path = "../../examples/ring_allreduce.rs"]
mod ring_allreduce;

use crate::launch::{Launcher, Run, ranks};
use libfabric::{Hints, Result, job::Job};

fn assert_solves(solve: fn(&Job, Hints) -> Result<()>, launcher: Launcher, size: usize) {
    ranks(|| {
        let job = Job::from_env()?;
        support::tested()
            .iter()
            .try_for_each(|provider| solve(&job, support::hints(provider)))?;
        Ok("solved".into())
    });
    assert_eq!(
        Run::expecting(size).launch(launcher, size).finish(),
        (vec!["solved".to_owned(); size], true)
    );
    solve(&Job::from_env().unwrap(), support::hints("tcp")).expect("a job of one solves it too");
}

#[test]
fn jacobi_equals_the_serial_answer() {
    assert_solves(jacobi::solve, Launcher::Mpich, 3);
}

#[test]
fn ring_allreduce_sums_every_rank() {
    assert_solves(ring_allreduce::solve, Launcher::OpenMpi, 4);
}

#[test]
fn histogram_loses_no_update() {
    assert_solves(histogram::solve, Launcher::Mpich, 3);
}

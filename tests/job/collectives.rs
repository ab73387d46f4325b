//! What works the same under every launcher.

use crate::launch::{LAUNCHERS, Run, launched_rank, ranks};
use libfabric::{ErrorKind, job::Job};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// Differs by rank, round and position, and takes every byte value, newline and `=` among them.
fn pattern(rank: usize, round: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|index| (index + index / 256 + 31 * rank + 7 * round) as u8)
        .collect()
}

fn assert_succeeds(size: usize, expected: &[&str]) {
    for launcher in LAUNCHERS {
        let (reports, exited_well) = Run::expecting(size).launch(launcher, size).finish();
        assert_eq!(reports, expected, "{launcher:?}");
        assert!(exited_well, "{launcher:?}");
    }
}

#[test]
fn ranks_know_their_place_and_join_once() {
    ranks(|| {
        assert!(Job::is_launched());
        let job = Job::from_env()?;
        assert!(
            Job::from_env()
                .unwrap_err()
                .to_string()
                .contains("only once")
        );
        assert_eq!(job.rank(), launched_rank());
        job.barrier()?;
        Ok(format!(
            "{} of {}, local {}",
            job.rank(),
            job.size(),
            job.local_rank()
        ))
    });
    assert_succeeds(
        3,
        &["0 of 3, local 0", "1 of 3, local 1", "2 of 3, local 2"],
    );
    assert_succeeds(1, &["0 of 1, local 0"]);
}

#[test]
fn all_gather_carries_any_bytes_up_to_its_limit() {
    ranks(|| {
        let mut job = Job::from_env()?;
        job.set_timeout(Duration::MAX);
        let refusal = job
            .all_gather(&vec![0; Job::MAX_GATHER_LEN + 1])
            .unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
        // Each rank has another length in each round, and the lengths pass the size of a PMI value.
        let lens: Vec<_> = [0, 0, 0, 1, Job::MAX_GATHER_LEN]
            .into_iter()
            .chain(430..462)
            .collect();
        for round in 0..lens.len() {
            let entry = |rank: usize| pattern(rank, round, lens[(round + rank) % lens.len()]);
            assert!(
                job.all_gather(&entry(job.rank()))?
                    == (0..job.size()).map(entry).collect::<Vec<_>>()
            );
        }
        Ok(refusal.to_string())
    });
    assert_succeeds(
        3,
        &["all_gather takes at most 65536 bytes from a rank, not 65537"; 3],
    );
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_rank_enters() {
    ranks(|| {
        let job = Job::from_env()?;
        for last in 0..job.size() {
            let mark = env::temp_dir().join(format!("entered-{last}"));
            if job.rank() == last {
                thread::sleep(Duration::from_millis(50));
                fs::write(&mark, "").unwrap();
            }
            job.barrier()?;
            assert!(mark.exists());
        }
        Ok("done".into())
    });
    assert_succeeds(3, &["done"; 3]);
}

/// The others wait for over a quarter of their timeout, and so prepare for a roll call that must do
/// no harm.
#[test]
fn a_slow_rank_within_the_deadline_is_no_error() {
    ranks(|| {
        let mut job = Job::from_env()?;
        job.set_timeout(Duration::from_secs(4));
        if job.rank() == 1 {
            thread::sleep(Duration::from_millis(1200));
        }
        job.barrier()?;
        Ok(format!("{:?}", job.all_gather(&[job.rank() as u8])?))
    });
    assert_succeeds(3, &["[[0], [1], [2]]"; 3]);
}

/// With `--nocapture`, prints the figures in `docs/performance.md`.
#[test]
fn sixty_four_ranks_start_and_swap_addresses() {
    const SIZE: usize = 64;
    const ADDRESS_LEN: usize = 32;
    ranks(|| {
        let job = Job::from_env()?;
        let start = Instant::now();
        let addresses = job.all_gather(&pattern(job.rank(), 0, ADDRESS_LEN))?;
        let took = start.elapsed();
        assert!(
            addresses
                == (0..SIZE)
                    .map(|rank| pattern(rank, 0, ADDRESS_LEN))
                    .collect::<Vec<_>>()
        );
        job.barrier()?;
        Ok(took.as_micros().to_string())
    });
    for launcher in LAUNCHERS {
        let start = Instant::now();
        let (reports, exited_well) = Run::expecting(SIZE).launch(launcher, SIZE).finish();
        let slowest = reports
            .iter()
            .map(|report| report.parse().expect(report))
            .max()
            .map(Duration::from_micros);
        assert!(exited_well, "{launcher:?}");
        println!(
            "{launcher:?}: launch to exit {:.2?}, all_gather {:.1?}",
            start.elapsed(),
            slowest.unwrap()
        );
    }
}

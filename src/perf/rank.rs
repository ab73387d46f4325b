//! One rank's part in a measurement: agreeing with the others, timing, and pooling the results.

use super::{
    Arguments, Test, Wait,
    pattern::Pattern,
    report::{PERCENTILES, Row},
    round::Exchange,
};
use crate::Outcome;
use libfabric::{Domain, Info, Local, Waiting, bytemuck, job::Job};
use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    thread,
    time::{Duration, Instant},
};

/// What one size should take, when the number of rounds is ours to choose.
const BUDGET: Duration = Duration::from_millis(250);
/// The first connects, and the second settles.
const WARM_UP_ROUNDS: u32 = 2;
const TRIAL_ROUNDS: u32 = 3;
const ROUNDS_PER_PAIR: u32 = 9;

pub struct Rank<'a> {
    arguments: &'a Arguments,
    exchange: Exchange,
    domain: Domain<Local>,
    job: Job,
}

impl<'a> Rank<'a> {
    pub fn open(arguments: &'a Arguments, job: Job, info: &Info) -> Outcome<Self> {
        let Arguments {
            test,
            mode,
            iterations,
            verify,
            ..
        } = arguments;
        let settings = format!(
            "{:?}",
            (
                test,
                mode,
                iterations,
                verify,
                arguments.window(),
                arguments.sizes()
            )
        );
        let ours = [digest((settings, info.provider())), cores_digest()];
        let all = gather(&job, ours)?;
        if let Some(rank) = all.iter().position(|[settings, _]| *settings != all[0][0]) {
            return Err(
                format!("rank {rank} has other options, or another provider, than rank 0").into(),
            );
        }
        let rivals = all.iter().filter(|[_, cores]| *cores == ours[1]).count();
        let has_a_core = thread::available_parallelism().is_ok_and(|cores| rivals <= cores.get());

        let domain = Domain::open_as::<Local>(info)?;
        if arguments.wait.map_or(has_a_core, |wait| wait == Wait::Spin) {
            domain.set_waiting(Waiting::Spin);
        }
        let slots = if *test == Test::Alltoall {
            job.size()
        } else {
            arguments.window()
        };
        Ok(Self {
            arguments,
            exchange: Exchange::open(arguments, &job, &domain, slots)?,
            domain,
            job,
        })
    }

    pub fn measure(&mut self, len: usize) -> Outcome<Row> {
        let rank = self.job.rank();
        let size = self.job.size();
        let Arguments { test, mode, .. } = self.arguments;
        let pattern = match test {
            Test::Latency => Pattern::halves(rank, size, len, None, *mode),
            Test::Bandwidth | Test::Rate => {
                Pattern::halves(rank, size, len, Some(self.arguments.window()), *mode)
            }
            Test::Alltoall => Pattern::all_to_all(rank, size, len),
        };
        self.run(&pattern, WARM_UP_ROUNDS, Duration::ZERO)?;
        let (_, trial) = self.run(&pattern, TRIAL_ROUNDS, Duration::ZERO)?;
        let slowest = gather(&self.job, [trial.as_nanos() as u64])?
            .into_iter()
            .flatten()
            .max();
        let round = Duration::from_nanos(slowest.unwrap_or(0)) / TRIAL_ROUNDS;
        let rounds = self
            .arguments
            .iterations
            .unwrap_or((BUDGET.div_duration_f64(round) as u32).clamp(10, 100_000));

        let (times, _) = self.run(&pattern, rounds, round)?;
        let messages = pattern.messages as f64 * f64::from(rounds);
        let rate = if pattern.is_passive {
            0.0
        } else {
            messages / times.iter().sum::<Duration>().as_secs_f64()
        };
        let micros = percentiles(times, &pattern);
        let (partner, pair_micros) = match test {
            Test::Alltoall => self.slowest_partner(len, round)?,
            _ => (
                pattern.partners.first().copied().unwrap_or(rank),
                median(&micros),
            ),
        };

        let micros = gather(&self.job, micros)?
            .into_iter()
            .max_by(|a, b| median(a).total_cmp(&median(b)));
        let all = gather(&self.job, [rate, partner as f64, pair_micros])?;
        let slowest = all
            .iter()
            .enumerate()
            .max_by(|(_, [.., a]), (_, [.., b])| a.total_cmp(b));
        let (micros, (leader, &[_, partner, pair_micros])) =
            micros.zip(slowest).expect("a job has a rank");
        let rate = all.iter().map(|[rate, ..]| rate).sum();
        Ok(Row {
            len,
            rounds,
            micros,
            rate,
            slowest_pair: [leader, partner as usize],
            pair_micros,
        })
    }

    /// The time of each round and of all, once every rank has finished. `round` is what one is
    /// expected to take.
    fn run(
        &mut self,
        pattern: &Pattern,
        rounds: u32,
        round: Duration,
    ) -> Outcome<(Vec<Duration>, Duration)> {
        self.exchange.epoch += 1;
        let start = Instant::now();
        let times = self.exchange.run(pattern, rounds)?;
        let elapsed = start.elapsed();
        self.serve(round.saturating_mul(rounds))?;
        Ok((times, elapsed))
    }

    /// Answers the other ranks until they have finished. The target of RMA spends the whole
    /// measurement here.
    fn serve(&mut self, expected: Duration) -> Outcome {
        // A rank that is stuck on another gives up first, and names it.
        let timeout = self.arguments.network.timeout.saturating_mul(2);
        self.job
            .set_timeout(expected.saturating_mul(10).saturating_add(timeout));
        Ok(self.job.barrier_while_polling(&self.domain)?)
    }

    /// Times this rank with each other in turn. Of the pairs that it leads, gives the one with the
    /// highest median.
    fn slowest_partner(&mut self, len: usize, round: Duration) -> Outcome<(usize, f64)> {
        let rank = self.job.rank();
        let size = self.job.size();
        let mut slowest = (rank, 0.0);
        self.exchange.epoch += 1;
        // The ranks of a pair add up to the turn, so each has one partner at a time.
        for other in (0..size)
            .map(|turn| (size + turn - rank) % size)
            .filter(|&other| other != rank)
        {
            let pattern = Pattern::pair(rank, other, len, None, self.arguments.mode);
            self.exchange.meet(&[other])?;
            let micros = median(&percentiles(
                self.exchange.run(&pattern, ROUNDS_PER_PAIR)?,
                &pattern,
            ));
            self.exchange.meet(&[other])?;
            if micros > slowest.1 {
                slowest = (other, micros);
            }
        }
        self.serve(round.saturating_mul(ROUNDS_PER_PAIR))?;
        Ok(slowest)
    }
}

/// Microseconds for each lap, by nearest rank; zeros for a rank that only answers.
fn percentiles(mut times: Vec<Duration>, pattern: &Pattern) -> [f64; PERCENTILES.len()] {
    if pattern.is_passive {
        return [0.0; PERCENTILES.len()];
    }
    times.sort_unstable();
    let time_at = |percent: usize| times[(times.len() * percent).div_ceil(100).saturating_sub(1)];
    PERCENTILES.map(|(_, percent)| time_at(percent).as_secs_f64() * 1e6 / pattern.laps as f64)
}

fn median([_, median, ..]: &[f64; PERCENTILES.len()]) -> f64 {
    *median
}

fn gather<T: bytemuck::Pod>(job: &Job, value: T) -> Outcome<Vec<T>> {
    let all = job.all_gather(bytemuck::bytes_of(&value))?;
    let read = |bytes: &Vec<u8>| bytemuck::try_pod_read_unaligned(bytes).ok();
    all.iter()
        .map(read)
        .collect::<Option<_>>()
        .ok_or_else(|| "the ranks run different programs".into())
}

/// The same for ranks that compete for the same cores: those on one host that a launcher has not
/// bound apart.
fn cores_digest() -> u64 {
    let [host, status] =
        ["/proc/sys/kernel/random/boot_id", "/proc/self/status"].map(fs::read_to_string);
    digest((
        host.ok(),
        status
            .unwrap_or_default()
            .lines()
            .find(|line| line.starts_with("Cpus_allowed:")),
    ))
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[test]
fn percentiles_are_times_that_were_measured() {
    let pattern = Pattern {
        laps: 2,
        ..Pattern::default()
    };
    let times = |count| (1..=count).rev().map(Duration::from_secs).collect();
    assert_eq!(
        percentiles(times(200), &pattern),
        [0.5e6, 50e6, 90e6, 99e6, 100e6]
    );
    assert_eq!(percentiles(times(1), &pattern), [0.5e6; 5]);
}

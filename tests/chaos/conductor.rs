//! Starts the ranks, leads them through the rounds, and deals the victim its fate.

use crate::{
    plan::{Fate, RANKS, Round},
    rank,
};
use libfabric::Caps;
use nix::{
    sys::{
        prctl::set_pdeathsig,
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{ForkResult, Pid, fork},
};
use std::{
    fs,
    ops::Range,
    os::unix::net::UnixDatagram,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};
use support::*;

/// On shm, a process that is stopped while it holds a queue's lock holds up that queue; see
/// docs/providers.md.
const LONGEST_STOP_ON_SHM: Duration = Duration::from_millis(300);

/// The first byte of what the conductor sends. A rank answers each with one datagram.
pub mod order {
    /// With the seed. The answer is the rank's ticket and address.
    pub const PREPARE: u8 = 0;
    /// With all four answers.
    pub const MEET: u8 = 1;
    /// Start the traffic, and finish with the ranks that are not the victim.
    pub const RUN: u8 = 2;
    /// The victim has gone for good.
    pub const MOURN: u8 = 3;
    /// The victim has been resumed: finish with it too.
    pub const INCLUDE: u8 = 4;
    /// Everybody has finished: look at what they wrote.
    pub const CHECK: u8 = 5;
    /// Wait for what is left of former victims' operations, and exit.
    pub const LEAVE: u8 = 6;
}

struct Process {
    id: Pid,
    link: UnixDatagram,
    is_reaped: bool,
}

pub fn run_job(provider: &str, seeds: Range<u64>) -> TestResult {
    let mut caps = Caps::MSG | Caps::TAGGED | Caps::RMA;
    caps.set(Caps::ATOMIC, provider != "tcp");
    caps.set(
        Caps::SOURCE | Caps::DIRECTED_RECV,
        seeds.start / crate::ROUNDS_PER_JOB % 3 != 1,
    );
    let mut ranks = (0..RANKS)
        .map(|rank| Process::start(provider, caps, rank))
        .collect::<Result<Vec<_>, _>>()?;
    // Their files stay until the end, as on a real host.
    let mut victims = Vec::new();
    let mut usual = Duration::from_millis(5);
    for round in seeds.map(Round::new) {
        usual = play(provider, &mut ranks, &round, usual)
            .map_err(|error| format!("{round:?}: {error}"))?;
        if round.fate != Fate::StoppedThenResumed {
            victims.push(std::mem::replace(
                &mut ranks[round.victim],
                Process::start(provider, caps, round.victim)?,
            ));
        }
    }
    let everyone: Vec<usize> = (0..RANKS).collect();
    command(&mut ranks, &everyone, &[order::LEAVE])?;
    ranks.iter_mut().try_for_each(Process::expect_exit)
}

/// Gives the time that the survivors took.
fn play(
    provider: &str,
    ranks: &mut [Process],
    round: &Round,
    usual: Duration,
) -> Fallible<Duration> {
    let everyone: Vec<usize> = (0..RANKS).collect();
    let survivors: Vec<usize> = (0..RANKS).filter(|&rank| rank != round.victim).collect();
    let cards = command(
        ranks,
        &everyone,
        &[&[order::PREPARE][..], &round.seed.to_ne_bytes()].concat(),
    )?;
    let framed = cards
        .iter()
        .flat_map(|card| [&[card.len() as u8][..], card].concat());
    command(
        ranks,
        &everyone,
        &[order::MEET].into_iter().chain(framed).collect::<Vec<_>>(),
    )?;

    let start = Instant::now();
    for rank in ranks.iter() {
        rank.link.send(&[order::RUN])?;
    }
    let victim = ranks[round.victim].id;
    thread::sleep(
        usual
            .min(Duration::from_millis(50))
            .mul_f64(round.moment * round.moment),
    );
    let end_stop = if round.fate == Fate::StoppedThenKilled {
        Signal::SIGKILL
    } else {
        Signal::SIGCONT
    };
    let is_stopped = matches!(
        round.fate,
        Fate::StoppedThenKilled | Fate::StoppedThenResumed
    );
    match round.fate {
        Fate::Killed => kill(victim, Signal::SIGKILL)?,
        Fate::DropsEndpoint => {}
        _ => kill(victim, Signal::SIGSTOP)?,
    }
    for &rank in &survivors {
        if is_stopped
            && provider == "shm"
            && ranks[rank].answer_within(LONGEST_STOP_ON_SHM)?.is_some()
        {
            continue;
        }
        if is_stopped && provider == "shm" {
            kill(victim, end_stop)?;
        }
        ranks[rank]
            .answer()
            .map_err(|error| format!("rank {rank}: {error}"))?;
    }
    let taken = start.elapsed();
    if is_stopped {
        kill(victim, end_stop)?;
    }

    if round.fate == Fate::StoppedThenResumed {
        ranks[round.victim].answer()?;
        command(ranks, &everyone, &[order::INCLUDE])?;
        command(ranks, &everyone, &[order::CHECK])?;
        return Ok(taken);
    }
    match round.fate {
        Fate::DropsEndpoint => ranks[round.victim].expect_exit()?,
        _ => {
            ranks[round.victim].expect_end(WaitStatus::Signaled(victim, Signal::SIGKILL, false))?
        }
    }
    command(ranks, &survivors, &[order::MOURN])?;
    command(ranks, &survivors, &[order::CHECK])?;
    Ok(taken)
}

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

fn command(ranks: &mut [Process], which: &[usize], order: &[u8]) -> Fallible<Vec<Vec<u8>>> {
    for &rank in which {
        // If it has died, waiting for its answer says how.
        let _ = ranks[rank].link.send(order);
    }
    let answer = |&rank: &usize| {
        ranks[rank]
            .answer()
            .map_err(|error| format!("rank {rank}, order {}: {error}", order[0]))
    };
    Ok(which.iter().map(answer).collect::<Result<_, _>>()?)
}

/// Each endpoint has a port that no other has had, so that what was meant for a victim reaches
/// nobody.
fn fresh_hints(provider: &str, caps: Caps) -> libfabric::Hints {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let port = 2_000 + NEXT.fetch_add(1, Relaxed) % 30_000;
    let hints = hints(provider).caps(caps);
    if provider.starts_with("verbs") {
        return hints.source(&support::verbs_address(), &port.to_string());
    }
    if matches!(provider, "shm" | "efa") {
        hints
    } else {
        hints.source("127.0.0.1", &port.to_string())
    }
}

impl Process {
    /// By `fork`, since loading libfabric can take longer than a round.
    fn start(provider: &str, caps: Caps, rank: usize) -> Fallible<Self> {
        let hints = fresh_hints(provider, caps);
        // A child would share the devices that a query for verbs opens, and its queue pairs would
        // outlive it.
        let info = (!provider.starts_with("verbs"))
            .then(|| hints.first())
            .transpose()?;
        let (ours, theirs) = UnixDatagram::pair()?;
        // SAFETY: the only other thread is the harness's, which holds no lock while it waits for
        // this one.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self {
                id: child,
                link: ours,
                is_reaped: false,
            });
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            set_pdeathsig(Signal::SIGKILL).unwrap();
            let info = info.unwrap_or_else(|| hints.first().unwrap());
            rank::run(&info, rank, &theirs).unwrap_or_else(|error| panic!("rank {rank}: {error}"));
        }));
        std::process::exit(i32::from(outcome.is_err()));
    }

    fn status(&mut self) -> Fallible<WaitStatus> {
        let status = waitpid(self.id, Some(WaitPidFlag::WNOHANG))?;
        self.is_reaped = status != WaitStatus::StillAlive;
        Ok(status)
    }

    fn answer_within(&mut self, time: Duration) -> Fallible<Option<Vec<u8>>> {
        let mut bytes = [0; 256];
        self.link.set_read_timeout(Some(time))?;
        Ok(self
            .link
            .recv(&mut bytes)
            .ok()
            .map(|len| bytes[..len].to_vec()))
    }

    fn answer(&mut self) -> Fallible<Vec<u8>> {
        let start = Instant::now();
        while start.elapsed() < 2 * LONG {
            if let Some(answer) = self.answer_within(Duration::from_millis(100))? {
                return Ok(answer);
            }
            match self.status()? {
                WaitStatus::StillAlive => {}
                status => return Err(format!("it ended: {status:?}").into()),
            }
        }
        Err("it hangs".into())
    }

    fn expect_exit(&mut self) -> TestResult {
        self.expect_end(WaitStatus::Exited(self.id, 0))
    }

    fn expect_end(&mut self, expected: WaitStatus) -> TestResult {
        let start = Instant::now();
        while start.elapsed() < LONG {
            match self.status()? {
                WaitStatus::StillAlive => thread::sleep(Duration::from_micros(200)),
                status if status == expected => return Ok(()),
                status => {
                    return Err(format!("a process ended with {status:?}, not {expected:?}").into());
                }
            }
        }
        Err("a process hangs as it ends".into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.is_reaped {
            let _ = kill(self.id, Signal::SIGKILL).and_then(|()| waitpid(self.id, None));
        }
        for file in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            if file
                .file_name()
                .to_string_lossy()
                .starts_with(&format!("{}:", self.id))
            {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

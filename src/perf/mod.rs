//! `ofi perf`: latency, bandwidth, message rate and all-to-all, between the ranks of a job.

mod pattern;
mod rank;
mod report;
mod round;

use crate::{
    Outcome,
    child::{Child, GLANCE},
    options::{Network, check_fits},
    size,
};
use clap::ValueEnum;
use libfabric::{Caps, Hints, Info, job::Job};
use rank::Rank;
use report::Report;
use std::{
    iter,
    net::{Ipv4Addr, TcpListener},
    thread,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure
    #[arg(ignore_case = true)]
    test: Test,
    #[command(flatten)]
    network: Network,
    /// Message sizes, such as 8,64k,4MiB; 1k..1m doubles from one to the other [default: depends on
    /// the test]
    #[arg(short, long, short_alias = 'S', alias = "size", value_delimiter = ',', value_parser = Sizes::parse)]
    sizes: Vec<Sizes>,
    /// How the data moves
    #[arg(short, long, value_enum, ignore_case = true, default_value_t = Mode::Message)]
    mode: Mode,
    /// Timed rounds for each size [default: as many as take a quarter of a second, from 10 to
    /// 100,000]
    #[arg(short = 'n', long, short_alias = 'I', value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    iterations: Option<u32>,
    /// Messages in a round of bandwidth or rate
    #[arg(short, long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    window: u16,
    /// Check every byte, between the timed parts
    #[arg(short = 'c', long, alias = "check")]
    verify: bool,
    /// What a waiting rank does [default: spin, unless ranks outnumber their cores]
    #[arg(long, value_enum, ignore_case = true)]
    wait: Option<Wait>,
    /// Print one JSON object at the end, and no table
    #[arg(long)]
    json: bool,
    /// Stay on this host, and start two ranks unless a launcher has started some
    #[arg(long)]
    loopback: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Test {
    /// One message at a time, between pairs of ranks
    Latency,
    /// A window of large messages at a time, between pairs of ranks
    Bandwidth,
    /// A window of small messages at a time, between pairs of ranks
    Rate,
    /// Every rank to every other at once, then each pair alone to find the slowest
    Alltoall,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    /// Tagged sends and receives
    #[value(alias = "msg", alias = "tagged")]
    Message,
    /// RMA writes, until they are delivered
    #[value(alias = "rma")]
    Write,
    /// RMA reads
    Read,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Wait {
    Spin,
    Sleep,
}

#[derive(Clone)]
struct Sizes(Vec<usize>);

impl Sizes {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        let first = size::parse(first)?;
        let last = size::parse(last)?;
        if first > last {
            return Err("a range goes from the smaller size to the larger".into());
        }
        Ok(Self(
            iter::successors(Some(first), |&len| {
                (len < last).then(|| (2 * len).clamp(1, last))
            })
            .collect(),
        ))
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    if !Job::is_launched() && !arguments.loopback {
        return Err("this needs two ranks or more: start it with mpiexec, mpirun or srun, or add --loopback".into());
    }
    let info = arguments.info()?;
    if !Job::is_launched() {
        return run_two_ranks();
    }
    let job = Job::from_env()?;
    let rank = job.rank();
    measure(arguments, job, &info).map_err(|error| format!("rank {rank}: {error}").into())
}

fn measure(arguments: &Arguments, job: Job, info: &Info) -> Outcome {
    if job.size() < 2 {
        return Err("this needs two ranks or more, and the launcher started one".into());
    }
    let mut report = (job.rank() == 0).then(|| Report::new(arguments, info, job.size()));
    let mut rank = Rank::open(arguments, job, info)?;
    for len in arguments.sizes() {
        let row = rank.measure(len)?;
        report.iter_mut().try_for_each(|report| report.add(&row))?;
    }
    report.map_or(Ok(()), Report::finish)
}

fn run_two_ranks() -> Outcome {
    let master = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let start = |rank| {
        Child::start(|ofi| {
            ofi.env("RANK", rank).env("WORLD_SIZE", "2");
            ofi.env("MASTER_ADDR", master.ip().to_string())
                .env("MASTER_PORT", master.port().to_string())
        })
    };
    // Every wait of a rank has a deadline, so both end.
    let mut first = start("0")?;
    let mut second = start("1")?;
    while !(first.has_succeeded()? & second.has_succeeded()?) {
        thread::sleep(10 * GLANCE);
    }
    Ok(())
}

impl Arguments {
    fn info(&self) -> Outcome<Info> {
        let caps = if self.mode == Mode::Message {
            Caps::TAGGED
        } else {
            Caps::TAGGED | Caps::RMA
        };
        let hints = self.network.choice.narrow(Hints::rdm().caps(caps));
        let info = if self.loopback {
            hints.loopback()
        } else {
            hints
        }
        .first()?;
        self.sizes()
            .into_iter()
            .try_for_each(|len| check_fits(len, &info))?;
        Ok(info)
    }

    fn sizes(&self) -> Vec<usize> {
        match self.test {
            _ if !self.sizes.is_empty() => self
                .sizes
                .iter()
                .flat_map(|sizes| &sizes.0)
                .copied()
                .collect(),
            Test::Latency => vec![8, 64, 512, 4 << 10, 64 << 10, 1 << 20],
            Test::Bandwidth => vec![4 << 10, 64 << 10, 256 << 10, 1 << 20],
            Test::Rate => vec![8, 64, 512],
            Test::Alltoall => vec![8, 4 << 10, 64 << 10],
        }
    }

    /// The messages that go one way between two ranks in a round.
    fn window(&self) -> usize {
        if matches!(self.test, Test::Bandwidth | Test::Rate) {
            self.window.into()
        } else {
            1
        }
    }
}

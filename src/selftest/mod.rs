//! `ofi selftest`: behavioural checks between two processes, on any provider.

mod checks;
mod side;
mod worker;

use crate::{Outcome, options::Network, print};
use checks::CHECKS;
use libfabric::{Hints, job::Job};
use serde_json::json;
use std::time::{Duration, Instant};
use worker::{Report, Worker};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    network: Network,
    /// Keep to this host's loopback interface
    #[arg(long)]
    loopback: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be one side of this check
    #[arg(long, hide = true)]
    side_of: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let hints = arguments.network.choice.narrow(Hints::rdm());
    let hints = if arguments.loopback {
        hints.loopback()
    } else {
        hints
    };
    let timeout = arguments.network.timeout;
    if let Some(place) = arguments.side_of {
        let check = CHECKS.get(place).ok_or("there is no such check")?;
        return side::run(hints.caps(check.caps), timeout, check.run);
    }
    let info = hints.first()?;
    // A side reports its own timeout first, with what it was waiting for.
    let deadline = timeout.saturating_mul(2);
    let job = Job::is_launched()
        .then(|| Job::from_env_timeout(deadline.saturating_mul(2)))
        .transpose()?;
    let job = job.filter(|job| job.size() > 1);
    if job.as_ref().is_some_and(|job| job.size() % 2 == 1) {
        return Err("ranks are checked in pairs, so start an even number".into());
    }
    let mut rows = Vec::new();
    for (place, check) in CHECKS.iter().enumerate() {
        rows.push((check.name, conduct(place, job.as_ref(), deadline)?));
    }
    if job.as_ref().is_none_or(|job| job.rank() == 0) {
        let processes = job.as_ref().map_or(2, Job::size);
        let version = libfabric::version();
        print(&if arguments.json {
            let rows = rows.iter().map(|(name, report)| json!({"check": name, "result": report.word(), "detail": report.detail()}));
            format!(
                "{:#}",
                json!({"libfabric": version.to_string(), "provider": info.provider(), "domain": info.domain_name(), "processes": processes, "checks": rows.collect::<Vec<_>>()})
            )
        } else {
            let title = format!(
                "libfabric {version}, {} on {}, {processes} processes",
                info.provider(),
                info.domain_name()
            );
            format!(
                "{title}\n\n| Check | Result | Detail |\n|---|---|---|\n{}",
                rows.iter().map(row).collect::<Vec<_>>().join("\n")
            )
        })?;
    }
    match rows
        .iter()
        .filter(|(_, report)| matches!(report, Report::Failed(_)))
        .count()
    {
        0 => Ok(()),
        count => Err(format!("{count} of {} checks failed", rows.len()).into()),
    }
}

fn row((name, report): &(&str, Report)) -> String {
    let detail = report.detail().replace('\n', " ").replace('|', "\\|");
    format!("| {name} | {} | {detail} |", report.word())
}

/// Runs one check to its end, passing what each side has to say on to its partner.
fn conduct(check: usize, job: Option<&Job>, deadline: Duration) -> Outcome<Report> {
    let ranks = job.map_or(0..2, |job| job.rank()..job.rank() + 1);
    let mut workers = ranks
        .clone()
        .map(|_| Worker::start(check))
        .collect::<Outcome<Vec<_>>>()?;
    loop {
        let start = Instant::now();
        let mut reports: Vec<_> = workers
            .iter_mut()
            .map(|worker| worker.report(deadline.saturating_sub(start.elapsed())))
            .collect();
        if let Some(job) = job {
            let all = job.all_gather(reports[0].to_line().as_bytes())?;
            let all: Option<_> = all.iter().map(|line| Report::from_line(line)).collect();
            reports = all.ok_or("another rank runs a different version of this tool")?;
        }
        let worst = reports
            .iter()
            .max_by_key(|report| report.severity())
            .expect("there are two sides");
        if !matches!(worst, Report::Swap(_)) {
            return Ok(worst.clone());
        }
        for (worker, rank) in workers.iter_mut().zip(ranks.clone()) {
            worker.tell(&reports[rank ^ 1]);
        }
    }
}

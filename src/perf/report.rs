//! What rank 0 prints: a table as the rows come, or JSON at the end.

use super::{Arguments, Mode, Test};
use crate::{Outcome, size};
use libfabric::Info;
use serde_json::{Map, Value, json};
use std::io::{self, Write};

pub const PERCENTILES: [(&str, usize); 5] = [
    ("min", 0),
    ("p50", 50),
    ("p90", 90),
    ("p99", 99),
    ("max", 100),
];

/// The result for one size.
pub struct Row {
    pub len: usize,
    pub rounds: u32,
    /// The percentiles of the rank whose median is highest.
    pub micros: [f64; PERCENTILES.len()],
    /// Messages per second, of all ranks together.
    pub rate: f64,
    pub slowest_pair: [usize; 2],
    /// That pair's median.
    pub pair_micros: f64,
}

pub enum Report {
    /// With its heading, until that is printed.
    Table(Option<String>),
    /// What was measured, and the results so far.
    Json(Value, Vec<Value>),
}

impl Report {
    pub fn new(arguments: &Arguments, info: &Info, ranks: usize) -> Self {
        let Arguments {
            test, mode, verify, ..
        } = arguments;
        let test_name = format!("{test:?}").to_lowercase();
        let mode_name = format!("{mode:?}").to_lowercase();
        if arguments.json {
            let about = json!({
                "test": test_name,
                "mode": mode_name,
                "ranks": ranks,
                "provider": info.provider(),
                "fabric": info.fabric_name(),
                "domain": info.domain_name(),
                "window": arguments.window(),
                "verified": verify,
            });
            return Self::Json(about, Vec::new());
        }
        let timed = match (test, mode) {
            (Test::Latency, Mode::Message) => "half a round trip".into(),
            (Test::Latency, _) => format!("one {mode_name}"),
            (Test::Alltoall, _) => "a whole exchange".into(),
            _ => format!("each {mode_name} of a window of {}", arguments.window()),
        };
        let provider = info.provider();
        let domain = info.domain_name();
        let verified = if *verify { ", every byte checked" } else { "" };
        let names = PERCENTILES.map(|(name, _)| name.to_uppercase());
        let header = line(
            "SIZE",
            "ROUNDS",
            names,
            ["MB/S", "MESSAGES/S"].map(String::from),
            "SLOWEST PAIR",
        );
        Self::Table(Some(format!(
            "{test_name} of {ranks} ranks on {provider} ({domain}){verified}: microseconds for {timed}\n{header}\n"
        )))
    }

    pub fn add(&mut self, row: &Row) -> Outcome {
        let Row {
            len,
            rounds,
            micros,
            rate,
            slowest_pair: [first, second],
            pair_micros,
        } = *row;
        let bandwidth = rate * len as f64;
        match self {
            Self::Table(heading) => {
                let times = micros.map(|micros| format!("{micros:.2}"));
                let totals = [format!("{:.1}", bandwidth / 1e6), format!("{rate:.0}")];
                let pair = format!("{first} and {second}: {pair_micros:.2}");
                let line = line(&size::show(len), &rounds.to_string(), times, totals, &pair);
                writeln!(io::stdout(), "{}{line}", heading.take().unwrap_or_default())?;
            }
            Self::Json(_, results) => {
                let names = PERCENTILES.into_iter().map(|(name, _)| name.to_owned());
                results.push(json!({
                    "bytes": len,
                    "rounds": rounds,
                    "microseconds": names.zip(micros.map(Value::from)).collect::<Map<_, _>>(),
                    "bytes_per_second": bandwidth,
                    "messages_per_second": rate,
                    "slowest_pair": { "ranks": [first, second], "microseconds": pair_micros },
                }));
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Outcome {
        if let Self::Json(mut object, results) = self {
            object["results"] = results.into();
            writeln!(io::stdout(), "{object:#}")?;
        }
        Ok(())
    }
}

fn line(
    len: &str,
    rounds: &str,
    times: [String; PERCENTILES.len()],
    totals: [String; 2],
    pair: &str,
) -> String {
    let times: String = times.iter().map(|time| format!(" {time:>9}")).collect();
    format!(
        "{len:>8} {rounds:>7}{times} {:>9} {:>11}  {pair}",
        totals[0], totals[1]
    )
}

//! Running the programs: under callgrind, or pinned and timed.

use crate::{
    Result,
    rows::{Metric, Run},
};
use std::{
    collections::HashMap,
    fs,
    net::TcpListener,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

/// Counts are the slope between runs of these lengths, so that starting up drops out.
const LENGTHS: [usize; 2] = [2_048, 10_240];
const ROUNDS: usize = 41;

#[derive(Clone, Copy)]
pub struct Measured {
    pub ours: f64,
    pub theirs: f64,
    pub ratio: f64,
    /// Of the ratio, if it was measured more than once.
    pub quartiles: Option<(f64, f64)>,
}

#[derive(Clone, Copy, Default)]
pub struct Instructions {
    pub all: f64,
    own: f64,
}

pub struct Meter {
    folder: PathBuf,
    counted: HashMap<Run, Instructions>,
}

fn output_of(child: Child) -> Result<String> {
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(format!("a program ended with {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[(sorted.len() - 1) * quarter / 4])
}

impl Meter {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            counted: HashMap::new(),
        }
    }

    pub fn compare(&mut self, metric: Metric, ours: &Run, theirs: &Run) -> Result<Measured> {
        if matches!(metric, Metric::Instructions | Metric::OwnInstructions) {
            let pick = |counts: Instructions| {
                if metric == Metric::Instructions {
                    counts.all
                } else {
                    counts.own
                }
            };
            let ours = pick(self.instructions(ours)?);
            let theirs = pick(self.instructions(theirs)?);
            return Ok(Measured {
                ours,
                theirs,
                ratio: ours / theirs,
                quartiles: None,
            });
        }
        let mut pairs = Vec::new();
        for round in 0..ROUNDS {
            let mut pair = [0.0; 2];
            for side in [round % 2, 1 - round % 2] {
                pair[side] = self.timed(metric, [ours, theirs][side])?;
            }
            pairs.push(pair);
        }
        let [ours, theirs] = [0, 1].map(|side| quartiles(pairs.iter().map(|pair| pair[side]))[1]);
        let [low, ratio, high] = quartiles(pairs.iter().map(|[ours, theirs]| ours / theirs));
        Ok(Measured {
            ours,
            theirs,
            ratio,
            quartiles: Some((low, high)),
        })
    }

    fn command(&self, wrapper: &[&str], run: &Run) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["--signal=KILL", "120"])
            .args(wrapper)
            .arg(self.folder.join(run.program));
        command
            .env("FI_PROVIDER", run.provider)
            .stdout(Stdio::piped());
        command
    }

    fn work(&self, wrapper: &[&str], run: &Run, count: usize) -> Command {
        let mut command = self.command(wrapper, run);
        command.args([
            run.work,
            run.provider,
            run.mode,
            &count.to_string(),
            &run.size.to_string(),
        ]);
        command
    }

    pub fn instructions(&mut self, run: &Run) -> Result<Instructions> {
        if !self.counted.contains_key(run) {
            let short = self.profile(run, LENGTHS[0])?;
            let long = self.profile(run, LENGTHS[1])?;
            let more = (LENGTHS[1] - LENGTHS[0]) as f64;
            self.counted.insert(
                *run,
                Instructions {
                    all: (long.all - short.all) / more,
                    own: (long.own - short.own) / more,
                },
            );
        }
        Ok(self.counted[run])
    }

    fn profile(&self, run: &Run, count: usize) -> Result<Instructions> {
        let path = self.folder.join("callgrind.out");
        let file = format!("--callgrind-out-file={}", path.display());
        let valgrind = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            // Otherwise a thread that spins can starve the others.
            "--fair-sched=yes",
            "--compress-strings=no",
            "--compress-pos=no",
            &file,
            if matches!(run.work, "peers" | "channel") {
                "--toggle-collect=*::measured*"
            } else {
                "--collect-atstart=yes"
            },
        ];
        output_of(self.work(&valgrind, run, count).spawn()?)?;
        let mut counts = Instructions::default();
        let mut is_own = false;
        let mut is_callee = false;
        for line in fs::read_to_string(path)?.lines() {
            if let Some(object) = line.strip_prefix("ob=") {
                is_own = object.ends_with(run.program);
            } else if line.starts_with(|first: char| first.is_ascii_digit()) && !is_callee {
                let cost: f64 = line.split(' ').nth(1).unwrap_or("0").parse()?;
                counts = Instructions {
                    all: counts.all + cost,
                    own: counts.own + if is_own { cost } else { 0.0 },
                };
            }
            // The line after a call holds the callee's cost, which is listed under the callee too.
            is_callee = line.starts_with("calls=");
        }
        Ok(counts)
    }

    fn timed(&self, metric: Metric, run: &Run) -> Result<f64> {
        let count = match metric {
            Metric::Bandwidth => (256 << 20) / run.size,
            Metric::Latency if run.provider == "tcp" => 10_000,
            Metric::Latency => 100_000,
            _ => 500_000,
        };
        let nanoseconds = match run.work.trim_start_matches("persistent-") {
            _ if matches!(run.program, "ofi" | "fi_pingpong") => return self.ping_pong(run, count),
            "latency" | "channel-send" | "bare-send" | "send" | "write" | "read" => {
                let (one, other) = UnixStream::pair()?;
                let follower = self
                    .work(&["taskset", "1"], run, count)
                    .stdin(OwnedFd::from(one))
                    .spawn()?;
                let leader = self
                    .work(&["taskset", "2"], run, count)
                    .arg("leader")
                    .stdin(OwnedFd::from(other))
                    .spawn()?;
                output_of(follower).and(output_of(leader))?
            }
            "threads" => output_of(self.work(&["taskset", "3"], run, count).spawn()?)?,
            _ => output_of(self.work(&["taskset", "1"], run, count).spawn()?)?,
        };
        let nanoseconds: f64 = nanoseconds.trim().parse()?;
        Ok(match metric {
            Metric::Bandwidth => run.size as f64 / nanoseconds,
            Metric::Rate => 2e3 / nanoseconds,
            _ => nanoseconds / 2.0,
        })
    }

    /// Both tools take these flags, and end their last line with the microseconds for a transfer,
    /// and a rate.
    fn ping_pong(&self, run: &Run, count: usize) -> Result<f64> {
        let port = TcpListener::bind("127.0.0.1:0")?
            .local_addr()?
            .port()
            .to_string();
        let start = |core, role: &[&str]| {
            let mut command = self.command(&["taskset", core], run);
            if run.program == "ofi" {
                command
                    .args(["pingpong", "-s", "127.0.0.1"])
                    .stderr(Stdio::null());
            }
            command.args([
                "-p",
                run.provider,
                "-e",
                "rdm",
                "-m",
                "tagged",
                "-S",
                "8",
                "-I",
                &count.to_string(),
            ]);
            command.args(role).spawn()
        };
        let server = start("1", &["-B", &port])?;
        // The C client does not try again.
        thread::sleep(Duration::from_millis(150));
        let report = output_of(start("2", &["-P", &port, "127.0.0.1"])?)
            .and_then(|report| output_of(server).map(|_| report))?;
        let microseconds = report
            .split_whitespace()
            .nth_back(1)
            .ok_or("the tool printed no result")?;
        Ok(1e3 * microseconds.parse::<f64>()?)
    }
}

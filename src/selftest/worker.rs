//! The process that is one side of a check, and the lines of JSON that it exchanges with its
//! parent.

use crate::{Outcome, child::Child};
use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{ChildStdin, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

#[derive(Clone)]
pub enum Report {
    /// Bytes for the partner, whose own it waits for.
    Swap(Vec<u8>),
    Passed,
    Unsupported(String),
    Failed(String),
}

impl Report {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Swap(_) => "swap",
            Self::Passed => "pass",
            Self::Unsupported(_) => "unsupported",
            Self::Failed(_) => "fail",
        }
    }

    pub fn detail(&self) -> &str {
        match self {
            Self::Unsupported(detail) | Self::Failed(detail) => detail,
            _ => "",
        }
    }

    /// A side that has crashed makes its partner fail too, and is the better explanation.
    pub fn severity(&self) -> (u8, bool) {
        let rank = match self {
            Self::Swap(_) => 0,
            Self::Passed => 1,
            Self::Unsupported(_) => 2,
            Self::Failed(_) => 3,
        };
        (rank, self.detail().starts_with("process"))
    }

    pub fn to_line(&self) -> String {
        let bytes = if let Self::Swap(bytes) = self {
            &bytes[..]
        } else {
            &[]
        };
        serde_json::json!([self.word(), self.detail(), bytes]).to_string()
    }

    pub fn from_line(line: &[u8]) -> Option<Self> {
        let (word, detail, bytes): (String, String, Vec<u8>) = serde_json::from_slice(line).ok()?;
        let all = [
            Self::Swap(bytes),
            Self::Passed,
            Self::Unsupported(detail.clone()),
            Self::Failed(detail),
        ];
        all.into_iter().find(|report| report.word() == word)
    }
}

/// The reports among the lines of `input`, where a provider may print too.
pub fn reports(input: impl Read + Send + 'static) -> Receiver<Report> {
    let (sender, receiver) = mpsc::channel();
    let lines = BufReader::new(input).split(b'\n').map_while(Result::ok);
    thread::spawn(move || {
        lines
            .filter_map(|line| Report::from_line(&line))
            .try_for_each(|report| sender.send(report))
    });
    receiver
}

/// Dropping it closes the input of the process, at which that ends.
pub struct Worker {
    input: ChildStdin,
    reports: Receiver<Report>,
    child: Child,
}

impl Worker {
    pub fn start(check: usize) -> Outcome<Self> {
        let mut child = Child::start(|command| {
            command
                .arg(format!("--side-of={check}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
        })?;
        let (input, output) = child.take_pipes().expect("both are piped");
        Ok(Self {
            input,
            reports: reports(output),
            child,
        })
    }

    pub fn report(&mut self, timeout: Duration) -> Report {
        self.reports.recv_timeout(timeout).unwrap_or_else(|error| {
            Report::Failed(match error {
                RecvTimeoutError::Timeout => "a process hung".into(),
                RecvTimeoutError::Disconnected => self.child.describe_end(),
            })
        })
    }

    /// If the process has gone, its next report says so.
    pub fn tell(&mut self, report: &Report) {
        let _ = writeln!(self.input, "{}", report.to_line());
    }
}

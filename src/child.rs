//! Another process of this tool, for `--loopback`.

use crate::Outcome;
use std::{
    env,
    process::{self, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

/// How often to look at a process that is being waited for.
pub const GLANCE: Duration = Duration::from_millis(5);
/// How long a process gets to notice that its partner has gone, and to release what it holds.
const GRACE: Duration = Duration::from_secs(2);

/// Dropping it ends the process.
pub struct Child(process::Child);

impl Child {
    /// Starts this program again with the same arguments, and what `prepare` adds.
    pub fn start(prepare: impl FnOnce(&mut Command) -> &mut Command) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        let child = prepare(command.args(env::args_os().skip(1)).stdin(Stdio::null())).spawn();
        Ok(Self(child.map_err(|error| {
            format!("cannot start another process: {error}")
        })?))
    }

    pub fn take_pipes(&mut self) -> Option<(process::ChildStdin, process::ChildStdout)> {
        self.0.stdin.take().zip(self.0.stdout.take())
    }

    /// For a process that has closed its output before its time.
    pub fn describe_end(&mut self) -> String {
        let id = self.0.id();
        match self.status_within(GRACE) {
            Some(status) => format!("process {id} ended with {status}"),
            None => format!("process {id} fell silent"),
        }
    }

    /// Whether the process has ended; an error if it has failed.
    pub fn has_succeeded(&mut self) -> Outcome<bool> {
        match self.0.try_wait()? {
            Some(status) if !status.success() => {
                Err(format!("process {} ended with {status}", self.0.id()).into())
            }
            status => Ok(status.is_some()),
        }
    }

    /// Waits for the process to succeed.
    pub fn finish(mut self, timeout: Duration) -> Outcome {
        self.status_within(timeout);
        if self.has_succeeded()? {
            Ok(())
        } else {
            Err(format!("process {} did not end", self.0.id()).into())
        }
    }

    fn status_within(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && start.elapsed() < timeout {
            thread::sleep(GLANCE);
        }
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status_within(GRACE).is_none() {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}

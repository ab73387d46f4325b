//! `ofi`: inspect and measure libfabric networks.
#![forbid(unsafe_code)]

mod child;
mod doctor;
mod info;
mod options;
mod perf;
mod pingpong;
mod selftest;
mod size;

use clap::{CommandFactory, Parser, Subcommand};
use std::{
    error::Error,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

/// What a subcommand returns.
type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Inspect and measure libfabric networks.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the providers and network interfaces that match, or say why none does.
    Info(info::Arguments),
    /// Time round trips to a second process, which may be libfabric's own fi_pingpong.
    Pingpong(pingpong::Arguments),
    /// Measure latency, bandwidth, message rate or an all-to-all exchange between the ranks of a
    /// job.
    Perf(perf::Arguments),
    /// Check the library, EFA devices, limits and environment, and say what to do. Fails if it
    /// finds a problem.
    Doctor,
    /// Check that a provider behaves, between two processes or pairs of a job's ranks. Fails if a
    /// check does.
    Selftest(selftest::Arguments),
    /// Print the script that completes this tool's options in a shell.
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages of this tool and its commands into a folder.
    Man {
        /// Such as /usr/local/share/man/man1
        folder: PathBuf,
    },
}

fn print(text: &str) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        // The reader has seen enough, as in `ofi info | head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ofi", &mut script);
    print(String::from_utf8(script)?.trim_end())
}

fn man_pages(folder: &Path) -> Outcome {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .map_err(|error| format!("cannot write to {}: {error}", folder.display()).into())
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Info(arguments) => info::run(&arguments),
        Command::Pingpong(arguments) => pingpong::run(&arguments),
        Command::Perf(arguments) => perf::run(&arguments),
        Command::Doctor => doctor::run(),
        Command::Selftest(arguments) => selftest::run(&arguments),
        Command::Completions { shell } => completions(shell),
        Command::Man { folder } => man_pages(&folder),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ofi: {error}");
            ExitCode::FAILURE
        }
    }
}

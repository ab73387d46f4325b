//! `ofi`: inspect and measure libfabric networks.
#![forbid(unsafe_code)]

mod info;

use clap::{Parser, Subcommand};
use std::{error::Error, process::ExitCode};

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
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Info(arguments) => info::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ofi: {error}");
            ExitCode::FAILURE
        }
    }
}

//! The options that subcommands share.

use crate::{Outcome, size};
use libfabric::{Hints, Info};
use std::{
    net::{AddrParseError, IpAddr},
    time::Duration,
};

#[derive(clap::Args)]
pub struct Choice {
    /// The provider, such as tcp, efa or "tcp;ofi_rxm"; a list, such as efa,tcp; or all but some, such as ^sockets,udp
    #[arg(short, long)]
    provider: Option<String>,
    /// The fabric
    #[arg(short, long)]
    fabric: Option<String>,
    /// The device or network interface
    #[arg(short, long)]
    domain: Option<String>,
}

impl Choice {
    pub fn narrow(&self, mut hints: Hints) -> Hints {
        if let Some(names) = &self.provider {
            hints = hints.provider(names);
        }
        if let Some(name) = &self.fabric {
            hints = hints.fabric(name);
        }
        if let Some(name) = &self.domain {
            hints = hints.domain(name);
        }
        hints
    }
}

#[derive(clap::Args)]
pub struct Network {
    #[command(flatten)]
    pub choice: Choice,
    /// How long to wait for the other side before giving up
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub timeout: Duration,
}

/// An IP address, with or without brackets.
pub fn ip_address(text: &str) -> Result<IpAddr, AddrParseError> {
    text.trim().trim_matches(['[', ']']).parse()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .trim()
        .trim_end_matches(['s', 'S'])
        .trim_end()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds above zero")
}

/// Refuses a size that the provider cannot carry.
pub fn check_fits(len: usize, info: &Info) -> Outcome {
    if len <= info.max_message_size() {
        return Ok(());
    }
    let len = size::show(len);
    let limit = size::show(info.max_message_size());
    Err(format!(
        "a message of {len} is too long for {}, which carries at most {limit}",
        info.provider()
    )
    .into())
}

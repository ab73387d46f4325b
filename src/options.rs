//! The options that the measuring subcommands share.

use crate::{Outcome, size};
use libfabric::{Hints, Info};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Network {
    /// The provider, such as tcp, shm, efa or "tcp;ofi_rxm" [default: libfabric's first choice]
    #[arg(short, long)]
    provider: Option<String>,
    /// The fabric
    #[arg(short, long)]
    fabric: Option<String>,
    /// The device or network interface
    #[arg(short, long)]
    domain: Option<String>,
    /// How long to wait for the other side before giving up
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub timeout: Duration,
}

impl Network {
    pub fn narrow(&self, mut hints: Hints) -> Hints {
        hints = self
            .provider
            .as_deref()
            .into_iter()
            .fold(hints, Hints::provider);
        hints = self
            .fabric
            .as_deref()
            .into_iter()
            .fold(hints, Hints::fabric);
        self.domain
            .as_deref()
            .into_iter()
            .fold(hints, Hints::domain)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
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

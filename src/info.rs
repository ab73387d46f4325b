//! `ofi info`: what libfabric offers on this machine.

use crate::{Outcome, options::Choice, size};
use libfabric::{Caps, EndpointType, Hints, Info};
use std::collections::HashSet;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// Only this type of endpoint: rdm, msg or dgram
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    endpoint_type: Option<EndpointType>,
    /// Only what has these capabilities, such as tagged,rma or "FI_TAGGED|FI_RMA"
    #[arg(short, long)]
    caps: Vec<Caps>,
    /// Only what stays on this host
    #[arg(long)]
    loopback: bool,
    /// List the providers that libfabric has loaded instead
    #[arg(short, long, conflicts_with_all = ["env", "provider", "endpoint_type", "caps", "fabric", "domain", "loopback"])]
    list: bool,
    /// List the environment variables that libfabric reads instead
    #[arg(short, long, conflicts_with_all = ["provider", "endpoint_type", "caps", "fabric", "domain", "loopback"])]
    env: bool,
    /// List every variant, and not just the best for each provider, domain and type
    #[arg(short, long, conflicts_with_all = ["list", "env"])]
    all: bool,
    /// Show every attribute

    #[arg(short, long)]
    verbose: bool,
    /// Print a JSON array, with every variant and every attribute
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let text = match arguments {
        Arguments {
            list: true,
            json: true,
            ..
        } => serde_json::to_string_pretty(&libfabric::providers()?)?,
        Arguments {
            env: true,
            json: true,
            ..
        } => serde_json::to_string_pretty(&libfabric::parameters()?)?,
        Arguments { json: true, .. } => serde_json::to_string_pretty(&arguments.hints().query()?)?,
        Arguments { list: true, .. } => providers()?,
        Arguments { env: true, .. } => parameters()?,
        Arguments { verbose: true, .. } => details(&arguments.rows()?),
        _ => summary(&arguments.rows()?),
    };
    crate::print(&text)
}

impl Arguments {
    fn hints(&self) -> Hints {
        let mut hints = self.choice.narrow(Hints::new());
        if self.loopback {
            hints = hints.loopback();
        }
        if let Some(kind) = self.endpoint_type {
            hints = hints.endpoint_type(kind);
        }
        self.caps.iter().copied().fold(hints, Hints::caps)
    }

    fn rows(&self) -> Outcome<Vec<Info>> {
        let mut found = self.hints().query()?;
        let mut seen = HashSet::new();
        let kind = |info: &Info| {
            (
                info.provider().to_owned(),
                info.domain_name().to_owned(),
                info.endpoint_type(),
            )
        };
        found.retain(|info| self.all || seen.insert(kind(info)));
        Ok(found)
    }
}

fn summary(found: &[Info]) -> String {
    let main_caps = Caps::MSG
        | Caps::TAGGED
        | Caps::RMA
        | Caps::ATOMIC
        | Caps::COLLECTIVE
        | Caps::MULTICAST
        | Caps::HMEM;
    let mut rows = Vec::new();
    for info in found {
        let caps: Vec<&str> = (info.caps() & main_caps)
            .iter_names()
            .map(|(name, _)| name)
            .collect();
        let row = [
            info.provider().into(),
            info.endpoint_type()
                .to_string()
                .trim_start_matches("FI_EP_")
                .to_lowercase(),
            info.domain_name().into(),
            info.fabric_name().into(),
            size::show(info.max_message_size()),
            size::show(info.inject_size()),
            caps.join(",").to_lowercase(),
            if rows.is_empty() {
                "<- first choice"
            } else {
                ""
            }
            .into(),
        ];
        rows.push(row);
    }
    table(
        [
            "PROVIDER",
            "TYPE",
            "DOMAIN",
            "FABRIC",
            "MAX MESSAGE",
            "INJECT",
            "CAPABILITIES",
            "",
        ],
        rows,
    )
}

fn details(found: &[Info]) -> String {
    found
        .iter()
        .map(|info| format!("{info}\n{info:#?}"))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn providers() -> Outcome<String> {
    let providers = libfabric::providers()?;
    let rows = providers
        .iter()
        .map(|provider| [provider.name().into(), provider.version().to_string()]);
    Ok(table(["PROVIDER", "VERSION"], rows.collect()))
}

fn parameters() -> Outcome<String> {
    let entries = libfabric::parameters()?.into_iter().map(|parameter| {
        let value = parameter
            .value()
            .map(|value| format!(" = {value:?}"))
            .unwrap_or_default();
        format!(
            "{}{value}\n    {}",
            parameter.name(),
            parameter.help().trim_end().replace('\n', "\n    ")
        )
    });
    Ok(entries.collect::<Vec<_>>().join("\n"))
}

fn table<const N: usize>(header: [&str; N], mut rows: Vec<[String; N]>) -> String {
    rows.insert(0, header.map(String::from));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        line.trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

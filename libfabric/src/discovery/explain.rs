//! Works out why nothing matched, by asking again with one more requirement each time.

use super::{
    EndpointType, Info, Order, catalog,
    query::{self, find},
    requirement::Requirement,
    selection::Selection,
    spelling::nearest,
};
use crate::{
    error::{Error, ErrorKind, Result},
    ffi::version::version,
};
use std::env;

pub(super) fn no_match(requirements: &[Requirement]) -> Error {
    let asked: Vec<String> = requirements.iter().map(ToString::to_string).collect();
    let mut message = String::from("no provider matches");
    if !asked.is_empty() {
        message += &format!(" {}", asked.join(", "));
    }
    for reason in reasons(requirements)
        .unwrap_or_else(|error| vec![format!("finding out why failed: {error}")])
    {
        message += &format!("\n  {reason}");
    }
    Error::new(ErrorKind::NoMatch, message)
}

fn reasons(requirements: &[Requirement]) -> Result<Vec<String>> {
    let provider = find!(requirements, Provider);
    let mut asked = vec![Requirement::Order(Order::empty())];
    asked.extend(provider.cloned().map(Requirement::Provider));
    let mut remaining = query::run(&asked)?;
    let mut reasons = Vec::new();
    match provider.map(|names| Selection::parse(names)).transpose()? {
        Some(Selection::Only(names)) => {
            for name in names {
                let only = Selection::Only(vec![name.clone()]);
                if !remaining.iter().any(|info| only.admits(info.provider())) {
                    reasons.push(why_absent(&name)?);
                }
            }
        }
        _ if !remaining.is_empty() => {}
        Some(Selection::Except(_)) => reasons.push("no other provider found a device".into()),
        None => reasons.push("no provider found a device".into()),
    }

    for (step, remark) in steps(requirements) {
        if remaining.is_empty() {
            break;
        }
        asked.retain(|earlier| !step.replaces(earlier));
        asked.push(step.clone());
        let matching = query::run(&asked)?;
        let (kept, lost): (Vec<_>, Vec<_>) = remaining.into_iter().partition(|info| {
            matching
                .iter()
                .any(|other| other.provider() == info.provider())
        });
        if !lost.is_empty() {
            let providers = distinct(&lost, |info| info.provider().into()).join(", ");
            reasons.push(format!(
                "{providers}: ruled out by {step}{remark}{}",
                alternatives(&step, &lost)
            ));
        }
        remaining = matching
            .into_iter()
            .filter(|info| kept.iter().any(|k| k.provider() == info.provider()))
            .collect();
    }

    if let (None, Some(filter)) = (provider, provider_filter()) {
        reasons.push(format!("FI_PROVIDER={filter:?} hides the other providers"));
    }
    Ok(reasons)
}

/// The requirements from the most basic to the most particular, each with a remark on where it came
/// from.
fn steps(requirements: &[Requirement]) -> Vec<(Requirement, &'static str)> {
    let given = requirements
        .iter()
        .filter(|each| !matches!(each, Requirement::Provider(_)));
    let mut steps: Vec<_> = given.map(|each| (each.clone(), "")).collect();
    steps.sort_by_key(|(step, _)| match step {
        Requirement::Type(_) => (0, 0),
        // Some providers offer capabilities only to endpoints with a shared context.
        Requirement::TransmitContexts(_) | Requirement::ReceiveContexts(_) => (1, 0),
        // A direction such as FI_SEND means nothing before the operation that it modifies, whose
        // bit is lower.
        Requirement::Caps(caps) => (2, caps.bits()),
        Requirement::Source(_) | Requirement::Destination(_) => (4, 0),
        Requirement::Loopback => (5, 0),
        _ => (3, 0),
    });
    if find!(requirements, Order).is_none()
        && find!(requirements, Type) != Some(&EndpointType::Dgram)
    {
        steps.push((
            Requirement::Order(Order::SAS),
            ", the default for reliable endpoints",
        ));
    }
    steps
}

/// What the providers in `lost` offer in place of `step`.
fn alternatives(step: &Requirement, lost: &[Info]) -> String {
    let (wanted, offered) = match step {
        Requirement::Fabric(name) => (Some(name), distinct(lost, |info| info.fabric_name().into())),
        Requirement::Domain(name) => (Some(name), distinct(lost, |info| info.domain_name().into())),
        Requirement::Type(_) => (
            None,
            distinct(lost, |info| info.endpoint_type().to_string()),
        ),
        Requirement::AddressFormat(_) => (
            None,
            distinct(lost, |info| info.address_format().to_string()),
        ),
        Requirement::Protocol(_) => (None, distinct(lost, |info| info.protocol().to_string())),
        Requirement::AtLeast(limit, _) => (
            None,
            lost.iter()
                .map(|info| info.limit(*limit))
                .max()
                .iter()
                .map(usize::to_string)
                .collect(),
        ),
        _ => return String::new(),
    };
    match wanted.and_then(|wanted| nearest(wanted, offered.iter().map(String::as_str))) {
        Some(near) => format!("; did you mean {near:?}?"),
        None => format!(" (on offer: {})", offered.join(", ")),
    }
}

/// Why the provider `name` offers nothing at all.
fn why_absent(name: &str) -> Result<String> {
    let loaded = catalog::loaded_providers()?;
    let loaded: Vec<&str> = loaded.iter().map(|provider| provider.name()).collect();
    let filter = provider_filter();
    for layer in name.split(';') {
        if !loaded.iter().any(|known| known.eq_ignore_ascii_case(layer)) {
            let guess = nearest(layer, loaded.iter().copied())
                .map(|near| format!("; did you mean {near:?}?"));
            let advice = guess.unwrap_or_else(|| format!("; it has {}", loaded.join(", ")));
            return Ok(format!(
                "libfabric {} has no provider {layer:?}, or no device for it{advice}",
                version()
            ));
        }
    }
    let absence = crate::provider::shm::why_absent(name);
    let hides = |filter: &String| !Selection::as_libfabric_reads(filter).admits(name);
    Ok(match filter.filter(hides) {
        Some(filter) => format!("{name}: hidden by FI_PROVIDER={filter:?}"),
        None if name.contains(';') => {
            format!("{name}: these providers found no device, or cannot be layered so")
        }
        None if absence.is_some() => {
            let reason = absence.unwrap_or_default();
            format!("{name}: {reason}")
        }
        None => format!("{name}: found no device that it can use"),
    })
}

fn provider_filter() -> Option<String> {
    env::var_os("FI_PROVIDER")
        .map(|filter| filter.to_string_lossy().into_owned())
        .filter(|filter| !filter.is_empty())
}

fn distinct(infos: &[Info], describe: impl Fn(&Info) -> String) -> Vec<String> {
    let mut seen = Vec::new();
    for text in infos.iter().map(describe) {
        if !seen.contains(&text) {
            seen.push(text);
        }
    }
    seen
}

//! Environment variables that make libfabric abort the process.

use super::fork::fork_support_is_requested;
use crate::{
    error::{Error, Result},
    ffi::{
        variables::{boolean, integer},
        version::{Version, release, version},
    },
    provider::ibverbs::{self, ForkSupport},
};
use std::{env, fmt};

/// An environment variable whose present value can make libfabric abort the process.
///
/// While there is one, discovery fails with an error that names it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FatalVariable {
    name: &'static str,
    value: String,
    remedy: &'static str,
}

impl FatalVariable {
    /// The variable's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// Its value.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        self.remedy
    }
}

impl fmt::Display for FatalVariable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            value,
            remedy,
        } = self;
        let value = format!("{value:.64}");
        write!(
            f,
            "{name}={value:?} can make libfabric {} abort the process: {remedy}",
            version()
        )
    }
}

/// The variables in this process's environment that can make the libfabric in use abort. Asking
/// does not initialise libfabric.
///
/// All belong to the EFA provider, which reads them whichever provider is asked for: on a machine
/// with an EFA device, and from libfabric 2.2 on any machine.
///
/// ```
/// for variable in libfabric::fatal_variables() {
///     eprintln!("{}: {}", variable.name(), variable.remedy());
/// }
/// ```
pub fn fatal_variables() -> Vec<FatalVariable> {
    let library = version();
    let found = RULES
        .iter()
        .filter(|rule| (rule.first..=rule.last).contains(&library))
        .filter_map(|rule| {
            let value = env::var_os(rule.name)?.to_string_lossy().into_owned();
            (rule.is_fatal)(&value).then_some(FatalVariable {
                name: rule.name,
                value,
                remedy: rule.remedy,
            })
        });
    found.collect()
}

/// Fails if initialising libfabric could abort the process.
pub(crate) fn check() -> Result<()> {
    let problems: Vec<String> = fatal_variables().iter().map(ToString::to_string).collect();
    if problems.is_empty() {
        Ok(())
    } else {
        Err(Error::invalid(problems.join("; ")))
    }
}

struct Rule {
    name: &'static str,
    first: Version,
    last: Version,
    is_fatal: fn(&str) -> bool,
    remedy: &'static str,
}

impl Rule {
    const fn new(
        name: &'static str,
        first: (u16, u16),
        is_fatal: fn(&str) -> bool,
        remedy: &'static str,
    ) -> Self {
        Self {
            name,
            first: Version::new(first.0, first.1),
            last: Version::new(u16::MAX, 0),
            is_fatal,
            remedy,
        }
    }

    const fn withdrawn(name: &'static str, first: (u16, u16)) -> Self {
        Self::new(
            name,
            first,
            |_| true,
            "the variable was withdrawn, so unset it",
        )
    }
}

const RULES: [Rule; 10] = [
    Rule::withdrawn("FI_EFA_MTU_SIZE", (1, 18)),
    Rule::withdrawn("FI_EFA_TX_IOV_LIMIT", (1, 19)),
    Rule::withdrawn("FI_EFA_RX_IOV_LIMIT", (1, 19)),
    Rule {
        last: Version::new(1, 19),
        ..Rule::withdrawn("FI_EFA_SHM_MAX_MEDIUM_SIZE", (1, 14))
    },
    Rule::new(
        "FI_EFA_TX_MIN_CREDITS",
        (1, 18),
        |value| integer(value) <= 0,
        "unset it, or give a positive number",
    ),
    // AWS's builds of 1.22 have this check too.
    Rule {
        last: Version::new(1, 22),
        ..Rule::new(
            "FI_EFA_IFACE",
            (1, 22),
            |value| value.is_empty() && release().contains("amzn"),
            "unset it, or name the devices to use",
        )
    },
    Rule::new(
        "FI_EFA_IFACE",
        (2, 0),
        str::is_empty,
        "unset it, or name the devices to use",
    ),
    Rule::new(
        "FI_EFA_USE_DEVICE_RDMA",
        (1, 18),
        |value| boolean(value).is_none(),
        "unset it, or give 0 or 1",
    ),
    Rule::new(
        "FI_EFA_USE_DEVICE_RDMA",
        (1, 10),
        |value| {
            asks_for_device_rdma(value)
                && ibverbs::efa_devices()
                    .iter()
                    .any(|device| !device.rdma.read)
        },
        "the EFA device has no RDMA read, so unset it",
    ),
    Rule::new(
        "FI_EFA_USE_HUGE_PAGE",
        (1, 19),
        |value| {
            boolean(value) == Some(true) && fork_support_is_requested() && !kernel_makes_fork_safe()
        },
        "huge pages exclude fork support, so unset either it or FI_EFA_FORK_SAFE, RDMAV_FORK_SAFE and IBV_FORK_SAFE",
    ),
];

fn asks_for_device_rdma(value: &str) -> bool {
    if version() < Version::new(1, 18) {
        integer(value) != 0
    } else {
        boolean(value) == Some(true)
    }
}

fn kernel_makes_fork_safe() -> bool {
    ibverbs::fork_support() == Some(ForkSupport::Unneeded)
}

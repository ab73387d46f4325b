//! Environment variables that make libfabric abort the process.
#![allow(unsafe_code)]

use super::{
    error::{Error, Result},
    verbs::{self, ForkSupport},
    version::{Version, version},
};
use std::{
    env,
    ffi::{CString, c_int},
    fmt, ptr,
};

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
        let Self { name, value, remedy } = self;
        let value = format!("{value:.64}");
        write!(f, "{name}={value:?} can make libfabric {} abort the process: {remedy}", version())
    }
}

/// The variables in this process's environment that can make the libfabric in use abort. Asking does not
/// initialise libfabric.
///
/// All belong to the EFA provider, which reads them whichever provider is asked for: on a machine with an EFA
/// device, and from libfabric 2.2 on any machine.
///
/// ```
/// for variable in libfabric::fatal_variables() {
///     eprintln!("{}: {}", variable.name(), variable.remedy());
/// }
/// ```
pub fn fatal_variables() -> Vec<FatalVariable> {
    let library = version();
    let found = RULES.iter().filter(|rule| (rule.first..=rule.last).contains(&library)).filter_map(|rule| {
        let value = env::var_os(rule.name)?.to_string_lossy().into_owned();
        (rule.is_fatal)(&value).then_some(FatalVariable { name: rule.name, value, remedy: rule.remedy })
    });
    found.collect()
}

/// Fails if initialising libfabric could abort the process.
pub(crate) fn check() -> Result<()> {
    let problems: Vec<String> = fatal_variables().iter().map(ToString::to_string).collect();
    if problems.is_empty() { Ok(()) } else { Err(Error::invalid(problems.join("; "))) }
}

struct Rule {
    name: &'static str,
    first: Version,
    last: Version,
    is_fatal: fn(&str) -> bool,
    remedy: &'static str,
}

impl Rule {
    const fn new(name: &'static str, first: (u16, u16), is_fatal: fn(&str) -> bool, remedy: &'static str) -> Self {
        Self { name, first: Version::new(first.0, first.1), last: Version::new(u16::MAX, 0), is_fatal, remedy }
    }

    const fn withdrawn(name: &'static str, first: (u16, u16)) -> Self {
        Self::new(name, first, |_| true, "the variable was withdrawn, so unset it")
    }
}

const RULES: [Rule; 9] = [
    Rule::withdrawn("FI_EFA_MTU_SIZE", (1, 18)),
    Rule::withdrawn("FI_EFA_TX_IOV_LIMIT", (1, 19)),
    Rule::withdrawn("FI_EFA_RX_IOV_LIMIT", (1, 19)),
    Rule { last: Version::new(1, 19), ..Rule::withdrawn("FI_EFA_SHM_MAX_MEDIUM_SIZE", (1, 14)) },
    Rule::new("FI_EFA_TX_MIN_CREDITS", (1, 18), |value| integer(value) <= 0, "unset it, or give a positive number"),
    Rule::new("FI_EFA_IFACE", (2, 0), str::is_empty, "unset it, or name the devices to use"),
    Rule::new("FI_EFA_USE_DEVICE_RDMA", (1, 18), |value| boolean(value).is_none(), "unset it, or give 0 or 1"),
    Rule::new(
        "FI_EFA_USE_DEVICE_RDMA",
        (1, 10),
        |value| asks_for_device_rdma(value) && verbs::efa_devices().iter().any(|device| !device.rdma.read),
        "the EFA device has no RDMA read, so unset it",
    ),
    Rule::new(
        "FI_EFA_USE_HUGE_PAGE",
        (1, 19),
        |value| boolean(value) == Some(true) && fork_support_is_requested() && !kernel_makes_fork_safe(),
        "huge pages exclude fork support, so unset either it or FI_EFA_FORK_SAFE, RDMAV_FORK_SAFE and IBV_FORK_SAFE",
    ),
];

/// Reads a boolean as libfabric does.
fn boolean(value: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(value));
    is_one_of(["1", "true", "yes", "on"]).then_some(true).or(is_one_of(["0", "false", "no", "off"]).then_some(false))
}

/// Reads an integer as libfabric does, overflow and trailing text included.
fn integer(value: &str) -> c_int {
    let value = CString::new(value).unwrap_or_default();
    // SAFETY: `value` is terminated, and the end pointer is optional.
    unsafe { libc::strtol(value.as_ptr(), ptr::null_mut(), 0) as c_int }
}

/// Whether the EFA provider hands the traffic within this host to shm.
pub(crate) fn efa_uses_shm() -> bool {
    env::var("FI_EFA_ENABLE_SHM_TRANSFER").map_or(true, |value| integer(&value) != 0)
}

/// The longest message that ofi_rxm sends in one packet, or less. No call reports it.
pub(crate) fn rxm_packet_size() -> usize {
    env::var("FI_OFI_RXM_BUFFER_SIZE").map_or(16 << 10, |value| integer(&value).max(64) as usize)
}

/// Whether rxm has packets of its own, and moves long messages by reads.
pub(crate) fn rxm_has_usual_protocol() -> bool {
    let is_on = |name| env::var(name).is_ok_and(|value| boolean(&value) == Some(true));
    !is_on("FI_OFI_RXM_ENABLE_PASSTHRU") && !is_on("FI_OFI_RXM_USE_RNDV_WRITE")
}

fn asks_for_device_rdma(value: &str) -> bool {
    if version() < Version::new(1, 18) { integer(value) != 0 } else { boolean(value) == Some(true) }
}

pub(super) fn fork_support_is_requested() -> bool {
    env::var("FI_EFA_FORK_SAFE").is_ok_and(|value| boolean(&value) == Some(true))
        || ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| env::var_os(name).is_some())
}

pub(super) fn efa_wants_huge_pages() -> bool {
    let is_set = env::var("FI_EFA_USE_HUGE_PAGE").is_ok_and(|value| boolean(&value) == Some(true));
    is_set && version() >= Version::new(1, 19)
}

fn kernel_makes_fork_safe() -> bool {
    verbs::fork_support() == Some(ForkSupport::Unneeded)
}

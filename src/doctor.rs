//! `ofi doctor`: what stands in the way of libfabric and EFA on this machine, and what to do about
//! it.

use crate::Outcome;
use efa::{Device, ForkStatus, Rdma, Topology};
use libfabric::{Hints, LinkState, Version};
use std::{
    env,
    fmt::{Display, Write},
    fs,
};

/// Enough for the provider's own buffers; programs register much more.
const LEAST_LOCKED_MEMORY: u64 = 1 << 30;

#[derive(Default)]
struct Report {
    text: String,
    problems: usize,
}

impl Report {
    fn section(&mut self, title: &str) {
        let _ = writeln!(self.text, "{title}");
    }

    fn line(&mut self, verdict: &str, text: impl Display) {
        let _ = writeln!(
            self.text,
            "  {verdict:8} {}",
            text.to_string().replace('\n', "\n           ")
        );
    }

    fn ok(&mut self, text: impl Display) {
        self.line("ok", text);
    }

    fn advice(&mut self, text: impl Display) {
        self.line("advice", text);
    }

    fn problem(&mut self, text: impl Display) {
        self.problems += 1;
        self.line("PROBLEM", text);
    }
}

pub fn run() -> Outcome {
    let mut report = Report::default();
    library(&mut report);
    let fatal = libfabric::fatal_variables();
    if fatal.is_empty() {
        providers(&mut report);
        let devices = devices(&mut report);
        fork(&mut report, &devices);
        locked_memory(&mut report, &devices);
        variables(&mut report, &devices)?;
    } else {
        report.section("Environment");
        for variable in fatal.iter() {
            report.problem(variable);
        }
        report.advice("the other checks need libfabric to start, so run this again afterwards");
    }
    crate::print(report.text.trim_end())?;
    match report.problems {
        0 => Ok(()),
        1 => Err("found 1 problem".into()),
        count => Err(format!("found {count} problems").into()),
    }
}

fn library(report: &mut Report) {
    report.section("Library");
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let path = maps
        .lines()
        .find(|line| line.contains("/libfabric.so"))
        .and_then(|line| Some(&line[line.find('/')?..]));
    let version = libfabric::version();
    let headers = Version::HEADERS;
    report.ok(format_args!(
        "libfabric {version}, {}",
        path.unwrap_or("linked statically")
    ));
    if headers < version {
        report.advice(format_args!(
            "built with the headers of {headers}: rebuild to use what {version} adds"
        ));
    }
    if let Some(fault) = efa::known_fault(version) {
        report.advice(fault);
    }
}

fn providers(report: &mut Report) {
    report.section("Providers");
    match Hints::new().query() {
        Ok(found) => {
            let mut names: Vec<_> = found.iter().map(|info| info.provider()).collect();
            names.sort_unstable();
            names.dedup();
            report.ok(format_args!(
                "{}; `ofi info` has the details",
                names.join(", ")
            ));
        }
        Err(error) => report.problem(error),
    }
}

fn devices(report: &mut Report) -> Vec<Device> {
    report.section("EFA");
    let topology = Topology::discover().inspect_err(|error| report.advice(error));
    let groups = topology.as_ref().map_or(&[][..], Topology::groups);
    let devices = efa::devices().unwrap_or_else(|error| {
        match groups {
            [] => report.ok(format_args!("{error}; the other providers do not need one")),
            _ => report.problem(error),
        }
        Vec::new()
    });
    for device in &devices {
        match device.link_state() {
            LinkState::Down => report.problem(format_args!(
                "{}; its link is down: see `dmesg`",
                describe(device)
            )),
            _ => report.ok(describe(device)),
        }
    }
    let is_usable = |name: &String| devices.iter().any(|device| device.name() == name);
    for group in groups
        .iter()
        .filter(|group| group.device_names().iter().any(is_usable))
    {
        let names: Vec<_> = group
            .device_names()
            .iter()
            .filter(|name| is_usable(name))
            .map(String::as_str)
            .collect();
        let gpu = group
            .gpu()
            .map_or("no GPU".into(), |gpu| format!("GPU {gpu}"));
        report.ok(format_args!(
            "group for {gpu}{}: {}",
            on_node(group.numa_node()),
            names.join(", ")
        ));
    }
    if !devices.is_empty() {
        report.advice(
            "if peers are unreachable, let the security group allow all traffic to and from itself",
        );
    }
    devices
}

fn on_node(node: Option<u32>) -> String {
    node.map(|node| format!(" on NUMA node {node}"))
        .unwrap_or_default()
}

fn describe(device: &Device) -> String {
    let part = device
        .part()
        .map(|part| format!("part {part:#x}, "))
        .unwrap_or_default();
    let place = device
        .pci_address()
        .map(|address| format!("at {address}{}, ", on_node(device.numa_node())));
    let rdma = match device.rdma() {
        Some(Rdma { write: true, .. }) => "RDMA read and write",
        Some(Rdma { read: true, .. }) => "RDMA read",
        Some(_) => "no RDMA",
        None => "RDMA unknown",
    };
    let gigabits = device.link_speed() as f64 / 1e9;
    format!(
        "{}: {part}{}{gigabits} Gbit/s, {rdma}",
        device.name(),
        place.unwrap_or_default()
    )
}

fn fork(report: &mut Report, devices: &[Device]) {
    report.section("Fork");
    match efa::fork_status() {
        _ if devices.is_empty() => report.ok("only EFA restricts fork()"),
        ForkStatus::Unneeded => report.ok("the kernel makes fork() safe"),
        ForkStatus::Enabled => report.ok("fork support is enabled"),
        _ => report.advice(
            "fork() will abort a process that has opened an EFA domain: \
             set FI_EFA_FORK_SAFE=1, or use Linux 5.13 with rdma-core 35",
        ),
    }
}

fn locked_memory(report: &mut Report, devices: &[Device]) {
    const REMEDY: &str =
        "run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`";
    report.section("Locked memory");
    let limits = fs::read_to_string("/proc/self/limits").unwrap_or_default();
    let soft = limits.lines().find_map(|line| {
        line.strip_prefix("Max locked memory")?
            .split_whitespace()
            .next()
    });
    match soft.map(str::parse::<u64>) {
        None => report.advice("/proc does not give the limit: see `ulimit -l`"),
        Some(Err(_)) => report.ok("unlimited"),
        Some(Ok(bytes)) => {
            let limit = format!("limited to {} KiB", bytes >> 10);
            match bytes {
                _ if devices.is_empty() => report.ok(format_args!(
                    "{limit}, which only RDMA devices count against"
                )),
                ..LEAST_LOCKED_MEMORY => {
                    report.problem(format_args!("{limit}, too little for EFA: {REMEDY}"))
                }
                _ => report.advice(format_args!(
                    "{limit}, and each rail counts its registrations: {REMEDY}"
                )),
            }
        }
    }
}

fn variables(report: &mut Report, devices: &[Device]) -> Outcome {
    report.section("Environment");
    let before = report.text.len();
    let value = |name| env::var_os(name).map(|value| value.to_string_lossy().to_lowercase());
    let is_off =
        |name| value(name).is_some_and(|value| ["0", "false", "no", "off"].contains(&&*value));

    let known = libfabric::parameters()?;
    let set = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    for name in
        set.filter(|name| name.starts_with("FI_") && !known.iter().any(|each| each.name() == name))
    {
        let name = name.escape_debug();
        report.advice(format_args!(
            "no provider here reads {name}: check its spelling with `ofi info --env`"
        ));
    }
    if let Some(filter) = value("FI_PROVIDER") {
        report.advice(format_args!(
            "FI_PROVIDER={filter:?} hides providers: unset it to see them all"
        ));
    }
    if value("FI_LOG_LEVEL").is_some_and(|level| ["trace", "info", "debug"].contains(&&*level)) {
        report.advice("FI_LOG_LEVEL above `warn` slows transfers: unset it before measuring");
    }
    for name in ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"]
        .into_iter()
        .filter(|&name| is_off(name))
    {
        report.advice(format_args!(
            "{name} turns fork support on whatever its value: unset it to turn that off"
        ));
    }
    if value("RDMAV_HUGEPAGES_SAFE").is_some() && efa::fork_status() == ForkStatus::Enabled {
        let text = "EFA refuses RDMAV_HUGEPAGES_SAFE together with fork support: unset it";
        if devices.is_empty() {
            report.advice(text)
        } else {
            report.problem(text)
        }
    }
    if devices
        .iter()
        .any(|device| device.rdma().is_some_and(|rdma| rdma.read))
    {
        const RDMA: &str = "FI_EFA_USE_DEVICE_RDMA";
        if is_off(RDMA) {
            report.advice(format_args!(
                "the device's RDMA goes unused, which is slower: set {RDMA}=1"
            ));
        }
    }
    if report.text.len() == before {
        report.ok("no variable is harmful, and none is missing");
    }
    Ok(())
}

//! `ofi doctor`.

use crate::simulator::{Variables, since};
use std::process::Command;
use support::{assert_contains, script};

/// Runs it with 64 KiB of locked memory, and asserts its verdict and that its report has each of
/// `parts`.
#[track_caller]
fn assert_reports(is_simulated: bool, variables: Variables, problems: usize, parts: &[&str]) {
    let mut command = Command::new(if is_simulated {
        script("with-efa-sim")
    } else {
        "env".into()
    });
    command.args([
        "sh",
        "-c",
        "ulimit -S -l 64 && exec \"$0\" doctor",
        env!("CARGO_BIN_EXE_ofi"),
    ]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!(report.matches("PROBLEM").count(), problems, "{report}");
    assert_eq!(
        output.status.code(),
        Some((problems > 0).into()),
        "{report}"
    );
    for part in parts.iter() {
        assert_contains(&report, part);
    }
}

#[test]
fn a_machine_without_efa_is_healthy() {
    let library = format!("libfabric {}, /", libfabric::version());
    let variables = [
        ("SYSFS_PATH", env!("CARGO_TARGET_TMPDIR")),
        ("FI_UNIVERSE", "4"),
        ("EFA_SIM_DEVICES", "0"),
    ];
    let parts = [
        &library,
        "tcp",
        "no EFA device",
        "limited to 64 KiB",
        "no provider here reads FI_UNIVERSE:",
    ];
    assert_reports(false, &variables, 0, &parts);
}

#[test]
fn devices_their_groups_fork_and_the_limit_are_reported_with_remedies() {
    let variables = [
        ("EFA_SIM_FORK", "disabled"),
        ("EFA_SIM_RDMA", "read"),
        ("FI_EFA_USE_DEVICE_RDMA", "0"),
    ];
    let parts = [
        "efa_1: part 0xefa1, at 0000:11:00.0 on NUMA node 0, 100 Gbit/s, RDMA read\n",
        "group for no GPU on NUMA node 0: efa_0, efa_1\n",
        "fork support is enabled",
        "too little for EFA: run `ulimit -l unlimited`",
        "set FI_EFA_USE_DEVICE_RDMA=1",
    ];
    assert_reports(true, &variables, 1, &parts);
}

#[test]
fn a_fatal_variable_is_reported_instead_of_aborting() {
    let name = if since(1, 18) {
        "FI_EFA_MTU_SIZE"
    } else {
        "FI_EFA_SHM_MAX_MEDIUM_SIZE"
    };
    assert_reports(false, &[(name, "1")], 1, &[name, "unset it"]);
}

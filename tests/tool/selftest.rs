//! `ofi selftest`.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use std::{
    fs,
    process::{Command, Output, Stdio},
    time::Instant,
};
use support::{LONG, mpiexec};

const OFI: &str = env!("CARGO_BIN_EXE_ofi");

fn selftest<'a>(command: &'a mut Command, provider: &str) -> &'a mut Command {
    command.args(["selftest", "--loopback", "--provider", provider])
}

fn results(output: &Output) -> Vec<(String, String)> {
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let field = |check: &Value, name| check[name].as_str().unwrap().to_owned();
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|check| (field(check, "result"), field(check, "detail")))
        .collect()
}

#[test]
fn shm_passes_every_check() {
    let output = selftest(&mut Command::new(OFI), "shm")
        .arg("--json")
        .output()
        .unwrap();
    assert_eq!(results(&output), vec![("pass".into(), String::new()); 11]);
    assert!(output.status.success());
}

#[test]
fn ranks_are_checked_in_pairs_and_one_prints_the_table() {
    let output = selftest(mpiexec(2).arg(OFI), "tcp").output().unwrap();
    let table = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(table.matches("| sizes | pass |").count(), 1, "{table}");

    let odd = selftest(mpiexec(3).arg(OFI), "tcp").output().unwrap();
    assert!(
        String::from_utf8_lossy(&odd.stderr).contains("an even number"),
        "{odd:?}"
    );
}

#[test]
fn a_crash_is_a_row_and_not_the_end() {
    let tool = selftest(&mut Command::new(OFI), "tcp")
        .arg("--json")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let start = Instant::now();
    let children = format!("/proc/{0}/task/{0}/children", tool.id());
    let first_child = || {
        fs::read_to_string(&children)
            .unwrap()
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    let victim = std::iter::repeat_with(first_child)
        .take_while(|_| start.elapsed() < LONG)
        .flatten()
        .next()
        .unwrap();
    kill(Pid::from_raw(victim), Signal::SIGKILL).unwrap();

    let output = tool.wait_with_output().unwrap();
    let failures: Vec<_> = results(&output)
        .into_iter()
        .filter(|(result, _)| result == "fail")
        .collect();
    assert!(
        matches!(&failures[..], [(_, detail)] if detail.contains("SIGKILL")),
        "{failures:?}"
    );
    assert_eq!(results(&output).len(), 11);
    assert_eq!(output.status.code(), Some(1));
}

//! libfabric reads its environment once, so a test that needs another runs again in a process of
//! its own.

use std::process::{Command, Output};
use std::{env, ffi::OsStr, thread};

const CASE: &str = "DISCOVERY_TEST_CASE";

/// A command whose environment has `variables`, and none other of libfabric's.
pub fn command(program: impl AsRef<OsStr>, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FI_"))
    {
        command.env_remove(name);
    }
    command
        .env("IPATH_NO_BACKTRACE", "1")
        .envs(variables.iter().copied());
    command
}

/// Runs `body` in a new process with `variables`. A test may call this again with other variables.
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    isolated_under(&[], variables, body);
}

/// Like [`isolated`], on two simulated EFA devices.
pub fn on_efa(variables: &[(&str, &str)], body: impl FnOnce()) {
    isolated_under(
        &[concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-efa-sim")],
        variables,
        body,
    );
}

/// Returns the child's output, and in any child nothing.
pub fn isolated_under(
    wrapper: &[&str],
    variables: &[(&str, &str)],
    body: impl FnOnce(),
) -> Option<Output> {
    let case = format!("{wrapper:?} {variables:?}");
    if let Ok(wanted) = env::var(CASE) {
        if wanted == case {
            body();
            println!("finished {case}");
        }
        return None;
    }
    let program = env::current_exe().unwrap();
    let test = thread::current();
    let words = [
        wrapper,
        &[
            program.to_str().unwrap(),
            "--exact",
            test.name().unwrap(),
            "--nocapture",
        ],
    ]
    .concat();
    let output = command(words[0], variables)
        .args(&words[1..])
        .env(CASE, &case)
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let finished = output.status.success() && stdout.contains(&format!("finished {case}"));
    assert!(finished, "{case}: {}\n{stdout}\n{stderr}", output.status);
    Some(output)
}

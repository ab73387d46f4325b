//! The faults that remain, each shown by a C program on plain libfabric. One that fails here has
//! been mended upstream.

use std::{path::Path, process::Command};
use support::*;

/// Builds `tests/upstream/NAME.c`, and runs it after the words of `wrapper`.
#[track_caller]
fn shows_its_fault(name: &str, wrapper: &[&str], arguments: &[&str]) -> TestResult {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/upstream/{name}.c"));
    let program =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    let built = Command::new("cc")
        .args(["-O1", "-Wall", "-Werror"])
        .arg(source)
        .arg("-lfabric")
        .arg("-o")
        .arg(&program)
        .status();
    assert!(built?.success());
    let output = Command::new("timeout")
        .args(["--signal=KILL", "60"])
        .args(wrapper)
        .arg(&program)
        .args(arguments)
        .output()?;
    std::fs::remove_file(program)?;
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    Ok(())
}

#[test]
fn early_messages_pile_up() -> TestResult {
    shows_its_fault("flood", &[], &["tcp;ofi_rxm"])
}

#[test]
fn a_strangers_early_message_blocks_tcp() {
    case("tcp", |_| shows_its_fault("tcp_stranger", &[], &[]));
}

#[test]
fn shm_keeps_every_name() -> TestResult {
    shows_its_fault("shm_names", &[], &[])
}

#[test]
fn a_stopped_sender_holds_up_shm() -> TestResult {
    shows_its_fault("shm_stopped", &[], &[])
}

#[test]
fn efa_never_ends_the_receive_of_a_dead_sender() -> TestResult {
    let simulator = script("with-efa-sim");
    let mut wrapper = vec![simulator.to_str().ok_or("the path is no text")?, "env"];
    wrapper.extend(["FI_EFA_USE_DEVICE_RDMA=0", "FI_EFA_ENABLE_SHM_TRANSFER=0"]);
    shows_its_fault("efa_dead_sender", &wrapper, &[])
}

//! The MPI launchers, kept on loopback. Add the program and its arguments.

use std::{path::Path, process::Command};

/// MPICH's.
pub fn mpiexec(ranks: usize) -> Command {
    let options = "-iface lo -localhost 127.0.0.1 -hosts 127.0.0.1 -launcher fork";
    launcher(
        "mpiexec.hydra",
        "/usr/lib64/mpich/bin/mpiexec.hydra",
        options,
        ranks,
    )
}

/// Open MPI's.
pub fn mpirun(ranks: usize) -> Command {
    let options = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";
    launcher(
        "mpirun.openmpi",
        "/usr/lib64/openmpi/bin/mpirun",
        options,
        ranks,
    )
}

/// Fedora keeps MPI's programs off the path.
fn launcher(debian: &str, fedora: &str, options: &str, ranks: usize) -> Command {
    let mut command = Command::new(if Path::new(fedora).exists() {
        fedora
    } else {
        debian
    });
    command
        .args(options.split(' '))
        .args(["-n", &ranks.to_string()]);
    command
}

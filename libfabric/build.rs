//! Sets `fi_M_N` for each version that the headers have reached, and the run path of tests and
//! examples.

use std::env;

const VERSIONS: [(u32, u32); 8] = [
    (1, 18),
    (1, 19),
    (1, 20),
    (1, 21),
    (1, 22),
    (2, 0),
    (2, 1),
    (2, 5),
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(loom)");
    let headers = header_version().expect("libfabric-sys reports the headers' version");
    for (major, minor) in VERSIONS {
        println!("cargo::rustc-check-cfg=cfg(fi_{major}_{minor})");
        if headers >= (major, minor) {
            println!("cargo::rustc-cfg=fi_{major}_{minor}");
        }
    }
    if let Ok(run_path) = env::var("DEP_FABRIC_LINK_ARG") {
        println!("cargo::rustc-link-arg={run_path}");
    }
}

fn header_version() -> Option<(u32, u32)> {
    let version = env::var("DEP_FABRIC_VERSION").ok()?;
    let (major, minor) = version.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

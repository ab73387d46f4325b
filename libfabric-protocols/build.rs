//! Sets a run path, so that the tests find a libfabric outside the system folders.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Ok(run_path) = std::env::var("DEP_FABRIC_LINK_ARG") {
        println!("cargo::rustc-link-arg={run_path}");
    }
}

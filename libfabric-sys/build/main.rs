//! Finds libfabric, generates its bindings and links it.

mod bindings;
mod locate;

use std::{env, path::PathBuf};

fn main() {
    if let Err(message) = build() {
        println!("cargo::error={}", message.replace('\n', " "));
    }
}

fn build() -> Result<(), String> {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    let found = locate::find()?;
    bindings::generate(&found.include_dir, &out_dir)?;
    cc::Build::new()
        .file(out_dir.join("inline.c"))
        .include(&found.include_dir)
        .flag("-Wno-deprecated-declarations")
        .warnings(false)
        .try_compile("fabric_inline")
        .map_err(|error| format!("libfabric's inline functions could not be compiled: {error}"))?;

    let include_dir = found.include_dir.display();
    let lib_dir = found.lib_dir.display();
    let (major, minor) = found.version;
    println!("cargo::rustc-link-lib=dylib:+verbatim={}", locate::SONAME);
    // These two are for the tests.
    println!("cargo::rustc-env=LIBFABRIC_SYS_INCLUDE_DIR={include_dir}");
    println!(
        "cargo::rustc-env=LIBFABRIC_SYS_BUILD_SCRIPT={}",
        env::current_exe().unwrap_or_default().display()
    );
    println!("cargo::metadata=version={major}.{minor}");
    println!("cargo::metadata=include={include_dir}");
    println!("cargo::metadata=lib_dir={lib_dir}");
    if !found.is_in_system_folder() {
        // The new tag is DT_RUNPATH, which yields to LD_LIBRARY_PATH.
        let run_path = format!("-Wl,--enable-new-dtags,-rpath,{lib_dir}");
        println!("cargo::rustc-link-search=native={lib_dir}");
        println!("cargo::rustc-link-arg={run_path}");
        println!("cargo::metadata=link_arg={run_path}");
    }
    Ok(())
}

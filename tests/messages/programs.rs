//! Programs that must compile, and programs that must not, given to rustc with the library that is
//! already built.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};
use support::*;

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn programs(folder: &str) -> Vec<PathBuf> {
    let programs: Vec<_> = files_in(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests")
            .join(folder),
    )
    .collect();
    assert!(!programs.is_empty());
    programs
}

/// The compiler's complaints, if it refuses the program.
fn check(program: &Path) -> Result<(), String> {
    let built = env::current_exe().unwrap().with_file_name("");
    let is_library = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("liblibfabric-") && name.ends_with(".rlib")
    };
    // Builds with other features may lie beside it; the newest is of the present source.
    let library = files_in(&built)
        .filter(is_library)
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap());
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    // Without `--verbose`, rustc writes long types to files.
    rustc.args([
        "--edition=2024",
        "--verbose",
        "--crate-type=lib",
        "--emit=metadata=-",
        "--cap-lints=allow",
    ]);
    rustc.args(
        option_env!("RUSTFLAGS")
            .unwrap_or_default()
            .split_whitespace(),
    );
    rustc.arg(format!(
        "--extern=libfabric={}",
        library.expect("the library is built").display()
    ));
    // With `--target`, procedural macros are in the host's folder.
    for folder in [built.join("../../../debug/deps"), built] {
        rustc.arg(format!("-Ldependency={}", folder.display()));
    }
    let output = rustc
        .arg(program)
        .env_remove("LD_PRELOAD")
        .output()
        .expect("rustc runs");
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

#[test]
fn ordinary_programs_compile() {
    for program in programs("accept").iter() {
        check(program).unwrap_or_else(|errors| panic!("{errors}"));
    }
}

/// Each starts with `// error[CODE]: part of the message`, and may have no other kind of error.
#[test]
fn misuse_does_not_compile() {
    for program in programs("reject") {
        let source = fs::read_to_string(&program).unwrap();
        let expected = source
            .lines()
            .next()
            .and_then(|line| line.strip_prefix("// ")?.split_once(": "));
        let (code, text) = expected.expect("the first line names the error");
        let Err(errors) = check(&program) else {
            panic!("{} compiles", program.display())
        };
        assert_contains(&errors, text);
        let mut headlines = errors
            .lines()
            .filter(|line| line.starts_with("error") && !line.contains("aborting due to"));
        assert!(headlines.all(|line| line.starts_with(code)), "{errors}");
    }
}

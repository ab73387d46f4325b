//! Runs the build script on a made-up system: where it looks, and what it says when something is
//! missing.

use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fs, thread};

/// The root folder of a system on which nothing is installed yet.
struct System(PathBuf);

impl System {
    fn new() -> Self {
        let name = format!(
            "libfabric-sys-{}-{}",
            process::id(),
            thread::current().name().unwrap()
        );
        let system = Self(env::temp_dir().join(name));
        fs::create_dir(&system.0).unwrap();
        system
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Installs libfabric 1.`minor`. One that is too old makes the script say which it found.
    fn install(&self, prefix: &str, minor: u32) {
        let header = format!("#define FI_MAJOR_VERSION 1\n#define FI_MINOR_VERSION {minor}\n");
        self.write(&format!("{prefix}/include/rdma/fabric.h"), &header);
        self.write(&format!("{prefix}/lib/libfabric.so.1"), "");
    }

    /// The script's error, with these variables set to folders of this system.
    fn error(&self, variables: &[(&str, &str)]) -> String {
        let mut script = Command::new(env!("LIBFABRIC_SYS_BUILD_SCRIPT"));
        script
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap())
            .env("CARGO_CFG_TARGET_ARCH", env::consts::ARCH);
        script.envs(
            ["OUT_DIR", "PKG_CONFIG_SYSROOT_DIR", "PKG_CONFIG_LIBDIR"].map(|name| (name, &self.0)),
        );
        script.envs(
            variables
                .iter()
                .map(|(name, folder)| (name, self.0.join(folder))),
        );
        let output = String::from_utf8(script.output().unwrap().stdout).unwrap();
        let error = output
            .lines()
            .find_map(|line| line.strip_prefix("cargo::error="));
        error.expect(&output).replace(self.0.to_str().unwrap(), "")
    }

    #[track_caller]
    fn assert_says(&self, variables: &[(&str, &str)], parts: &[&str]) {
        let error = self.error(variables);
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

impl Drop for System {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

const APT: &str = "apt install libfabric-dev";

#[test]
fn a_missing_library_says_what_to_install() {
    let system = System::new();
    system.assert_says(
        &[],
        &[
            "libfabric was not found",
            APT,
            "dnf install libfabric-devel",
            "LIBFABRIC_DIR",
        ],
    );
    system.assert_says(
        &[("LIBFABRIC_DIR", "mine")],
        &[
            "LIBFABRIC_DIR is /mine, which has no lib/libfabric.so.1",
            APT,
        ],
    );
}

#[test]
fn missing_headers_say_what_to_install() {
    let system = System::new();
    system.write("mine/lib/libfabric.so.1", "");
    system.assert_says(
        &[("LIBFABRIC_DIR", "mine")],
        &["headers were not found", APT],
    );
    system.assert_says(
        &[("LIBFABRIC_DIR", "mine"), ("LIBFABRIC_INCLUDE_DIR", "none")],
        &["/none/rdma/fabric.h", APT],
    );
}

#[test]
fn a_missing_libclang_says_what_to_install() {
    let system = System::new();
    system.install("usr", 17);
    system.assert_says(
        &[("LIBCLANG_PATH", "usr")],
        &["apt install libclang-dev", "dnf install clang-devel"],
    );
}

#[test]
fn each_place_takes_precedence_over_the_next() {
    let system = System::new();
    system.install("usr", 16);
    system.assert_says(
        &[],
        &["/usr/include has libfabric 1.16, but 1.17 is the oldest supported"],
    );
    system.install("opt/amazon/efa", 15);
    system.assert_says(&[], &["/opt/amazon/efa/include has libfabric 1.15"]);

    let folders = format!(
        "includedir={0}/usr/include\nlibdir={0}/usr/lib\n",
        system.0.display()
    );
    system.write(
        "libfabric.pc",
        &format!("{folders}Name: libfabric\nDescription: OFI\nVersion: 1.16.0\n"),
    );
    system.assert_says(&[], &["/opt/amazon/efa/include has libfabric 1.15"]);

    system.install("packaged", 14);
    let folders = format!(
        "includedir={0}/packaged/include\nlibdir={0}/packaged/lib\n",
        system.0.display()
    );
    system.write(
        "libfabric.pc",
        &format!("{folders}Name: libfabric\nDescription: OFI\nVersion: 1.14.0\n"),
    );
    system.assert_says(&[], &["/packaged/include has libfabric 1.14"]);

    system.install("mine", 13);
    system.assert_says(
        &[("LIBFABRIC_DIR", "mine")],
        &["/mine/include has libfabric 1.13"],
    );
}

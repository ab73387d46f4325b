//! Finds libfabric's headers and library.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The library's name in every release from 1.0 to 2.x. Unlike `libfabric.so`, run-time packages
/// have it too.
pub const SONAME: &str = "libfabric.so.1";

const OLDEST: (u32, u32) = (1, 17);
const AWS_PREFIX: &str = "opt/amazon/efa";
const PREFIXES: [&str; 2] = ["usr/local", "usr"];
const INSTALL: &str = "Install it with `apt install libfabric-dev` or `dnf install libfabric-devel`, \
                       or set LIBFABRIC_DIR to the prefix that holds its include/ and lib/.";

pub struct Installation {
    pub include_dir: PathBuf,
    pub lib_dir: PathBuf,
    /// The headers' major and minor version.
    pub version: (u32, u32),
}

pub fn find() -> Result<Installation, String> {
    let (include_dir, lib_dir) = match path_variable("LIBFABRIC_DIR") {
        Some(prefix) => {
            let lib_dir = lib_dir_in(&prefix).ok_or_else(|| {
                format!(
                    "LIBFABRIC_DIR is {}, which has no lib/{SONAME}. {INSTALL}",
                    prefix.display()
                )
            })?;
            // A prefix without headers is built against the installed ones.
            (
                include_dir_in(&prefix).or_else(|| Some(installed()?.0)),
                lib_dir,
            )
        }
        None => {
            let (include_dir, lib_dir) =
                installed().ok_or_else(|| format!("libfabric was not found. {INSTALL}"))?;
            (Some(include_dir), lib_dir)
        }
    };
    let include_dir = path_variable("LIBFABRIC_INCLUDE_DIR")
        .or(include_dir)
        .ok_or_else(|| format!("libfabric's headers were not found. {INSTALL}"))?;
    let version = header_version(&include_dir.join("rdma/fabric.h"))?;
    if version < OLDEST {
        let folder = include_dir.display();
        let (major, minor) = version;
        return Err(format!(
            "{folder} has libfabric {major}.{minor}, but {}.{} is the oldest supported. \
             Set LIBFABRIC_DIR to the prefix of a newer one.",
            OLDEST.0, OLDEST.1
        ));
    }
    Ok(Installation {
        include_dir,
        lib_dir,
        version,
    })
}

impl Installation {
    /// Whether the linker and the dynamic loader search the library's folder unasked.
    pub fn is_in_system_folder(&self) -> bool {
        system_lib_dirs(Path::new("/usr"))
            .into_iter()
            .chain(system_lib_dirs(Path::new("/")))
            .any(|d| d == self.lib_dir)
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    std::path::absolute(env::var_os(name)?).ok()
}

/// The include and library folders of the libfabric that this machine offers.
fn installed() -> Option<(PathBuf, PathBuf)> {
    let variable = |name| {
        pkg_config::get_variable("libfabric", name)
            .ok()
            .map(PathBuf::from)
    };
    // A build for another system must not fall back on this one's library.
    let root = path_variable("PKG_CONFIG_SYSROOT_DIR").unwrap_or_else(|| "/".into());
    let in_prefix = |prefix| {
        Some((
            include_dir_in(&root.join(prefix))?,
            lib_dir_in(&root.join(prefix))?,
        ))
    };
    let packaged = variable("includedir")
        .zip(variable("libdir"))
        .filter(|(_, lib_dir)| lib_dir.join(SONAME).exists());
    // On AWS's images the distribution's libfabric is older, and leaves the device's RDMA unused.
    let is_chosen =
        |(_, lib_dir): &(PathBuf, PathBuf)| !system_lib_dirs(&root.join("usr")).contains(lib_dir);
    packaged
        .clone()
        .filter(is_chosen)
        .or_else(|| in_prefix(AWS_PREFIX))
        .or(packaged)
        .or_else(|| PREFIXES.into_iter().find_map(in_prefix))
}

fn include_dir_in(prefix: &Path) -> Option<PathBuf> {
    Some(prefix.join("include")).filter(|folder| folder.join("rdma/fabric.h").exists())
}

fn lib_dir_in(prefix: &Path) -> Option<PathBuf> {
    system_lib_dirs(prefix)
        .into_iter()
        .find(|folder| folder.join(SONAME).exists())
}

fn system_lib_dirs(prefix: &Path) -> [PathBuf; 3] {
    let multiarch = format!(
        "lib/{}-linux-gnu",
        env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default()
    );
    ["lib", "lib64", &multiarch].map(|folder| prefix.join(folder))
}

fn header_version(header: &Path) -> Result<(u32, u32), String> {
    let text = fs::read_to_string(header)
        .map_err(|error| format!("{}: {error}. {INSTALL}", header.display()))?;
    let number = |name| {
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix("#define")?.trim().strip_prefix(name));
        value
            .and_then(|value| value.trim().parse().ok())
            .ok_or_else(|| format!("{} lacks {name}.", header.display()))
    };
    Ok((number("FI_MAJOR_VERSION")?, number("FI_MINOR_VERSION")?))
}

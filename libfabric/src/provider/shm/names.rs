//! The files in `/dev/shm` that shm endpoints are. The provider trusts whatever it finds under a
//! name.

use crate::error::{Error, Result};
use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

pub(crate) const FOLDER: &str = "/dev/shm";

/// A name without its scheme and its terminator.
pub(crate) fn file_of(name: &[u8]) -> &[u8] {
    let file = &name[name
        .windows(3)
        .position(|part| part == b"://")
        .map_or(0, |scheme| scheme + 3)..];
    &file[..file
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(0, |last| last + 1)]
}

/// `None` if the name is no file's.
pub(crate) fn path_of(name: &[u8]) -> Option<PathBuf> {
    let file = file_of(name);
    let is_plain = !file.contains(&b'/') && !matches!(file, b"" | b"." | b"..");
    is_plain.then(|| Path::new(FOLDER).join(OsStr::from_bytes(file)))
}

/// Whether an endpoint with this source address gets just that name. To others, the provider adds
/// unique numbers.
pub(crate) fn is_fixed(source: &[u8]) -> bool {
    const NUMBERED: &[u8] = b"fi_shm://";
    !source.windows(NUMBERED.len()).any(|part| part == NUMBERED)
}

/// Whether the file of this name is an endpoint's. Every version's header has the length of the
/// file, somewhere.
pub(crate) fn is_endpoint(name: &[u8]) -> bool {
    let look = || {
        let mut file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path_of(name)?)
            .ok()?;
        let mut header = [0_u64; 32];
        file.read_exact(bytemuck::bytes_of_mut(&mut header)).ok()?;
        Some(header.contains(&file.metadata().ok().filter(|found| found.is_file())?.len()))
    };
    look().unwrap_or(false)
}

/// Fails if the file of an endpoint with this source address could not be made, which the provider
/// may not notice.
pub(super) fn check_can_create(source: &[u8]) -> Result<()> {
    /// The provider adds numbers to a name, and cuts it at 254 bytes.
    const LONGEST: usize = 200;
    let Some(path) = path_of(source).filter(|_| file_of(source).len() <= LONGEST) else {
        return Err(Error::invalid(format!(
            "an endpoint's name is a file's: 1 to {LONGEST} bytes, and no `/`"
        )));
    };
    // The provider would remove it, even if it is a live endpoint's, or crash on it.
    if is_fixed(source) && path.symlink_metadata().is_ok() {
        let path = path.display();
        return Err(Error::invalid(format!(
            "{path} exists, and is not known to be left over from a closed endpoint"
        )));
    }
    let probe = File::options()
        .write(true)
        .custom_flags(libc::O_TMPFILE)
        .open(FOLDER);
    match probe.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO)) {
        Ok(_) | Err(libc::EOPNOTSUPP | libc::EISDIR) => Ok(()),
        Err(code) => Err(Error::from_code("open", code).context("cannot make a file in /dev/shm")),
    }
}

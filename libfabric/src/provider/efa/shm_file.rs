//! The file of the shm endpoint that efa opens behind each of its own.

use super::queue_pair::Destination;
use crate::{error::Result, os::exit_files::ExitFile};
use std::{
    fs,
    net::Ipv6Addr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

/// The sticky bit, which means nothing on a file. Here it says that the endpoint never transmits
/// through shm.
const ONLY_RECEIVES: u32 = 0o1000;

static HAS_ANY_THAT_TRANSMITS: AtomicBool = AtomicBool::new(false);

/// The name that `efa_shm_ep_name_construct` gives the shm endpoint behind `address`.
pub(super) fn name(address: &[u8]) -> Option<String> {
    let Destination { gid, qpn, qkey } = Destination::of(address)?;
    let gid = Ipv6Addr::from(gid);
    let user = nix::unistd::getuid().as_raw();
    Some(format!("{gid}_{qpn:04x}_{qkey:08x}_{user:04x}"))
}

fn path(address: &[u8]) -> Option<PathBuf> {
    Some(Path::new("/dev/shm").join(name(address)?))
}

/// Whether `address` is an endpoint on this host that transmits through shm, as a C program's does.
pub(super) fn transmits_through_shm(address: &[u8]) -> bool {
    let metadata = path(address).and_then(|path| path.metadata().ok());
    metadata.is_some_and(|metadata| metadata.permissions().mode() & ONLY_RECEIVES == 0)
}

/// Whether this process has opened an endpoint that could not be kept from transmitting through
/// shm.
pub(super) fn has_any_that_transmits() -> bool {
    HAS_ANY_THAT_TRANSMITS.load(Relaxed)
}

/// Takes charge of the file of this process's new endpoint at `address`, if it has one.
pub(crate) fn adopt(address: &[u8], only_receives: bool) -> Result<Option<ExitFile>> {
    let Some(path) = path(address).filter(|path| path.exists()) else {
        return Ok(None);
    };
    if only_receives {
        // Unmarked, it would only take a place in its neighbours' shm vectors.
        let _ = fs::set_permissions(&path, fs::Permissions::from_mode(0o600 | ONLY_RECEIVES));
    } else {
        HAS_ANY_THAT_TRANSMITS.store(true, Relaxed);
    }
    ExitFile::new(path).map(Some)
}

/// Puts the shm endpoint of this process's new endpoint at `address` out of every neighbour's
/// reach.
pub(crate) fn remove(address: &[u8]) {
    if let Some(path) = path(address) {
        let _ = fs::remove_file(path);
    }
}

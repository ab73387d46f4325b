//! Looking for a peer by its name alone, where the provider keeps its own table.

use super::{file, names};
use crate::provider::{Presence, liveness::Probe};
use std::{
    fs::{self, File},
    io::ErrorKind::NotFound,
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::PathBuf,
};

struct NameProbe {
    path: PathBuf,
    /// The process that the provider named it after.
    pid: Option<u32>,
    /// It belongs to this library, so the lock lasts as long as the endpoint.
    was_locked: bool,
}

/// For a peer that is being inserted, and so is open.
pub(crate) fn probe(name: &[u8]) -> Option<(Box<dyn Probe>, bool)> {
    let number = String::from_utf8_lossy(names::file_of(name))
        .split(':')
        .next()?
        .parse()
        .ok();
    let mut probe = NameProbe {
        path: names::path_of(name)?,
        pid: number,
        was_locked: false,
    };
    // The number may be none of a process that this one can see.
    if probe.is_mapped() != Some(true) {
        probe.pid = None;
    }
    probe.look();
    Some((Box::new(probe), true))
}

impl NameProbe {
    fn is_mapped(&self) -> Option<bool> {
        let path = self.path.file_name()?.as_bytes();
        match fs::read(format!("/proc/{}/maps", self.pid?)) {
            Ok(maps) => Some(
                maps.split(|byte| b"/ \n".contains(byte))
                    .any(|word| word == path),
            ),
            Err(error) => (error.kind() == NotFound).then_some(false),
        }
    }
}

impl Probe for NameProbe {
    fn look(&mut self) -> Presence {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&self.path);
        if file.as_ref().is_ok_and(file::is_locked) {
            self.was_locked = true;
            return Presence::Present;
        }
        match (file, self.is_mapped()) {
            (Ok(_), _) if self.was_locked => Presence::Absent,
            (_, Some(true)) => Presence::Present,
            (_, Some(false)) => Presence::Absent,
            (Err(error), None) if error.kind() == NotFound => Presence::Absent,
            _ => Presence::Unknown,
        }
    }
}

//! Room in `/dev/shm`. The provider's files are sparse, so the first write to a page that does not
//! fit is a `SIGBUS`.
#![allow(unsafe_code)]

use super::{
    file::EndpointFile,
    layout::{Layout, Protocol, SLOTS},
    names::{self, FOLDER},
};
use crate::{
    error::{Error, ErrorKind, Result},
    os::pages::Mapping,
};
use nix::fcntl::{Flock, FlockArg};
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
    sys::{
        resource::{Resource, getrlimit},
        statvfs::statvfs,
    },
};
use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    time::{Duration, Instant},
};

/// How long to wait for another process's turn, which may never end if that process is stopped.
const TURN_PATIENCE: Duration = Duration::from_secs(1);

/// About how long the file of an endpoint is.
#[derive(Clone, Copy)]
pub(super) struct Size {
    /// What the provider writes as it makes the file.
    initialized: usize,
    used: usize,
    total: usize,
}

impl Size {
    /// At least that of an endpoint with queues of these sizes.
    pub(super) fn of(transmits: usize, receives: usize) -> Self {
        const COMMAND: usize = 576;
        const INJECT_BUFFER: usize = 4096;
        const SEGMENT: usize = 32 << 10;
        let [transmits, receives] =
            [transmits, receives].map(|size| size.min(1 << 32).next_power_of_two());
        let initialized = (transmits + receives) * COMMAND + (128 << 10);
        let used = initialized + receives * INJECT_BUFFER + SLOTS * SEGMENT;
        let is_padded = Layout::current().is_none_or(|layout| layout.protocol != Protocol::V10);
        Self {
            initialized,
            used,
            total: if is_padded {
                used.next_power_of_two()
            } else {
                used
            },
        }
    }

    /// Fails where making the file would crash the provider, or end the process by a signal.
    pub(super) fn check(self) -> Result<()> {
        if let Ok((most, _)) = getrlimit(Resource::RLIMIT_FSIZE) {
            if most < self.total as u64 {
                let total = self.total;
                let message = format!(
                    "an shm endpoint is a file of {total} bytes, and `ulimit -f` allows {most}"
                );
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
        }
        // The provider's mapping and the library's, and the provider's pools.
        Mapping::unreserved(3 * self.total)
            .map_err(|error| error.with_note("an shm endpoint needs that; see `ulimit -v`"))?;
        make_room(self.used);
        check_room(self.initialized, self.used)
    }
}

/// Keeps other processes of this library from taking the room that one has counted on, and from
/// removing its file.
pub(super) fn take_turn() -> Option<Turn> {
    let mut folder = File::open(FOLDER).ok()?;
    let start = Instant::now();
    loop {
        match Flock::lock(folder, FlockArg::LockExclusiveNonblock) {
            Ok(lock) => return Some(lock),
            Err((back, Errno::EWOULDBLOCK)) if start.elapsed() < TURN_PATIENCE => folder = back,
            Err(_) => return None,
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// It unlocks as it drops. Closing would not do: a child of `fork` may have the descriptor too.
pub(super) type Turn = Flock<File>;

/// Gives the file all the pages that it can ever use, unless there is no fear of their running out.
pub(super) fn reserve(file: &File, len: usize) -> Result<()> {
    if is_ample(len) {
        return Ok(());
    }
    // While a reservation fails, the folder is full for everybody.
    let allocated = file
        .metadata()
        .map_or(0, |metadata| metadata.blocks() as usize * 512);
    check_room(len.saturating_sub(allocated), len)?;
    for _ in 0..100 {
        match fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, len as _) {
            Ok(()) | Err(Errno::EOPNOTSUPP | Errno::ENOSYS) => break,
            Err(Errno::EINTR) => {}
            Err(code) => return Err(Error::from_code("fallocate", code as i32).context(needs(len))),
        }
    }
    Ok(())
}

/// The bytes that are free in the folder, and its size. `None` if it has no limit.
fn room() -> Option<(usize, usize)> {
    let found = statvfs(FOLDER).ok().filter(|found| found.blocks() > 0)?;
    let bytes = |blocks: u64| (blocks as usize).saturating_mul(found.fragment_size() as usize);
    Some((bytes(found.blocks_available()), bytes(found.blocks())))
}

/// Whether each file in the folder could grow to `len`, and leave plenty. Then none needs its
/// memory before it is used.
fn is_ample(len: usize) -> bool {
    const PLENTY: u64 = 8 << 30;
    let files = statvfs(FOLDER).map_or(0, |found| found.files().saturating_sub(found.files_free()));
    room().is_none_or(|(free, _)| {
        free as u64 >= files.saturating_mul(len as u64).saturating_add(PLENTY)
    })
}

fn check_room(now: usize, in_all: usize) -> Result<()> {
    match room() {
        Some((free, size)) if free < now => Err(Error::new(
            ErrorKind::Exhausted,
            format!("{}, which has {}", needs(in_all), describe(free, size)),
        )),
        _ => Ok(()),
    }
}

fn needs(len: usize) -> String {
    format!(
        "an shm endpoint needs {} MiB in {FOLDER}",
        len.div_ceil(1 << 20)
    )
}

fn describe(free: usize, size: usize) -> String {
    format!(
        "{} of {} MiB free; in Docker, raise --shm-size",
        free >> 20,
        size >> 20
    )
}

/// `smr_shm_space_check` wants room for a file on each processor, or the provider offers nothing.
fn wanted_by_discovery() -> usize {
    let processors = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)
        .ok()
        .flatten()
        .unwrap_or(1);
    Size::of(1024, 1024).total * processors.max(1) as usize
}

/// Call it before a query that names `provider`, or none.
pub(crate) fn make_room_for_discovery(provider: Option<&str>) {
    if provider.is_none_or(|name| {
        ["shm", "efa"]
            .iter()
            .any(|own| name.eq_ignore_ascii_case(own))
    }) {
        make_room(wanted_by_discovery());
    }
}

/// Why `provider` offers nothing, if it is shm and lacks room.
pub(crate) fn why_absent(provider: &str) -> Option<String> {
    let wanted = wanted_by_discovery();
    let (free, size) =
        room().filter(|&(free, _)| free < wanted && provider.eq_ignore_ascii_case("shm"))?;
    Some(format!(
        "it wants {} MiB in {FOLDER}, which has {}",
        wanted >> 20,
        describe(free, size)
    ))
}

/// Removes the files that killed processes have left, if `wanted` bytes are not free, or the folder
/// is half full.
fn make_room(wanted: usize) {
    if room().is_none_or(|(free, size)| free >= wanted.max(size / 2)) {
        return;
    }
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let name = entry.file_name();
        // Opening a file that is not even named as an endpoint's could disturb its users.
        let is_candidate =
            name.as_bytes().contains(&b':') && entry.file_type().is_ok_and(|kind| kind.is_file());
        if is_candidate {
            if let Ok(Some(file)) = EndpointFile::open(name.as_bytes()) {
                if file.bears(name.as_bytes()) && file.is_abandoned() && is_unused(&file.file) {
                    remove(name.as_bytes(), &file);
                }
            }
        }
    }
}

/// Removes a file that `is_abandoned`.
pub(super) fn remove(name: &[u8], file: &EndpointFile) {
    file.refuse_commands();
    let _ = names::path_of(name).map(fs::remove_file);
}

/// Whether no process has the file open or mapped, in any namespace: only then does the kernel
/// grant a lease.
fn is_unused(file: &File) -> bool {
    const F_SETSIG: i32 = 10;
    let descriptor = file.as_raw_fd();
    // SAFETY: the descriptor is open. If another process opens the file meanwhile, the signal is
    // one that is ignored by default, where `SIGIO` would end this process.
    unsafe {
        libc::fcntl(descriptor, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_WRLCK) == 0
            && libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_UNLCK) == 0
    }
}

//! Naming what the process has run out of, which providers report as `FI_EIO` or `FI_EINVAL`, or
//! not at all.

use super::pages::Mapping;
use crate::error::{Error, ErrorKind, Result};
use nix::unistd::gettid;
use std::{
    fs::File,
    path::Path,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// About the most that a provider takes for one object. A call that fails gives back what it had
/// got.
const DESCRIPTORS: usize = 16;
const BYTES: usize = 128 << 20;
const THREADS: usize = 4;
/// How long threads that have ended are waited for, which a debugger may keep.
const PATIENCE: Duration = Duration::from_secs(1);

/// The error of a call that opens something, with its likely cause if the process is near a limit.
pub(crate) fn explain(error: Error) -> Error {
    if !matches!(
        error.kind(),
        ErrorKind::Other | ErrorKind::InvalidInput | ErrorKind::Exhausted
    ) {
        return error;
    }
    match of_descriptors(DESCRIPTORS)
        .or_else(|| of_memory(BYTES))
        .or_else(of_threads)
    {
        Some(cause) => error.with_kind(ErrorKind::Exhausted).with_note(cause),
        None => error,
    }
}

/// Fails unless a provider could start its threads now.
pub(crate) fn check_threads() -> Result<()> {
    of_threads().map_or(Ok(()), |cause| {
        // Their stacks may be what does not fit.
        let cause = of_memory(BYTES).unwrap_or(cause);
        Err(Error::new(
            ErrorKind::Exhausted,
            format!("cannot start the provider's threads: {cause}"),
        ))
    })
}

/// Why operations stand still, if the provider cannot make a connection or grow a pool.
pub(crate) fn behind_stall(needs_connection: bool) -> Option<Error> {
    let cause = of_descriptors(needs_connection.into()).or_else(|| of_memory(BYTES / 4))?;
    Some(Error::new(
        ErrorKind::Exhausted,
        format!("operations are held up: {cause}"),
    ))
}

fn of_descriptors(count: usize) -> Option<&'static str> {
    let opened: Result<Vec<File>, _> = (0..count).map(|_| File::open("/")).collect();
    let is_short = opened
        .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)));
    is_short.then_some("the process has too many open files; see `ulimit -n`")
}

fn of_memory(bytes: usize) -> Option<&'static str> {
    Mapping::unreserved(bytes)
        .is_err()
        .then_some("the process can map too little memory; see `ulimit -v`")
}

fn of_threads() -> Option<&'static str> {
    let gate = Mutex::new(());
    let wait = || {
        drop(gate.lock());
        gettid()
    };
    let ended: Vec<_> = thread::scope(|scope| {
        // All of them exist at once.
        let closed = gate.lock();
        let started: Vec<_> = (0..THREADS)
            .map_while(|_| thread::Builder::new().spawn_scoped(scope, wait).ok())
            .collect();
        drop(closed);
        started.into_iter().flat_map(|each| each.join()).collect()
    });
    // The kernel counts a thread for a moment after it has been joined.
    let is_counted = |id| Path::new(&format!("/proc/self/task/{id}")).exists();
    let start = Instant::now();
    while ended.iter().any(is_counted) && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(50));
    }
    (ended.len() < THREADS).then_some("the process can start too few threads; see `ulimit -u`")
}

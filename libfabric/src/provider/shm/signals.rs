//! Giving back the signals that libfabric and its dependencies take.
#![allow(unsafe_code)]

use crate::{error::Result, os::process::PerProcess};
use libc::{c_int, c_void, sigaction, siginfo_t};
use parking_lot::Mutex;
use std::{
    ffi::CStr,
    mem, ptr,
    sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::*},
};

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

const ENDING: [c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// The provider's handler, which removes every shared-memory file that it knows, and the process
/// that owns those.
static FILE_REMOVER: AtomicUsize = AtomicUsize::new(0);
static FILE_OWNER: AtomicU32 = AtomicU32::new(0);

/// Runs `open`, in which the shm provider may take `SIGINT` and `SIGTERM`, and gives them back.
///
/// It takes them once, before it has any file. A signal that comes meanwhile is passed on, with
/// nothing to remove.
pub(crate) fn preserved<R>(open: impl FnOnce() -> Result<R>) -> Result<R> {
    static GIVEN_BACK: AtomicBool = AtomicBool::new(false);
    static TURN: PerProcess<Mutex<()>> = PerProcess::new();
    if GIVEN_BACK.load(Acquire) {
        return open();
    }
    // Otherwise a second thread could make its file while the provider's handler is in place.
    let _turn = TURN.get()?.lock();
    let before = ENDING.map(action_of);
    let result = open();
    let mut was_taken = false;
    for (signal, before) in ENDING.into_iter().zip(before) {
        let handler = action_of(signal).sa_sigaction;
        if handler != before.sa_sigaction
            && is_in(handler, &["libfabric.so", "libfabric-", "-fi.so"])
        {
            FILE_REMOVER.store(handler, SeqCst);
            FILE_OWNER.store(std::process::id(), SeqCst);
            install(
                signal,
                &if before.sa_sigaction == libc::SIG_DFL {
                    tidy_default()
                } else {
                    before
                },
            );
            was_taken = true;
        }
    }
    GIVEN_BACK.fetch_or(was_taken, Release);
    result
}

fn tidy_default() -> sigaction {
    let sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
    sigaction {
        sa_sigaction: remove_files_and_end as Handler as usize,
        sa_flags,
        ..default_action()
    }
}

/// Stands for the default action. So it does nothing when a later handler calls it as its
/// predecessor, as those of tokio and `signal-hook` do.
///
/// # Safety
/// It is called as a handler with `SA_SIGINFO`.
unsafe extern "C" fn remove_files_and_end(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    if action_of(signal).sa_sigaction != tidy_default().sa_sigaction {
        return;
    }
    // The remover takes a lock. If this thread holds that, the next signal ends the process.
    install(signal, &default_action());
    if FILE_OWNER.load(SeqCst) == std::process::id() {
        // SAFETY: the provider installed this function with `SA_SIGINFO`, and is never unloaded.
        unsafe {
            mem::transmute::<usize, Handler>(FILE_REMOVER.load(SeqCst))(signal, info, context)
        };
    }
    let _ = nix::sys::signal::Signal::try_from(signal).and_then(nix::sys::signal::raise);
}

/// Debian's libfabric loads libinfinipath, whose handlers turn signals into `exit(1)`. This must
/// run before `main`: applications' handlers call the one that they replace, and Rust reports stack
/// overflows only if it finds none.
#[cfg(not(miri))]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn remove_infinipath_handlers() {
        for signal in
            ENDING
                .into_iter()
                .chain([libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV])
        {
            if is_in(action_of(signal).sa_sigaction, &["libinfinipath.so"]) {
                install(signal, &default_action());
            }
        }
    }
    remove_infinipath_handlers
};

/// Whether `handler` is in a library whose file name contains one of `names`.
fn is_in(handler: libc::sighandler_t, names: &[&str]) -> bool {
    // SAFETY: the structure is plain data, any address may be asked about, and a name that is found
    // is terminated.
    let path = unsafe {
        let mut library: libc::Dl_info = mem::zeroed();
        if libc::dladdr(ptr::without_provenance(handler), &mut library) == 0
            || library.dli_fname.is_null()
        {
            return false;
        }
        CStr::from_ptr(library.dli_fname).to_string_lossy()
    };
    path.rsplit('/')
        .next()
        .is_some_and(|file| names.iter().any(|name| file.contains(name)))
}

fn default_action() -> sigaction {
    // SAFETY: zeros are `SIG_DFL`, with no flags and an empty mask.
    unsafe { mem::zeroed() }
}

fn action_of(signal: c_int) -> sigaction {
    let mut action = default_action();
    // SAFETY: this only reads the action.
    unsafe { sigaction(signal, ptr::null(), &mut action) };
    action
}

fn install(signal: c_int, action: &sigaction) {
    // SAFETY: each action is the default, one that the application had installed, or
    // `tidy_default`.
    unsafe { sigaction(signal, action, ptr::null_mut()) };
}

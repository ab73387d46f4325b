//! Cases on the simulated device. libfabric and the simulator read their environment once, so each
//! case is a fork of a process that has used neither; that is much quicker than starting one.

use libfabric::{Caps, Info, Version};
use std::{
    cell::RefCell,
    ffi::{CStr, c_char, c_int, c_long, c_void},
    os::unix::process::ExitStatusExt,
    panic::{self, AssertUnwindSafe},
    process::ExitStatus,
};
use support::TestResult;

pub type Variables<'a> = &'a [(&'a str, &'a str)];

thread_local!(static FAILED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Runs `cases` under the simulator, and fails if any of them does. It must be all that its
/// `#[test]` does.
#[track_caller]
pub fn simulated(cases: impl FnOnce()) {
    support::isolated_under(&["with-efa-sim"], &[], || {
        cases();
        assert_eq!(FAILED.take(), [""; 0]);
        Ok(())
    });
}

/// Runs `test` in a process of its own, with `variables`.
pub fn case<F: FnOnce() -> TestResult>(variables: Variables, test: F) {
    let name = format!("{} with {variables:?}", std::any::type_name::<F>());
    eprintln!("{name}");
    let status = in_child(variables, test);
    if !status.success() {
        FAILED.with_borrow_mut(|failed| failed.push(format!("{name}: {status}")));
    }
}

/// Like [`case`], with libfabric's own wrapper around each object.
pub fn hooked_case(variables: Variables, test: impl FnOnce() -> TestResult) {
    if since(1, 19) && !since(2, 0) {
        return support::skip("in this version, efa enables no endpoint under FI_HOOK");
    }
    case(&[variables, &[("FI_HOOK", "noop")]].concat(), test);
}

/// Forks, and gives how `run` ended in the child. A child that hangs is ended by an alarm.
pub fn in_child(variables: Variables, run: impl FnOnce() -> TestResult) -> ExitStatus {
    // SAFETY: the child has one thread, so it may change its environment, and it leaves by `_exit`.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            libc::alarm(2 * support::LONG.as_secs() as u32);
            libc::setrlimit(
                libc::RLIMIT_CORE,
                &libc::rlimit {
                    rlim_cur: 0,
                    rlim_max: 0,
                },
            );
            for (name, value) in variables.iter() {
                std::env::set_var(name, value);
            }
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                run().unwrap_or_else(|error| panic!("{error}"))
            }));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        ExitStatus::from_raw(status)
    }
}

pub fn since(major: u16, minor: u16) -> bool {
    libfabric::version() >= Version::new(major, minor)
}

/// Makes every version use what RDMA it can, whatever headers the test was built with.
pub const DEVICE_RDMA: (&str, &str) = ("FI_EFA_USE_DEVICE_RDMA", "1");

pub fn info(caps: Caps) -> Info {
    efa::hints()
        .caps(caps)
        .first()
        .expect("there is a simulated device")
}

pub fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is terminated.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!symbol.is_null(), "{name:?} is not loaded");
    symbol
}

/// What this process has posted on a device: `sends`, `reads`, `writes` or `packets`.
pub fn posted(device: usize, what: &CStr) -> i64 {
    type Counter = extern "C" fn(c_int, *const c_char) -> c_long;
    // SAFETY: that is the function's type.
    let counter =
        unsafe { std::mem::transmute::<*mut c_void, Counter>(symbol(c"efa_sim_counter")) };
    counter(device as c_int, what.as_ptr())
}

/// Fails a device after so many more packets, or with -1 repairs it.
pub fn fail(device: usize, after_packets: i64) {
    type Fail = extern "C" fn(c_int, c_long) -> c_int;
    // SAFETY: that is the function's type.
    let fail = unsafe { std::mem::transmute::<*mut c_void, Fail>(symbol(c"efa_sim_fail")) };
    assert_eq!(fail(device as c_int, after_packets), 0);
}

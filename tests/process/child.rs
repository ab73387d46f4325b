//! Child processes, and the shared memory that they leave.

use std::{
    env, fs,
    os::unix::process::ExitStatusExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    process::{Command, ExitStatus, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant, SystemTime},
};
use support::{LONG, TestResult};

const ROLE: &str = "TEST_CHILD_ROLE";

/// Before the first child. Older files are those of a process that was killed, and whose id a child
/// has got again.
static EPOCH: LazyLock<SystemTime> = LazyLock::new(|| SystemTime::now() - Duration::from_secs(1));

/// How a child ended.
#[derive(Debug)]
pub struct Ending {
    pub status: ExitStatus,
    pub files_left: usize,
}

impl Ending {
    #[track_caller]
    pub fn assert_clean(self) {
        assert!(
            self.status.success() && self.files_left == 0,
            "{}, and {} files left",
            self.status,
            self.files_left
        );
    }
}

/// Runs `work` in a child of `fork`, which runs no exit handlers. Call it in an isolated test.
pub fn fork(work: impl FnOnce() -> TestResult) -> u32 {
    LazyLock::force(&EPOCH);
    // SAFETY: the child runs `work` and ends; the other threads hold no lock of the standard
    // library.
    let id = unsafe { libc::fork() };
    if id == 0 {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            work().unwrap_or_else(|error| panic!("{error}"))
        }));
        // SAFETY: no preconditions.
        unsafe { libc::_exit(if outcome.is_ok() { 0 } else { 101 }) };
    }
    id.try_into().expect("it forks")
}

/// Runs `work` in a child of `fork`, and asserts that it succeeds.
#[track_caller]
pub fn in_child(work: impl FnOnce() -> TestResult) {
    wait_for(fork(work)).assert_clean();
}

/// A command that runs this test again, where [`role`] gives `role`.
pub fn again(role: &str) -> Command {
    LazyLock::force(&EPOCH);
    let mut command = Command::new(env::current_exe().expect("the test binary has a path"));
    command.args([
        thread::current()
            .name()
            .expect("a test's thread has its name"),
        "--exact",
        "--nocapture",
    ]);
    command.env(ROLE, role).stdout(Stdio::null());
    command
}

pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

pub fn run(command: &mut Command) -> Ending {
    wait_for(command.spawn().expect("it starts").id())
}

/// Kills the child if it hangs, and removes the files that it leaves.
pub fn wait_for(id: u32) -> Ending {
    let start = Instant::now();
    let mut status = 0;
    // SAFETY: `status` is writable.
    while unsafe { libc::waitpid(id as _, &mut status, libc::WNOHANG) } == 0 {
        if start.elapsed() > LONG {
            // SAFETY: the child is not reaped, so the id is still its own.
            unsafe { libc::kill(id as _, libc::SIGKILL) };
        }
        thread::sleep(Duration::from_millis(1));
    }
    let is_its_own = |file: &&PathBuf| {
        fs::metadata(file)
            .and_then(|file| file.modified())
            .is_ok_and(|at| at >= *EPOCH)
    };
    let files_left = files_of(id)
        .iter()
        .filter(is_its_own)
        .filter(|file| fs::remove_file(file).is_ok())
        .count();
    Ending {
        status: ExitStatus::from_raw(status),
        files_left,
    }
}

/// The shm provider's files that are named after this process.
pub fn files_of(id: u32) -> Vec<PathBuf> {
    let files = fs::read_dir("/dev/shm")
        .expect("there is shared memory")
        .flatten();
    let is_own = |file: &fs::DirEntry| {
        file.file_name()
            .to_string_lossy()
            .starts_with(&format!("{id}:"))
    };
    files.filter(is_own).map(|file| file.path()).collect()
}

/// Blocks until `condition` holds.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "it did not happen");
        thread::sleep(Duration::from_micros(200));
    }
}

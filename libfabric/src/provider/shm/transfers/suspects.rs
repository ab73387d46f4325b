//! Showing that whoever began a short critical section has died, by ruling out every thread that
//! lives.
//!
//! Such a section never sleeps, and computes for microseconds. A thread that is stopped, starved,
//! or copying in the kernel does neither, and so stays a suspect.

use nix::unistd::gettid;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// In clock ticks, of which a second has 100.
const LONGEST_SECTION: u64 = 10;

/// Each thread's folder in `/proc`, and the time that it had spent in user mode.
pub(super) struct Suspects(Vec<(PathBuf, u64)>);

impl Suspects {
    /// The threads of each process that has mapped this file of `/dev/shm`. `None` if they cannot
    /// be listed.
    pub(super) fn of(inode: u64) -> Option<Self> {
        let inode = inode.to_string();
        let own = gettid().to_string();
        let is_the_file =
            |line: &str| line.split(' ').nth(4) == Some(&inode) && line.contains(" /dev/shm/");
        let mut threads = Vec::new();
        for process in fs::read_dir("/proc")
            .ok()?
            .flatten()
            .map(|entry| entry.path())
        {
            let maps = read(&process.join("maps"))?;
            if maps.lines().any(is_the_file) {
                let listed = fs::read_dir(process.join("task"))
                    .into_iter()
                    .flatten()
                    .flatten();
                for thread in listed
                    .filter(|entry| entry.file_name() != *own)
                    .map(|entry| entry.path())
                {
                    threads.extend(
                        status(&read(&thread.join("stat"))?).map(|(_, time)| (thread, time)),
                    );
                }
            }
        }
        Some(Self(threads))
    }

    /// Looks at them again.
    pub(super) fn are_cleared(&mut self) -> bool {
        self.0
            .retain(|(thread, before)| is_cleared(thread, *before) != Some(true));
        self.0.is_empty()
    }
}

fn is_cleared(thread: &Path, before: u64) -> Option<bool> {
    Some(match status(&read(&thread.join("stat"))?) {
        None | Some(('Z' | 'X', _)) => true,
        Some((_, time)) if time >= before + LONGEST_SECTION => true,
        // A frozen thread also seems to sleep.
        Some(('S', _)) => !read(&thread.join("wchan"))?.contains("freezer"),
        Some(_) => false,
    })
}

/// Empty if it has gone, or is another user's. `None` if this process has run out of something.
fn read(path: &Path) -> Option<String> {
    match fs::read(path) {
        Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
            ) =>
        {
            None
        }
        Err(_) => Some(String::new()),
    }
}

/// A thread's state, and its time in user mode.
fn status(stat: &str) -> Option<(char, u64)> {
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((
        fields.next()?.chars().next()?,
        fields.nth(10)?.parse().ok()?,
    ))
}

//! Files that are removed at exit, if whatever removes them otherwise is never closed.

use super::process::PerProcess;
use crate::error::Result;
use parking_lot::Mutex;
use std::{collections::HashSet, path::PathBuf, time::Duration};

static PATHS: PerProcess<Mutex<HashSet<PathBuf>>> = PerProcess::new();

/// Keeps a file on record until it is dropped.
pub(crate) struct ExitFile(PathBuf);

impl ExitFile {
    pub(crate) fn new(path: PathBuf) -> Result<Self> {
        super::process::on_exit(remove_all);
        PATHS.get()?.lock().insert(path.clone());
        Ok(Self(path))
    }
}

impl Drop for ExitFile {
    fn drop(&mut self) {
        if let Ok(paths) = PATHS.get() {
            paths.lock().remove(&self.0);
        }
    }
}

fn remove_all() {
    let Some(paths) = PATHS
        .get()
        .ok()
        .and_then(|lock| lock.try_lock_for(Duration::from_secs(1)))
    else {
        return;
    };
    for path in paths.iter() {
        let _ = std::fs::remove_file(path);
    }
}

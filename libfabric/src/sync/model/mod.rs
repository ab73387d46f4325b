//! Model checks of the crate's own locks and waits, which `scripts/loom` runs.
//!
//! With `--cfg loom`, the primitives of `sync::lock` are loom's, a wait goes to sleep at once, and
//! a sleep has no time limit. A lost wake-up is therefore a deadlock, which loom reports.

mod locks;
pub(super) mod primitives;
mod waits;
pub(crate) mod wire;

use loom::thread::{Builder, JoinHandle};

/// Explores the interleavings of `test`, up to `LOOM_MAX_PREEMPTIONS` forced switches in each.
fn check(test: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 5000;
    model.check(move || {
        primitives::step();
        spawn(test).join().unwrap();
    });
}

/// loom's default stack is too small for a provider.
fn spawn<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    Builder::new()
        .stack_size(1 << 16)
        .spawn(work)
        .expect("loom has room for another thread")
}

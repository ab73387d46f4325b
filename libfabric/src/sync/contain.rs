//! Keeping a panic in users' code from unwinding through another operation's wait.

use std::cell::Cell;

thread_local!(static IS_CONTAINED: Cell<bool> = const { Cell::new(false) });

/// Runs users' code (a buffer's `Drop`, a waker) on behalf of some other operation, whose wait must
/// not unwind. The panic hook has already reported a panic.
pub(crate) fn contain(run: impl FnOnce()) {
    let was_contained = IS_CONTAINED.replace(true);
    if let Err(payload) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)) {
        // Dropping the payload could panic again.
        std::mem::forget(payload);
    }
    IS_CONTAINED.set(was_contained);
}

/// Whether this thread is inside `contain`, and so may have left a wait of its own unattended.
pub(crate) fn is_contained() -> bool {
    IS_CONTAINED.get()
}

/// `log::debug!`, for a caller that holds no lock. The logger is users' code.
macro_rules! debug {
    ($($arguments:tt)*) => {
        $crate::sync::contain(|| log::debug!($($arguments)*))
    };
}
pub(crate) use debug;

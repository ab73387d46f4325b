//! Naming the ranks that are missing from a collective.
//!
//! A launcher's fence does not say whom it waits for, and its store shows nothing until the fence is over. Its name
//! service answers at any time. So a rank that has waited long publishes a name, and at the deadline looks up the
//! others'. A fence that ends in good time pays nothing.

use super::{Place, wait::Wait};
use crate::{Error, ErrorKind, Result};
use std::time::Duration;

/// The most ranks that one message names.
const MAX_NAMED: usize = 8;

/// A launcher in which this rank has entered a fence. Each call returns by the moment `until`.
pub(super) trait Fenced {
    fn fence_is_over(&mut self, wait: &mut Wait<'_>, until: Duration) -> Result<bool>;

    /// Whether the launcher accepted the name.
    fn publish(&mut self, name: &str, wait: &mut Wait<'_>, until: Duration) -> Result<bool>;

    /// `None` if there was no answer.
    fn is_published(&mut self, name: &str, wait: &mut Wait<'_>, until: Duration) -> Result<Option<bool>>;
}

/// Waits for the end of the job's fence number `fence`.
pub(super) fn await_fence(launcher: &mut impl Fenced, fence: u64, place: Place, wait: &mut Wait<'_>) -> Result<()> {
    let name = |rank| format!("ofi-waiting-{fence}-{rank}");
    let (patience, deadline, end) = (wait.after(wait.deadline() / 4), wait.deadline(), wait.end_of_grace());
    if launcher.fence_is_over(wait, patience)? {
        return Ok(());
    }
    let has_names = launcher.publish(&name(place.rank), wait, deadline)?;
    if launcher.fence_is_over(wait, deadline)? {
        return Ok(());
    }
    let mut missing = Vec::new();
    for rank in (0..place.size).filter(|&rank| has_names && rank != place.rank) {
        match launcher.is_published(&name(rank), wait, end)? {
            Some(true) => {}
            Some(false) => missing.push(rank),
            None => break,
        }
        if missing.len() > MAX_NAMED || wait.now() >= end {
            break;
        }
    }
    if launcher.fence_is_over(wait, Duration::ZERO)? { Ok(()) } else { Err(timed_out(&missing, deadline)) }
}

pub(super) fn timed_out(missing: &[usize], timeout: Duration) -> Error {
    let message = match missing {
        [] => format!("not every rank arrived within {timeout:?}, and the launcher did not say which are missing"),
        _ => format!("{} did not arrive within {timeout:?}", name_ranks(missing)),
    };
    Error::new(ErrorKind::TimedOut, message)
}

pub(super) fn name_ranks(ranks: &[usize]) -> String {
    let named: Vec<_> = ranks.iter().take(MAX_NAMED).map(|rank| format!("rank {rank}")).collect();
    named.join(", ") + if ranks.len() > MAX_NAMED { " and others" } else { "" }
}

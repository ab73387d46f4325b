//! Naming the ranks that are missing from a collective.
//!
//! A launcher's fence does not say whom it waits for, and its store shows nothing until the fence
//! is over. Its name service answers at any time. So a rank that has waited long publishes a name,
//! and at the deadline looks up the others'. A fence that ends in good time pays nothing.

use super::{
    Place,
    wait::{GRACE, Wait},
};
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
    fn is_published(
        &mut self,
        name: &str,
        wait: &mut Wait<'_>,
        until: Duration,
    ) -> Result<Option<bool>>;
}

/// Waits for the end of the job's fence number `fence`.
pub(super) fn await_fence(
    launcher: &mut impl Fenced,
    fence: u64,
    place: Place,
    wait: &mut Wait<'_>,
) -> Result<()> {
    let mut roll = Membership {
        launcher,
        fence,
        place,
        answered: false,
    };
    match roll.await_fence(wait) {
        Err(error) if error.kind() == ErrorKind::Unreachable => match roll.among_survivors(wait) {
            Ok(gone) if !gone.is_empty() => {
                Err(error.context(format!("{} has gone", name_ranks(&gone))))
            }
            _ => Err(error),
        },
        result => result,
    }
}

struct Membership<'a, L> {
    launcher: &'a mut L,
    fence: u64,
    place: Place,
    /// The launcher has accepted this rank's name, and so has a name service.
    answered: bool,
}

impl<L: Fenced> Membership<'_, L> {
    fn await_fence(&mut self, wait: &mut Wait<'_>) -> Result<()> {
        let deadline = wait.deadline();
        if self
            .launcher
            .fence_is_over(wait, wait.after(deadline / 4))?
        {
            return Ok(());
        }
        self.answer(wait, deadline)?;
        if self.launcher.fence_is_over(wait, deadline)? {
            return Ok(());
        }
        let missing = self.missing(wait, wait.end_of_grace())?;
        if self.launcher.fence_is_over(wait, Duration::ZERO)? {
            Ok(())
        } else {
            Err(timed_out(&missing, deadline))
        }
    }

    /// A fence that has lost a rank fails for all the others at once. They get half of the grace to
    /// answer.
    fn among_survivors(&mut self, wait: &mut Wait<'_>) -> Result<Vec<usize>> {
        let half_way = wait.now() + GRACE / 2;
        let end = wait.now() + GRACE;
        self.answer(wait, half_way)?;
        while self.answered && wait.now() < half_way {
            wait.poll(&mut [], half_way)?;
        }
        self.missing(wait, end)
    }

    fn answer(&mut self, wait: &mut Wait<'_>, until: Duration) -> Result<()> {
        self.answered = self.answered
            || self
                .launcher
                .publish(&self.name(self.place.rank), wait, until)?;
        Ok(())
    }

    fn missing(&mut self, wait: &mut Wait<'_>, until: Duration) -> Result<Vec<usize>> {
        let mut missing = Vec::new();
        for rank in 0..self.place.size {
            if !self.answered || missing.len() > MAX_NAMED || wait.now() >= until {
                break;
            }
            if self.launcher.is_published(&self.name(rank), wait, until)? == Some(false) {
                missing.push(rank);
            }
        }
        Ok(missing)
    }

    fn name(&self, rank: usize) -> String {
        format!("ofi-waiting-{}-{rank}", self.fence)
    }
}

pub(super) fn timed_out(missing: &[usize], timeout: Duration) -> Error {
    let message = match missing {
        [] => format!(
            "not every rank arrived within {timeout:?}, and the launcher did not say which are missing"
        ),
        _ => format!("{} did not arrive within {timeout:?}", name_ranks(missing)),
    };
    Error::new(ErrorKind::TimedOut, message)
}

pub(super) fn name_ranks(ranks: &[usize]) -> String {
    let named: Vec<_> = ranks
        .iter()
        .take(MAX_NAMED)
        .map(|rank| format!("rank {rank}"))
        .collect();
    named.join(", ")
        + if ranks.len() > MAX_NAMED {
            " and others"
        } else {
            ""
        }
}

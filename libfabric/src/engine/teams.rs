//! The collectives that wait their turn in each group that an endpoint has joined.
//!
//! A collective's slot stays `Queued`, since the provider never has its buffer, so it can end at any moment. The one
//! call that a group has under way, its *step*, has a slot of its own, which no `Op` knows of.
#![allow(unsafe_code)]

use super::{
    Patience, State,
    collective::{Collective, Stage},
    slot::{Phase, Token},
};
use crate::{
    error::{Error, ErrorKind, Result},
    ffi::request::Verb,
};
use libfabric_sys::fi_addr_t;
use std::collections::VecDeque;

/// A transmit lane's part in collectives. It is dropped only after the endpoint has closed.
#[derive(Default)]
pub(crate) struct Teams {
    list: Vec<Team>,
    /// A join is under way, or has failed and is still the provider's.
    pub(crate) is_joining: bool,
    /// The provider has given none of these groups a higher number.
    pub(crate) highest_number: u64,
}

#[derive(Default)]
struct Team {
    /// By the provider's numbers.
    members: Vec<fi_addr_t>,
    waiting: VecDeque<(Token, Collective)>,
    step: Option<Token>,
    stage: Stage,
    /// Once it is set, the provider may use the stage until the endpoint closes.
    fault: Option<Error>,
}

impl Teams {
    pub(crate) fn add(&mut self, members: Vec<fi_addr_t>) -> usize {
        self.list.push(Team { members, ..Team::default() });
        self.list.len() - 1
    }
}

impl State {
    fn team(&mut self, (lane, team): (u32, usize)) -> &mut Team {
        &mut self.lane(lane).teams.list[team]
    }

    /// # Safety
    /// The collective is for this team, and its buffer stays valid and writable until the slot is released.
    pub(crate) unsafe fn post_collective(
        &mut self,
        at: (u32, usize),
        collective: Collective,
        patience: Patience,
    ) -> Result<Token> {
        self.team(at).fault.clone().map_or(Ok(()), Err)?;
        let is_idle = self.team(at).waiting.is_empty();
        if !is_idle && patience == Patience::Refuse {
            return Err(Error::would_block());
        }
        let token = self.occupy_for_team(at.0, Phase::Queued)?;
        self.team(at).waiting.push_back((token, collective));
        if is_idle {
            self.busy_teams.push(at);
            self.detours += 1;
            // The provider sends nothing until it is polled, which no descriptor shows.
            self.poll();
            self.wake_sleepers();
        }
        Ok(token)
    }

    fn occupy_for_team(&mut self, lane: u32, phase: Phase) -> Result<Token> {
        let index = self.take_slot()?;
        let slot = self.slot(index);
        (slot.phase, slot.verb, slot.lane, slot.report.len) = (phase, Verb::Send, lane, 0);
        Ok(slot.token)
    }

    /// Whether the next poll has a step to follow up.
    pub(super) fn has_finished_step(&self) -> bool {
        let step = |&(lane, team): &(u32, usize)| self.lanes[lane as usize].as_ref()?.teams.list[team].step;
        self.busy_teams.iter().filter_map(step).any(|step| self.is_over(step))
    }

    /// True if anything moved.
    pub(super) fn advance_teams(&mut self) -> bool {
        let mut moved = false;
        for place in (0..self.busy_teams.len()).rev() {
            let at = self.busy_teams[place];
            moved |= self.advance_team(at).unwrap_or_else(|error| {
                self.fail_team(at, &error);
                true
            });
            if self.team(at).waiting.is_empty() {
                self.busy_teams.swap_remove(place);
                self.detours -= 1;
            }
        }
        moved
    }

    fn advance_team(&mut self, at: (u32, usize)) -> Result<bool> {
        while let Some(&(token, _)) = self.team(at).waiting.front() {
            if self.phase(token) != Phase::Queued {
                let message = "a collective was cancelled or timed out, so this member is out of step with its group";
                return Err(Error::new(ErrorKind::Other, message));
            }
            let Some(step) = self.team(at).step else {
                let (ep, step) = (self.lane(at.0).usable_endpoint()?, self.occupy_for_team(at.0, Phase::Submitted)?);
                let team = self.team(at);
                team.step = Some(step);
                // SAFETY: a lane that refuses nothing has an open endpoint, which the lock serializes; the slot is not
                // released; and the team has no other step, nor a fault.
                return unsafe { team.waiting[0].1.begin(ep, &mut team.stage, step.as_context()) }.map(|()| true);
            };
            if !self.is_over(step) {
                return Ok(false);
            }
            if let Some(error) = self.slot(step.index()).extra.as_mut().and_then(|extra| extra.error.take()) {
                return Err(error);
            }
            self.forget_step(at);
            let team = self.team(at);
            // SAFETY: the slot is not released, and the step has succeeded.
            if unsafe { team.waiting[0].1.end(&team.stage) } {
                team.waiting.pop_front();
                self.settle(token.index(), Phase::Released, None);
            }
        }
        Ok(true)
    }

    /// If the step completes later, its token is stale, and is ignored.
    fn forget_step(&mut self, at: (u32, usize)) {
        self.team(at).step.take().into_iter().for_each(|step| self.free_slot(step.index()));
    }

    fn fail_team(&mut self, at: (u32, usize), error: &Error) {
        self.forget_step(at);
        self.team(at).fault = Some(error.clone());
        for (token, _) in std::mem::take(&mut self.team(at).waiting) {
            if self.phase(token) == Phase::Queued {
                self.settle(token.index(), Phase::Released, Some(error.clone()));
            }
        }
    }

    /// Each group's oldest collective, with its lane and the members that it may be waiting for.
    pub(super) fn running_collectives(&self) -> impl Iterator<Item = (u32, Token, &[fi_addr_t])> {
        self.busy_teams.iter().filter_map(|&(lane, team)| {
            let team = &self.lanes[lane as usize].as_ref()?.teams.list[team];
            Some((lane, team.waiting.front()?.0, &team.members[..]))
        })
    }

    /// Fails the group whose oldest collective has `token`. False if there is none.
    pub(super) fn fail_team_of(&mut self, token: Token, error: &Error) -> bool {
        for at in self.busy_teams.clone() {
            if self.team(at).waiting.front().is_some_and(|&(oldest, _)| oldest == token) {
                self.fail_team(at, error);
                return true;
            }
        }
        false
    }

    /// Fails the collectives of a lane that is being shut.
    pub(super) fn shut_teams(&mut self, lane: u32, reason: &Error) {
        while let Some(place) = self.busy_teams.iter().position(|at| at.0 == lane) {
            let at = self.busy_teams.swap_remove(place);
            self.detours -= 1;
            self.fail_team(at, reason);
        }
    }
}

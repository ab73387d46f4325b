//! The collectives that wait their turn in each group that an endpoint has joined.
//!
//! A collective's slot stays `Queued`, since the provider never has its buffer, so it can end at
//! any moment. The one call that a group has under way, its *step*, has a slot of its own, which no
//! `Op` knows of.
#![allow(unsafe_code)]

use super::steps::{Collective, Stage};
use crate::{
    engine::{
        Feature, Owner, State, WhenFull,
        slot::{Phase, Token},
    },
    error::{Error, ErrorKind, Result},
    ffi::request::{Request, Verb},
};
use libfabric_sys::fi_addr_t;
use std::{collections::VecDeque, sync::Arc};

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
    members: Arc<[fi_addr_t]>,
    waiting: VecDeque<(Token, Collective)>,
    step: Option<Token>,
    stage: Stage,
    /// Once it is set, the provider may use the stage until the endpoint closes.
    fault: Option<Error>,
}

impl Teams {
    pub(crate) fn add(&mut self, members: Vec<fi_addr_t>) -> usize {
        self.list.push(Team {
            members: members.into(),
            ..Team::default()
        });
        self.list.len() - 1
    }
}

pub(super) fn teams(state: &mut State, lane: u32) -> &mut Teams {
    state.lane(lane).extensions.get()
}

/// A lane, and a place among its teams.
type Key = [u32; 2];

fn team(state: &mut State, [lane, team]: Key) -> &mut Team {
    &mut teams(state, lane).list[team as usize]
}

/// # Safety
/// The collective is for this team, and its buffer stays valid and writable until the slot is
/// released.
pub(super) unsafe fn post(
    state: &mut State,
    key: Key,
    collective: Collective,
    when_full: WhenFull,
) -> Result<Token> {
    team(state, key).fault.clone().map_or(Ok(()), Err)?;
    let is_idle = team(state, key).waiting.is_empty();
    if !is_idle && when_full == WhenFull::Refuse {
        return Err(Error::would_block());
    }
    let token = occupy(state, key, &Turn)?;
    team(state, key).waiting.push_back((token, collective));
    if is_idle {
        // The provider sends nothing until it is polled, which no descriptor shows.
        state.unsignalled += 1;
        begin_step(state, key);
        state.poll();
        state.waiters.wake_sleepers();
    }
    Ok(token)
}

fn occupy(state: &mut State, key: Key, feature: &'static dyn Feature) -> Result<Token> {
    let mut extra = state.slots.spare_extra();
    extra.owner = Some(Owner { feature, key });
    let index = state.occupy(
        key[0],
        &Request {
            verb: Verb::Send,
            ..Request::EMPTY
        },
        Some(extra),
    )?;
    Ok(state.slot(index).token)
}

/// For a team that has a collective waiting, and no step.
fn begin_step(state: &mut State, key: Key) {
    let mut begin = || {
        let (oldest, _) = team(state, key).waiting[0];
        if state.phase(oldest) != Phase::Queued {
            return Err(out_of_step());
        }
        state.slot(oldest.index()).extra().peers = Some(team(state, key).members.clone());
        let ep = state.lane(key[0]).usable_endpoint()?;
        let step = occupy(state, key, &Step)?;
        state.slot(step.index()).phase = Phase::Submitted;
        let team = team(state, key);
        debug_assert!(team.step.is_none() && team.fault.is_none());
        team.step = Some(step);
        // SAFETY: a lane that refuses nothing has an open endpoint, which the lock serializes; the
        // slot is not released; and the team has no other step, nor a fault.
        unsafe {
            team.waiting[0]
                .1
                .begin(ep, &mut team.stage, step.as_context())
        }
    };
    if let Err(error) = begin() {
        fail(state, key, &error);
    }
}

fn out_of_step() -> Error {
    Error::new(
        ErrorKind::Other,
        "a collective was cancelled or timed out, so this member is out of step with its group",
    )
}

/// If the step completes later, its token is stale, and is ignored.
fn forget_step(state: &mut State, key: Key) {
    if let Some(step) = team(state, key).step.take() {
        state.free_slot(step.index());
    }
}

/// For a team that has a collective waiting.
fn fail(state: &mut State, key: Key, error: &Error) {
    forget_step(state, key);
    state.unsignalled -= 1;
    team(state, key).fault = Some(error.clone());
    for (token, _) in std::mem::take(&mut team(state, key).waiting) {
        if state.phase(token) == Phase::Queued {
            state.settle(token.index(), Phase::Released, Some(error.clone()));
        }
    }
}

/// A collective, which the program awaits.
struct Turn;

impl Feature for Turn {
    fn settled(&self, state: &mut State, index: u32, _: Phase, error: Option<&Error>) -> bool {
        let key = state.slot(index).key();
        let token = state.slot(index).token;
        let is_oldest = team(state, key)
            .waiting
            .front()
            .is_some_and(|&(oldest, _)| oldest == token);
        match error.filter(|_| is_oldest) {
            Some(error) if error.kind() == ErrorKind::Cancelled => fail(state, key, &out_of_step()),
            Some(error) => fail(state, key, error),
            None => {}
        }
        false
    }
}

/// One call of the oldest collective.
struct Step;

impl Feature for Step {
    fn settled(&self, state: &mut State, index: u32, _: Phase, error: Option<&Error>) -> bool {
        let key = state.slot(index).key();
        if let Some(error) = error {
            fail(state, key, error);
            return true;
        }
        forget_step(state, key);
        let own = team(state, key);
        // SAFETY: the step has succeeded. The oldest collective is not released, since that forgets
        // the step.
        if unsafe { own.waiting[0].1.end(&own.stage) } {
            let (token, _) = own.waiting.pop_front().expect("it has just ended");
            state.settle(token.index(), Phase::Released, None);
        }
        if team(state, key).waiting.is_empty() {
            state.unsignalled -= 1;
        } else {
            begin_step(state, key);
        }
        true
    }
}

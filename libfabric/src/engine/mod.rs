//! The record of operations under way, which one lock per completion queue covers.
//!
//! Each operation has a *slot*. Each direction of an endpoint is a *lane* into a queue, with a
//! backlog of what the provider had no room for. Nothing here runs users' code: what would is
//! deferred until the lock is free.
//!
//! `slots`, `backlog`, `events` and `waiters` own the data, and call no provider. `State` holds
//! them together; `submit`, `poll` and `settle` take an operation through its life.

mod answer;
mod backlog;
mod batch;
mod closing;
mod contexts;
pub(crate) mod early;
pub(crate) mod events;
mod failure;
mod feature;
pub(crate) mod landing;
pub(crate) mod landings;
pub(crate) mod lane;
mod patrol;
pub(crate) mod poll;
mod queue;
mod retry;
mod settle;
pub(crate) mod slot;
mod slots;
mod stash;
pub(crate) mod stashes;
mod state;
mod submit;
pub(crate) mod sweep;
mod waiters;
mod watchers;

pub(crate) use answer::WhenFull;
pub(crate) use events::Interest;
pub(crate) use feature::{Feature, Owner};
pub(crate) use queue::{Queue, descriptor_of};
pub(crate) use settle::Verdict;
pub(crate) use state::State;
pub(crate) use waiters::Deferred;

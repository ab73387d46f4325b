//! The record of operations under way, which one lock per completion queue covers.
//!
//! Each operation has a *slot*. Each direction of an endpoint is a *lane* into a queue, with a backlog of what the
//! provider had no room for. Nothing here runs users' code: what would is deferred until the lock is free.

mod backlog;
mod closing;
pub(crate) mod collective;
mod contexts;
pub(crate) mod early;
pub(crate) mod events;
mod landing;
pub(crate) mod lane;
pub(crate) mod mailbox;
mod patrol;
mod poll;
mod queue;

pub(crate) mod role;
mod sets;
mod settle;
pub(crate) mod slot;
mod state;
mod submit;
mod teams;
mod watchers;

pub(crate) use queue::{Queue, descriptor_of};
pub(crate) use settle::Verdict;
pub(crate) use state::{Deferred, State};
pub(crate) use submit::Patience;
pub(crate) use watchers::Interest;

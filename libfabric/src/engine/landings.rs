//! The receives and messages that wait for each other on a lane; see `landing`.

use super::slot::{Report, Token};
use crate::{address::Address, error::Error, ffi::request::Request};
use std::collections::VecDeque;
#[derive(Default)]
pub(super) struct Landings {
    /// How many the provider has. There is one for each receive that waits.
    pub(super) posted: usize,
    pub(super) waiting: VecDeque<(Token, Request)>,
    /// What has landed while no receive waited, with its bytes. There are never more than were
    /// posted.
    pub(super) kept: VecDeque<(Landed, Box<[u8]>)>,
}

/// A message, or the failure to receive one. Its length is without the provider's prefix.
pub(crate) struct Landed {
    pub(crate) result: Result<Report, Error>,
    pub(crate) stranger: Option<Box<Address>>,
}

impl Landings {
    pub(super) fn forget(&mut self, receive: Token) {
        if let Some(place) = self.waiting.iter().position(|&(token, _)| token == receive) {
            self.waiting.remove(place);
        }
    }
}

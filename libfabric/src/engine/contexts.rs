//! Real memory for the providers that write into an operation's context.

use super::slot::Token;
use crate::{error::Result, ffi::fid::Fid, os::pages::Mapping};
use std::{collections::VecDeque, ffi::c_void, sync::Arc};

/// Room for `fi_context2`, and for a triggered context.
const SIZE: usize = 64;
const PER_CHUNK: usize = 1024;

#[derive(Default)]
pub(super) struct Contexts {
    /// Where each chunk starts.
    chunks: Vec<*mut u8>,
    /// Indices into `chunks`, in the order of their addresses.
    by_address: Vec<usize>,
    owners: Vec<Option<Token>>,
    /// Oldest first, so that a stray completion finds its context unused for as long as can be.
    free: VecDeque<u32>,
}

impl Contexts {
    /// `queue` keeps the memory: it outlives every endpoint that is bound to it.
    pub(super) fn take(&mut self, owner: Token, queue: &Fid) -> Result<u32> {
        if self.free.len() < PER_CHUNK / 2 {
            let chunk = Mapping::new(SIZE * PER_CHUNK)?;
            let first = self.owners.len();
            let place = self
                .by_address
                .partition_point(|&other| self.chunks[other] < chunk.start());
            self.by_address.insert(place, self.chunks.len());
            self.chunks.push(chunk.start());
            self.owners.resize(first + PER_CHUNK, None);
            self.free.extend(first as u32..(first + PER_CHUNK) as u32);
            queue.keep(Arc::new(chunk));
        }
        let id = self.free.pop_front().expect("half a chunk is free");
        self.owners[id as usize] = Some(owner);
        Ok(id)
    }

    pub(super) fn address(&self, id: u32) -> *mut c_void {
        self.chunks[id as usize / PER_CHUNK]
            .wrapping_add(id as usize % PER_CHUNK * SIZE)
            .cast()
    }

    /// Accepts any address.
    pub(super) fn owner(&self, address: usize) -> Option<Token> {
        let place = self
            .by_address
            .partition_point(|&chunk| self.chunks[chunk].addr() <= address);
        let chunk = self.by_address[place.checked_sub(1)?];
        let offset = address - self.chunks[chunk].addr();
        let is_context = offset < SIZE * PER_CHUNK && offset % SIZE == 0;
        is_context.then(|| self.owners[chunk * PER_CHUNK + offset / SIZE])?
    }

    pub(super) fn assign(&mut self, id: u32, owner: Token) {
        self.owners[id as usize] = Some(owner);
    }

    pub(super) fn disown(&mut self, id: u32) {
        self.owners[id as usize] = None;
    }

    pub(super) fn give_back(&mut self, id: u32) {
        self.free.push_back(id);
    }
}

//! The table of a queue's slots.

use super::slot::{Extra, NONE, Phase, Slot, Token, Waiter};
use crate::error::{Error, ErrorKind, Result};
use std::ops::{Deref, DerefMut};

const MOST_SLOTS: usize = 1 << 30;
const MOST_SPARE_EXTRAS: usize = 1024;

/// Not a `Slab`: a free slot keeps its generation, and the fast path gives out its token before
/// taking it.
pub(crate) struct Slots {
    all: Vec<Slot>,
    free: FreeList,
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    spare_extras: Vec<Box<Extra>>,
}

struct FreeList {
    first: u32,
    in_use: u32,
}

/// A slot that can be freed without being looked up again.
pub(super) struct Entry<'a> {
    pub(super) slot: &'a mut Slot,
    index: u32,
    free: &'a mut FreeList,
}

impl Entry<'_> {
    /// For a slot with no marks, no waiter and no extra.
    #[inline(always)]
    pub(super) fn free(self) {
        let slot = self.slot;
        debug_assert!(slot.phase != Phase::Free, "a slot is freed once");
        debug_assert!(
            slot.marks.is_empty() && slot.extra.is_none() && matches!(slot.waiter, Waiter::Nobody)
        );
        slot.token = slot.token.next();
        slot.phase = Phase::Free;
        slot.link = std::mem::replace(&mut self.free.first, self.index);
        self.free.in_use -= 1;
    }
}

impl Slots {
    pub(super) fn new() -> Self {
        Self {
            all: Vec::new(),
            free: FreeList {
                first: NONE,
                in_use: 0,
            },
            spare_extras: Vec::new(),
        }
    }

    /// The phase of the operation that had `token`: `Free` once it has gone.
    pub(super) fn phase(&self, token: Token) -> Phase {
        self.all
            .get(token.index() as usize)
            .filter(|slot| slot.token == token)
            .map_or(Phase::Free, |slot| slot.phase)
    }

    pub(super) fn in_use(&self) -> usize {
        self.free.in_use as usize
    }

    /// The caller gives the slot its phase.
    pub(crate) fn take(&mut self) -> Result<u32> {
        if self.free.first == NONE {
            if self.all.len() == MOST_SLOTS {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    "too many operations are outstanding on one queue",
                ));
            }
            self.free.first = self.all.len() as u32;
            self.all.push(Slot::new(self.free.first));
        }
        let index = self.free.first;
        debug_assert_eq!(self.all[index as usize].phase, Phase::Free);
        self.free.first = self.all[index as usize].link;
        self.free.in_use += 1;
        Ok(index)
    }

    /// Offers a free slot to `fill`, and takes it if that succeeds. The error is `fill`'s, or 0 if
    /// none is free.
    #[inline(always)]
    pub(super) fn take_if(
        &mut self,
        fill: impl FnOnce(&mut Slot) -> Result<(), isize>,
    ) -> Result<Token, isize> {
        let slot = self.all.get_mut(self.free.first as usize).ok_or(0_isize)?;
        debug_assert_eq!(slot.phase, Phase::Free);
        fill(slot)?;
        self.free.first = slot.link;
        self.free.in_use += 1;
        Ok(slot.token)
    }

    #[inline(always)]
    pub(super) fn entry(&mut self, index: u32) -> Option<Entry<'_>> {
        Some(Entry {
            slot: self.all.get_mut(index as usize)?,
            index,
            free: &mut self.free,
        })
    }

    /// As `Entry::free`.
    pub(super) fn free(&mut self, index: u32) {
        self.entry(index).expect("the slot exists").free();
    }

    pub(crate) fn spare_extra(&mut self) -> Box<Extra> {
        self.spare_extras.pop().unwrap_or_default()
    }

    /// Gives `extra` back if dropping it needs the lock free.
    pub(super) fn recycle(&mut self, mut extra: Box<Extra>) -> Option<Box<Extra>> {
        if !extra.clear() {
            return Some(extra);
        }
        if self.spare_extras.len() < MOST_SPARE_EXTRAS {
            self.spare_extras.push(extra);
        }
        None
    }
}

impl Deref for Slots {
    type Target = [Slot];

    #[inline(always)]
    fn deref(&self) -> &[Slot] {
        &self.all
    }
}

impl DerefMut for Slots {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Slot] {
        &mut self.all
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // What is left belongs to endpoints that never closed, or to `Op`s that were forgotten.
        for slot in &mut self.all {
            std::mem::forget(slot.extra.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_stands_for_one_operation_ever() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut slots = Slots::new();
            let mut live: Vec<Token> = Vec::new();
            let mut gone = Vec::new();
            let mut most_live = 0;
            for _ in 0..300 {
                let submit = |slot: &mut Slot| {
                    slot.phase = Phase::Submitted;
                    Ok(())
                };
                match random.u8(..5) {
                    0 => {
                        let index = slots.take().unwrap() as usize;
                        slots[index].phase = Phase::Submitted;
                        live.push(slots[index].token);
                    }
                    1 => live.extend(slots.take_if(submit).ok()),
                    2 => assert!(slots.take_if(|_| Err(-11)).is_err()),
                    _ if live.is_empty() => {}
                    _ => {
                        let token = live.swap_remove(random.usize(..live.len()));
                        slots.free(token.index());
                        gone.push(token);
                    }
                }
                most_live = most_live.max(live.len());
                assert!(
                    live.iter()
                        .all(|&token| slots.phase(token) == Phase::Submitted),
                    "seed {seed}"
                );
                assert!(
                    gone.iter().all(|&token| slots.phase(token) == Phase::Free),
                    "seed {seed}"
                );
                assert_eq!(slots.len(), most_live, "seed {seed}");
            }
        }
    }
}

//! Operations under way, and all that a program can do to one.

use crate::{
    ledger::{Id, Lent},
    oracle::{Fate, Oracle},
};
use fastrand::Rng;
use libfabric::*;
use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

/// The result of an operation on a guarded buffer.
pub trait Judged<M: Threading>: Outcome<Buffer = Lent<M>> {
    fn judge(&self, id: Id, oracle: &mut Oracle);
}

impl<M: Threading> Judged<M> for Lent<M> {
    fn judge(&self, id: Id, oracle: &mut Oracle) {
        oracle.succeeded(id);
    }
}

impl<M: Threading> Judged<M> for Received<Lent<M>> {
    fn judge(&self, id: Id, oracle: &mut Oracle) {
        oracle.received(id, self.byte_len(), self.tag(), self.data());
    }
}

pub struct Held<T, M: Threading> {
    loose: Vec<(Id, Op<T, M>)>,
    set: OpSet<T, Id, M>,
}

fn conclude<T: Judged<M>, M: Threading>(id: Id, result: OpResult<T>, oracle: &mut Oracle) {
    match result.map_err(Failed::into_parts) {
        Ok(outcome) => {
            assert!(
                !oracle.ledger.is_released(id),
                "buffer {id} was released, and then given back"
            );
            outcome.judge(id, oracle);
        }
        Err((error, buffer)) => oracle.failed(id, &error, buffer.is_some()),
    }
}

impl<T: Judged<M>, M: Threading> Held<T, M> {
    pub fn new() -> Self {
        Self {
            loose: Vec::new(),
            set: OpSet::new(),
        }
    }

    pub fn add(&mut self, id: Id, posted: Result<Op<T, M>, Failed<Lent<M>>>, oracle: &mut Oracle) {
        match posted.map_err(Failed::into_parts) {
            Ok(op) => self.loose.push((id, op)),
            Err((error, buffer)) => {
                assert!(buffer.is_some(), "a refusal kept buffer {id}: {error}");
                if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Unsupported) {
                    oracle.failed(id, &error, true);
                }
                oracle.set_fate(id, Fate::Withdrawn);
            }
        }
    }

    pub fn meddle(&mut self, random: &mut Rng, oracle: &mut Oracle, may_forget: bool) {
        let brief = Duration::from_micros(random.u64(..200));
        if self.loose.is_empty() || random.u8(..5) == 0 {
            return self.meddle_with_set(random, oracle, brief);
        }
        let (id, mut op) = self.loose.swap_remove(random.usize(..self.loose.len()));
        match random.u8(..16) {
            0 | 1 => return drop(op),
            2 if may_forget => {
                oracle.forgotten.insert(id);
                return std::mem::forget(op);
            }
            3 => {
                oracle.set_fate(id, Fate::Unsure);
                op.cancel();
            }
            4 => return conclude(id, op.wait_timeout(brief), oracle),
            5..8 => return self.set.insert(id, op),
            8..11 => {
                if let Poll::Ready(result) =
                    Pin::new(&mut op).poll(&mut Context::from_waker(Waker::noop()))
                {
                    return conclude(id, result, oracle);
                }
            }
            11 if op.done_within(brief) => return conclude(id, op.wait(), oracle),
            _ if op.is_done() => return conclude(id, op.wait(), oracle),
            _ => {}
        }
        self.loose.push((id, op));
    }

    fn meddle_with_set(&mut self, random: &mut Rng, oracle: &mut Oracle, brief: Duration) {
        let next = match random.u8(..16) {
            0 => return self.set = OpSet::new(),
            1 => {
                return self.set.cancel(|&id| {
                    random
                        .bool()
                        .then(|| oracle.set_fate(id, Fate::Unsure))
                        .is_some()
                });
            }
            2..5 => self.set.wait_next_timeout(brief).unwrap_or_default(),
            _ => self.set.try_next(),
        };
        if let Some((id, result)) = next {
            conclude(id, result, oracle);
        }
    }

    /// Takes the results that are there.
    pub fn collect(&mut self, oracle: &mut Oracle) {
        self.set.extend(self.loose.drain(..));
        while let Some((id, result)) = self.set.try_next() {
            conclude(id, result, oracle);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.loose.is_empty() && self.set.is_empty()
    }
}

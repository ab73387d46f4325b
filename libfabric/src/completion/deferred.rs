//! Changing one counter when another reaches a threshold.
#![allow(unsafe_code)]

use crate::{
    error::{Error, Result, check},
    ffi::fid::Fid,
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::sync::Arc;

/// The work that waits for one counter, which keeps it until it has closed.
#[derive(Default)]
pub(crate) struct Waiting(Mutex<Vec<Work>>);

/// A counter, and what waits for it.
type Counted = (Arc<Fid>, Arc<Waiting>);

pub(super) struct Work {
    /// The provider points into it.
    arguments: *mut (sys::fi_deferred_work, sys::fi_op_cntr),
    threshold: u64,
    target: Counted,
}

// SAFETY: only the provider reads the arguments.
unsafe impl Send for Work {}

impl Drop for Work {
    fn drop(&mut self) {
        // SAFETY: it is a leaked box, and the work has run or its counter has closed.
        drop(unsafe { Box::from_raw(self.arguments) });
    }
}

impl Waiting {
    fn leads_to(self: &Arc<Self>, goal: &Arc<Self>) -> bool {
        let mut seen = vec![self.clone()];
        let mut next = 0;
        while let Some(waiting) = seen.get(next).cloned() {
            for Work {
                target: (_, target),
                ..
            } in waiting.0.lock().iter()
            {
                if !seen.iter().any(|other| Arc::ptr_eq(other, target)) {
                    seen.push(target.clone());
                }
            }
            next += 1;
        }
        seen.iter().any(|waiting| Arc::ptr_eq(waiting, goal))
    }
}

/// Gives the trigger's earlier work that has run.
///
/// # Safety
/// Both counters are open and of `domain`, which is serialized.
pub(super) unsafe fn add_when(
    domain: *mut sys::fid_domain,
    target: &Counted,
    value: u64,
    (trigger, waiting): &Counted,
    threshold: u64,
) -> Result<Vec<Work>> {
    if target.1.leads_to(waiting) {
        return Err(Error::invalid("the trigger already waits for this counter"));
    }
    let arguments = Box::into_raw(Box::<(sys::fi_deferred_work, sys::fi_op_cntr)>::default());
    let work = Work {
        arguments,
        threshold,
        target: target.clone(),
    };
    // SAFETY: the caller's contract, and the trigger keeps `work`.
    let reached = unsafe {
        let reached = sys::fi_cntr_read(trigger.raw());
        // Adding nothing runs the work that is due.
        check("fi_cntr_add", sys::fi_cntr_add(trigger.raw(), 0))?;
        (*arguments).1 = sys::fi_op_cntr {
            cntr: target.0.raw(),
            value,
        };
        let deferred = &raw mut (*arguments).0;
        (*deferred).threshold = threshold;
        (*deferred).triggering_cntr = trigger.raw();
        (*deferred).op_type = sys::FI_OP_CNTR_ADD;
        (*deferred).op.cntr = &raw mut (*arguments).1;
        check(
            "fi_control",
            sys::fi_control(domain.cast(), sys::FI_QUEUE_WORK, deferred.cast()),
        )?;
        reached
    };
    let mut waiting = waiting.0.lock();
    let (done, left) = waiting
        .drain(..)
        .partition(|work| work.threshold <= reached);
    *waiting = left;
    waiting.push(work);
    Ok(done)
}

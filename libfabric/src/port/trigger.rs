//! Transmits that wait for a counter.

use super::{
    inner::PortInner,
    spec::{Shape, Spec, Triggered},
};
use crate::{
    completion::Counter,
    discovery::Caps,
    engine::slot::Trigger,
    error::{Error, Result},
    sync::Threading,
};
use std::sync::Arc;

impl<'a> Shape<'a> {
    pub(super) fn without_trigger(shape: Option<Self>) -> Result<(Option<Trigger>, Option<Self>)> {
        match shape {
            Some(Self::Triggered(both)) => Ok((Some(both.0?), both.1)),
            shape => Ok((None, shape)),
        }
    }
}

impl<M: Threading> PortInner<M> {
    /// Makes an operation wait for `counter`, instead of for any that it had.
    pub(crate) fn trigger(
        &self,
        spec: &mut Spec,
        shape: &mut Option<Shape<'_>>,
        counter: &Counter<M>,
        threshold: u64,
    ) {
        let besides = match shape.take() {
            Some(Shape::Triggered(both)) => both.1,
            other => other,
        };
        let checked = self.check_trigger(counter, threshold);
        let trigger = checked.map(|()| Trigger {
            counter: counter.0.fid.clone(),
            threshold: threshold as usize,
        });
        spec.flags |= libfabric_sys::FI_TRIGGER;
        *shape = Some(Shape::Triggered(Box::new(Triggered(trigger, besides))));
    }

    fn check_trigger(&self, counter: &Counter<M>, threshold: u64) -> Result<()> {
        let quirks = self.info.quirks();
        let provider = self.info.provider();
        self.domain.0.check()?;
        if !self.info.caps().contains(Caps::TRIGGER) {
            return Err(Error::unsupported(format!(
                "this {provider} endpoint needs FI_TRIGGER in the hints for `when`"
            )));
        }
        self.domain.0.check_owns("counter", &counter.0.domain.0)?;
        if let Some(most) = quirks.largest_threshold.filter(|&most| threshold > most) {
            return Err(Error::invalid(format!(
                "{provider} takes a threshold of at most {most}, not {threshold}"
            )));
        }
        let counts_own_sends = self
            .send_counter
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, &counter.0.fid));
        if counts_own_sends && quirks.deadlocks_on_own_sends {
            return Err(Error::unsupported(format!(
                "{provider} can deadlock on a trigger that counts its own sends"
            )));
        }
        // Changing the counter starts the operation.
        if !self
            .domain
            .0
            .fid
            .locks()
            .join(&[self.transmit.queue.group(), counter.0.lock.group()])
        {
            let threading = self.info.threading();
            return Err(Error::invalid(format!(
                "under {threading}, the counter cannot also serve another endpoint"
            )));
        }
        Ok(())
    }
}

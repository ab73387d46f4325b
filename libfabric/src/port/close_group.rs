//! Ports that the provider links to each other: the contexts of a scalable endpoint, or a shared receive context and
//! the endpoints that use it.
//!
//! A port that the others may point into is *parked* instead of closed: it takes no more operations and reports those
//! that it has as closed, but the provider keeps it until the whole family closes at once.

use super::{
    close::Remains,
    open::{Port, PortInner, Side},
};
use crate::{
    ffi::fid::Fid,
    sync::{Handle, Shareable, Threading, WeakHandle},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{any::Any, collections::BTreeMap, sync::Arc};

/// Each port holds it until that is parked or closed.
pub(crate) struct Family<M: Threading> {
    open: Mutex<FxHashMap<u64, WeakHandle<PortInner<M>, M>>>,
    /// By the ports' ids, which grow: the oldest closes last.
    parked: Mutex<BTreeMap<u64, Handle<Remains<M>, M>>>,
    /// Contexts that could not be set up.
    unborn: Mutex<Vec<Arc<Fid>>>,
}

// SAFETY: each list is locked, and holds only ports.
#[allow(unsafe_code)]
unsafe impl<M: Threading> Shareable for Family<M> {}

/// One port's hold on its family.
pub(crate) struct Kinship<M: Threading> {
    family: Mutex<Option<Handle<Family<M>, M>>>,
    /// Otherwise the port closes by itself, and the rest of the family only after that.
    parks: bool,
}

impl<M: Threading> Family<M> {
    pub(super) fn new() -> Handle<Self, M> {
        Handle::new(Self { open: Mutex::default(), parked: Mutex::default(), unborn: Mutex::default() })
    }

    fn close_all(&self) {
        let open = std::mem::take(&mut *self.open.lock());
        open.values().filter_map(WeakHandle::upgrade).for_each(|port| port.close());
    }
}

impl<M: Threading> Drop for Family<M> {
    fn drop(&mut self) {
        let (parked, unborn) = (std::mem::take(self.parked.get_mut()), std::mem::take(self.unborn.get_mut()));
        let sealed = parked.values().rev().filter_map(|remains| remains.seal());
        let fids: Vec<&Fid> = unborn.iter().map(|fid| &**fid).chain(sealed).collect();
        if Fid::close_together(&fids).is_err() {
            std::mem::forget((parked, unborn));
        }
    }
}

impl<M: Threading> Kinship<M> {
    pub(super) fn new(family: &Handle<Family<M>, M>, parks: bool) -> Self {
        Self { family: Mutex::new(Some(family.clone())), parks }
    }

    pub(super) fn enrol(&self, port: &Port<M>) {
        let Some(family) = self.family.lock().clone() else { return };
        family.open.lock().insert(port.0.id, port.0.downgrade());
        for side in port.0.sides().into_iter().filter(|_| self.parks) {
            // Parking frees no buffer.
            let family = family.downgrade();
            let closer = Arc::new(move || family.upgrade().into_iter().for_each(|family| family.close_all()));
            side.queue.briefly(|state| state.lane(side.lane).closer = Some(closer));
        }
    }

    /// For a context that could not be set up, and that the others point to all the same.
    pub(super) fn adopt(&self, context: &Arc<Fid>) {
        self.family.lock().iter().for_each(|family| family.unborn.lock().push(context.clone()));
    }

    /// For a port that is being closed. Gives the family if the port is to be parked.
    pub(super) fn leave(&self, port: u64) -> Option<Handle<Family<M>, M>> {
        let mut family = self.family.lock();
        family.as_ref()?.open.lock().remove(&port);
        family.take_if(|_| self.parks)
    }

    /// For a port that would not close, and still points into the others.
    pub(super) fn leak(&self) {
        std::mem::forget(self.family.lock().take());
    }
}

impl<M: Threading> PortInner<M> {
    /// The port has been shut.
    pub(super) fn park(&self, remains: Handle<Remains<M>, M>, family: Handle<Family<M>, M>) {
        self.cancel_receives();
        let is_at_risk = self.is_at_risk();
        for Side { queue, lane } in self.sides() {
            let held: Box<dyn Any> = if is_at_risk { Box::new(family.clone()) } else { Box::new(()) };
            queue.with(|state| state.linger(*lane, held));
        }
        family.parked.lock().insert(self.id, remains);
    }
}

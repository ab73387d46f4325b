//! Ports that the provider links to each other: the contexts of a scalable endpoint, or a shared
//! receive context and the endpoints that use it.
//!
//! A port that the others may point into is *parked* instead of closed: it takes no more operations
//! and reports those that it has as closed, but the provider keeps it until the whole group closes
//! at once.

use crate::{
    ffi::fid::Fid,
    sync::{Handle, Shareable, Threading},
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{collections::BTreeMap, sync::Arc};

/// A port that waits for the rest of its group.
pub(super) trait Parked {
    /// Stops all calls on the endpoint, and gives it to be closed. `None` if the process is not
    /// usable.
    fn seal(&self) -> Option<&Fid>;
}

/// Each port holds it until that is parked or closed.
pub(crate) struct CloseGroup {
    /// By their ids, what closes each of the ports.
    open: Mutex<FxHashMap<u64, Arc<dyn Fn()>>>,
    /// By the ports' ids, which grow: the oldest closes last.
    parked: Mutex<BTreeMap<u64, Box<dyn Parked>>>,
    /// Contexts that could not be set up.
    unborn: Mutex<Vec<Arc<Fid>>>,
}

// SAFETY: each list is locked, and holds only ports.
#[allow(unsafe_code)]
unsafe impl Shareable for CloseGroup {}

/// One port's hold on its group.
pub(crate) struct GroupMember<M: Threading> {
    group: Mutex<Option<Handle<CloseGroup, M>>>,
    /// Otherwise the port closes by itself, and the rest of the group only after that.
    parks: bool,
}

impl CloseGroup {
    pub(super) fn new<M: Threading>() -> Handle<Self, M> {
        Handle::new(Self {
            open: Mutex::default(),
            parked: Mutex::default(),
            unborn: Mutex::default(),
        })
    }

    fn close_all(&self) {
        let open = std::mem::take(&mut *self.open.lock());
        for close in open.values() {
            close();
        }
    }

    pub(super) fn park(&self, id: u64, port: Box<dyn Parked>) {
        self.parked.lock().insert(id, port);
    }
}

impl Drop for CloseGroup {
    fn drop(&mut self) {
        let parked = std::mem::take(self.parked.get_mut());
        let unborn = std::mem::take(self.unborn.get_mut());
        let sealed = parked.values().rev().filter_map(|remains| remains.seal());
        let fids: Vec<&Fid> = unborn.iter().map(|fid| &**fid).chain(sealed).collect();
        if Fid::close_together(&fids).is_err() {
            std::mem::forget((parked, unborn));
        }
    }
}

impl<M: Threading> GroupMember<M> {
    pub(super) fn new(group: &Handle<CloseGroup, M>, parks: bool) -> Self {
        Self {
            group: Mutex::new(Some(group.clone())),
            parks,
        }
    }

    /// Gives what frees the buffers of the port, given `close`, which closes it. Parking frees
    /// none.
    pub(super) fn enrol(&self, id: u64, close: Arc<dyn Fn()>) -> Arc<dyn Fn()> {
        let Some(group) = self.group.lock().clone() else {
            return close;
        };
        group.open.lock().insert(id, close.clone());
        if !self.parks {
            return close;
        }
        let group = group.downgrade();
        Arc::new(move || {
            if let Some(group) = group.upgrade() {
                group.close_all();
            }
        })
    }

    /// For a context that could not be set up, and that the others point to all the same.
    pub(super) fn adopt(&self, context: &Arc<Fid>) {
        for group in self.group.lock().iter() {
            group.unborn.lock().push(context.clone());
        }
    }

    /// For a port that is being closed. Gives the group if the port is to be parked.
    pub(super) fn leave(&self, port: u64) -> Option<Handle<CloseGroup, M>> {
        let mut group = self.group.lock();
        group.as_ref()?.open.lock().remove(&port);
        group.take_if(|_| self.parks)
    }

    /// For a port that would not close, and still points into the others.
    pub(super) fn leak(&self) {
        std::mem::forget(self.group.lock().take());
    }
}

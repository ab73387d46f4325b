//! What an endpoint shares with others: a transmit context, a receive context, or the scalable
//! endpoint that it is in.
#![allow(unsafe_code)]

use super::close_group::{CloseGroup, GroupMember};
use crate::{
    address::AddressVector,
    completion::CompletionQueue,
    discovery::{Info, ProgressModel},
    domain::Domain,
    error::{Error, Result},
    ffi::fid::Fid,
    sync::{Handle, Shareable, Threading, WeakHandle, lock::Guarded},
};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Endpoint,
    Transmit,
    Receive,
    SharedReceive,
}

/// The part of `Bindings` that concerns contexts.
pub(crate) struct Sharing<M: Threading> {
    pub(super) part: Part,
    pub(super) member_of: Option<GroupMember<M>>,
    pub(crate) transmit: Option<Handle<SharedTransmit<M>, M>>,
    pub(crate) receive: Option<SharedReceive<M>>,
}

impl<M: Threading> Default for Sharing<M> {
    fn default() -> Self {
        Self {
            part: Part::Endpoint,
            member_of: None,
            transmit: None,
            receive: None,
        }
    }
}

pub(crate) struct SharedTransmit<M: Threading> {
    /// Its endpoints share their lock through this.
    pub(super) lock: Guarded<(), M>,
    pub(crate) fid: Arc<Fid>,
    pub(crate) domain: Domain<M>,
}

// SAFETY: only its endpoints use the context, under `lock`.
unsafe impl<M: Threading> Shareable for SharedTransmit<M> {}

/// What the endpoints of a shared receive context need of it.
pub(crate) struct SharedReceive<M: Threading> {
    pub(super) fid: Arc<Fid>,
    pub(super) group: WeakHandle<CloseGroup, M>,
    /// A receive completes in the queue of the endpoint that its message came through, and names a
    /// peer of that one.
    pub(crate) queue: CompletionQueue<M>,
    pub(crate) vector: Option<AddressVector<M>>,
}

impl<M: Threading> Clone for SharedReceive<M> {
    fn clone(&self) -> Self {
        let Self {
            fid,
            group,
            queue,
            vector,
        } = self;
        Self {
            fid: fid.clone(),
            group: group.clone(),
            queue: queue.clone(),
            vector: vector.clone(),
        }
    }
}

/// Opens a group's ports only where they can be closed.
pub(super) fn check_can_close(domain: &Info, what: &str) -> Result<()> {
    if domain.quirks().contexts_close_together
        && domain.data_progress() != Some(ProgressModel::Manual)
    {
        return Err(Error::unsupported(format!(
            "the progress thread of {} would use {what} while it closes; ask for `ProgressModel::Manual` in the hints",
            domain.provider()
        )));
    }
    Ok(())
}

impl<M: Threading> Sharing<M> {
    /// The shared contexts that an endpoint is bound to.
    pub(super) fn contexts(&self) -> impl Iterator<Item = &Arc<Fid>> {
        self.transmit
            .iter()
            .map(|shared| &shared.fid)
            .chain(self.receive.iter().map(|shared| &shared.fid))
    }
}

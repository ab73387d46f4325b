//! The last step of closing an endpoint.

use super::{
    bindings::Bindings,
    close_group::{GroupMember, Parked},
    side::Side,
};
use crate::{
    engine::State,
    ffi::fid::Fid,
    provider::shm::neighbours::{self, Member},
    sync::{Handle, Threading, debug},
};
use std::sync::Arc;

/// Closes the endpoint when its last holder lets go: the port, or a lane in which operations
/// linger.
pub(super) struct Remains<M: Threading> {
    fid: Arc<Fid>,
    member: Option<Member>,
    sides: [Side<M>; 2],
    pub(super) bindings: Bindings<M>,
}

impl<M: Threading> Remains<M> {
    pub(super) fn new(
        fid: &Arc<Fid>,
        sides: [&Side<M>; 2],
        member: Option<Member>,
        bound: Bindings<M>,
    ) -> Handle<Self, M> {
        let sides = sides.map(|side| Side {
            queue: side.queue.clone(),
            lane: side.lane,
        });
        Handle::new(Self {
            fid: fid.clone(),
            member,
            sides,
            bindings: bound,
        })
    }

    /// Stops all calls on the endpoint, and gives it to be closed. `None` if the process is not
    /// usable.
    fn seal(&self) -> Option<&Fid> {
        self.sides[0].queue.process.is_usable().then(|| {
            for side in &self.sides {
                side.queue.briefly(|state| state.seal(side.lane));
            }
            for side in &self.sides {
                side.queue.prepare_for_close();
            }
            &*self.fid
        })
    }
}

impl<M: Threading> Drop for Remains<M> {
    fn drop(&mut self) {
        if self.seal().is_none() {
            // As when a port is dropped: a group can let go of it here.
            return std::mem::forget(self.fid.clone());
        }
        let any = |ask: fn(&mut State, u32) -> bool| {
            self.sides
                .iter()
                .any(|side| side.queue.briefly(|state| ask(state, side.lane)))
        };
        let is_closed = match &self.member {
            _ if any(State::must_leak) => {
                std::mem::forget(self.fid.clone());
                false
            }
            // A parked endpoint has no operations under way, since each would have made it linger.
            Some(member) => neighbours::close_or_park(&self.fid, member)
                .is_ok_and(|is_closed| is_closed || !any(|state, lane| state.has_ended(lane))),
            None => self.fid.close().is_ok(),
        };
        debug!(
            "an endpoint of {:?} {}",
            self.sides[0].queue.domain,
            if is_closed {
                "has closed"
            } else {
                "stays open, since closing it could crash"
            }
        );
        for side in &self.sides {
            side.queue.with(|state| state.bury(side.lane, is_closed));
        }
        if !is_closed && self.member.is_some() {
            // Its queues can still progress it, so its neighbours must stay parked.
            std::mem::forget(self.bindings.vector.clone());
        }
        for each in self
            .bindings
            .sharing
            .member_of
            .iter()
            .filter(|_| !is_closed)
        {
            GroupMember::leak(each);
        }
    }
}

impl<M: Threading> Parked for Handle<Remains<M>, M> {
    fn seal(&self) -> Option<&Fid> {
        Remains::seal(self)
    }
}

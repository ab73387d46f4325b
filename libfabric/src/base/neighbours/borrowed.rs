//! The shm endpoints that efa opens behind its own. They cannot be reached, so their faults can only be kept away from.

use super::{Member, Name, Registry};
use crate::base::{
    error::{Error, ErrorKind, Result},
    shm_file, verbs,
};

#[derive(Clone)]
pub(crate) struct Borrowed {
    pub(crate) file: Name,
    /// The quirk `mislocates_neighbours`.
    pub(crate) crashes_on_replies: bool,
    /// The quirk `discards_into_sender`.
    pub(crate) must_outlast_receivers: bool,
}

impl Registry {
    /// For a provider that `borrows_shm`: fails if `vector` could not safely hold `name`.
    pub(super) fn check_borrower(&self, vector: u64, name: &[u8]) -> Result<()> {
        let Some(borrowed) = self.borrowers.get(name) else {
            // An option can turn shm off for an endpoint, and with it for its vector.
            let is_off = || self.endpoints.iter().any(|(own, &id)| id == vector && !self.borrowers.contains_key(own));
            // shm would give its number to the next peer too.
            if verbs::is_efa_neighbour(name) && shm_file::behind_efa(name).is_none() && !is_off() {
                return Err(Error::new(
                    ErrorKind::Unreachable,
                    "that endpoint is on this host, and has closed or has no shm; if that is turned off, turn it off here too",
                ));
            }
            return Ok(());
        };
        let Some(its_vector) = self.endpoints.get(name) else {
            return Err(Error::new(ErrorKind::Unreachable, "that endpoint was one of this process, and has closed"));
        };
        if borrowed.crashes_on_replies && self.others_held(*its_vector, name).any(|holder| holder == vector) {
            return Err(Error::unsupported(
                "from libfabric 2.4, efa crashes when two endpoints of one process both send to each other through shm; \
                 set FI_EFA_ENABLE_SHM_TRANSFER=0",
            ));
        }
        Ok(())
    }

    /// Whether a neighbour may write to its memory as that closes, which nothing can prevent.
    pub(super) fn must_stay_mapped(&self, member: &Member) -> bool {
        member.borrowed.as_ref().is_some_and(|borrowed| borrowed.must_outlast_receivers)
            && self.others_held(member.vector, &member.name).next().is_some()
    }

    /// The vectors of the endpoints of this process that `vector` holds, but for the one called `name`.
    fn others_held(&self, vector: u64, name: &[u8]) -> impl Iterator<Item = u64> {
        let held = self.vectors.get(&vector).into_iter().flat_map(|vector| &vector.holds);
        held.filter(move |other| ***other != *name).filter_map(|other| self.endpoints.get(other).copied())
    }
}

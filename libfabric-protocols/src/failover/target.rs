//! The side that is written to.

use super::frame::Body;
use efa::Rail;
use libfabric::{Endpoint, Result, Threading};
use std::collections::{BTreeSet, HashMap};

pub(super) struct Target<M: Threading> {
    /// For each rail, the endpoint that peers write through, and how often it has been replaced.
    ///
    /// A write that is stuck on a broken link could land when the link heals, on memory that has
    /// long held something else. Only closing its endpoint prevents that.
    endpoints: Vec<(Endpoint<M>, u64)>,
    senders: HashMap<u64, Sender>,
    /// By id, the transfers that have landed and not been taken.
    landed: HashMap<u64, usize>,
}

/// The transfers of one sender that have been counted.
#[derive(Default)]
struct Sender {
    all_below: u64,
    others: BTreeSet<u64>,
}

impl<M: Threading> Target<M> {
    pub(super) fn new(rails: &[Rail<M>]) -> Result<Self> {
        let endpoints = rails
            .iter()
            .map(|rail| Ok((Endpoint::open(rail.domain())?, 1)));
        Ok(Self {
            endpoints: endpoints.collect::<Result<_>>()?,
            senders: HashMap::new(),
            landed: HashMap::new(),
        })
    }

    /// The answer to a request, and the address that goes with it.
    pub(super) fn answer(&mut self, request: Body) -> Result<Option<(Body, Vec<u8>)>> {
        match request {
            Body::Where { rail, least, via } => {
                let Some((endpoint, epoch)) = self.endpoints.get_mut(rail as usize) else {
                    return Ok(None);
                };
                if *epoch < least {
                    *endpoint = Endpoint::open(endpoint.domain())?;
                    *epoch = least;
                }
                Ok(Some((
                    Body::Here {
                        rail,
                        epoch: *epoch,
                        via,
                    },
                    endpoint.address()?.to_bytes(),
                )))
            }
            Body::Landed {
                sender,
                transfer,
                floor,
                id,
            } => {
                let sender = self.senders.entry(sender).or_default();
                if transfer >= sender.all_below && sender.others.insert(transfer) {
                    *self.landed.entry(id).or_default() += 1;
                }
                sender.all_below = sender.all_below.max(floor);
                sender.others = sender.others.split_off(&sender.all_below);
                Ok(Some((Body::Noted { transfer }, Vec::new())))
            }
            Body::Here { .. } | Body::Noted { .. } => Ok(None),
        }
    }

    /// Takes one transfer with this id, if one has landed.
    pub(super) fn take(&mut self, id: u64) -> bool {
        let Some(count) = self.landed.remove(&id) else {
            return false;
        };
        self.landed.extend((count > 1).then_some((id, count - 1)));
        true
    }
}

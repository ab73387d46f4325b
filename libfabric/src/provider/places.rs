//! Sharing out a provider's places for unanswered transmits, so that peers that do not answer
//! cannot hold them all.

use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};

/// A transmit's endpoint, by its address, and the provider's number for its peer.
type Route = (usize, u64);

pub(crate) struct Places {
    count: usize,
    /// No other lock is taken under this one.
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_route: HashMap<Route, usize>,
}

/// It is free again once dropped.
pub(crate) struct Place {
    places: Arc<Places>,
    route: Route,
}

impl Places {
    pub(crate) fn new(count: usize) -> Arc<Self> {
        Arc::new(Self {
            count,
            taken: Mutex::default(),
        })
    }

    /// A route always gets its first place, and a quarter of all are kept for those. It gets
    /// another only while it has fewer than are left besides: of 128, the first to stall keeps 48,
    /// the next 24, and so on.
    pub(crate) fn take(self: &Arc<Self>, route: Route) -> Option<Place> {
        let mut taken = self.taken.lock();
        let spare = (self.count - self.count / 4).saturating_sub(taken.total);
        let own = taken.by_route.entry(route).or_default();
        if *own >= spare.max(1) {
            return None;
        }
        *own += 1;
        taken.total += 1;
        Some(Place {
            places: self.clone(),
            route,
        })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut taken = self.places.taken.lock();
        taken.total -= 1;
        let own = taken
            .by_route
            .get_mut(&self.route)
            .expect("a route is counted while it has a place");
        *own -= 1;
        if *own == 0 {
            taken.by_route.remove(&self.route);
        }
    }
}

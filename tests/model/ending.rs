//! The end of an episode: what is owed arrives, everything is dropped, and the books are checked.

use crate::{oracle::*, world::World};
use libfabric::*;
use std::{
    any::Any,
    collections::BTreeSet,
    time::{Duration, Instant},
};
use support::LONG;

#[derive(Debug, Default)]
pub struct Tally {
    pub buffers: usize,
    pub messages: u64,
    pub forgotten: usize,
    pub lingering: usize,
    /// Nothing happened for which docs/safety.md allows a leak.
    pub is_tidy: bool,
}

/// Whether docs/safety.md lists operations that this provider cannot close on.
pub fn can_linger(info: &Info) -> bool {
    matches!(info.provider(), "tcp" | "shm" | "sockets" | "efa")
        || info.provider().ends_with("ofi_rxm")
}

/// Whether one transmit that the provider never took costs its endpoint, as docs/safety.md says; or
/// the layer can keep the library from receiving the unread messages that closing would crash on,
/// as docs/safety.md does.
fn can_leak(info: &Info, has_layer: bool) -> bool {
    let must_receive_all =
        info.provider() == "shm" && (Version::new(1, 21)..Version::new(2, 5)).contains(&version());
    (info.provider() == "efa" && version() < Version::new(2, 6)) || (has_layer && must_receive_all)
}

impl<M: Threading> World<M> {
    /// Posts a receive for each message that has not arrived.
    pub fn receive_the_rest(&mut self) {
        let arrived: BTreeSet<_> = self
            .oracle
            .arrivals()
            .into_iter()
            .map(|(message, _)| message)
            .collect();
        for (id, (_, job)) in self.oracle.jobs.clone() {
            if let Job::Send { to, channel, .. } = job {
                if !arrived.contains(&id) && self.members.contains_key(&to) {
                    self.receive_plainly(to, channel);
                }
            }
        }
    }

    /// Receives all that was sent, and gives the endpoints that then have nothing under way but
    /// idle receives.
    fn settle(&mut self) -> BTreeSet<Node> {
        self.receive_the_rest();
        let clean: BTreeSet<Node> = self
            .members
            .keys()
            .copied()
            .filter(|&node| self.oracle.is_clean(node))
            .collect();
        let start = Instant::now();
        loop {
            self.progress();
            let is_busy = |node: &&Node| self.members[node].endpoint.flush(Duration::ZERO).is_err();
            let (busy, owed): (Vec<_>, _) =
                (clean.iter().filter(is_busy).collect(), self.oracle.owed());
            if busy.is_empty() && owed.is_empty() {
                break;
            }
            if start.elapsed() > LONG {
                let owed: Vec<_> = owed.iter().map(|id| (id, &self.oracle.jobs[id])).collect();
                let Oracle { closed, broken, .. } = &self.oracle;
                let flushes = self
                    .members
                    .iter()
                    .map(|(node, each)| (node, each.endpoint.flush(Duration::ZERO)));
                let flushes: Vec<_> = flushes.collect();
                panic!(
                    "never came: {owed:?}\nclosed: {closed:?}, broken: {broken:?}\nflushes: {flushes:?}"
                );
            }
            std::thread::yield_now();
        }
        for _ in 0..20 {
            self.progress();
        }
        self.receives.collect(&mut self.oracle);
        self.transmits.collect(&mut self.oracle);
        for node in self.members.keys().copied().collect::<Vec<_>>() {
            self.take_events(node);
        }
        clean
    }

    pub fn end(mut self, has_layer: bool) -> Tally {
        let settles = !self.oracle.expects_errors && self.random.u8(..4) > 0;
        let settled = if settles {
            self.settle()
        } else {
            BTreeSet::new()
        };
        if self.random.bool() {
            while let Some(node) = self.pick() {
                self.close(node);
            }
            self.receives.collect(&mut self.oracle);
            self.transmits.collect(&mut self.oracle);
            assert!(
                self.receives.is_empty() && self.transmits.is_empty(),
                "an operation outlasted its endpoint"
            );
        }
        let Self {
            mut random,
            oracle,
            info,
            sites,
            members,
            strays,
            receives,
            transmits,
            ..
        } = self;
        let is_all_settled = settled.len() == members.len() + oracle.closed.len();
        let mut rest: Vec<Box<dyn Any>> =
            vec![Box::new(strays), Box::new(receives), Box::new(transmits)];
        rest.extend(sites.into_iter().map(|site| Box::new(site) as _));
        rest.extend(members.into_values().map(|member| Box::new(member) as _));
        random.shuffle(&mut rest);
        drop(rest);

        oracle.check_history();
        let is_tidy = oracle.forgotten.is_empty()
            && (is_all_settled || !can_linger(&info))
            && !can_leak(&info, has_layer);
        let mut tally = Tally {
            buffers: oracle.ledger.next_id(),
            messages: oracle.messages_checked,
            is_tidy,
            ..Tally::default()
        };
        let leaked = oracle
            .ledger
            .audit(|id| format!("{:?}", oracle.jobs.get(&id)));
        assert!(
            oracle.forgotten.iter().all(|id| leaked.contains(id)),
            "a forgotten buffer was released"
        );
        tally.forgotten = oracle.forgotten.len();
        for id in leaked
            .into_iter()
            .filter(|id| !oracle.forgotten.contains(id))
        {
            let (node, job) = &oracle.jobs[&id];
            // Any endpoint that stays open keeps the regions that it could reach.
            let is_excused = if matches!(job, Job::Region) {
                !is_tidy
            } else {
                !settled.contains(node)
            };
            assert!(
                is_excused && can_linger(&info),
                "buffer {id}, {job:?} on {node}, was never released"
            );
            tally.lingering += 1;
        }
        tally
    }
}

//! One episode's objects, and the steps that open and close them.

use crate::{
    held::Held,
    ledger::{Id, Lent},
    oracle::{HALF, Job, NOISE, Node, Oracle, UNTAGGED},
};
use fastrand::Rng;
use libfabric::*;
use std::{any::Any, collections::BTreeMap, time::Duration};

const MOST_OPEN: usize = 4;

/// A domain, with what its endpoints may share.
pub struct Site<M: Threading> {
    pub domain: Domain<M>,
    pub queue: CompletionQueue<M>,
    pub vector: AddressVector<M>,
    pub _thread: Option<ProgressThread>,
}

impl<M: Threading> Site<M> {
    fn open(info: &Info, random: &mut Rng) -> Result<Self> {
        let domain = Domain::open_as::<M>(info)?;
        let shared = (&domain as &dyn Any).downcast_ref::<Domain>();
        let wants_thread = random.u8(..3) == 0;
        let _thread = shared
            .filter(|_| wants_thread)
            .map(Domain::progress_thread)
            .transpose()?;
        Ok(Self {
            queue: CompletionQueue::open(&domain)?,
            vector: AddressVector::open(&domain)?,
            domain,
            _thread,
        })
    }
}

pub struct Member<M: Threading> {
    pub endpoint: Endpoint<M>,
    pub site: usize,
    pub address: Address,
    pub peers: BTreeMap<Node, Peer>,
    pub has_own_vector: bool,
    pub inbox: Option<Inbox<M>>,
    pub region: Option<(Id, MemoryRegion<u8, M>)>,
}

pub struct World<M: Threading> {
    pub random: Rng,
    pub oracle: Oracle,
    pub info: Info,
    pub sites: Vec<Site<M>>,
    pub members: BTreeMap<Node, Member<M>>,
    /// Regions whose endpoints have closed.
    pub strays: Vec<MemoryRegion<u8, M>>,
    pub receives: Held<Received<Lent<M>>, M>,
    pub transmits: Held<Lent<M>, M>,
    pub may_claim: bool,
    pub may_use_inbox: bool,
    most_open: usize,
    may_forget: bool,
    /// Endpoints, and regions, whose refusal can break a connection.
    may_close: bool,
}

impl<M: Threading> World<M> {
    pub fn new(info: &Info, seed: u64, expects_errors: bool) -> Result<Self> {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(1..=2);
        let sites = (0..count)
            .map(|_| Site::open(info, &mut random))
            .collect::<Result<_>>()?;
        // An episode without these is held to more: nothing may leak, and nothing may fail.
        let may_forget = random.u8(..4) == 0;
        let may_close = random.u8(..3) > 0;
        Ok(Self {
            sites,
            may_claim: true,
            may_use_inbox: true,
            most_open: random.usize(2..=MOST_OPEN + 1).min(MOST_OPEN),
            may_forget,
            may_close,
            random,
            oracle: Oracle {
                expects_errors,
                ..Oracle::default()
            },
            info: info.clone(),
            members: BTreeMap::new(),
            strays: Vec::new(),
            receives: Held::new(),
            transmits: Held::new(),
        })
    }

    pub fn step(&mut self) {
        let Some(node) = self.pick().filter(|_| self.members.len() > 1) else {
            return self.open();
        };
        let choice = self.random.u8(..200);
        let oracle = &mut self.oracle;
        match choice {
            0..36 => self.send(node),
            36..72 => self.receive(node),
            72..90 => self.access(node),
            90..125 => self
                .receives
                .meddle(&mut self.random, oracle, self.may_forget),
            125..165 => self
                .transmits
                .meddle(&mut self.random, oracle, self.may_forget),
            165..168 => self.borrow(node),
            168..171 if self.may_claim => self.claim(node),
            171..174 if self.may_use_inbox => self.use_inbox(node),
            174..178 => self.register(node),
            178..180 => self.remove_peer(node),
            180..183 => self.take_events(node),
            183..185 => drop(
                self.members[&node]
                    .endpoint
                    .flush(Duration::from_micros(100)),
            ),
            185..187 if self.members.len() < self.most_open => self.open(),
            187..189 if self.may_close => self.close(node),
            _ => self.progress(),
        }
    }

    pub fn pick(&mut self) -> Option<Node> {
        self.random.choice(self.members.keys().copied())
    }

    /// The value, or `None` for an error that the episode expects.
    #[track_caller]
    pub fn tolerate<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Err(error) if !self.oracle.expects_errors && error.kind() != ErrorKind::Unsupported => {
                panic!("{error}")
            }
            result => result.ok(),
        }
    }

    pub fn progress(&mut self) {
        for site in &self.sites {
            site.domain.progress().unwrap();
        }
    }

    fn open(&mut self) {
        let place = self.random.usize(..self.sites.len());
        let has_own_vector = self.random.u8(..3) > 0;
        let site = &self.sites[place];
        let mut builder = Endpoint::builder(&site.domain);
        if !has_own_vector {
            builder = builder.address_vector(&site.vector);
        }
        let opened = match self.random.u8(..4) {
            0 => builder.queue(&site.queue).open(),
            1 => CompletionQueue::open(&site.domain).and_then(|own| {
                builder
                    .transmit_queue(&site.queue)
                    .receive_queue(&own)
                    .open()
            }),
            _ => builder.open(),
        };
        let Some((address, endpoint)) =
            self.tolerate(opened.and_then(|each| Ok((each.address()?, each))))
        else {
            return;
        };
        let node = self.members.len() + self.oracle.closed.len();
        if self.info.mode().contains(Mode::RX_CQ_DATA) {
            self.oracle.unordered.insert(node);
        }
        let peers = BTreeMap::new();
        self.members.insert(
            node,
            Member {
                endpoint,
                site: place,
                address,
                peers,
                has_own_vector,
                inbox: None,
                region: None,
            },
        );
    }

    pub fn close(&mut self, node: Node) {
        let Member {
            endpoint,
            inbox,
            region,
            ..
        } = self.members.remove(&node).expect("it is open");
        self.oracle.closed.insert(node);
        if let Some((id, region)) = region {
            self.expect_refusals(id, node);
            self.strays
                .extend((self.random.bool() || !self.may_close).then_some(region));
        }
        if self.random.bool() {
            drop((endpoint, inbox))
        } else {
            drop((inbox, endpoint))
        }
    }

    /// What `from` calls `to`. Each comes to know the other.
    pub fn peer(&mut self, from: Node, to: Node) -> Option<Peer> {
        for (a, b) in [(to, from), (from, to)] {
            if let (Some(own), Some(other)) = (self.members.get(&a), self.members.get(&b)) {
                if !own.peers.contains_key(&b) {
                    let peer = self.tolerate(own.endpoint.insert(&other.address))?;
                    self.members.get_mut(&a)?.peers.insert(b, peer);
                }
            }
        }
        self.members[&from].peers.get(&to).copied()
    }

    fn remove_peer(&mut self, node: Node) {
        let member = self.members.get_mut(&node).expect("it is open");
        let Some(other) = self.random.choice(member.peers.keys().copied()) else {
            return;
        };
        let peer = member.peers.remove(&other).expect("it is a peer");
        member.endpoint.address_vector().remove(peer).unwrap();
        if member.has_own_vector && !member.peers.values().any(|&same| same == peer) {
            let refusal = member.endpoint.send(peer, b"late").post().unwrap_err();
            assert!(
                refusal.kind() == ErrorKind::InvalidInput || self.oracle.expects_errors,
                "{refusal}"
            );
        }
    }

    /// Gives the endpoint a region, or drops the one that it has.
    pub fn register(&mut self, node: Node) {
        let member = self.members.get_mut(&node).expect("it is open");
        if let Some((id, _)) = member.region.take_if(|_| self.may_close) {
            return self.expect_refusals(id, node);
        }
        if member.region.is_none() {
            let guard = self
                .oracle
                .ledger
                .lend(&[&NOISE[..HALF], &[0; HALF]].concat());
            let id = guard.id;
            self.oracle.jobs.insert(id, (node, Job::Region));
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            let region = MemoryRegion::new(&member.endpoint, &guard.into_memory(), access);
            self.members.get_mut(&node).expect("it is open").region =
                self.tolerate(region).map(|region| (id, region));
        }
    }

    /// Accesses to a region may still be on their way when it goes.
    fn expect_refusals(&mut self, region: Id, owner: Node) {
        for (_, (from, job)) in self.oracle.jobs.range(region..) {
            if matches!(*job, Job::Fetch { to, .. } | Job::Write { to, .. } if to == owner) {
                self.oracle.broken.extend([(*from, owner), (owner, *from)]);
            }
        }
    }

    fn use_inbox(&mut self, node: Node) {
        let member = self.members.get_mut(&node).expect("it is open");
        let Some(inbox) = &mut member.inbox else {
            if self.random.u8(..3) == 0 {
                self.oracle.unordered.insert(node);
                let opened = member.endpoint.inbox(UNTAGGED.longest).buffers(2).open();
                self.members.get_mut(&node).expect("it is open").inbox = self.tolerate(opened);
            }
            return;
        };
        match inbox.try_message() {
            Ok(Some(message)) => {
                let id = self
                    .oracle
                    .check_message(node, &message, None, message.data());
                self.oracle.from_inboxes.extend(id);
            }
            Ok(None) => drop(member.inbox.take_if(|_| self.random.u8(..4) == 0)),
            Err(error) => assert!(!self.oracle.is_clean(node), "the inbox failed: {error}"),
        }
    }

    pub fn take_events(&mut self, node: Node) {
        let endpoint = &self.members[&node].endpoint;
        for queue in [endpoint.receive_queue(), endpoint.transmit_queue()] {
            for event in std::iter::from_fn(|| queue.try_event()).take(100) {
                if let Event::RemoteWrite { data, .. } = event {
                    assert!(
                        self.oracle.immediates.remove(&data),
                        "immediate data {data} came twice, or was not sent"
                    );
                }
            }
        }
    }
}

//! A group of rails, its address and its peers.

use super::{MOST_RAILS, arrivals::Arrivals, check_count, on_rail, stored::Stored};
use crate::{ForkPolicy, domain::is_efa, invalid};
use libfabric::{
    Address, Caps, Domain, Endpoint, EndpointOption, Error, ErrorKind, Info, Mode, Op, OpResult,
    OptionValue, Outcome, Peer, Received, Result, Shared, Threading, extension::Setting,
};
use parking_lot::Mutex;
use std::{
    fmt,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

const DEFAULT_STRIPE_SIZE: usize = 128 << 10;
/// How many notices can land on a rail between two polls, where each takes a receive. More wait at
/// the sender.
const NOTICE_RECEIVES: usize = 64;

/// Several network interfaces, of any provider, used as one. Large reads and writes are cut into a
/// stripe for each rail, and small ones take turns. Rail *i* talks to a peer's rail *i*, so all
/// groups must have as many.
///
/// ```
/// use efa::{RailRegion, Rails};
/// use libfabric::{Access, Caps, Hints, Memory};
/// use std::time::Duration;
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::MSG | Caps::RMA).loopback().first()?;
/// let rails = Rails::open(&[info.clone(), info])?;
/// let itself = rails.insert(&rails.address()?)?;
///
/// let source = RailRegion::new(&rails, &Memory::from_vec(vec![7u8; 1 << 20]), Access::empty())?;
/// let target = RailRegion::new(&rails, &Memory::zeroed(1 << 20)?, Access::REMOTE_WRITE)?;
/// rails.write(&itself, &source.slice(..)?, &target.remote()).notify(5).wait()?;
/// rails.wait_landed(5, 1, Duration::from_secs(30))?;
/// assert!(target.memory().to_vec(..)? == source.memory().to_vec(..)?);
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Rails<M: Threading = Shared> {
    pub(super) rails: Vec<Rail<M>>,
    pub(super) domains: Arc<[Domain<M>]>,
    pub(super) stripe_size: usize,
    /// The rail on which the next operation starts.
    pub(super) turn: AtomicUsize,
    pub(super) arrivals: Mutex<Arrivals>,
}

/// One domain, with an endpoint for the group's reads and writes and one for the program's
/// messages. Each has a queue and an address vector of its own in that domain.
#[derive(Debug)]
pub struct Rail<M: Threading = Shared> {
    _notice_receives: Vec<Op<Received<Vec<u8>>, M>>,
    data: Endpoint<M>,
    control: Endpoint<M>,
}

/// Collects what must be chosen before a group opens.
///
/// ```
/// use libfabric::{Caps, Hints, Local};
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::RMA).loopback().first()?;
/// let rails = efa::Rails::builder(&[info.clone(), info]).stripe_size(1 << 20).open_as::<Local>()?;
/// assert_eq!(rails.address()?.rail_count(), 2);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "nothing is opened until `open`"]
pub struct RailsBuilder {
    infos: Vec<Info>,
    policy: ForkPolicy,
    stripe_size: usize,
    settings: Vec<Setting>,
}

/// Where all the endpoints of a group are.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RailAddress(Vec<[Address; 2]>);

/// Another group, as a peer of each endpoint of this one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct RailPeer(pub(super) Arc<[[Peer; 2]]>);

impl Rails<Shared> {
    /// Opens a rail on each of `infos`, from 1 to 64, which need [`Caps::RMA`]. Those on EFA get an
    /// [`efa::Domain`](crate::Domain).
    #[track_caller]
    pub fn open(infos: &[Info]) -> Result<Self> {
        Self::open_as(infos)
    }

    /// Opens a group in the threading mode `M`.
    #[track_caller]
    pub fn open_as<M: Threading>(infos: &[Info]) -> Result<Rails<M>> {
        Self::builder(infos).open_as()
    }

    /// For a group with options, a fork policy or another size of stripe.
    pub fn builder(infos: &[Info]) -> RailsBuilder {
        let policy = ForkPolicy::default();
        let stripe_size = DEFAULT_STRIPE_SIZE;
        RailsBuilder {
            infos: infos.to_vec(),
            policy,
            stripe_size,
            settings: Vec::new(),
        }
    }
}

impl RailsBuilder {
    /// What to do if a later `fork` would abort.
    pub fn fork_policy(mut self, policy: ForkPolicy) -> Self {
        self.policy = policy;
        self
    }

    /// An operation takes a rail for each so many bytes, up to all of them. The default is 128 KiB.
    pub fn stripe_size(mut self, bytes: usize) -> Self {
        self.stripe_size = bytes;
        self
    }

    /// Sets an option on every endpoint.
    pub fn option<T: OptionValue>(mut self, option: EndpointOption<T>, value: T) -> Self {
        self.settings.push(Setting::new(option, value));
        self
    }

    /// Opens the domains and their endpoints.
    #[track_caller]
    pub fn open(self) -> Result<Rails> {
        self.open_as()
    }

    /// Like [`open`](Self::open), in the threading mode `M`.
    #[track_caller]
    pub fn open_as<M: Threading>(self) -> Result<Rails<M>> {
        if !(1..=MOST_RAILS).contains(&self.infos.len()) {
            return Err(invalid(format!(
                "a group has from 1 to {MOST_RAILS} rails, not {}",
                self.infos.len()
            )));
        }
        if self.stripe_size == 0 {
            return Err(invalid("a stripe cannot be empty"));
        }
        let mut rails = Vec::new();
        for (index, info) in self.infos.iter().enumerate() {
            rails.push(
                self.open_rail(info)
                    .map_err(|error| on_rail(index, info, error))?,
            );
        }
        Ok(Rails {
            domains: rails.iter().map(|rail| rail.domain().clone()).collect(),
            rails,
            stripe_size: self.stripe_size,
            turn: AtomicUsize::new(0),
            arrivals: Mutex::default(),
        })
    }

    #[track_caller]
    fn open_rail<M: Threading>(&self, info: &Info) -> Result<Rail<M>> {
        if !info.caps().contains(Caps::RMA) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a rail needs FI_RMA in its hints",
            ));
        }
        let domain = match is_efa(info) {
            true => crate::Domain::open_with_as(info, self.policy)?.into(),
            false => Domain::open_as::<M>(info)?,
        };
        let open = || {
            self.settings
                .iter()
                .fold(Endpoint::builder(&domain), |builder, setting| {
                    setting.apply(builder)
                })
                .open()
        };
        let data = open()?;
        let control = open()?;
        // The core posts such a receive again whenever immediate data has taken it.
        let count = if info.mode().contains(Mode::RX_CQ_DATA) {
            NOTICE_RECEIVES
        } else {
            0
        };
        let receives = (0..count)
            .map(|_| data.recv(vec![0]).post())
            .collect::<Result<_, _>>()?;
        Ok(Rail {
            _notice_receives: receives,
            data,
            control,
        })
    }
}

impl<M: Threading> Rails<M> {
    /// The rails, in the order of the infos that they were opened from.
    pub fn rails(&self) -> &[Rail<M>] {
        &self.rails
    }

    /// Where this group is.
    pub fn address(&self) -> Result<RailAddress> {
        self.on_each(|_, rail| Ok([rail.data.address()?, rail.control.address()?]))
            .map(RailAddress)
    }

    /// Makes another group a peer. On `efa-direct`, it must insert this one too before it is read
    /// or written.
    pub fn insert(&self, address: &RailAddress) -> Result<RailPeer> {
        check_count("the peer", address.0.len(), self.rails.len())?;
        let peers = self.on_each(|index, rail| {
            let [data, control] = &address.0[index];
            Ok([rail.data.insert(data)?, rail.control.insert(control)?])
        });
        Ok(RailPeer(peers?.into()))
    }

    /// Polls every rail once, for a group that is only the target of others.
    pub fn progress(&self) -> Result<()> {
        self.domains.iter().try_for_each(Domain::progress)
    }

    /// Like [`Op::wait_timeout`], and keeps every rail moving: for a control message that a peer
    /// sends only after its reads or writes have been served.
    pub fn wait_for<T: Outcome>(&self, op: Op<T, M>, timeout: Duration) -> OpResult<T> {
        // Whatever ends this wait, the operation's own says it too.
        let _ = libfabric::wait_until(&self.domains, Some(timeout), || op.is_done().then_some(()));
        op.wait_timeout(Duration::ZERO)
    }

    /// Runs `work` on each rail, up to the first error, which is given the rail's name.
    pub(super) fn on_each<R>(
        &self,
        mut work: impl FnMut(usize, &Rail<M>) -> Result<R>,
    ) -> Result<Vec<R>> {
        let rails = self.rails.iter().enumerate();
        rails
            .map(|(index, rail)| {
                work(index, rail).map_err(|error| on_rail(index, rail.data.info(), error))
            })
            .collect()
    }
}

impl<M: Threading> Rail<M> {
    /// The domain of both endpoints.
    pub fn domain(&self) -> &Domain<M> {
        self.data.domain()
    }

    /// The endpoint of the group's reads and writes. Its receives, and its queue's events, are the
    /// group's.
    pub fn data(&self) -> &Endpoint<M> {
        &self.data
    }

    /// The endpoint for the program's own messages, which do not queue behind the stripes.
    pub fn control(&self) -> &Endpoint<M> {
        &self.control
    }
}

impl RailPeer {
    /// The peer of [`Rail::data`] on this rail.
    ///
    /// # Panics
    /// If the group has no such rail.
    pub fn data(&self, rail: usize) -> Peer {
        self.0[rail][0]
    }

    /// The peer of [`Rail::control`] on this rail.
    ///
    /// # Panics
    /// If the group has no such rail.
    pub fn control(&self, rail: usize) -> Peer {
        self.0[rail][1]
    }
}

const STORED: Stored = Stored {
    what: "a rail group's address",
    magic: *b"RA",
};

impl RailAddress {
    /// The number of rails.
    pub fn rail_count(&self) -> usize {
        self.0.len()
    }

    /// The address of each rail's [`Rail::control`].
    pub fn controls(&self) -> impl Iterator<Item = &Address> {
        self.0.iter().map(|[_, control]| control)
    }

    /// A versioned form with checksums, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        STORED.join(self.0.as_flattened().iter().map(Address::to_bytes))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parts = STORED.split(bytes, Address::from_bytes)?;
        let pair = |pair: &[Address]| pair.to_vec().try_into().map_err(|_| STORED.damaged());
        Ok(Self(parts.chunks(2).map(pair).collect::<Result<_>>()?))
    }
}

impl<M: Threading> fmt::Debug for Rails<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rails").field(&self.domains).finish()
    }
}

impl fmt::Debug for RailsBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RailsBuilder")
            .field("rails", &self.infos.len())
            .finish_non_exhaustive()
    }
}

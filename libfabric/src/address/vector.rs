//! The address vector.
#![allow(unsafe_code)]

use super::{
    Address, Peer,
    peer::{PeerTable, Peers},
};
use crate::{
    discovery::{AddressFormat, Caps, EndpointType, Info, Limit},
    domain::Domain,
    error::{Error, ErrorKind, Result},
    ffi::fid::{Fid, Locking},
    provider::{
        Liveness,
        efa::{self, ShmVector},
        shm::{
            PeerMap, names,
            neighbours::{self, Tether},
        },
        sockets::Roster,
    },
    sync::{Handle, Shareable, Shared, Threading, clone_handle, unique_id},
};
use libfabric_sys as sys;
use std::{ffi::c_void, fmt, ptr, sync::Arc};

/// The peers that one or more endpoints can talk to.
///
/// [`Endpoint::open`](crate::Endpoint::open) makes one of its own. Share one so that a [`Peer`] is
/// good on several endpoints.
///
/// ```
/// use libfabric::{AddressVector, Domain, Endpoint, Hints};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// let peers = AddressVector::open(&domain)?;
/// let endpoint = Endpoint::builder(&domain).address_vector(&peers).open()?;
/// let itself = peers.insert(&endpoint.address()?)?;
/// assert_eq!(peers.address(itself)?, endpoint.address()?);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias = "fid_av")]
pub struct AddressVector<M: Threading = Shared>(pub(crate) Handle<VectorInner<M>, M>);
clone_handle!(AddressVector);

pub(crate) struct VectorInner<M: Threading> {
    pub(crate) id: u64,
    pub(crate) peers: Arc<PeerTable>,
    pub(crate) fid: Arc<Fid>,
    pub(crate) slots: Option<Arc<PeerMap>>,
    pub(crate) roster: Option<Arc<Roster>>,
    pub(crate) shm: Option<ShmVector>,
    tether: Option<Arc<Tether>>,
    pub(crate) domain: Domain<M>,
}

// SAFETY: the peers and the provider's vector change only under all the domain's locks.
unsafe impl<M: Threading> Shareable for VectorInner<M> {}

impl<M: Threading> AddressVector<M> {
    /// Opens an empty vector of the provider's default size, which `FI_UNIVERSE_SIZE` sets.
    #[doc(alias = "fi_av_open")]
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        Self::with_capacity(domain, 0)
    }

    /// Opens an empty vector that expects this many peers.
    pub fn with_capacity(domain: &Domain<M>, peers: usize) -> Result<Self> {
        Self::open_with(
            domain,
            sys::fi_av_attr {
                count: peers,
                ..Default::default()
            },
        )
    }

    pub(crate) fn open_with(domain: &Domain<M>, mut attributes: sys::fi_av_attr) -> Result<Self> {
        const MOST: usize = 1 << 24;
        domain.0.check()?;
        if attributes.count > MOST {
            return Err(Error::invalid(format!(
                "a vector expects at most {MOST} peers, not {}",
                attributes.count
            )));
        }
        attributes.type_ = domain
            .info()
            .address_vector_type()
            .map_or(sys::FI_AV_TABLE, |kind| kind as _);
        attributes.rx_ctx_bits = context_bits(domain.info());
        let is_directed = domain.info().caps().contains(Caps::DIRECTED_RECV);
        let has_roster = is_directed && domain.0.quirks().strangers_match_any_source;
        attributes.count = attributes
            .count
            .max(if has_roster { Roster::CAPACITY } else { 0 });
        let id = unique_id();
        // No address, and nothing else's context.
        let context = ptr::without_provenance_mut(!id as usize);
        // SAFETY: the domain is open, and `fi_av_open` stores a new vector when it succeeds.
        let fid = unsafe {
            let open = |out| sys::fi_av_open(domain.as_raw(), &mut attributes, out, context);
            domain.0.fid.open("fi_av_open", Locking::Exclusive, open)
        }?;
        let shm = if borrows_shm(domain.info()) {
            // SAFETY: the vector is new, and has a context of its own.
            unsafe { ShmVector::detach(&domain.0.fid, &fid) }?
        } else {
            None
        };
        // The provider registers each peer's file with the accelerator as it maps it.
        let chooses_slots =
            domain.0.quirks().names_files && !domain.info().caps().contains(Caps::HMEM);
        let slots = if chooses_slots {
            // SAFETY: the vector is new, and is shm's.
            unsafe { PeerMap::take_over(&fid) }?
        } else {
            None
        };
        let peers = Arc::new(Peers::table(slots.clone()));
        let tether = domain.0.new_tether();
        if let Some(tether) = &tether {
            neighbours::add_vector(id, tether)?;
        }
        let fid = Arc::new(fid);
        let roster = has_roster.then(|| Roster::new(&fid));
        let inner = VectorInner {
            id,
            peers,
            fid,
            slots,
            roster,
            shm,
            tether,
            domain: domain.clone(),
        };
        Ok(Self(Handle::new(inner)))
    }

    /// Makes `address` a peer. Nothing is sent yet. Inserting it again gives the same peer.
    ///
    /// On shm, the endpoint must be open by now; otherwise it is
    /// [`Unreachable`](ErrorKind::Unreachable).
    #[doc(alias = "fi_av_insert")]
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        let vector = &*self.0;
        vector.domain.0.check()?;
        check_reachable(vector.domain.info(), address)?;
        if let Some(slots) = &vector.slots {
            return self.insert_in_slot(slots, address);
        }
        let insert = |is_neighbour| {
            self.edit(|peers| {
                let most = vector
                    .domain
                    .0
                    .quirks()
                    .most_peers
                    .filter(|&most| peers.known() >= most);
                let is_first = peers.known() == 0;
                let peer = peers.insert(address, || match most {
                    Some(most) => Err(Error::new(
                        ErrorKind::Exhausted,
                        format!("the provider takes {most} peers"),
                    )),
                    None if vector.domain.0.quirks().needs_live_peers => {
                        vector.announce_live(address, is_first, is_neighbour)
                    }
                    None if borrows_shm(vector.domain.info()) => vector.announce_past_shm(address),
                    None => vector.announce(address),
                })?;
                peers.watch(peer, || vector.liveness(address));
                Ok(peer)
            })
        };
        match vector.tether {
            Some(_) => neighbours::inserting(vector.id, address.as_raw_bytes(), insert),
            None => insert(false),
        }
    }

    /// The peer that stands for one receive context of `peer`, a
    /// [`ScalableEndpoint`](crate::ScalableEndpoint). It is removed with `peer`. This needs
    /// [`Caps::NAMED_RX_CTX`].
    ///
    /// Nothing tells how many contexts `peer` has, and a transmit to one that it lacks may never
    /// complete.
    #[doc(alias = "fi_rx_addr")]
    pub fn receive_context(&self, peer: Peer, index: usize) -> Result<Peer> {
        let info = self.0.domain.info();
        let bits = context_bits(info);
        let most = info.limit(Limit::ScalableReceiveContexts);
        if bits == 0 {
            return Err(Error::unsupported(format!(
                "naming a receive context needs FI_NAMED_RX_CTX, which {info} lacks"
            )));
        }
        if index >= most {
            return Err(Error::invalid(format!(
                "an endpoint has at most {most} receive contexts, so no number {index}"
            )));
        }
        self.edit(|peers| {
            // SAFETY: it only computes.
            peers.context(peer, |raw| unsafe {
                sys::fi_rx_addr(raw, index as _, bits)
            })
        })
    }

    /// Undoes one [`insert`](Self::insert). After the last, `peer` is refused, even if its address
    /// is inserted again.
    ///
    /// Operations under way go on. On shm, the peer's place is free once it has closed and its
    /// messages have been received. Other providers keep its entry until the vector closes, because
    /// several crash or lose completions when one is removed.
    #[doc(alias = "fi_av_remove")]
    pub fn remove(&self, peer: Peer) -> Result<()> {
        self.edit(|peers| peers.remove(peer))?;
        self.0
            .slots
            .as_ref()
            .map_or(Ok(()), |slots| self.release_slots(slots))
    }

    /// The address that `peer` stands for.
    #[doc(alias = "fi_av_lookup")]
    pub fn address(&self, peer: Peer) -> Result<Address> {
        self.read(|peers| peers.address(peer).cloned())
    }

    /// The provider's number for `peer`, for calls through `as_raw`.
    pub fn raw_peer(&self, peer: Peer) -> Result<sys::fi_addr_t> {
        self.read(|peers| peers.checked_route(peer))
    }

    /// The domain that the vector belongs to.
    pub fn domain(&self) -> &Domain<M> {
        &self.0.domain
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut sys::fid_av {
        self.0.fid.raw()
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&Peers) -> Result<R>) -> Result<R> {
        self.0.domain.0.check()?;
        let _held = self.0.fid.locks().control();
        // SAFETY: the domain's control lock is held.
        read(unsafe { self.0.peers.read() })
    }

    pub(super) fn edit<R>(&self, edit: impl FnOnce(&mut Peers) -> Result<R>) -> Result<R> {
        self.0.domain.0.check()?;
        // SAFETY: the locks are those of the table's domain.
        self.0
            .fid
            .exclusively(|exclusive| edit(unsafe { self.0.peers.write(exclusive) }))
    }
}

impl<M: Threading> VectorInner<M> {
    fn liveness(&self, address: &Address) -> Option<Liveness> {
        let info = self.domain.info();
        let address = address.as_raw_bytes();
        if info.quirks().is_probed_by_device && info.endpoint_type() == EndpointType::Rdm {
            return efa::liveness(info.domain_name(), address);
        }
        Liveness::new(info.quirks().probe?, address)
    }

    /// For a provider that maps a peer's file as it is inserted. Call it exclusively.
    fn announce_live(
        &self,
        address: &Address,
        is_first: bool,
        is_neighbour: bool,
    ) -> Result<sys::fi_addr_t> {
        let file = String::from_utf8_lossy(names::file_of(address.as_raw_bytes()));
        let check_live = || match names::is_endpoint(address.as_raw_bytes()) {
            true => Ok(()),
            false => Err(not_open(address)),
        };
        check_live()?;
        if is_first && self.domain.0.quirks().blames_first_peer {
            // The same file under another name takes the number that strangers are given.
            self.announce(&Address::from_raw_bytes(
                AddressFormat::STR,
                format!("?://{file}\0").as_bytes(),
            )?)?;
        }
        let raw = if is_neighbour && self.domain.0.quirks().mislocates_neighbours {
            // Under another name it is mapped afresh, as any other process's is. What it sends
            // bears its own name.
            let alias = Address::from_raw_bytes(
                AddressFormat::STR,
                format!("fi_shm:///{file}\0").as_bytes(),
            )?;
            let raw = self.announce(&alias)?;
            self.announce_as(address, Some(raw)).map(|_| raw)?
        } else {
            self.announce(address)?
        };
        // If it closed meanwhile, the provider may give this number to the next peer.
        check_live().map(|()| raw)
    }

    /// For a provider that `borrows_shm`. Call it exclusively.
    fn announce_past_shm(&self, address: &Address) -> Result<sys::fi_addr_t> {
        let quirks = self.domain.0.quirks();
        if !M::SHARED && quirks.is_undone_by_a_miss && quirks.transmits_to_foreign_shm {
            efa::check_needs_no_shm(address.as_raw_bytes())?;
        }
        match &self.shm {
            // SAFETY: the vector is open and ours alone.
            Some(shm) => unsafe { shm.insert(address.as_raw_bytes(), || self.announce(address)) },
            None => efa::check_is_no_neighbour(address.as_raw_bytes())
                .and_then(|()| self.announce(address)),
        }
    }

    /// Call it exclusively.
    fn announce(&self, address: &Address) -> Result<sys::fi_addr_t> {
        match self.roster.as_ref().zip(address.socket_address()) {
            Some((roster, socket)) => roster.number(socket, || self.announce_as(address, None)),
            None => self.announce_as(address, None),
        }
    }

    /// Call it exclusively. Messages from `address` will be said to come from `source`.
    fn announce_as(
        &self,
        address: &Address,
        source: Option<sys::fi_addr_t>,
    ) -> Result<sys::fi_addr_t> {
        let padded = address.padded();
        let mut raw = source.unwrap_or(sys::FI_ADDR_NOTAVAIL);
        let flags = source.map_or(0, |_| sys::FI_AV_USER_ID);
        let bytes = padded.as_ptr().cast::<c_void>();
        let is_indirect = address.format() == AddressFormat::STR
            && !self.domain.0.quirks().takes_strings_in_place;
        let list = if is_indirect {
            (&raw const bytes).cast()
        } else {
            bytes
        };
        // SAFETY: the vector is open and ours alone; the address is valid for its format, with
        // zeros after it.
        let count =
            unsafe { sys::fi_av_insert(self.fid.raw(), list, 1, &mut raw, flags, ptr::null_mut()) };
        match count {
            1 if raw != sys::FI_ADDR_NOTAVAIL => Ok(raw),
            ..=-1 => Err(Error::from_code("fi_av_insert", count).context(address)),
            _ => Err(Error::from_code("fi_av_insert", libc::ENOSPC)
                .context(address)
                .with_note(
                    "the address vector is full, or the provider does not accept the address",
                )),
        }
    }
}

pub(super) fn not_open(address: &Address) -> Error {
    Error::new(
        ErrorKind::Unreachable,
        format!("{address} is not an open endpoint on this host"),
    )
}

fn borrows_shm(info: &Info) -> bool {
    info.quirks().borrows_shm && info.endpoint_type() == EndpointType::Rdm
}

/// How many bits of a peer's number name its receive context.
fn context_bits(info: &Info) -> i32 {
    let most = if info.caps().contains(Caps::NAMED_RX_CTX) {
        info.limit(Limit::ScalableReceiveContexts)
    } else {
        0
    };
    (usize::BITS - most.saturating_sub(1).leading_zeros()) as i32
}

/// Fails unless an endpoint opened from `info` could talk to `address`.
pub(crate) fn check_reachable(info: &Info, address: &Address) -> Result<()> {
    let own = info
        .source_socket_address()
        .map_or(info.address_format(), |own| Address::from(own).format());
    let is_either = own.is_ip()
        && !matches!(
            own,
            AddressFormat::SOCKADDR_IN | AddressFormat::SOCKADDR_IN6
        );
    let has_own_length = info
        .source_bytes()
        .is_none_or(|own| own.len() == address.as_raw_bytes().len());
    let problem = match address.socket_address() {
        _ if address.format() != own && !(is_either && address.format().is_ip()) => {
            format!("{} uses {own} addresses", info.provider())
        }
        Some(socket) if socket.port() == 0 || socket.ip().is_unspecified() => {
            "it names no host or no port".into()
        }
        Some(socket) if info.is_loopback() && !socket.ip().is_loopback() => {
            "the hints asked for loopback".into()
        }
        None if own != AddressFormat::STR && !has_own_length => "it has the wrong length".into(),
        _ => return Ok(()),
    };
    Err(Error::invalid(format!(
        "{address} cannot be a peer: {problem}"
    )))
}

impl<M: Threading> fmt::Debug for AddressVector<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressVector")
            .field("id", &self.0.id)
            .field("domain", &self.0.domain)
            .finish()
    }
}

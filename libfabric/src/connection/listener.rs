//! Waiting for requests to connect.

use super::{
    ConnectionRequest, check_connects,
    passive::Passive,
    watchers::{Watch, Watchers, try_once},
};
use crate::{
    address::Address,
    discovery::Info,
    domain::Domain,
    error::{Error, Result},
    progress::{
        drivers::{Attendance, Progress},
        sleep::Sleep,
    },
    sync::{Handle, Shareable, Shared, Threading, WeakHandle, clone_handle},
};
use libfabric_sys as sys;
use parking_lot::Mutex;
use std::{collections::VecDeque, fmt, future::poll_fn, sync::Arc, time::Duration};

/// Listens for requests to connect.
///
/// It stops once its last clone, and every request that it gave, have gone. Requests not yet taken
/// are then rejected.
///
/// ```
/// use libfabric::{Connection, Domain, Hints, Listener};
/// use std::time::Duration;
///
/// let domain = Domain::open(&Hints::msg().provider("tcp").loopback().first()?)?;
/// let listener = Listener::open(&domain)?;
/// let connecting = Connection::connect(&domain, &listener.address()?, b"may I?");
/// listener.wait_request(Duration::from_secs(10))?.reject(b"not now")?;
/// assert_eq!(connecting.wait().unwrap_err().private_data(), b"not now");
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fid_pep", "fi_passive_ep", "fi_pep_bind", "fi_listen"))]
pub struct Listener<M: Threading = Shared>(Handle<Inner<M>, M>);
clone_handle!(Listener);

struct Inner<M: Threading> {
    /// Read by the domain's progress, on behalf of a watcher.
    early: Mutex<VecDeque<Result<ConnectionRequest>>>,
    passive: Arc<Passive>,
    watchers: Arc<Watchers>,
    attendance: Arc<Attendance>,
    domain: Domain<M>,
}

// SAFETY: the requests are locked, and `Passive` takes the locks for its calls.
#[allow(unsafe_code)]
unsafe impl<M: Threading> Shareable for Inner<M> {}

impl<M: Threading> Listener<M> {
    /// Listens on the domain's own address: on any free port, unless
    /// [`Hints::source`](crate::Hints::source) gave one.
    pub fn open(domain: &Domain<M>) -> Result<Self> {
        Self::listen(domain, domain.info().clone())
    }

    /// Listens on `address`. Port 0 means any that is free.
    #[doc(alias = "fi_setname")]
    pub fn bind(domain: &Domain<M>, address: &Address) -> Result<Self> {
        domain.0.check()?;
        let info = domain.info();
        let own = info
            .source_socket_address()
            .map_or(info.address_format(), |own| Address::from(own).format());
        let is_outside = info.is_loopback()
            && address
                .socket_address()
                .is_some_and(|at| !at.ip().is_loopback());
        let listener = match () {
            () if address.format() != own => {
                Err(Error::invalid(format!("{domain:?} uses {own} addresses")))
            }
            () if is_outside => Err(Error::invalid("the hints asked for loopback")),
            () => Self::listen(
                domain,
                info.with_addresses(Some(address.as_raw_bytes()), None)?,
            ),
        };
        listener.map_err(|error| error.context(format!("cannot listen on {address}")))
    }

    fn listen(domain: &Domain<M>, info: Info) -> Result<Self> {
        domain.0.check()?;
        check_connects(&info)?;
        let inner = Handle::new(Inner {
            early: Mutex::default(),
            passive: Arc::new(Passive::listen(&domain.0, info)?),
            watchers: Arc::default(),
            attendance: Arc::default(),
            domain: domain.clone(),
        });
        domain.0.drivers.add(&inner.attendance, inner.downgrade());
        Ok(Self(inner))
    }

    /// Where to connect to.
    pub fn address(&self) -> Result<Address> {
        self.0
            .domain
            .0
            .check()
            .map(|()| self.0.passive.address.clone())
    }

    /// Waits for the next request, keeping the domain moving meanwhile. `Duration::MAX` means no
    /// deadline.
    #[doc(alias("fi_eq_sread", "FI_CONNREQ"))]
    pub fn wait_request(&self, timeout: Duration) -> Result<ConnectionRequest> {
        let found = self
            .watch()
            .block(&self.0.domain.0, Some(timeout), || self.0.take())?;
        found.ok_or_else(|| Error::timed_out("no request to connect came", timeout))
    }

    /// The next request, if one has come.
    #[doc(alias = "fi_eq_read")]
    pub fn try_request(&self) -> Result<Option<ConnectionRequest>> {
        try_once(&self.0.domain.0, || self.0.take())
    }

    /// Awaits the next request. Dropping the future loses none.
    pub async fn request(&self) -> Result<ConnectionRequest> {
        let watch = self.watch();
        poll_fn(|context| watch.poll(&self.0.domain.0, context, || self.0.take())).await
    }

    fn watch(&self) -> Watch {
        Watch::new(&self.0.domain.0, &self.0.watchers)
    }

    /// The most private data that a request, or the answer to one, carries.
    #[doc(alias = "FI_OPT_CM_DATA_SIZE")]
    pub fn max_private_data(&self) -> usize {
        self.0.passive.most_data
    }

    /// The domain that this listener's waits keep moving.
    pub fn domain(&self) -> &Domain<M> {
        &self.0.domain
    }

    /// The C object, valid while this handle lives. Do not close it, and make calls in
    /// [`Domain::serialized`](crate::Domain::serialized).
    pub fn as_raw(&self) -> *mut sys::fid_pep {
        self.0.passive.fid.raw()
    }
}

impl<M: Threading> Inner<M> {
    fn take(&self) -> Result<Option<ConnectionRequest>> {
        let early = self.early.lock().pop_front();
        early.map_or_else(|| self.read(), |request| request.map(Some))
    }

    fn read(&self) -> Result<Option<ConnectionRequest>> {
        self.passive
            .next_arrival()?
            .map(|arrival| ConnectionRequest::new(&self.passive, arrival))
            .transpose()
    }
}

/// While nobody waits for a request, it stays with the provider, and costs the domain's other waits
/// nothing.
impl<M: Threading> Progress for WeakHandle<Inner<M>, M> {
    fn try_progress(&self) -> bool {
        let Some(listener) = self
            .upgrade()
            .filter(|listener| !listener.watchers.is_empty())
        else {
            return false;
        };
        let Some(request) = listener.read().transpose() else {
            return false;
        };
        listener.early.lock().push_back(request);
        listener.watchers.wake();
        true
    }

    fn try_arm(&self, sleep: &mut Sleep) {
        if let Some(listener) = self
            .upgrade()
            .filter(|listener| !listener.watchers.is_empty())
        {
            listener.passive.events.arm(sleep);
        }
    }

    fn is_awaited(&self) -> bool {
        self.upgrade()
            .is_some_and(|listener| !listener.watchers.is_empty())
    }

    fn wake_futures(&self) {
        self.upgrade().inspect(|listener| listener.watchers.wake());
    }
}

impl<M: Threading> Drop for Inner<M> {
    fn drop(&mut self) {
        if self.domain.0.process.is_usable() {
            self.domain.0.drivers.remove(&self.attendance);
        }
    }
}

impl<M: Threading> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("address", &self.0.passive.address)
            .field("domain", self.domain())
            .finish()
    }
}

//! Choosing what an endpoint is bound to.

use crate::{
    address::AddressVector,
    completion::{CompletionQueue, Counted, Counter},
    discovery::{Info, TrafficClass},
    domain::Domain,
    ffi::option::{EndpointOption, OptionValue, Setting},
    port::Bindings,
    sync::{Shared, Threading},
};
use std::fmt;

/// Collects what must be chosen before an endpoint is enabled. Everything must belong to the
/// endpoint's domain.
///
/// ```
/// use libfabric::{AddressVector, CompletionQueue, Domain, Endpoint, Hints};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// let (queue, peers) = (CompletionQueue::open(&domain)?, AddressVector::open(&domain)?);
/// let data = Endpoint::builder(&domain).queue(&queue).address_vector(&peers).open()?;
/// let control = Endpoint::builder(&domain).queue(&queue).address_vector(&peers).open()?;
/// assert_ne!(data.address()?, control.address()?);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fi_ep_bind", "fi_enable"))]
#[must_use = "nothing is opened until `open`"]
pub struct EndpointBuilder<M: Threading = Shared> {
    pub(crate) domain: Domain<M>,
    pub(crate) info: Info,
    pub(crate) bindings: Bindings<M>,
}

impl<M: Threading> EndpointBuilder<M> {
    pub(crate) fn new(domain: &Domain<M>) -> Self {
        Self {
            domain: domain.clone(),
            info: domain.info().clone(),
            bindings: Bindings::default(),
        }
    }

    /// Uses other attributes than the domain was opened with, such as another source address, for
    /// the same domain. They cannot add a capability.
    pub fn info(mut self, info: &Info) -> Self {
        self.info = info.clone();
        self
    }

    /// Completes all operations in `queue`.
    pub fn queue(self, queue: &CompletionQueue<M>) -> Self {
        self.transmit_queue(queue).receive_queue(queue)
    }

    /// Completes sends, reads, writes and atomics in `queue`; and receives, unless they are given
    /// another.
    pub fn transmit_queue(mut self, queue: &CompletionQueue<M>) -> Self {
        self.bindings.transmit_queue = Some(queue.clone());
        self
    }

    /// Completes receives in `queue`; and the other operations, unless they are given another.
    pub fn receive_queue(mut self, queue: &CompletionQueue<M>) -> Self {
        self.bindings.receive_queue = Some(queue.clone());
        self
    }

    /// Takes peers from `vector`. On older versions of `efa`, opening is `Unsupported` if it has
    /// had another endpoint.
    pub fn address_vector(mut self, vector: &AddressVector<M>) -> Self {
        self.bindings.vector = Some(vector.clone());
        self
    }

    /// Has `counter` count these events. Each kind of event can have one counter.
    pub fn counter(mut self, counter: &Counter<M>, events: Counted) -> Self {
        self.bindings.counters.push((counter.clone(), events));
        self
    }

    /// Allows [`post_counted`](crate::WriteBuilder::post_counted). Other operations complete as
    /// usual.
    #[doc(alias = "FI_SELECTIVE_COMPLETION")]
    pub fn selective_completion(mut self) -> Self {
        self.bindings.is_selective = true;
        self
    }

    /// Gives the endpoint's traffic this class.
    pub fn traffic_class(mut self, class: TrafficClass) -> Self {
        self.bindings.traffic_class = Some(class);
        self
    }

    /// Sets an option. If the provider refuses it, [`open`](Self::open) fails with an error that
    /// names it.
    #[doc(alias = "fi_setopt")]
    pub fn option<T: OptionValue>(self, option: EndpointOption<T>, value: T) -> Self {
        self.setting(option.with(value))
    }

    pub(crate) fn setting(mut self, setting: Setting) -> Self {
        self.bindings.settings.push(setting);
        self
    }
}

impl<M: Threading> fmt::Debug for EndpointBuilder<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointBuilder")
            .field("domain", &self.domain)
            .field("info", &self.info)
            .finish_non_exhaustive()
    }
}

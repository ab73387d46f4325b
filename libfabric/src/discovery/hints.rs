//! What a program asks of a provider.

use super::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Info, Limit, Mode, MrMode, Order,
    PciAddress, ProgressModel, Protocol, ResourceManagement, ThreadingModel, TrafficClass, catalog,
    explain, query,
    requirement::{Place, Requirement},
};
use crate::error::Result;

/// What a program needs from a provider.
///
/// Whatever is not set is left to the provider, except that reliable endpoints keep sends in
/// [order](Self::order). Setting something twice keeps the later value, but
/// [capabilities](Self::caps) add up. Mistakes are reported by [`query`](Self::query), which also
/// says why nothing matched:
///
/// ```
/// use libfabric::{Caps, Hints};
///
/// let info = Hints::rdm().provider("tcp").caps(Caps::TAGGED).loopback().first()?;
/// assert!(info.caps().contains(Caps::TAGGED));
///
/// let error = Hints::dgram().provider("udp").caps(Caps::RMA).first().unwrap_err();
/// assert!(error.to_string().contains("udp: ruled out by capability FI_RMA"));
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
#[doc(alias = "fi_allocinfo")]
pub struct Hints(Vec<Requirement>);

impl Hints {
    /// Hints that match every type of endpoint: reliable unconnected ones first, then connected,
    /// then datagram.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hints for reliable endpoints that talk to any peer.
    pub fn rdm() -> Self {
        Self::new().endpoint_type(EndpointType::Rdm)
    }

    /// Hints for reliable connections.
    pub fn msg() -> Self {
        Self::new().endpoint_type(EndpointType::Msg)
    }

    /// Hints for unreliable datagrams.
    pub fn dgram() -> Self {
        Self::new().endpoint_type(EndpointType::Dgram)
    }

    /// Lists what matches, best first. The list is never empty.
    ///
    /// # Errors
    /// - [`NoMatch`](crate::ErrorKind::NoMatch) says which hint ruled out which provider.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput): a name is empty, has a NUL or is longer
    ///   than 255 bytes, a value is out of range, or the environment has any of the
    ///   [`fatal_variables`](crate::fatal_variables).
    /// - [`Unsupported`](crate::ErrorKind::Unsupported): a hint needs a newer libfabric.
    #[doc(alias = "fi_getinfo")]
    #[track_caller]
    pub fn query(&self) -> Result<Vec<Info>> {
        self.0.iter().try_for_each(Requirement::validate)?;
        catalog::initialised(|| {
            let found = query::run(&self.0)?;
            if found.is_empty() {
                Err(explain::no_match(&self.0))
            } else {
                Ok(found)
            }
        })
    }

    /// The best match.
    ///
    /// # Errors
    /// As for [`query`](Self::query).
    #[track_caller]
    pub fn first(&self) -> Result<Info> {
        Ok(self.query()?.swap_remove(0))
    }

    /// Requires this type of endpoint.
    pub fn endpoint_type(self, kind: EndpointType) -> Self {
        self.with(Requirement::Type(kind))
    }

    /// Requires this provider. `"tcp"` also matches those layered over it; `"tcp;ofi_rxm"` matches
    /// only that pair.
    ///
    /// As in `FI_PROVIDER`, `"efa,tcp"` allows either and `"^sockets,udp"` all but those. Earlier
    /// names are preferred. Letter case and spaces do not matter.
    #[doc(alias = "prov_name")]
    pub fn provider(self, name: &str) -> Self {
        self.with(Requirement::Provider(name.into()))
    }

    /// Requires the fabric with exactly this name. Without it, `efa` comes before `efa-direct`.
    pub fn fabric(self, name: &str) -> Self {
        self.with(Requirement::Fabric(name.trim().into()))
    }

    /// Requires the domain with exactly this name: a device, or a network interface.
    pub fn domain(self, name: &str) -> Self {
        self.with(Requirement::Domain(name.trim().into()))
    }

    /// Requires the device at this address.
    pub fn pci_address(self, address: PciAddress) -> Self {
        self.with(Requirement::Pci(address))
    }

    /// Confines the matches to this host: IP providers bind to the loopback address, and shared
    /// memory matches as it is. A provider with addresses of its own, such as `efa`, cannot be
    /// confined, so it matches only if it is named.
    pub fn loopback(self) -> Self {
        self.with(Requirement::Loopback)
    }

    /// Sets the local address, to listen on or send from: a host and a port, either of which may be
    /// empty. The host may carry the port, as in `node1:4711` or `[::1]:4711`.
    #[doc(alias = "src_addr")]
    pub fn source(self, node: &str, service: &str) -> Self {
        self.with(Requirement::Source(Place::new(node, service)))
    }

    /// Requires a way to this peer: a host and a port, either of which may be empty. Names are
    /// resolved by the query.
    #[doc(alias = "dest_addr")]
    pub fn destination(self, node: &str, service: &str) -> Self {
        self.with(Requirement::Destination(Place::new(node, service)))
    }

    /// Requires this layout of addresses.
    pub fn address_format(self, format: AddressFormat) -> Self {
        self.with(Requirement::AddressFormat(format))
    }

    /// Requires these capabilities, besides any required already. With none, a provider offers what
    /// it likes.
    pub fn caps(self, caps: Caps) -> Self {
        // One by one, so that an explanation can name the one at fault.
        caps.iter().map(Requirement::Caps).fold(self, Self::with)
    }

    /// Narrows the capabilities of the transmitting side.
    pub fn transmit_caps(self, caps: Caps) -> Self {
        self.with(Requirement::TransmitCaps(caps))
    }

    /// Narrows the capabilities of the receiving side.
    pub fn receive_caps(self, caps: Caps) -> Self {
        self.with(Requirement::ReceiveCaps(caps))
    }

    /// Requires these capabilities of the domain.
    pub fn domain_caps(self, caps: Caps) -> Self {
        self.with(Requirement::DomainCaps(caps))
    }

    /// Requires this order of operations, in place of the default: [`Order::SAS`] for reliable
    /// endpoints.
    #[doc(alias = "msg_order")]
    pub fn order(self, order: Order) -> Self {
        self.with(Requirement::Order(order))
    }

    /// Requires this order of completions. No provider offers any from libfabric 2.0.
    #[doc(alias = "comp_order")]
    pub fn completion_order(self, order: Order) -> Self {
        self.with(Requirement::CompletionOrder(order))
    }

    /// Requires a size or a count of at least `value`. It never lowers what a provider offers by
    /// default.
    pub fn at_least(self, limit: Limit, value: usize) -> Self {
        self.with(Requirement::AtLeast(limit, value))
    }

    /// Requires this threading model. The default is [`ThreadingModel::Domain`], under which the
    /// provider takes no locks and this crate takes one; a wider model lets threads work in one
    /// domain at once.
    pub fn threading(self, model: ThreadingModel) -> Self {
        self.with(Requirement::Threading(model))
    }

    /// Requires this way of advancing data transfers.
    pub fn data_progress(self, model: ProgressModel) -> Self {
        self.with(Requirement::DataProgress(model))
    }

    /// Requires this way of advancing control operations.
    pub fn control_progress(self, model: ProgressModel) -> Self {
        self.with(Requirement::ControlProgress(model))
    }

    /// Requires, or waives, protection from overrunning queues.
    #[doc(alias = "resource_mgmt")]
    pub fn resource_management(self, kind: ResourceManagement) -> Self {
        self.with(Requirement::ResourceManagement(kind))
    }

    /// Requires this type of address vector.
    #[doc(alias = "av_type")]
    pub fn address_vector_type(self, kind: AddressVectorType) -> Self {
        self.with(Requirement::AddressVectorType(kind))
    }

    /// Requires this wire protocol.
    pub fn protocol(self, protocol: Protocol) -> Self {
        self.with(Requirement::Protocol(protocol))
    }

    /// Asks for this class of service. A provider without classes ignores it: see
    /// [`Info::traffic_class`].
    #[doc(alias = "tclass")]
    pub fn traffic_class(self, class: TrafficClass) -> Self {
        self.with(Requirement::TrafficClass(class))
    }

    /// Requires these tag bits, in the form that `fi_endpoint(3)` describes.
    #[doc(alias = "mem_tag_format")]
    pub fn tag_format(self, format: u64) -> Self {
        self.with(Requirement::TagFormat(format))
    }

    /// Requires scalable endpoints with this many transmit contexts.
    #[doc(alias = "tx_ctx_cnt")]
    pub fn transmit_contexts(self, count: usize) -> Self {
        self.with(Requirement::TransmitContexts(Some(count)))
    }

    /// Requires scalable endpoints with this many receive contexts.
    #[doc(alias = "rx_ctx_cnt")]
    pub fn receive_contexts(self, count: usize) -> Self {
        self.with(Requirement::ReceiveContexts(Some(count)))
    }

    /// Requires endpoints that share a transmit context.
    #[doc(alias = "FI_SHARED_CONTEXT")]
    pub fn shared_transmit_context(self) -> Self {
        self.with(Requirement::TransmitContexts(None))
    }

    /// Requires endpoints that share a receive context.
    #[doc(alias = "FI_SHARED_CONTEXT")]
    pub fn shared_receive_context(self) -> Self {
        self.with(Requirement::ReceiveContexts(None))
    }

    /// Sets the domain's authorization key, of up to 256 bytes. Providers that have no keys do not
    /// match.
    #[doc(alias = "auth_key")]
    pub fn domain_auth_key(self, key: &[u8]) -> Self {
        self.with(Requirement::DomainKey(key.into()))
    }

    /// Sets the endpoints' authorization key, of up to 256 bytes. Providers that have no keys do
    /// not match.
    #[doc(alias = "auth_key")]
    pub fn endpoint_auth_key(self, key: &[u8]) -> Self {
        self.with(Requirement::EndpointKey(key.into()))
    }

    /// Offers providers only those of this crate's modes that are in `modes`.
    pub fn offer_modes(self, modes: Mode) -> Self {
        self.with(Requirement::Modes(modes))
    }

    /// Offers providers only those of this crate's registration modes that are in `modes`, and
    /// [`MrMode::ALLOCATED`]. Without [`MrMode::LOCAL`], some providers register buffers
    /// themselves.
    pub fn offer_mr_modes(self, modes: MrMode) -> Self {
        self.with(Requirement::MrModes(modes))
    }

    fn with(mut self, requirement: Requirement) -> Self {
        self.0.retain(|earlier| !requirement.replaces(earlier));
        self.0.push(requirement);
        self
    }
}

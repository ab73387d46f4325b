//! One way to reach a fabric.

use super::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Limit, Mode, MrMode, Nic, OpFlags, Order,
    OwnedInfo, ProgressModel, Protocol, ResourceManagement, ThreadingModel, TrafficClass,
    owned::Blob,
};
use crate::{
    error::Result,
    ffi::version::{Version, version},
    provider::Quirks,
    sys,
};
use std::{fmt, net::SocketAddr, sync::Arc};

/// What one provider offers on one network interface, for one type of endpoint.
/// [`Hints`](crate::Hints) finds them.
///
/// Cloning is cheap. `{}` prints a line that identifies it and `{:#?}` every attribute, under
/// libfabric's names.
///
/// ```
/// use libfabric::{Caps, EndpointType, Hints};
///
/// let info = Hints::rdm().provider("shm").caps(Caps::TAGGED).first()?;
/// assert_eq!((info.provider(), info.endpoint_type()), ("shm", EndpointType::Rdm));
/// println!("{info} injects up to {} bytes", info.inject_size());
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "fi_info")]
pub struct Info(Arc<Inner>);

struct Inner {
    owned: OwnedInfo,
    provider: String,
    fabric: String,
    domain: String,
    nic: Option<Nic>,
    quirks: Quirks,
    asked: Asked,
}

/// What the hints asked for, where the answer does not show it.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub(super) loopback: bool,
    pub(super) is_scalable: bool,
    pub(super) order: Order,
}

impl Info {
    /// The provider, with any layered over it: `shm`, or `tcp;ofi_rxm`.
    #[doc(alias = "prov_name")]
    pub fn provider(&self) -> &str {
        &self.0.provider
    }

    /// The provider's own version.
    #[doc(alias = "prov_version")]
    pub fn provider_version(&self) -> Version {
        Version::from_raw(self.owned().fabric_attr().prov_version)
    }

    /// The version of libfabric's interface that was asked for.
    pub fn api_version(&self) -> Version {
        Version::from_raw(self.owned().fabric_attr().api_version)
    }

    /// The network: for IP providers, a subnet.
    pub fn fabric_name(&self) -> &str {
        &self.0.fabric
    }

    /// The device or network interface.
    pub fn domain_name(&self) -> &str {
        &self.0.domain
    }

    /// The network device, if the provider describes it.
    pub fn nic(&self) -> Option<&Nic> {
        self.0.nic.as_ref()
    }

    /// The type of the endpoints.
    pub fn endpoint_type(&self) -> EndpointType {
        // Discovery asks for each type by name, so only a connection request could leave it out.
        EndpointType::from_raw(self.owned().ep_attr().type_).unwrap_or(EndpointType::Msg)
    }

    /// What the endpoints can do.
    pub fn caps(&self) -> Caps {
        Caps::from_bits_retain(self.raw().caps)
    }

    /// The capabilities of the transmitting side.
    pub fn transmit_caps(&self) -> Caps {
        Caps::from_bits_retain(self.owned().tx_attr().caps)
    }

    /// The capabilities of the receiving side.
    pub fn receive_caps(&self) -> Caps {
        Caps::from_bits_retain(self.owned().rx_attr().caps)
    }

    /// The capabilities of the domain.
    pub fn domain_caps(&self) -> Caps {
        Caps::from_bits_retain(self.owned().domain_attr().caps)
    }

    /// What the provider requires of its caller, for the domain and both sides of an endpoint.
    pub fn mode(&self) -> Mode {
        let owned = self.owned();
        Mode::from_bits_retain(
            owned.raw().mode
                | owned.tx_attr().mode
                | owned.rx_attr().mode
                | owned.domain_attr().mode,
        )
    }

    /// verbs wants a prefix only on receives, and would send one as part of the message.
    pub(crate) fn sends_without_prefix(&self) -> bool {
        let owned = self.owned();
        owned.rx_attr().mode & !owned.tx_attr().mode & Mode::MSG_PREFIX.bits() != 0
    }

    /// What the provider requires of memory registration.
    pub fn mr_mode(&self) -> MrMode {
        MrMode::from_bits_retain((self.owned().domain_attr().mr_mode as u32).into())
    }

    /// Whether each local buffer must come with a descriptor.
    pub(crate) fn needs_registration(&self) -> bool {
        self.mr_mode().contains(MrMode::LOCAL) || self.quirks().registers_badly
    }

    /// The order in which transmits are carried out. A write that goes in parts and has immediate
    /// data keeps only what the [hints](crate::Hints::order) asked for.
    #[doc(alias = "msg_order")]
    pub fn transmit_order(&self) -> Order {
        Order::from_bits_retain(self.owned().tx_attr().msg_order)
    }

    /// The order in which arriving operations are carried out.
    pub fn receive_order(&self) -> Order {
        Order::from_bits_retain(self.owned().rx_attr().msg_order)
    }

    /// The order in which transmits complete. Always empty from libfabric 2.0.
    #[doc(alias = "comp_order")]
    pub fn transmit_completion_order(&self) -> Order {
        Order::from_bits_retain(self.owned().tx_attr().comp_order)
    }

    /// The order in which receives complete. Always empty from libfabric 2.0.
    pub fn receive_completion_order(&self) -> Order {
        Order::from_bits_retain(self.owned().rx_attr().comp_order)
    }

    /// The default flags of transmits.
    pub fn transmit_flags(&self) -> OpFlags {
        OpFlags::from_bits_retain(self.owned().tx_attr().op_flags)
    }

    /// The default flags of receives.
    pub fn receive_flags(&self) -> OpFlags {
        OpFlags::from_bits_retain(self.owned().rx_attr().op_flags)
    }

    /// Which calls the provider lets run at once.
    pub fn threading(&self) -> ThreadingModel {
        // A provider that does not say is trusted least.
        ThreadingModel::from_raw(self.owned().domain_attr().threading)
            .unwrap_or(ThreadingModel::Domain)
    }

    /// What advances data transfers, if the provider says.
    pub fn data_progress(&self) -> Option<ProgressModel> {
        ProgressModel::from_raw(self.owned().data_progress())
    }

    /// What advances connections and other control operations, if the provider says.
    pub fn control_progress(&self) -> Option<ProgressModel> {
        ProgressModel::from_raw(self.owned().domain_attr().control_progress)
    }

    /// Whether queues are protected from being overrun, if the provider says.
    pub fn resource_management(&self) -> Option<ResourceManagement> {
        ResourceManagement::from_raw(self.owned().domain_attr().resource_mgmt)
    }

    /// The type of address vector, unless either will do.
    pub fn address_vector_type(&self) -> Option<AddressVectorType> {
        AddressVectorType::from_raw(self.owned().domain_attr().av_type)
    }

    /// The wire protocol.
    pub fn protocol(&self) -> Protocol {
        Protocol::from_raw(self.owned().ep_attr().protocol)
    }

    /// The traffic class of the endpoints.
    pub fn traffic_class(&self) -> TrafficClass {
        TrafficClass::from_raw(self.owned().tx_attr().tclass)
    }

    /// The traffic class of endpoints that have none of their own.
    pub fn domain_traffic_class(&self) -> TrafficClass {
        TrafficClass::from_raw(self.owned().domain_attr().tclass)
    }

    /// The usable bits of a tag, and their division into fields, as `fi_endpoint(3)` describes.
    #[doc(alias = "mem_tag_format")]
    pub fn tag_format(&self) -> u64 {
        self.owned().ep_attr().mem_tag_format
    }

    /// A size or a count. It is 0 if the provider does not state it, or libfabric is too old to.
    pub fn limit(&self, limit: Limit) -> usize {
        limit.get(self.owned())
    }

    /// The longest transfer, in bytes.
    #[doc(alias = "max_msg_size")]
    pub fn max_message_size(&self) -> usize {
        self.limit(Limit::MaxMessageSize)
    }

    /// The longest message that can be injected, in bytes.
    pub fn inject_size(&self) -> usize {
        self.limit(Limit::InjectSize)
    }

    /// The transmit contexts of an endpoint, or `None` if it uses a shared one.
    #[doc(alias = "tx_ctx_cnt")]
    pub fn transmit_contexts(&self) -> Option<usize> {
        Some(self.owned().ep_attr().tx_ctx_cnt).filter(|&count| count != sys::FI_SHARED_CONTEXT)
    }

    /// The receive contexts of an endpoint, or `None` if it uses a shared one.
    #[doc(alias = "rx_ctx_cnt")]
    pub fn receive_contexts(&self) -> Option<usize> {
        Some(self.owned().ep_attr().rx_ctx_cnt).filter(|&count| count != sys::FI_SHARED_CONTEXT)
    }

    /// The domain's authorization key.
    pub fn domain_auth_key(&self) -> Option<&[u8]> {
        self.owned().blob(Blob::DomainKey)
    }

    /// The endpoints' authorization key.
    pub fn endpoint_auth_key(&self) -> Option<&[u8]> {
        self.owned().blob(Blob::EndpointKey)
    }

    /// The layout of addresses.
    pub fn address_format(&self) -> AddressFormat {
        AddressFormat::from_raw(self.raw().addr_format)
    }

    /// The address that endpoints bind to, in the provider's own form.
    pub(crate) fn source_bytes(&self) -> Option<&[u8]> {
        self.owned().blob(Blob::Source)
    }

    /// The address of the destination in the hints, in the provider's own form.
    pub(crate) fn destination_bytes(&self) -> Option<&[u8]> {
        self.owned().blob(Blob::Destination)
    }

    /// The address that endpoints bind to, if the provider uses IP. Port 0 stands for any free one.
    pub(crate) fn source_socket_address(&self) -> Option<SocketAddr> {
        self.address_format().socket_address(self.source_bytes()?)
    }

    /// The address of the destination in the hints, if the provider uses IP.
    pub(crate) fn destination_socket_address(&self) -> Option<SocketAddr> {
        self.address_format()
            .socket_address(self.destination_bytes()?)
    }

    /// The C structure, valid while any clone of `self` lives. It must not be changed or freed.
    pub fn as_raw(&self) -> *const sys::fi_info {
        self.raw()
    }

    /// This one, with the attributes of an edited `duplicate`.
    pub(crate) fn with_raw(&self, owned: OwnedInfo) -> Self {
        Self::new(owned, self.0.asked)
    }

    /// This one, with those of its addresses replaced that are given, in the provider's own form.
    pub(crate) fn with_addresses(
        &self,
        source: Option<&[u8]>,
        destination: Option<&[u8]>,
    ) -> Result<Self> {
        let mut copy = self.duplicate()?;
        source
            .into_iter()
            .try_for_each(|bytes| copy.set_blob(Blob::Source, bytes))?;
        destination
            .into_iter()
            .try_for_each(|bytes| copy.set_blob(Blob::Destination, bytes))?;
        Ok(self.with_raw(copy))
    }

    pub(super) fn new(mut owned: OwnedInfo, asked: Asked) -> Self {
        owned.forget_objects();
        let [provider, fabric, domain] = owned.names();
        let quirks = Quirks::of(&provider, &fabric, version());
        let quirks = if owned.data_progress() == sys::FI_PROGRESS_MANUAL {
            quirks
        } else {
            quirks.with_thread()
        };
        Self(Arc::new(Inner {
            nic: owned.nic(),
            owned,
            provider,
            fabric,
            domain,
            quirks,
            asked,
        }))
    }

    pub(crate) fn raw(&self) -> &sys::fi_info {
        self.owned().raw()
    }

    /// Safe access to the attribute structures.
    pub(crate) fn owned(&self) -> &OwnedInfo {
        &self.0.owned
    }

    pub(crate) fn quirks(&self) -> &Quirks {
        &self.0.quirks
    }

    /// A copy to edit, or to hand to a call that may write to it.
    pub(crate) fn duplicate(&self) -> Result<OwnedInfo> {
        self.owned().duplicate()
    }

    /// Whether the hints asked for several contexts. Some providers report several to all who do
    /// not say.
    pub(crate) fn is_scalable(&self) -> bool {
        self.0.asked.is_scalable
    }

    /// Whether the program counts on anything following a write that was posted before it.
    pub(crate) fn relies_on_write_order(&self) -> bool {
        let after_writes = Order::RAW | Order::WAW | Order::SAW | Order::RMA_RAW | Order::RMA_WAW;
        self.caps().contains(Caps::FENCE) || self.0.asked.order.intersects(after_writes)
    }

    /// Whether this came from hints confined to this host.
    pub(crate) fn is_loopback(&self) -> bool {
        self.0.asked.loopback
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner {
            provider,
            fabric,
            domain,
            ..
        } = &*self.0;
        write!(
            f,
            "{provider} {} on {domain} ({fabric})",
            self.endpoint_type()
        )
    }
}

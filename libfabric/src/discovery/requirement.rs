//! One thing that hints ask for: how it is checked, put to libfabric, verified and described.

use super::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Info, Limit, Mode, MrMode, Order,
    OwnedInfo, PciAddress, ProgressModel, Protocol, ResourceManagement, ThreadingModel,
    TrafficClass, owned::Blob, selection::Selection,
};
use crate::{
    error::{Error, Result},
    ffi::version::{Version, require},
    os::host,
    sys,
};
use std::{ffi::CString, fmt, mem};

/// The longest name or key, in bytes. No host name is longer, and providers copy names into fixed
/// buffers.
const MAX_LENGTH: usize = 255;

#[derive(Clone, PartialEq)]
pub(super) enum Requirement {
    Provider(String),
    Type(EndpointType),
    Caps(Caps),
    TransmitCaps(Caps),
    ReceiveCaps(Caps),
    DomainCaps(Caps),
    Order(Order),
    CompletionOrder(Order),
    Modes(Mode),
    MrModes(MrMode),
    Threading(ThreadingModel),
    DataProgress(ProgressModel),
    ControlProgress(ProgressModel),
    ResourceManagement(ResourceManagement),
    AddressVectorType(AddressVectorType),
    AddressFormat(AddressFormat),
    Protocol(Protocol),
    TrafficClass(TrafficClass),
    TagFormat(u64),
    AtLeast(Limit, usize),
    /// `None` is a shared context.
    TransmitContexts(Option<usize>),
    ReceiveContexts(Option<usize>),
    DomainKey(Vec<u8>),
    EndpointKey(Vec<u8>),
    Fabric(String),
    Domain(String),
    Pci(PciAddress),
    Loopback,
    Source(Place),
    Destination(Place),
}

/// A node and a service, either of which may be empty.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Place {
    pub(super) node: String,
    pub(super) service: String,
}

impl Requirement {
    /// Whether `self` takes the place of `earlier`. Capabilities add up instead.
    pub(super) fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Caps(_), _) => self == earlier,
            (Self::AtLeast(limit, _), Self::AtLeast(other, _)) => limit == other,
            _ => mem::discriminant(self) == mem::discriminant(earlier),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        match self {
            Self::Provider(names) => {
                check_name("the provider's name", names)?;
                Selection::parse(names).map(drop)
            }
            Self::Fabric(name) => check_name("the fabric's name", name),
            Self::Domain(name) => check_name("the domain's name", name),
            Self::Source(place) | Self::Destination(place) => place.validate(),
            Self::DomainKey(key) | Self::EndpointKey(key)
                if !(1..=MAX_LENGTH + 1).contains(&key.len()) =>
            {
                Err(Error::invalid(format!(
                    "an authorization key has 1 to {} bytes, not {}",
                    MAX_LENGTH + 1,
                    key.len()
                )))
            }
            Self::TransmitContexts(Some(count @ (0 | sys::FI_SHARED_CONTEXT)))
            | Self::ReceiveContexts(Some(count @ (0 | sys::FI_SHARED_CONTEXT))) => Err(
                Error::invalid(format!("an endpoint cannot have {count} contexts")),
            ),
            Self::Caps(caps)
            | Self::TransmitCaps(caps)
            | Self::ReceiveCaps(caps)
            | Self::DomainCaps(caps) => {
                // These bits meant other things in 1.x.
                let new = *caps
                    & (Caps::TAGGED_DIRECTED_RECV
                        | Caps::TAGGED_MULTI_RECV
                        | Caps::EXACT_DIRECTED_RECV);
                if new.is_empty() {
                    Ok(())
                } else {
                    require(Version::new(2, 0), new)
                }
            }
            Self::DataProgress(model @ ProgressModel::ControlUnified) => Err(Error::invalid(
                format!("{model} is for control progress, not data progress"),
            )),
            Self::ControlProgress(model @ ProgressModel::ControlUnified) => {
                require(Version::new(1, 22), model)
            }
            Self::AtLeast(limit, _) => limit.since().map_or(Ok(()), |since| require(since, limit)),
            _ => Ok(()),
        }
    }

    /// Writes `self` into hints for `fi_getinfo`.
    pub(super) fn apply(&self, hints: &mut OwnedInfo) -> Result<()> {
        let parts = hints.parts();
        match self {
            Self::Provider(name) => hints.set_provider(&c_string(name)?)?,
            Self::Caps(caps) => parts.info.caps |= caps.bits(),
            Self::TransmitCaps(caps) => parts.tx_attr.caps = caps.bits(),
            Self::ReceiveCaps(caps) => parts.rx_attr.caps = caps.bits(),
            Self::DomainCaps(caps) => parts.domain_attr.caps = caps.bits(),
            Self::Order(order) => {
                parts.tx_attr.msg_order = order.bits();
                parts.rx_attr.msg_order = order.bits();
            }
            Self::CompletionOrder(order) => {
                parts.tx_attr.comp_order = order.difference(Order::DATA).bits();
                parts.rx_attr.comp_order = order.bits();
            }
            Self::Modes(modes) => parts.info.mode &= modes.bits(),
            // Offering no bit at all would mean "any", so one that costs nothing stays.
            Self::MrModes(modes) => {
                parts.domain_attr.mr_mode &= modes.union(MrMode::ALLOCATED).bits() as i32
            }
            Self::Threading(model) => parts.domain_attr.threading = *model as _,
            Self::DataProgress(model) => hints.set_data_progress(*model as _),
            Self::ControlProgress(model) => parts.domain_attr.control_progress = *model as _,
            Self::ResourceManagement(kind) => parts.domain_attr.resource_mgmt = *kind as _,
            Self::AddressVectorType(kind) => parts.domain_attr.av_type = *kind as _,
            Self::AddressFormat(format) => parts.info.addr_format = format.as_raw(),
            Self::Protocol(protocol) => parts.ep_attr.protocol = protocol.as_raw(),
            Self::TrafficClass(class) => {
                parts.tx_attr.tclass = class.as_raw();
                parts.domain_attr.tclass = class.as_raw();
            }
            Self::TagFormat(format) => parts.ep_attr.mem_tag_format = *format,
            Self::AtLeast(limit, _) if limit.is_key_size() => {}
            Self::AtLeast(limit, value) => limit.set(hints, *value),
            Self::TransmitContexts(count) => {
                parts.ep_attr.tx_ctx_cnt = count.unwrap_or(sys::FI_SHARED_CONTEXT)
            }
            Self::ReceiveContexts(count) => {
                parts.ep_attr.rx_ctx_cnt = count.unwrap_or(sys::FI_SHARED_CONTEXT)
            }
            Self::DomainKey(key) => hints.set_blob(Blob::DomainKey, key)?,
            Self::EndpointKey(key) => hints.set_blob(Blob::EndpointKey, key)?,
            // Providers match these each in their own way, or not at all, so `is_met_by` does it.
            Self::Fabric(_) | Self::Domain(_) | Self::Pci(_) => {}
            // These decide which calls a query makes.
            Self::Type(_) | Self::Loopback | Self::Source(_) | Self::Destination(_) => {}
        }
        Ok(())
    }

    /// Checks an answer, since providers overlook some hints.
    pub(super) fn is_met_by(&self, info: &Info) -> bool {
        match self {
            Self::Fabric(name) => info.fabric_name() == name,
            Self::Domain(name) => info.domain_name() == name,
            Self::Pci(address) => info.nic().and_then(|nic| nic.pci_address()) == Some(*address),
            Self::Caps(caps) => info.caps().contains(*caps),
            Self::Order(order) => info.transmit_order().contains(*order),
            Self::CompletionOrder(order) => info.receive_completion_order().contains(*order),
            Self::Protocol(protocol) => [Protocol::UNSPEC, info.protocol()].contains(protocol),
            Self::AtLeast(limit, value) => info.limit(*limit) >= *value,
            Self::TransmitContexts(count) => has_contexts(info.transmit_contexts(), *count),
            Self::ReceiveContexts(count) => has_contexts(info.receive_contexts(), *count),
            Self::DomainKey(key) => info.domain_auth_key() == Some(key),
            Self::EndpointKey(key) => info.endpoint_auth_key() == Some(key),
            _ => true,
        }
    }
}

fn has_contexts(granted: Option<usize>, wanted: Option<usize>) -> bool {
    granted.is_some() == wanted.is_some() && granted >= wanted
}

impl Place {
    /// `node` may carry the port.
    pub(super) fn new(node: &str, service: &str) -> Self {
        let (node, service) = match (host::split_port(node), service.trim()) {
            ((host, Some(port)), "") => (host, port),
            // Left for `validate` to refuse.
            ((_, Some(port)), service) if port != service => (node, service),
            ((host, _), service) => (host, service),
        };
        Self {
            node: node.into(),
            service: service.into(),
        }
    }

    fn validate(&self) -> Result<()> {
        check_text("the node", &self.node)?;
        check_text("the service", &self.service)?;
        if host::split_port(&self.node).1.is_some() {
            return Err(Error::invalid(format!(
                "the node {:?} has a port, and the service {:?} is another",
                self.node, self.service
            )));
        }
        if self.node.is_empty() && self.service.is_empty() {
            return Err(Error::invalid(
                "a source or destination needs a node or a service",
            ));
        }
        // The resolver would take the number modulo 65536.
        let digits = self.service.trim_start().trim_start_matches(['+', '-']);
        let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        if is_number && self.service.parse::<u16>().is_err() {
            return Err(Error::invalid(format!(
                "the service {} is not a port from 0 to 65535",
                self.service
            )));
        }
        Ok(())
    }
}

pub(super) fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{text:?} contains a NUL character")))
}

fn check_text(what: &str, text: &str) -> Result<()> {
    if text.len() > MAX_LENGTH {
        return Err(Error::invalid(format!(
            "{what} has {} bytes; the limit is {MAX_LENGTH}",
            text.len()
        )));
    }
    c_string(text)
        .map(drop)
        .map_err(|error| error.context(what))
}

fn check_name(what: &str, name: &str) -> Result<()> {
    if name.is_empty() {
        Err(Error::invalid(format!("{what} is empty")))
    } else {
        check_text(what, name)
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Provider(name) => write!(f, "provider {name:?}"),
            Self::Type(kind) => write!(f, "endpoint type {kind}"),
            Self::Caps(caps) => write!(f, "capability {caps}"),
            Self::TransmitCaps(caps) => write!(f, "transmit capabilities {caps}"),
            Self::ReceiveCaps(caps) => write!(f, "receive capabilities {caps}"),
            Self::DomainCaps(caps) => write!(f, "domain capabilities {caps}"),
            Self::Order(order) => write!(f, "order {order}"),
            Self::CompletionOrder(order) => write!(f, "completion order {order}"),
            Self::Modes(modes) => write!(f, "modes limited to {modes}"),
            Self::MrModes(modes) => write!(f, "registration modes limited to {modes}"),
            Self::Threading(model) => write!(f, "threading {model}"),
            Self::DataProgress(model) => write!(f, "data progress {model}"),
            Self::ControlProgress(model) => write!(f, "control progress {model}"),
            Self::ResourceManagement(kind) => write!(f, "resource management {kind}"),
            Self::AddressVectorType(kind) => write!(f, "address vector type {kind}"),
            Self::AddressFormat(format) => write!(f, "address format {format}"),
            Self::Protocol(protocol) => write!(f, "protocol {protocol}"),
            Self::TrafficClass(class) => write!(f, "traffic class {class}"),
            Self::TagFormat(format) => write!(f, "tag format {format:#x}"),
            Self::AtLeast(limit, value) => write!(f, "{limit} of at least {value}"),
            Self::TransmitContexts(Some(count)) => write!(f, "{count} transmit contexts"),
            Self::ReceiveContexts(Some(count)) => write!(f, "{count} receive contexts"),
            Self::TransmitContexts(None) => f.write_str("a shared transmit context"),
            Self::ReceiveContexts(None) => f.write_str("a shared receive context"),
            Self::DomainKey(key) => write!(f, "a domain authorization key of {} bytes", key.len()),
            Self::EndpointKey(key) => {
                write!(f, "an endpoint authorization key of {} bytes", key.len())
            }
            Self::Fabric(name) => write!(f, "fabric {name:?}"),
            Self::Domain(name) => write!(f, "domain {name:?}"),
            Self::Pci(address) => write!(f, "PCI address {address}"),
            Self::Loopback => f.write_str("loopback"),
            Self::Source(place) => write!(f, "source {place}"),
            Self::Destination(place) => write!(f, "destination {place}"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.node.as_str(), self.service.as_str()) {
            (node, "") => write!(f, "node {node:?}"),
            ("", service) => write!(f, "service {service:?}"),
            (node, service) => write!(f, "node {node:?} with service {service:?}"),
        }
    }
}

// Not derived, which would show keys.
impl fmt::Debug for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

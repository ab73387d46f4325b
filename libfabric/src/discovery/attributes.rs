//! Every attribute of an `Info` under libfabric's name for it, for `Debug` and serde.

use super::{
    AddressFormat, Caps, Info, Limit, Mode, MrMode, Nic, OpFlags, Order, values::EndpointType,
};
use crate::ffi::version::api_version;
use std::fmt;

pub(super) enum Value {
    Absent,
    Number(u64),
    Text(String),
    Flags(Vec<String>),
    Group(Vec<(&'static str, Value)>),
}

use Value::{Absent, Flags, Group, Number};

fn text(value: impl ToString) -> Value {
    Value::Text(value.to_string())
}

fn optional(value: Option<impl ToString>) -> Value {
    value.map_or(Absent, text)
}

fn contexts(count: Option<usize>) -> Value {
    count.map_or_else(|| text("FI_SHARED_CONTEXT"), |count| Number(count as u64))
}

impl Info {
    /// Authorization keys are secret, so only their lengths are here.
    pub(super) fn attributes(&self) -> Value {
        let caps = |caps: Caps| Flags(Caps::SPELLING.flag_names(caps.bits()));
        let order = |order: Order| Flags(Order::SPELLING.flag_names(order.bits()));
        let op_flags = |flags: OpFlags| Flags(OpFlags::SPELLING.flag_names(flags.bits()));
        let mode = |bits| Flags(Mode::SPELLING.flag_names(bits));
        let owned = self.owned();
        let fabric = vec![
            ("name", text(self.fabric_name())),
            ("prov_name", text(self.provider())),
            ("prov_version", text(self.provider_version())),
            ("api_version", text(self.api_version())),
        ];
        let domain = vec![
            ("name", text(self.domain_name())),
            ("caps", caps(self.domain_caps())),
            ("mode", mode(owned.domain_attr().mode)),
            ("threading", text(self.threading())),
            ("control_progress", optional(self.control_progress())),
            ("data_progress", optional(self.data_progress())),
            ("resource_mgmt", optional(self.resource_management())),
            ("av_type", optional(self.address_vector_type())),
            (
                "mr_mode",
                Flags(MrMode::SPELLING.flag_names(self.mr_mode().bits())),
            ),
            ("tclass", text(self.domain_traffic_class())),
        ];
        let endpoint = vec![
            ("type", text(self.endpoint_type())),
            ("protocol", text(self.protocol())),
            (
                "mem_tag_format",
                text(format!("{:#018x}", self.tag_format())),
            ),
            ("tx_ctx_cnt", contexts(self.transmit_contexts())),
            ("rx_ctx_cnt", contexts(self.receive_contexts())),
        ];
        let transmit = vec![
            ("caps", caps(self.transmit_caps())),
            ("mode", mode(owned.tx_attr().mode)),
            ("op_flags", op_flags(self.transmit_flags())),
            ("msg_order", order(self.transmit_order())),
            ("comp_order", order(self.transmit_completion_order())),
            ("tclass", text(self.traffic_class())),
        ];
        let receive = vec![
            ("caps", caps(self.receive_caps())),
            ("mode", mode(owned.rx_attr().mode)),
            ("op_flags", op_flags(self.receive_flags())),
            ("msg_order", order(self.receive_order())),
            ("comp_order", order(self.receive_completion_order())),
        ];
        Group(vec![
            ("caps", caps(self.caps())),
            ("mode", mode(self.raw().mode)),
            ("addr_format", text(self.address_format())),
            (
                "src_addr",
                optional(self.source_bytes().map(|bytes| self.address_text(bytes))),
            ),
            (
                "dest_addr",
                optional(
                    self.destination_bytes()
                        .map(|bytes| self.address_text(bytes)),
                ),
            ),
            self.with_limits("fabric_attr", fabric),
            self.with_limits("domain_attr", domain),
            self.with_limits("ep_attr", endpoint),
            self.with_limits("tx_attr", transmit),
            self.with_limits("rx_attr", receive),
            ("nic", self.nic().map_or(Absent, Nic::attributes)),
        ])
    }

    fn with_limits(
        &self,
        group: &'static str,
        mut fields: Vec<(&'static str, Value)>,
    ) -> (&'static str, Value) {
        fields.extend(Limit::ALL.iter().filter_map(|&limit| {
            let field = limit.path().strip_prefix(group)?.strip_prefix('.')?;
            let exists = limit.since().is_none_or(|since| since <= api_version());
            Some((
                field,
                if exists {
                    Number(self.limit(limit) as u64)
                } else {
                    Absent
                },
            ))
        }));
        (group, Group(fields))
    }

    fn address_text(&self, bytes: &[u8]) -> String {
        match self.address_format().socket_address(bytes) {
            Some(address) => address.to_string(),
            None if self.address_format() == AddressFormat::STR => {
                String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes))
                    .into_owned()
            }
            None => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
        }
    }
}

impl Nic {
    pub(super) fn attributes(&self) -> Value {
        Group(vec![
            ("name", optional(self.name())),
            ("device_id", optional(self.device_id())),
            ("device_version", optional(self.device_version())),
            ("vendor_id", optional(self.vendor_id())),
            ("driver", optional(self.driver())),
            ("firmware", optional(self.firmware())),
            ("pci", optional(self.pci_address())),
            ("address", optional(self.link_address())),
            ("mtu", Number(self.mtu() as u64)),
            ("speed", Number(self.link_speed())),
            ("state", text(self.link_state())),
            ("network_type", optional(self.network_type())),
        ])
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Absent => f.write_str("None"),
            Number(number) => write!(f, "{number}"),
            Value::Text(text) => write!(f, "{}", text.escape_debug()),
            Flags(names) => write!(f, "[{}]", names.join(", ")),
            Group(fields) => f
                .debug_map()
                .entries(fields.iter().map(|(name, value)| (text(name), value)))
                .finish(),
        }
    }
}

// Other objects include their `Info` in their own `Debug`, so the plain form is short.
impl fmt::Debug for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            write!(f, "Info {:#?}", self.attributes())
        } else {
            write!(f, "Info({self})")
        }
    }
}

impl Info {
    /// Whether the receives of such an endpoint need `engine::landing`.
    pub(crate) fn cannot_cancel(&self) -> bool {
        let quirks = self.quirks();
        quirks.cannot_cancel
            || (quirks.cannot_cancel_datagrams && self.endpoint_type() == EndpointType::Dgram)
    }
}

//! Turns requirements into calls of `fi_getinfo`, and their answers into one list.

use super::{
    AddressFormat, EndpointType, Info, Limit, Mode, MrMode, Order, OwnedInfo, ThreadingModel,
    info::Asked,
    owned::Blob,
    repair,
    requirement::{Place, Requirement, c_string},
    selection::Selection,
};
use crate::{error::Result, provider::shm, sys};
use std::net::{Ipv6Addr, SocketAddr};

/// The modes that this crate honours on every type of endpoint.
const MODES: Mode = Mode::CONTEXT.union(Mode::CONTEXT2).union(Mode::RX_CQ_DATA);

const MR_MODES: MrMode = MrMode::LOCAL
    .union(MrMode::VIRT_ADDR)
    .union(MrMode::ALLOCATED)
    .union(MrMode::PROV_KEY)
    .union(MrMode::ENDPOINT)
    .union(MrMode::HMEM);

/// The value of the first requirement of one kind.
macro_rules! find {
    ($requirements:expr, $kind:ident) => {
        $requirements.iter().find_map(|each| {
            if let Requirement::$kind(value) = each {
                Some(value)
            } else {
                None
            }
        })
    };
}
pub(super) use find;

/// Everything that meets `requirements`, best first.
pub(super) fn run(requirements: &[Requirement]) -> Result<Vec<Info>> {
    // What is offered depends on the type, so each is asked for by itself.
    let wanted = find!(requirements, Type);
    let mut found = Vec::new();
    for kind in [EndpointType::Rdm, EndpointType::Msg, EndpointType::Dgram] {
        if wanted.is_none_or(|&wanted| wanted == kind) {
            found.extend(of_type(requirements, kind)?);
        }
    }
    Ok(found)
}

/// `fi_getinfo` takes one provider's name, or none.
fn of_type(requirements: &[Requirement], kind: EndpointType) -> Result<Vec<Info>> {
    let ask = |name: Option<&String>| {
        let mut asked = requirements.to_vec();
        asked.retain(|each| !matches!(each, Requirement::Provider(_)));
        asked.extend(name.cloned().map(Requirement::Provider));
        Query::new(&asked, kind).run()
    };
    let Some(names) = find!(requirements, Provider) else {
        return ask(None);
    };
    let selection = Selection::parse(names)?;
    let mut found: Vec<Info> = Vec::new();
    if let Selection::Only(names) = &selection {
        for name in names {
            let mut more = ask(Some(name))?;
            more.retain(|info| found.iter().all(|old| old.provider() != info.provider()));
            found.extend(more);
        }
    } else {
        found = ask(None)?;
        found.retain(|info| selection.admits(info.provider()));
    }
    Ok(found)
}

#[derive(Clone)]
struct Query<'a> {
    requirements: &'a [Requirement],
    kind: EndpointType,
    modes: Mode,
    mr_modes: MrMode,
    threading: Option<ThreadingModel>,
    source: Option<Place>,
    destination: Option<Place>,
    loopback: bool,
}

impl<'a> Query<'a> {
    fn new(requirements: &'a [Requirement], kind: EndpointType) -> Self {
        Self {
            requirements,
            kind,
            // On reliable endpoints, efa 2.6 accepts a prefix and then delivers the wrong bytes.
            modes: if kind == EndpointType::Dgram {
                MODES | Mode::MSG_PREFIX
            } else {
                MODES
            },
            mr_modes: MR_MODES,
            threading: Some(ThreadingModel::Domain),
            source: find!(requirements, Source).cloned(),
            destination: find!(requirements, Destination).cloned(),
            loopback: requirements.contains(&Requirement::Loopback),
        }
    }

    fn run(mut self) -> Result<Vec<Info>> {
        let mut found = self.ask_sparingly()?;
        if found.is_empty() && find!(self.requirements, Threading).is_none() {
            self.threading = None;
            found = self.ask_sparingly()?;
        }
        let ranking: Vec<String> = found.iter().map(|info| info.provider().into()).collect();
        if self.loopback {
            found = self.confine(found)?;
        }
        found.retain(|info| {
            self.requirements
                .iter()
                .all(|requirement| requirement.is_met_by(info))
        });
        found.sort_by_key(|info| {
            let rank = ranking
                .iter()
                .position(|provider| provider == info.provider());
            let lacks_data = info.quirks().lists_dataless_first
                && find!(self.requirements, TagFormat).is_none_or(|format| format >> 60 == 0)
                && info.limit(Limit::ImmediateDataSize) == 0;
            (
                rank.unwrap_or(usize::MAX),
                info.quirks().second_choice || lacks_data,
            )
        });
        Ok(found)
    }

    /// Keeps what cannot leave this host, and binds IP providers to the loopback address.
    fn confine(&self, found: Vec<Info>) -> Result<Vec<Info>> {
        let (ip, mut kept): (Vec<_>, Vec<_>) = found
            .into_iter()
            .partition(|info| info.address_format().is_ip());
        let is_named = find!(self.requirements, Provider).is_some();
        kept.retain(|info| is_named || info.quirks().host_only);
        if ip.is_empty() {
            return Ok(kept);
        }

        // Asking by address works even where a variable such as FI_TCP_IFACE hides the interface.
        // Other providers must not be given it: shm would take it for the endpoint's name, in every
        // process.
        let mut local = self.clone();
        let source = local.source.get_or_insert_default();
        for place in [Some(source), local.destination.as_mut()]
            .into_iter()
            .flatten()
        {
            if place.node.is_empty() {
                place.node = if self.wants_ipv6() {
                    "::1"
                } else {
                    "127.0.0.1"
                }
                .into();
            }
        }
        let is_local = |address: SocketAddr| address.ip().is_loopback();
        kept.extend(local.ask_sparingly()?.into_iter().filter(|info| {
            info.source_socket_address().is_some_and(is_local)
                && info.destination_socket_address().is_none_or(is_local)
        }));
        Ok(kept)
    }

    fn wants_ipv6(&self) -> bool {
        find!(self.requirements, AddressFormat) == Some(&AddressFormat::SOCKADDR_IN6)
            || [&self.source, &self.destination]
                .into_iter()
                .flatten()
                .any(|at| at.node.parse::<Ipv6Addr>().is_ok())
    }

    /// Offers everything, then asks again where a provider took what it is better off without.
    fn ask_sparingly(&self) -> Result<Vec<Info>> {
        let mut found = self.ask()?;
        let mut spare = self.clone();

        // A provider that can do without this mode may refuse to open an endpoint that has it.
        let took_mode = |info: &Info| info.mode().contains(Mode::RX_CQ_DATA);
        if found.iter().any(took_mode) {
            spare.modes -= Mode::RX_CQ_DATA;
            found = replace(found, took_mode, spare.ask()?);
        }

        let is_unchecked = |info: &Info| info.quirks().unchecked_virtual_addresses;
        if found.iter().any(is_unchecked) {
            spare.mr_modes -= MrMode::VIRT_ADDR;
            found = replace(found, is_unchecked, spare.ask()?);
            found
                .retain(|info| !(is_unchecked(info) && info.mr_mode().contains(MrMode::VIRT_ADDR)));
        }
        Ok(found)
    }

    fn ask(&self) -> Result<Vec<Info>> {
        let mut hints = self.hints()?;
        match (&self.source, &self.destination) {
            (None, None) => self.call(&hints, &Place::default(), 0),
            (Some(source), None) => self.call(&hints, source, sys::FI_SOURCE),
            (None, Some(destination)) => self.call(&hints, destination, 0),
            // One call resolves one address, so the source is resolved first, once for each format.
            (Some(source), Some(destination)) => {
                let mut formats = Vec::new();
                let mut found = Vec::new();
                for local in self.call(&hints, source, sys::FI_SOURCE)? {
                    let format = local.address_format();
                    if let Some(address) =
                        local.source_bytes().filter(|_| !formats.contains(&format))
                    {
                        formats.push(format);
                        hints.parts().info.addr_format = format.as_raw();
                        hints.set_blob(Blob::Source, address)?;
                        found.extend(self.call(&hints, destination, 0)?);
                    }
                }
                Ok(found)
            }
        }
    }

    fn hints(&self) -> Result<OwnedInfo> {
        let mut hints = OwnedInfo::blank()?;
        let parts = hints.parts();
        parts.ep_attr.type_ = self.kind as _;
        parts.info.mode = self.modes.bits();
        parts.domain_attr.mr_mode = self.mr_modes.bits() as i32;
        parts.domain_attr.threading = self
            .threading
            .map_or(sys::FI_THREAD_UNSPEC, |model| model as _);
        if self.kind != EndpointType::Dgram {
            Requirement::Order(Order::SAS).apply(&mut hints)?;
        }
        self.requirements
            .iter()
            .try_for_each(|requirement| requirement.apply(&mut hints))?;
        Ok(hints)
    }

    fn call(&self, hints: &OwnedInfo, place: &Place, flags: u64) -> Result<Vec<Info>> {
        shm::make_room_for_discovery(find!(self.requirements, Provider).map(String::as_str));
        repair::around(
            find!(self.requirements, Provider).map(String::as_str),
            || self.answers(hints, place, flags),
        )
    }

    fn answers(&self, hints: &OwnedInfo, place: &Place, flags: u64) -> Result<Vec<Info>> {
        let optional = |text: &str| (!text.is_empty()).then(|| c_string(text)).transpose();
        let node = optional(&place.node)?;
        let service = optional(&place.service)?;
        let ask = |hints: &OwnedInfo| hints.matches(node.as_deref(), service.as_deref(), flags);
        let defaults = self
            .without_limits(hints)?
            .as_ref()
            .map(ask)
            .transpose()?
            .unwrap_or_default();
        let mut found = Vec::new();
        for mut answer in ask(hints)? {
            // Providers grant just what is asked, and several break on less than they would have
            // chosen.
            if let Some(default) = defaults
                .iter()
                .find(|default| default.names() == answer.names())
            {
                for limit in self.limits() {
                    let larger = limit.get(default).max(limit.get(&answer));
                    limit.set(&mut answer, larger);
                }
            }
            carry_keys(hints, &mut answer)?;
            let asked = [hints.ep_attr().tx_ctx_cnt, hints.ep_attr().rx_ctx_cnt];
            let is_scalable = asked
                .iter()
                .any(|count| (2..sys::FI_SHARED_CONTEXT).contains(count));
            let order = Order::from_bits_retain(hints.tx_attr().msg_order);
            let info = Info::new(
                answer,
                Asked {
                    loopback: self.loopback,
                    is_scalable,
                    order,
                },
            );
            if self.can_honour(&info) {
                found.push(info);
            }
        }
        Ok(found)
    }

    /// Those that `Requirement::apply` puts to the provider.
    fn limits(&self) -> impl Iterator<Item = Limit> {
        self.requirements.iter().filter_map(|each| match each {
            Requirement::AtLeast(limit, _) if !limit.is_key_size() => Some(*limit),
            _ => None,
        })
    }

    /// `None` if the hints have none.
    fn without_limits(&self, hints: &OwnedInfo) -> Result<Option<OwnedInfo>> {
        let Some(mut copy) = self
            .limits()
            .next()
            .map(|_| hints.duplicate())
            .transpose()?
        else {
            return Ok(None);
        };
        for limit in self.limits() {
            limit.set(&mut copy, 0);
        }
        Ok(Some(copy))
    }

    /// Not every provider checks what it requires against what it was offered.
    fn can_honour(&self, info: &Info) -> bool {
        // opx answers with these unasked. A list of pieces lives as long as its operation, and
        // `SCALABLE` asks nothing.
        let mode = info.mode() - Mode::ASYNC_IOV;
        let mr_mode = info.mr_mode() - MrMode::SCALABLE;
        info.endpoint_type() == self.kind && self.modes.contains(mode) && MR_MODES.contains(mr_mode)
    }
}

/// Some providers that accept a key answer with its length alone.
fn carry_keys(hints: &OwnedInfo, answer: &mut OwnedInfo) -> Result<()> {
    for (blob, size) in [
        (Blob::DomainKey, Limit::DomainAuthKeySize),
        (Blob::EndpointKey, Limit::EndpointAuthKeySize),
    ] {
        if let Some(key) = hints
            .blob(blob)
            .filter(|key| answer.blob(blob).is_none() && key.len() == size.get(answer))
        {
            answer.set_blob(blob, key)?;
        }
    }
    Ok(())
}

/// Replaces each entry that `is_unwanted` by the entries of `better` for the same domain, if there
/// are any.
fn replace(found: Vec<Info>, is_unwanted: impl Fn(&Info) -> bool, better: Vec<Info>) -> Vec<Info> {
    fn domain(info: &Info) -> [&str; 3] {
        [info.provider(), info.fabric_name(), info.domain_name()]
    }
    let mut merged: Vec<Info> = Vec::new();
    for info in &found {
        let is_alike = |other: &&Info| domain(other) == domain(info);
        if !found.iter().filter(is_alike).any(&is_unwanted)
            || !better.iter().any(|other| is_alike(&other))
        {
            merged.push(info.clone());
        } else if !merged.iter().any(|other| is_alike(&other)) {
            merged.extend(better.iter().filter(is_alike).cloned());
        }
    }
    merged
}

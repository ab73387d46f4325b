//! What is particular to each provider: its quirks, and the workarounds that only it needs.
//!
//! Nothing outside this folder compares a provider's name.

mod cm_probe;
mod dlist;
pub(crate) mod efa;

mod hardware;
pub(crate) mod ibverbs;
mod inspect;
mod ip_probe;
mod liveness;
mod parameters;
pub(crate) mod places;
mod quirks;
pub(crate) mod rxd;
pub(crate) mod rxm;
pub(crate) mod shm;
mod verbs;

pub(crate) mod sockets;
mod table;
pub(crate) mod tcp;
pub(crate) mod udp;

pub(crate) use liveness::{Liveness, Presence};
pub(crate) use quirks::Quirks;

use crate::ffi::version::{Version, version};

/// One provider, with the layer over it, in one version of libfabric.
#[derive(Clone, Copy)]
struct Identity<'a> {
    core: &'a str,
    /// Empty if there is none.
    layer: &'a str,
    fabric: &'a str,
    version: Version,
}

impl Identity<'_> {
    fn before(self, major: u16, minor: u16) -> bool {
        self.version < Version::new(major, minor)
    }

    fn since(self, major: u16, minor: u16) -> bool {
        !self.before(major, minor)
    }

    fn is_tcp(self) -> bool {
        matches!(self.core, "tcp" | "net")
    }

    fn has_rxm(self) -> bool {
        self.layer.contains("ofi_rxm")
    }
}

/// Runs `initialise`, which may initialise libfabric, with the variables that keep providers off
/// their faulty paths.
pub(crate) fn with_parameters<R>(initialise: impl FnOnce() -> R) -> R {
    let _added = (!parameters::is_initialised()).then(|| {
        std::mem::forget(parameters::add(efa::lasting_parameters()));
        parameters::add(
            [
                tcp::parameters(version()),
                efa::parameters(version()),
                verbs::parameters(),
                hardware::parameters(),
            ]
            .concat(),
        )
    });
    tcp::note_parameters();
    initialise()
}

/// Runs `open`, which opens a fabric of a provider with these quirks. Call it for one fabric at a
/// time.
pub(crate) fn with_fabric_parameters<R>(quirks: &Quirks, open: impl FnOnce() -> R) -> R {
    let _added = quirks.fabric_parameters.map(|list| parameters::add(list()));
    open()
}

impl Quirks {
    /// `provider` is the full name, such as `tcp;ofi_rxm`; `version` is the library's.
    pub(crate) fn of(provider: &str, fabric: &str, version: Version) -> Self {
        let (core, layer) = provider.split_once(';').unwrap_or((provider, ""));
        let identity = Identity {
            core,
            layer,
            fabric,
            version,
        };
        let mut quirks = Self {
            has_progress_thread: true,
            ignores_match_complete: true,
            multi_receive_fault: Some(
                "it would register the room that guards against an overlong message",
            ),
            ..Self::default()
        };
        match core {
            "shm" | "sm2" => shm::describe(&mut quirks, identity),
            "tcp" | "net" => tcp::describe(&mut quirks, identity),
            "sockets" => sockets::describe(&mut quirks, identity),
            "udp" => udp::describe(&mut quirks),
            "verbs" => verbs::describe(&mut quirks, identity),
            "efa" => efa::describe(&mut quirks, identity),
            _ => hardware::describe(&mut quirks, identity),
        }
        if identity.has_rxm() {
            rxm::describe(&mut quirks, identity);
        }
        if layer.contains("ofi_rxd") {
            rxd::describe(&mut quirks, identity);
        }
        if provider.contains("lnx") {
            // Its address is a record of each link's, with no bound on its length, and it hides
            // those links from every workaround here. From 2.0; test `lnx`.
            quirks.refusal =
                Some("is not supported; open a domain on each of the providers that it links");
        }
        quirks
    }

    /// Whether a query that names `provider`, or none, can reach one that `is_undone_by_a_miss`.
    pub(crate) fn is_undone_by_asking(provider: Option<&str>) -> bool {
        let mut layers = provider.unwrap_or("efa").split(';');
        layers.any(|layer| Self::of(&layer.to_ascii_lowercase(), "", version()).is_undone_by_a_miss)
    }

    /// The same, where progress is automatic.
    pub(crate) fn with_thread(mut self) -> Self {
        self.cannot_close_on_transmit |= self.closing_races_with_thread;
        self.cannot_close_on_inject |= self.closing_races_with_thread;
        self
    }

    /// What all the providers that need no device have in common.
    fn set_software(&mut self) {
        self.takes_strings_in_place = true;
        self.survives_full_queue = true;
        // `ofi_mr_map_insert` takes the descriptor for the address. Test: `accelerator::by_dmabuf`.
        self.misplaces_dmabufs = true;
        self.multi_receive_fault = None;
    }
}

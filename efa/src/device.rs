//! Finding EFA devices.

use crate::{Rdma, topology};
use libfabric::{
    Error, ErrorKind, Hints, Info, LinkState, Nic, Order, PciAddress, Result, extension,
};

/// Hints for reliable endpoints on the `efa` fabric: messages of any size, tags, reads, writes and
/// atomics.
pub fn hints() -> Hints {
    Hints::rdm().provider("efa").fabric("efa")
}

/// Hints for the `efa-direct` fabric of libfabric 2.1 and later, which offers only what the device
/// does itself: untagged messages of one packet, in no order, and reads and writes if it has both.
/// The target of those must have inserted their initiator.
pub fn direct_hints() -> Hints {
    hints().fabric("efa-direct").order(Order::empty())
}

/// An EFA device that libfabric can use; see [`devices`].
#[derive(Debug, Clone)]
pub struct Device {
    info: Info,
    nic: Nic,
    numa_node: Option<u32>,
}

/// The EFA devices that libfabric can use, by PCI address. The list is never empty.
///
/// ```
/// for device in efa::devices().unwrap_or_default() {
///     println!("{}: {} bit/s on node {:?}", device.name(), device.link_speed(), device.numa_node());
/// }
/// ```
///
/// # Errors
/// [`NoMatch`](ErrorKind::NoMatch), with the likely cause, if there is no EFA device.
#[track_caller]
pub fn devices() -> Result<Vec<Device>> {
    let root = topology::default_root();
    let describe = |info: Info| {
        let nic = info.nic()?.clone();
        let numa_node = nic
            .pci_address()
            .and_then(|address| topology::numa_node_of(&root, address));
        Some(Device {
            info,
            nic,
            numa_node,
        })
    };
    let mut devices: Vec<_> = query(&hints())?.into_iter().filter_map(describe).collect();
    devices.sort_by(|a, b| (a.pci_address(), a.name()).cmp(&(b.pci_address(), b.name())));
    devices.dedup_by(|a, b| a.name() == b.name());
    if devices.is_empty() {
        Err(no_device())
    } else {
        Ok(devices)
    }
}

/// Like [`Hints::query`], and plain about a machine that has no EFA.
#[track_caller]
pub(crate) fn query(wanted: &Hints) -> Result<Vec<Info>> {
    crate::fork::warn_of_known_fault();
    match wanted.query() {
        Err(error) if error.kind() == ErrorKind::NoMatch && hints().query().is_err() => {
            Err(no_device())
        }
        outcome => outcome,
    }
}

fn no_device() -> Error {
    let is_built_in =
        libfabric::providers().is_ok_and(|all| all.iter().any(|provider| provider.name() == "efa"));
    let filters = ["FI_PROVIDER", "FI_EFA_IFACE", "RDMAV_HUGEPAGES_SAFE"];
    let filter = filters
        .into_iter()
        .find(|name| std::env::var_os(name).is_some());
    let is_attached =
        topology::Topology::discover().is_ok_and(|topology| !topology.groups().is_empty());
    let cause = match filter {
        _ if !is_attached => {
            "the kernel lists none; attach one to the instance, and load the efa driver".into()
        }
        Some(name) => format!("the kernel lists one, which {name} may be hiding from libfabric"),
        None if is_built_in => {
            "the kernel lists one; check that this user may open /dev/infiniband/uverbs*".into()
        }
        None => format!(
            "the kernel lists one, but libfabric {} has loaded no efa provider",
            libfabric::version()
        ),
    };
    Error::new(ErrorKind::NoMatch, format!("no EFA device: {cause}"))
}

impl Device {
    /// The kernel's name for it, such as `rdmap16s27`.
    pub fn name(&self) -> &str {
        self.nic.name().unwrap_or(self.info.domain_name())
    }

    /// The part number: `0xefa0` for the first generation, `0xefa1` for the second, and so on.
    pub fn part(&self) -> Option<u16> {
        u16::from_str_radix(self.nic.device_id()?.trim_start_matches("0x"), 16).ok()
    }

    /// Where it is.
    pub fn pci_address(&self) -> Option<PciAddress> {
        self.nic.pci_address()
    }

    /// The NUMA node that it is attached to, if the machine has several.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The link's speed, in bits per second.
    pub fn link_speed(&self) -> u64 {
        self.nic.link_speed()
    }

    /// Whether the link works.
    pub fn link_state(&self) -> LinkState {
        self.nic.link_state()
    }

    /// What the hardware can do; `None` if libefa cannot be asked. Whether an endpoint makes use of
    /// it is in [`EMULATED_READ`](crate::option::EMULATED_READ) and
    /// [`EMULATED_WRITE`](crate::option::EMULATED_WRITE).
    pub fn rdma(&self) -> Option<Rdma> {
        extension::efa_rdma(self.name())
    }

    /// [`hints`], for this device only.
    pub fn hints(&self) -> Hints {
        hints().domain(self.info.domain_name())
    }

    /// [`direct_hints`], for this device only.
    pub fn direct_hints(&self) -> Hints {
        direct_hints().domain(self.info.domain_name())
    }
}

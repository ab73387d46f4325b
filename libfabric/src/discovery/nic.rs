//! The network device behind a domain.

use super::values::LinkState;
use crate::error::{Error, Result};
use std::{fmt, str::FromStr};

/// A network device, as its provider describes it. Providers that run in software describe none.
///
/// ```
/// for info in libfabric::Hints::rdm().query()? {
///     if let Some(nic) = info.nic() {
///         println!("{:?} at {:?}: {} bit/s", nic.name(), nic.pci_address(), nic.link_speed());
///     }
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[doc(alias = "fid_nic")]
pub struct Nic {
    pub(super) name: Option<String>,
    pub(super) device_id: Option<String>,
    pub(super) device_version: Option<String>,
    pub(super) vendor_id: Option<String>,
    pub(super) driver: Option<String>,
    pub(super) firmware: Option<String>,
    pub(super) pci: Option<PciAddress>,
    pub(super) link_address: Option<String>,
    pub(super) network_type: Option<String>,
    pub(super) mtu: usize,
    pub(super) speed: u64,
    pub(super) state: u32,
}

impl Nic {
    /// The operating system's name for the device.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The vendor's number for the model.
    pub fn device_id(&self) -> Option<&str> {
        self.device_id.as_deref()
    }

    /// The revision of the hardware.
    pub fn device_version(&self) -> Option<&str> {
        self.device_version.as_deref()
    }

    /// The vendor's name or number.
    pub fn vendor_id(&self) -> Option<&str> {
        self.vendor_id.as_deref()
    }

    /// The name of the driver.
    pub fn driver(&self) -> Option<&str> {
        self.driver.as_deref()
    }

    /// The version of the firmware.
    pub fn firmware(&self) -> Option<&str> {
        self.firmware.as_deref()
    }

    /// Where the device is, if it is on a PCI bus.
    pub fn pci_address(&self) -> Option<PciAddress> {
        self.pci
    }

    /// The link-level address, such as a MAC address.
    pub fn link_address(&self) -> Option<&str> {
        self.link_address.as_deref()
    }

    /// The kind of network, such as `Ethernet`.
    pub fn network_type(&self) -> Option<&str> {
        self.network_type.as_deref()
    }

    /// The longest packet, in bytes.
    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// The link's speed, in bits per second.
    pub fn link_speed(&self) -> u64 {
        self.speed
    }

    /// Whether the link works.
    pub fn link_state(&self) -> LinkState {
        LinkState::from_raw(self.state).unwrap_or(LinkState::Unknown)
    }
}

/// A device's place on a PCI bus. It prints as in sysfs, and also parses NVML's form, with eight
/// digits of domain.
///
/// ```
/// let address: libfabric::PciAddress = "0000:4f:00.1".parse()?;
/// assert_eq!((address.bus(), address.function()), (0x4f, 1));
/// assert_eq!(address, "00000000:4F:00.1".parse()?);
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "fi_pci_attr")]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// The address `domain:bus:device.function`.
    pub const fn new(domain: u32, bus: u8, device: u8, function: u8) -> Self {
        Self {
            domain,
            bus,
            device,
            function,
        }
    }

    /// The PCI domain.
    pub const fn domain(self) -> u32 {
        self.domain
    }

    /// The bus in the domain.
    pub const fn bus(self) -> u8 {
        self.bus
    }

    /// The device on the bus.
    pub const fn device(self) -> u8 {
        self.device
    }

    /// The function of the device.
    pub const fn function(self) -> u8 {
        self.function
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        ))
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (domain, rest) = Some(text)
                .filter(|text| text.len() <= "00000000:00:00.00".len())?
                .split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let (device, function) = rest.split_once('.')?;
            let byte = |digits| u8::from_str_radix(digits, 16).ok();
            Some(Self::new(
                u32::from_str_radix(domain, 16).ok()?,
                byte(bus)?,
                byte(device)?,
                byte(function)?,
            ))
        };
        parse().ok_or_else(|| {
            Error::invalid(format!(
                "`{text:.20}` is not a PCI address such as 0000:4f:00.0"
            ))
        })
    }
}

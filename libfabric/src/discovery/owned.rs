//! The owner of an `fi_info`, through which all access to one goes.
#![allow(unsafe_code)]

use super::nic::{Nic, PciAddress};
use crate::{
    error::{Error, Result, check},
    ffi::{
        c_text,
        version::{Version, api_version, version},
    },
    sys,
};
use std::{
    ffi::{CStr, c_void},
    mem,
    ptr::{self, NonNull},
    slice,
};

/// One `fi_info` that libfabric allocated, with all five of its attribute structures.
#[derive(Debug)]
pub(crate) struct OwnedInfo(NonNull<sys::fi_info>);

// SAFETY: an `fi_info` is heap data that belongs to no thread.
unsafe impl Send for OwnedInfo {}
// SAFETY: `&OwnedInfo` only reads.
unsafe impl Sync for OwnedInfo {}

/// An `fi_info` opened for editing. Its pointers and their lengths are changed only in this module.
pub(super) struct Parts<'a> {
    pub(super) info: &'a mut sys::fi_info,
    pub(super) tx_attr: &'a mut sys::fi_tx_attr,
    pub(super) rx_attr: &'a mut sys::fi_rx_attr,
    pub(super) ep_attr: &'a mut sys::fi_ep_attr,
    pub(super) domain_attr: &'a mut sys::fi_domain_attr,
    pub(super) fabric_attr: &'a mut sys::fi_fabric_attr,
}

/// The variable-length fields that hold bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Blob {
    Source,
    Destination,
    DomainKey,
    EndpointKey,
}

macro_rules! attribute_structures {
    ($($name:ident: $type:ident),*) => {$(
        pub(crate) fn $name(&self) -> &sys::$type {
            // SAFETY: the structure exists and is freed only with `self`.
            unsafe { &*self.raw().$name }
        }
    )*};
}

impl OwnedInfo {
    /// Takes over `info`.
    ///
    /// # Safety
    /// libfabric allocated `info` with all five attribute structures, and nothing else frees or
    /// uses it.
    pub(crate) unsafe fn from_raw(info: *mut sys::fi_info) -> Self {
        Self(NonNull::new(info).expect("an fi_info is not null"))
    }

    /// An `fi_info` that asks for nothing.
    pub(super) fn blank() -> Result<Self> {
        check_layout()?;
        // SAFETY: null asks for a new one.
        unsafe { Self::copy_of(ptr::null()) }
    }

    pub(crate) fn duplicate(&self) -> Result<Self> {
        // SAFETY: `self` is a whole `fi_info`.
        unsafe { Self::copy_of(self.raw()) }
    }

    /// # Safety
    /// `info` is null, or has all five attribute structures.
    unsafe fn copy_of(info: *const sys::fi_info) -> Result<Self> {
        // SAFETY: `fi_dupinfo` only reads `info`, which the caller vouches for.
        let copy = unsafe { sys::fi_dupinfo(info) };
        NonNull::new(copy)
            .map(Self)
            .ok_or_else(|| Error::from_code("fi_dupinfo", sys::FI_ENOMEM))
    }

    /// Calls `fi_getinfo` with these hints. Finding nothing is not an error.
    pub(super) fn matches(
        &self,
        node: Option<&CStr>,
        service: Option<&CStr>,
        flags: u64,
    ) -> Result<Vec<Self>> {
        let [node, service] = [node, service].map(|text| text.map_or(ptr::null(), CStr::as_ptr));
        let mut next = ptr::null_mut();
        // SAFETY: the strings are terminated or null, and the hints are whole.
        let code = unsafe {
            sys::fi_getinfo(
                api_version().to_raw(),
                node,
                service,
                flags,
                self.raw(),
                &mut next,
            )
        };
        // verbs says `FI_ENODEV` to an address that none of its devices has.
        if code == -sys::FI_ENODATA || code == -sys::FI_ENODEV {
            return Ok(Vec::new());
        }
        check("fi_getinfo", code)?;
        let mut found = Vec::new();
        while !next.is_null() {
            // SAFETY: each entry is a whole allocation of its own, and is unlinked before it can be
            // dropped.
            let mut entry = unsafe { Self::from_raw(next) };
            next = mem::replace(&mut entry.parts().info.next, std::ptr::null_mut());
            found.push(entry);
        }
        Ok(found)
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    pub(crate) fn raw(&self) -> &sys::fi_info {
        // SAFETY: `self` owns the structure.
        unsafe { self.0.as_ref() }
    }

    attribute_structures!(
        tx_attr: fi_tx_attr, rx_attr: fi_rx_attr, ep_attr: fi_ep_attr, domain_attr: fi_domain_attr,
        fabric_attr: fi_fabric_attr
    );

    pub(super) fn parts(&mut self) -> Parts<'_> {
        // SAFETY: the six structures are separate allocations, all owned by `self`, which is
        // borrowed exclusively.
        unsafe {
            let info = &mut *self.as_mut_ptr();
            Parts {
                tx_attr: &mut *info.tx_attr,
                rx_attr: &mut *info.rx_attr,
                ep_attr: &mut *info.ep_attr,
                domain_attr: &mut *info.domain_attr,
                fabric_attr: &mut *info.fabric_attr,
                info,
            }
        }
    }

    /// Clears the pointers to open objects, which may close before `self` is dropped.
    pub(super) fn forget_objects(&mut self) {
        let parts = self.parts();
        parts.info.handle = ptr::null_mut();
        parts.domain_attr.domain = ptr::null_mut();
        parts.fabric_attr.fabric = ptr::null_mut();
    }

    /// The names of the provider, the fabric and the domain; empty where absent.
    pub(super) fn names(&self) -> [String; 3] {
        [
            self.fabric_attr().prov_name,
            self.fabric_attr().name,
            self.domain_attr().name,
        ]
        // SAFETY: each is null or a string that `self` owns.
        .map(|name| unsafe { c_text::copy(name) }.unwrap_or_default())
    }

    pub(super) fn set_provider(&mut self, name: &CStr) -> Result<()> {
        let copy = allocate(name.to_bytes_with_nul())?;
        let old = mem::replace(&mut self.parts().fabric_attr.prov_name, copy.cast());
        // SAFETY: the old name came from `malloc`, and nothing refers to it now.
        unsafe { libc::free(old.cast()) };
        Ok(())
    }

    pub(crate) fn blob(&self, blob: Blob) -> Option<&[u8]> {
        let (start, length) = match blob {
            Blob::Source => (self.raw().src_addr.cast(), self.raw().src_addrlen),
            Blob::Destination => (self.raw().dest_addr.cast(), self.raw().dest_addrlen),
            Blob::DomainKey => (
                self.domain_attr().auth_key,
                self.domain_attr().auth_key_size,
            ),
            Blob::EndpointKey => (self.ep_attr().auth_key, self.ep_attr().auth_key_size),
        };
        // SAFETY: `self` owns that many bytes there; `fi_dupinfo` relies on the same.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, length) })
    }

    pub(crate) fn set_source(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_blob(Blob::Source, bytes)
    }

    pub(super) fn set_blob(&mut self, blob: Blob, bytes: &[u8]) -> Result<()> {
        let copy = allocate(bytes)?;
        let Parts {
            info,
            domain_attr,
            ep_attr,
            ..
        } = self.parts();
        let (old, length) = match blob {
            Blob::Source => (
                mem::replace(&mut info.src_addr, copy),
                &mut info.src_addrlen,
            ),
            Blob::Destination => (
                mem::replace(&mut info.dest_addr, copy),
                &mut info.dest_addrlen,
            ),
            Blob::DomainKey => (
                mem::replace(&mut domain_attr.auth_key, copy.cast()).cast(),
                &mut domain_attr.auth_key_size,
            ),
            Blob::EndpointKey => (
                mem::replace(&mut ep_attr.auth_key, copy.cast()).cast(),
                &mut ep_attr.auth_key_size,
            ),
        };
        *length = bytes.len();
        // SAFETY: the old bytes came from `malloc`, and nothing refers to them now.
        unsafe { libc::free(old) };
        Ok(())
    }

    /// 2.0 put this field in a union with its new name.
    pub(crate) fn data_progress(&self) -> u32 {
        #[cfg(fi_2_0)]
        // SAFETY: both members of the union are the same integer.
        return unsafe { self.domain_attr().__bindgen_anon_1.data_progress };
        #[cfg(not(fi_2_0))]
        return self.domain_attr().data_progress;
    }

    pub(crate) fn set_data_progress(&mut self, model: u32) {
        let holder = self.parts().domain_attr;
        #[cfg(fi_2_0)]
        let holder = &mut holder.__bindgen_anon_1;
        holder.data_progress = model;
    }

    pub(super) fn nic(&self) -> Option<Nic> {
        // SAFETY: `self` owns the NIC, whose parts and strings are each null or valid; the bus
        // union has one member.
        unsafe {
            let nic = self.raw().nic.as_ref()?;
            let device = nic.device_attr.as_ref().copied().unwrap_or_default();
            let link = nic.link_attr.as_ref().copied().unwrap_or_default();
            let pci = nic
                .bus_attr
                .as_ref()
                .filter(|bus| bus.bus_type == sys::FI_BUS_PCI)
                .map(|bus| bus.attr.pci);
            Some(Nic {
                name: c_text::copy(device.name),
                device_id: c_text::copy(device.device_id),
                device_version: c_text::copy(device.device_version),
                vendor_id: c_text::copy(device.vendor_id),
                driver: c_text::copy(device.driver),
                firmware: c_text::copy(device.firmware),
                pci: pci.map(|pci| {
                    PciAddress::new(
                        pci.domain_id.into(),
                        pci.bus_id,
                        pci.device_id,
                        pci.function_id,
                    )
                }),
                link_address: c_text::copy(link.address),
                network_type: c_text::copy(link.network_type),
                mtu: link.mtu,
                speed: link.speed as u64,
                state: link.state,
            })
        }
    }
}

impl Drop for OwnedInfo {
    fn drop(&mut self) {
        // SAFETY: `self` is the only owner.
        unsafe { sys::fi_freeinfo(self.as_mut_ptr()) }
    }
}

/// Copies `bytes` into memory that `fi_freeinfo` can free.
fn allocate(bytes: &[u8]) -> Result<*mut c_void> {
    // SAFETY: any size may be asked for.
    let copy = unsafe { libc::malloc(bytes.len().max(1)) };
    if copy.is_null() {
        return Err(Error::from_code("malloc", sys::FI_ENOMEM));
    }
    // SAFETY: `copy` is new, and long enough.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len()) };
    Ok(copy)
}

/// Fails if the library allocates shorter structures than the headers describe.
fn check_layout() -> Result<()> {
    const GREW_IN: [Version; 3] = [Version::new(1, 20), Version::new(2, 0), Version::new(2, 5)];
    let library = version();
    let headers = Version::HEADERS;
    if GREW_IN
        .iter()
        .any(|&grew| library < grew && grew <= headers)
    {
        return Err(Error::unsupported(format!(
            "this program was built with the headers of libfabric {headers}, and cannot run on {library}"
        )));
    }
    Ok(())
}

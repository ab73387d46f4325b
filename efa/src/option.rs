//! EFA's endpoint options.
//!
//! Set them with [`EndpointBuilder::option`](libfabric::EndpointBuilder::option), which is before
//! the endpoint is enabled, and read them with [`Endpoint::option`](libfabric::Endpoint::option).
//! One that is newer than the library in use gives
//! [`Unsupported`](libfabric::ErrorKind::Unsupported), naming the version needed and with no
//! [`code`](libfabric::Error::code); one that the provider refuses has the provider's code. The
//! headers that the program was built with do not matter, except to [`USE_DEVICE_RDMA`].
#![allow(unsafe_code)]

use libfabric::{EndpointOption, Version};

/// `-FI_PROV_SPECIFIC_EFA`, from which the options count up.
const FIRST: i32 = -(0xefa << 16);

macro_rules! options {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $place:literal, $c_name:literal, $major:literal . $minor:literal;)*) => {$(
        $(#[$doc])*
        #[doc(alias = $c_name)]
        pub const $name: EndpointOption<$type> = {
            // SAFETY: `fi_efa(7)` gives it this type, and the provider or the driver refuses what
            // it cannot honour.
            unsafe { EndpointOption::new(FIRST + $place, $c_name, Version::new($major, $minor)) }
        };
    )*};
}

options! {
    /// How often the device resends to a receiver that is not ready: from 0 to 7, which means
    /// without end.
    RNR_RETRY: usize = 0, "FI_OPT_EFA_RNR_RETRY", 1 . 14;
    /// Whether reads are made of messages, which the target must poll for. It cannot be set.
    EMULATED_READ: bool = 1, "FI_OPT_EFA_EMULATED_READ", 1 . 18;
    /// Whether writes are made of messages, which the target must poll for. It cannot be set.
    EMULATED_WRITE: bool = 2, "FI_OPT_EFA_EMULATED_WRITE", 1 . 18;
    /// Whether atomics are made of messages, as they are on every device so far. It cannot be set.
    EMULATED_ATOMICS: bool = 3, "FI_OPT_EFA_EMULATED_ATOMICS", 1 . 18;
    /// Whether to use the device's RDMA. It needs the headers of 1.18 too, and cannot contradict
    /// `FI_EFA_USE_DEVICE_RDMA`.
    USE_DEVICE_RDMA: bool = 4, "FI_OPT_EFA_USE_DEVICE_RDMA", 1 . 18;
    /// Requires that each aligned 128 bytes of a message arrive in order.
    SENDRECV_IN_ORDER_ALIGNED_128_BYTES: bool = 5, "FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES", 1 . 18;
    /// Requires that each aligned 128 bytes of a write arrive in order.
    WRITE_IN_ORDER_ALIGNED_128_BYTES: bool = 6, "FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES", 1 . 18;
    /// Says that every peer has this device, library and configuration, so that no operation waits
    /// for a handshake. A peer must then have inserted this endpoint before it is read or written.
    HOMOGENEOUS_PEERS: bool = 7, "FI_OPT_EFA_HOMOGENEOUS_PEERS", 2 . 2;
    /// Whether a write's immediate data arrives without taking a receive, where the device can do
    /// that.
    USE_UNSOLICITED_WRITE_RECV: bool = 8, "FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV", 2 . 5;
}

//! Typed endpoint options.
#![allow(unsafe_code)]

use super::version::{Version, version};
use crate::error::{Error, Result, check};
use libfabric_sys as sys;
use std::{fmt, marker::PhantomData};

/// An option of an endpoint, whose value is a `T`. Set it with
/// [`EndpointBuilder::option`](crate::EndpointBuilder::option), and read it with
/// [`Endpoint::option`](crate::Endpoint::option).
///
/// One that the provider, or this version of libfabric, lacks gives
/// [`Unsupported`](crate::ErrorKind::Unsupported).
///
/// ```
/// use libfabric::{Domain, Endpoint, EndpointOption, ErrorKind, Hints};
///
/// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
/// match Endpoint::builder(&domain).option(EndpointOption::CUDA_API_PERMITTED, false).open() {
///     Ok(endpoint) => println!("{endpoint:?} will not call CUDA"),
///     Err(error) => assert_eq!(error.kind(), ErrorKind::Unsupported),
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
#[doc(alias("fi_getopt", "fi_setopt"))]
#[derive(Clone, Copy)]
pub struct EndpointOption<T> {
    number: i32,
    name: &'static str,
    since: Version,
    value: PhantomData<fn() -> T>,
}

/// How an endpoint reaches an accelerator's memory.
#[doc(alias = "FI_OPT_FI_HMEM_P2P")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerToPeer {
    /// As the provider sees fit.
    Enabled,
    /// Directly, or not at all.
    Required,
    /// Directly where that is possible.
    Preferred,
    /// Never directly.
    Disabled,
}

/// The types that options have: `bool`, `usize` and [`PeerToPeer`].
pub trait OptionValue: sealed::Sealed + Copy {}

mod sealed {
    pub trait Sealed: Sized {
        const LEN: usize;
        fn encode(self) -> [u8; 8];
        fn decode(bytes: [u8; 8]) -> Self;
    }
}

macro_rules! option_value {
    ($type:ty as $raw:ty, $decode:expr) => {
        impl OptionValue for $type {}
        impl sealed::Sealed for $type {
            const LEN: usize = size_of::<$raw>();

            fn encode(self) -> [u8; 8] {
                let mut bytes = [0; 8];
                bytes[..Self::LEN].copy_from_slice(&(self as $raw).to_ne_bytes());
                bytes
            }

            fn decode(bytes: [u8; 8]) -> Self {
                $decode(bytemuck::pod_read_unaligned::<$raw>(&bytes[..Self::LEN]))
            }
        }
    };
}
option_value!(bool as u8, |raw| raw != 0);
option_value!(usize as usize, |raw| raw);
option_value!(PeerToPeer as i32, |raw| match raw {
    1 => PeerToPeer::Required,
    2 => PeerToPeer::Preferred,
    3 => PeerToPeer::Disabled,
    _ => PeerToPeer::Enabled,
});

macro_rules! options {
    ($type:ty: $($(#[$doc:meta])* $name:ident = $number:literal, $c_name:literal, $major:literal . $minor:literal;)*) => {
        impl EndpointOption<$type> {$(
            $(#[$doc])*
            #[doc(alias = $c_name)]
            // SAFETY: `fi_endpoint(3)` gives the option this type, and the port reads its limits
            // after all are set.
            pub const $name: Self = unsafe { Self::new($number, $c_name, Version::new($major, $minor)) };
        )*}
    };
}

options! { usize:
    /// The most private data that a connection request or its answer carries.
    CONNECTION_DATA_SIZE = 1, "FI_OPT_CM_DATA_SIZE", 1 . 3;
    /// The size of the socket's send buffer.
    SEND_BUFFER_SIZE = 4, "FI_OPT_SEND_BUF_SIZE", 1 . 7;
    /// The size of the socket's receive buffer.
    RECEIVE_BUFFER_SIZE = 5, "FI_OPT_RECV_BUF_SIZE", 1 . 7;
    /// The depth of the transmit queue.
    TRANSMIT_QUEUE_SIZE = 6, "FI_OPT_TX_SIZE", 1 . 7;
    /// The depth of the receive queue.
    RECEIVE_QUEUE_SIZE = 7, "FI_OPT_RX_SIZE", 1 . 7;
    /// The longest untagged message.
    MAX_MESSAGE_SIZE = 12, "FI_OPT_MAX_MSG_SIZE", 1 . 22;
    /// The longest tagged message.
    MAX_TAGGED_SIZE = 13, "FI_OPT_MAX_TAGGED_SIZE", 1 . 22;
    /// The longest read or write that goes in one part.
    MAX_RMA_SIZE = 14, "FI_OPT_MAX_RMA_SIZE", 1 . 22;
    /// The longest atomic, in bytes.
    MAX_ATOMIC_SIZE = 15, "FI_OPT_MAX_ATOMIC_SIZE", 1 . 22;
    /// The longest untagged message that can be injected.
    INJECT_MESSAGE_SIZE = 16, "FI_OPT_INJECT_MSG_SIZE", 2 . 0;
    /// The longest tagged message that can be injected.
    INJECT_TAGGED_SIZE = 17, "FI_OPT_INJECT_TAGGED_SIZE", 2 . 0;
    /// The longest write that can be injected.
    INJECT_RMA_SIZE = 18, "FI_OPT_INJECT_RMA_SIZE", 2 . 0;
    /// The longest atomic that can be injected, in bytes.
    INJECT_ATOMIC_SIZE = 19, "FI_OPT_INJECT_ATOMIC_SIZE", 2 . 0;
}

options! { bool:
    /// Whether the provider may call CUDA.
    CUDA_API_PERMITTED = 10, "FI_OPT_CUDA_API_PERMITTED", 1 . 18;
    /// Whether the provider may use shared memory for peers on this host.
    SHARED_MEMORY_PERMITTED = 11, "FI_OPT_SHARED_MEMORY_PERMITTED", 1 . 21;
    /// Whether this endpoint is behind a firewall, so that peers cannot open connections to it.
    FIREWALL_ADDRESS = 20, "FI_OPT_FIREWALL_ADDR", 2 . 1;
}

options! { PeerToPeer:
    /// How the endpoint reaches an accelerator's memory.
    PEER_TO_PEER = 8, "FI_OPT_FI_HMEM_P2P", 1 . 14;
}

impl<T: OptionValue> EndpointOption<T> {
    /// An option of one provider, at level `FI_OPT_ENDPOINT`, that libfabric has had since `since`.
    ///
    /// # Safety
    /// In C its value has the size of `T`, and no value that is set before the endpoint is enabled
    /// makes the provider break the rules of its manual.
    pub const unsafe fn new(number: i32, name: &'static str, since: Version) -> Self {
        Self {
            number,
            name,
            since,
            value: PhantomData,
        }
    }

    /// libfabric's name for it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The first version of libfabric that has it.
    pub fn since(&self) -> Version {
        self.since
    }

    pub(crate) fn with(self, value: T) -> Setting {
        let option = EndpointOption {
            number: self.number,
            name: self.name,
            since: self.since,
            value: PhantomData,
        };
        Setting {
            option,
            value: u64::from_ne_bytes(value.encode()),
            len: T::LEN,
        }
    }

    /// # Safety
    /// `fid` is an open endpoint of any kind, and is serialized.
    pub(crate) unsafe fn get(self, fid: *mut sys::fid) -> Result<T> {
        let mut value = 0_u64;
        let mut len = T::LEN;
        self.call("fi_getopt", || {
            // SAFETY: the caller's contract; `value` has room for any option's.
            unsafe {
                sys::fi_getopt(
                    fid,
                    sys::FI_OPT_ENDPOINT,
                    self.number,
                    (&raw mut value).cast(),
                    &mut len,
                )
            }
        })?;
        Ok(T::decode(value.to_ne_bytes()))
    }
}

impl<T> EndpointOption<T> {
    fn call(&self, function: &'static str, call: impl FnOnce() -> i32) -> Result<()> {
        let Self { name, since, .. } = self;
        if version() < *since {
            return Err(Error::unsupported(format!(
                "{name} needs libfabric {since}, and this is {}",
                version()
            )));
        }
        check(function, call()).map_err(|error| error.context(name))
    }
}

/// An option with the value to give it.
#[derive(Clone)]
pub(crate) struct Setting {
    option: EndpointOption<()>,
    value: u64,
    len: usize,
}

impl Setting {
    /// The value, if this sets `option`.
    pub(crate) fn value_of<T: OptionValue>(&self, option: EndpointOption<T>) -> Option<T> {
        (self.option.number == option.number).then(|| T::decode(self.value.to_ne_bytes()))
    }

    /// # Safety
    /// `fid` is an open endpoint that is serialized, and is not enabled unless the option allows
    /// that.
    pub(crate) unsafe fn apply(&self, fid: *mut sys::fid) -> Result<()> {
        let number = self.option.number;
        let value = (&raw const self.value).cast();
        // SAFETY: the caller's contract; the value has the option's size.
        self.option.call("fi_setopt", || unsafe {
            sys::fi_setopt(fid, sys::FI_OPT_ENDPOINT, number, value, self.len)
        })
    }
}

impl<T> fmt::Debug for EndpointOption<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

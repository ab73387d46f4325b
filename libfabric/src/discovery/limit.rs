//! The numeric attributes.

use super::{owned::OwnedInfo, spelling};
use crate::{
    error::{Error, Result},
    ffi::version::Version,
};
use std::{fmt, str::FromStr};

macro_rules! limits {
    ($($(#[doc = $doc:literal])* $name:ident = $part:ident . $field:ident $(if $cfg:ident $since:expr)?,)*) => {
        /// A size or a count that a provider states: read it with
        /// [`Info::limit`](crate::Info::limit), and ask for it with
        /// [`Hints::at_least`](crate::Hints::at_least). It prints and parses as its field in
        /// `fi_info`.
        ///
        /// ```
        /// use libfabric::{Hints, Limit};
        ///
        /// let info = Hints::rdm().loopback().at_least(Limit::ImmediateDataSize, 4).first()?;
        /// assert!(info.limit(Limit::ImmediateDataSize) >= 4);
        /// assert_eq!(Limit::ImmediateDataSize.to_string(), "domain_attr.cq_data_size");
        /// # Ok::<(), libfabric::Error>(())
        /// ```
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Limit {
            $($(#[doc = $doc])* #[doc = ""] #[doc = concat!("`", stringify!($part), ".", stringify!($field), "`")] $name,)*
        }

        impl Limit {
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];

            pub(super) fn path(self) -> &'static str {
                match self {
                    $(Self::$name => concat!(stringify!($part), ".", stringify!($field)),)*
                }
            }

            /// The version that added the field, if a supported one lacks it.
            pub(super) fn since(self) -> Option<Version> {
                match self {
                    $($(Self::$name => Some(Version::new($since.0, $since.1)),)?)*
                    _ => None,
                }
            }

            pub(super) fn get(self, info: &OwnedInfo) -> usize {
                match self {
                    $($(#[cfg($cfg)])? Self::$name => info.$part().$field as _,)*
                    #[allow(unreachable_patterns, reason = "the newest headers have every field")]
                    _ => 0,
                }
            }

            /// A value too large for its field saturates.
            #[allow(clippy::useless_conversion, reason = "not every field is a `usize`")]
            pub(super) fn set(self, info: &mut OwnedInfo, value: usize) {
                match self {
                    $($(#[cfg($cfg)])? Self::$name => info.parts().$part.$field = value.try_into().unwrap_or(!0),)*
                    #[allow(unreachable_patterns, reason = "the newest headers have every field")]
                    _ => {}
                }
            }
        }
    };
}

limits! {
    /// The longest transfer, in bytes.
    MaxMessageSize = ep_attr.max_msg_size,
    /// The bytes that the provider's header takes before each message.
    MessagePrefixSize = ep_attr.msg_prefix_size,
    /// The longest transfer whose data keeps read-after-write order.
    MaxOrderRawSize = ep_attr.max_order_raw_size,
    /// The longest transfer whose data keeps write-after-read order.
    MaxOrderWarSize = ep_attr.max_order_war_size,
    /// The longest transfer whose data keeps write-after-write order.
    MaxOrderWawSize = ep_attr.max_order_waw_size,
    /// The version of the wire protocol.
    ProtocolVersion = ep_attr.protocol_version,
    /// The length of an endpoint's authorization key.
    EndpointAuthKeySize = ep_attr.auth_key_size,
    /// The longest message that can be injected.
    InjectSize = tx_attr.inject_size,
    /// The transmits that an endpoint takes at once.
    TransmitQueueSize = tx_attr.size,
    /// The local buffers in one transmit.
    TransmitIovLimit = tx_attr.iov_limit,
    /// The remote ranges in one read, write or atomic operation.
    RmaIovLimit = tx_attr.rma_iov_limit,
    /// The receives that an endpoint takes at once.
    ReceiveQueueSize = rx_attr.size,
    /// The buffers in one receive.
    ReceiveIovLimit = rx_attr.iov_limit,
    /// The bytes kept for messages that no receive awaits.
    TotalBufferedReceive = rx_attr.total_buffered_recv,
    /// The length of a memory region's key.
    KeySize = domain_attr.mr_key_size,
    /// The bytes of remote data that a transfer can carry.
    ImmediateDataSize = domain_attr.cq_data_size,
    /// The completion queues that a domain serves well.
    CompletionQueues = domain_attr.cq_cnt,
    /// The endpoints in a domain.
    Endpoints = domain_attr.ep_cnt,
    /// The transmit contexts that a domain serves well.
    DomainTransmitContexts = domain_attr.tx_ctx_cnt,
    /// The receive contexts that a domain serves well.
    DomainReceiveContexts = domain_attr.rx_ctx_cnt,
    /// The transmit contexts of one scalable endpoint.
    ScalableTransmitContexts = domain_attr.max_ep_tx_ctx,
    /// The receive contexts of one scalable endpoint.
    ScalableReceiveContexts = domain_attr.max_ep_rx_ctx,
    /// The endpoints that can share a transmit context.
    SharedTransmitEndpoints = domain_attr.max_ep_stx_ctx,
    /// The endpoints that can share a receive context.
    SharedReceiveEndpoints = domain_attr.max_ep_srx_ctx,
    /// The counters that a domain serves well.
    Counters = domain_attr.cntr_cnt,
    /// The buffers in one memory region.
    RegionIovLimit = domain_attr.mr_iov_limit,
    /// The memory regions that a domain serves well.
    Regions = domain_attr.mr_cnt,
    /// The bytes of the provider's own data in an error.
    ErrorDataSize = domain_attr.max_err_data,
    /// The length of a domain's authorization key.
    DomainAuthKeySize = domain_attr.auth_key_size,
    /// The authorization keys of one endpoint (libfabric 1.20).
    EndpointAuthKeys = domain_attr.max_ep_auth_key if fi_1_20 (1, 20),
    /// The highest number of a group of peers (libfabric 2.0).
    MaxGroupId = domain_attr.max_group_id if fi_2_0 (2, 0),
    /// The highest value of a counter (libfabric 2.5).
    MaxCounterValue = domain_attr.max_cntr_value if fi_2_5 (2, 5),
    /// The highest error count of a counter (libfabric 2.5).
    MaxErrorCounterValue = domain_attr.max_err_cntr_value if fi_2_5 (2, 5),
}

impl Limit {
    /// In hints, libfabric takes these for the length of a key that is there.
    pub(super) fn is_key_size(self) -> bool {
        matches!(self, Self::DomainAuthKeySize | Self::EndpointAuthKeySize)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.path())
    }
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let word = spelling::check_length(text, "a limit")?
            .trim()
            .to_ascii_lowercase();
        let word = word.strip_prefix("fi_").unwrap_or(&word);
        Self::ALL
            .iter()
            .copied()
            .find(|limit| limit.path() == word)
            .ok_or_else(|| {
                let near = spelling::nearest(word, Self::ALL.iter().map(|limit| limit.path()));
                let example = near.unwrap_or(Self::InjectSize.path());
                Error::invalid(format!(
                    "`{}` is not a limit, such as `{example}`",
                    text.escape_debug()
                ))
            })
    }
}

//! Attributes that take one of several values. Their numbers are fixed by libfabric's ABI.

use super::spelling::{Spelling, choice, open_choice};
use crate::error::{Error, Result};

choice! {
    /// How an endpoint communicates.
    ///
    /// Like every such value here, it prints in libfabric's spelling, and parses in any letter
    /// case, with or without its prefix.
    ///
    /// ```
    /// use libfabric::EndpointType;
    ///
    /// assert_eq!("rdm".parse::<EndpointType>()?, EndpointType::Rdm);
    /// assert_eq!(EndpointType::Rdm.to_string(), "FI_EP_RDM");
    /// # Ok::<(), libfabric::Error>(())
    /// ```
    #[doc(alias = "fi_ep_type")]
    EndpointType, "an endpoint type", "EP_" {
        /// Reliable, over a connection to one peer.
        Msg = 1, "FI_EP_MSG",
        /// Unreliable, to any peer.
        Dgram = 2, "FI_EP_DGRAM",
        /// Reliable, to any peer.
        Rdm = 3, "FI_EP_RDM",
    }
}

choice! {
    /// Which calls a provider lets run at once. Any model is safe: this crate takes the locks that
    /// the provider omits.
    #[doc(alias = "fi_threading")]
    ThreadingModel, "a threading model", "THREAD_" {
        /// Any calls.
        Safe = 1, "FI_THREAD_SAFE",
        /// Calls on different objects. Withdrawn in libfabric 2.0.
        Fid = 2, "FI_THREAD_FID",
        /// Calls in different domains.
        Domain = 3, "FI_THREAD_DOMAIN",
        /// Calls on objects that share no completion queue or counter.
        Completion = 4, "FI_THREAD_COMPLETION",
        /// Calls on different endpoints. Withdrawn in libfabric 2.0.
        Endpoint = 5, "FI_THREAD_ENDPOINT",
    }
}

choice! {
    /// What makes operations advance.
    #[doc(alias = "fi_progress")]
    ProgressModel, "a progress model", "PROGRESS_" {
        /// The provider, by its own account. Some that say so still need to be polled.
        Auto = 1, "FI_PROGRESS_AUTO",
        /// Calls that poll or wait.
        Manual = 2, "FI_PROGRESS_MANUAL",
        /// For control operations: the calls that advance data transfers (libfabric 1.22).
        ControlUnified = 3, "FI_PROGRESS_CONTROL_UNIFIED",
    }
}

choice! {
    /// Whether a provider protects queues, its own and its peers', from being overrun.
    #[doc(alias = "fi_resource_mgmt")]
    ResourceManagement, "a kind of resource management", "RM_" {
        /// An overrun is an error.
        Disabled = 1, "FI_RM_DISABLED",
        /// Operations wait, or are retried.
        Enabled = 2, "FI_RM_ENABLED",
    }
}

choice! {
    /// How a provider numbers the peers in an address vector.
    #[doc(alias = "fi_av_type")]
    AddressVectorType, "an address vector type", "AV_" {
        /// As it likes.
        Map = 1, "FI_AV_MAP",
        /// Counting from zero.
        Table = 2, "FI_AV_TABLE",
    }
}

choice! {
    /// Whether a network link works.
    #[doc(alias = "fi_link_state")]
    LinkState, "a link state", "LINK_" {
        /// The provider does not say.
        Unknown = 0, "FI_LINK_UNKNOWN",
        /// It does not.
        Down = 1, "FI_LINK_DOWN",
        /// It does.
        Up = 2, "FI_LINK_UP",
    }
}

choice! {
    /// The kind of value that a [`Parameter`](crate::Parameter) takes.
    #[doc(alias = "fi_param_type")]
    ParameterType, "a parameter type", "PARAM_" {
        /// Text.
        String = 0, "FI_PARAM_STRING",
        /// An integer.
        Int = 1, "FI_PARAM_INT",
        /// `1`, `true`, `yes` or `on`; `0`, `false`, `no` or `off`.
        Bool = 2, "FI_PARAM_BOOL",
        /// A size or a count.
        Size = 3, "FI_PARAM_SIZE_T",
    }
}

open_choice! {
    /// The layout of a provider's addresses.
    #[doc(alias = "addr_format")]
    AddressFormat, "an address format", "ADDR_" {
        UNSPEC = 0, "FI_FORMAT_UNSPEC",
        SOCKADDR = 1, "FI_SOCKADDR",
        SOCKADDR_IN = 2, "FI_SOCKADDR_IN",
        SOCKADDR_IN6 = 3, "FI_SOCKADDR_IN6",
        SOCKADDR_IB = 4, "FI_SOCKADDR_IB",
        PSMX = 5, "FI_ADDR_PSMX",
        GNI = 6, "FI_ADDR_GNI",
        BGQ = 7, "FI_ADDR_BGQ",
        MLX = 8, "FI_ADDR_MLX",
        STR = 9, "FI_ADDR_STR",
        PSMX2 = 10, "FI_ADDR_PSMX2",
        IB_UD = 11, "FI_ADDR_IB_UD",
        EFA = 12, "FI_ADDR_EFA",
        PSMX3 = 13, "FI_ADDR_PSMX3",
        OPX = 14, "FI_ADDR_OPX",
        CXI = 15, "FI_ADDR_CXI",
        UCX = 16, "FI_ADDR_UCX",
        SOCKADDR_IP = 17, "FI_SOCKADDR_IP",
    }
}

impl AddressFormat {
    /// Whether addresses are IP socket addresses.
    pub(crate) fn is_ip(self) -> bool {
        matches!(
            self,
            Self::SOCKADDR | Self::SOCKADDR_IN | Self::SOCKADDR_IN6 | Self::SOCKADDR_IP
        )
    }
}

open_choice! {
    /// A wire protocol. Endpoints talk only to those with the same one.
    #[doc(alias = "protocol")]
    Protocol, "a protocol", "PROTO_" {
        UNSPEC = 0, "FI_PROTO_UNSPEC",
        RDMA_CM_IB_RC = 1, "FI_PROTO_RDMA_CM_IB_RC",
        IWARP = 2, "FI_PROTO_IWARP",
        IB_UD = 3, "FI_PROTO_IB_UD",
        PSMX = 4, "FI_PROTO_PSMX",
        UDP = 5, "FI_PROTO_UDP",
        SOCK_TCP = 6, "FI_PROTO_SOCK_TCP",
        MXM = 7, "FI_PROTO_MXM",
        IWARP_RDM = 8, "FI_PROTO_IWARP_RDM",
        IB_RDM = 9, "FI_PROTO_IB_RDM",
        GNI = 10, "FI_PROTO_GNI",
        RXM = 11, "FI_PROTO_RXM",
        RXD = 12, "FI_PROTO_RXD",
        MLX = 13, "FI_PROTO_MLX",
        NETWORKDIRECT = 14, "FI_PROTO_NETWORKDIRECT",
        PSMX2 = 15, "FI_PROTO_PSMX2",
        SHM = 16, "FI_PROTO_SHM",
        MRAIL = 17, "FI_PROTO_MRAIL",
        RSTREAM = 18, "FI_PROTO_RSTREAM",
        RDMA_CM_IB_XRC = 19, "FI_PROTO_RDMA_CM_IB_XRC",
        EFA = 20, "FI_PROTO_EFA",
        PSMX3 = 21, "FI_PROTO_PSMX3",
        RXM_TCP = 22, "FI_PROTO_RXM_TCP",
        OPX = 23, "FI_PROTO_OPX",
        CXI = 24, "FI_PROTO_CXI",
        XNET = 25, "FI_PROTO_XNET",
        COLL = 26, "FI_PROTO_COLL",
        UCX = 27, "FI_PROTO_UCX",
        SM2 = 28, "FI_PROTO_SM2",
        CXI_RNR = 29, "FI_PROTO_CXI_RNR",
        LPP = 30, "FI_PROTO_LPP",
        LNX = 31, "FI_PROTO_LNX",
    }
}

open_choice! {
    /// The service that traffic asks of the network: a label, or a DSCP value.
    #[doc(alias = "tclass")]
    TrafficClass, "a traffic class", "TC_" {
        UNSPEC = 0, "FI_TC_UNSPEC",
        BEST_EFFORT = 0x200, "FI_TC_BEST_EFFORT",
        LOW_LATENCY = 0x201, "FI_TC_LOW_LATENCY",
        DEDICATED_ACCESS = 0x202, "FI_TC_DEDICATED_ACCESS",
        BULK_DATA = 0x203, "FI_TC_BULK_DATA",
        SCAVENGER = 0x204, "FI_TC_SCAVENGER",
        NETWORK_CTRL = 0x205, "FI_TC_NETWORK_CTRL",
    }
}

impl TrafficClass {
    const DSCP: u32 = 0x100;

    /// The class with this Differentiated Services code point.
    ///
    /// # Errors
    /// Fails if `code_point` is above 63.
    #[doc(alias = "fi_tc_dscp_set")]
    pub fn from_dscp(code_point: u8) -> Result<Self> {
        if code_point > 63 {
            return Err(Error::invalid(format!(
                "a DSCP value is at most 63, not {code_point}"
            )));
        }
        Ok(Self(Self::DSCP | u32::from(code_point)))
    }

    /// The code point, unless the class is a label.
    #[doc(alias = "fi_tc_dscp_get")]
    pub fn dscp(self) -> Option<u8> {
        (self.0 & Self::DSCP != 0).then_some(self.0 as u8)
    }
}

impl AddressFormat {
    /// `None` unless this is an IP format, and `raw` is a whole `sockaddr_in` or `sockaddr_in6`.
    pub(crate) fn socket_address(self, raw: &[u8]) -> Option<std::net::SocketAddr> {
        crate::os::socket_address::parse(raw).filter(|_| self.is_ip())
    }
}

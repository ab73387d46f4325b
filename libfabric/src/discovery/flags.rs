//! Sets of flags. Their bits are fixed by libfabric's ABI, so they are the same with any headers.

use super::spelling::{Spelling, flag_set};

flag_set! {
    /// What an endpoint can do.
    ///
    /// Like every set of flags here, it prints in libfabric's spelling, and parses in any letter
    /// case, with or without `FI_`, separated by `|`, commas or spaces. Unknown bits are kept, and
    /// print as a number.
    ///
    /// ```
    /// use libfabric::Caps;
    ///
    /// let caps: Caps = "tagged, FI_RMA".parse()?;
    /// assert_eq!(caps, Caps::TAGGED | Caps::RMA);
    /// assert_eq!(caps.to_string(), "FI_RMA | FI_TAGGED");
    /// # Ok::<(), libfabric::Error>(())
    /// ```
    Caps, "a capability", "" {
        /// Untagged messages.
        MSG = 1,
        /// Reads and writes of a peer's memory.
        RMA = 2,
        /// Messages matched by tag.
        TAGGED = 3,
        /// Atomic operations on a peer's memory.
        ATOMIC = 4,
        /// Multicast groups.
        MULTICAST = 5,
        /// Collective operations.
        COLLECTIVE = 6,
        /// Starts reads. Naming any direction excludes those not named.
        READ = 8,
        /// Starts writes.
        WRITE = 9,
        /// Receives messages.
        RECV = 10,
        /// Sends messages.
        SEND = 11,
        /// Is the target of reads.
        REMOTE_READ = 12,
        /// Is the target of writes.
        REMOTE_WRITE = 13,
        /// One buffer receives many messages.
        MULTI_RECV = 16,
        /// Operations that wait for a counter.
        TRIGGER = 20,
        /// Operations that wait for all earlier ones.
        FENCE = 21,
        /// Completions name their source by a number that the user chose.
        AV_USER_ID = 41,
        /// Shares its queues with another provider.
        PEER = 43,
        /// A tagged receive can name its sender (libfabric 2.0).
        TAGGED_DIRECTED_RECV = 45,
        /// One buffer receives many tagged messages (libfabric 2.0).
        TAGGED_MULTI_RECV = 46,
        /// Buffers in device memory.
        HMEM = 47,
        /// Every receive must name its sender (libfabric 2.0).
        EXACT_DIRECTED_RECV = 48,
        /// Remote access to persistent memory.
        RMA_PMEM = 49,
        /// Reports the address of a sender that is not in the address vector.
        SOURCE_ERR = 50,
        /// Reaches peers on this host.
        LOCAL_COMM = 51,
        /// Reaches peers on other hosts.
        REMOTE_COMM = 52,
        /// Address vectors shared between processes.
        SHARED_AV = 53,
        /// The target of a read or write can count it.
        RMA_EVENT = 56,
        /// A completed receive names its sender.
        SOURCE = 57,
        /// A transfer can name one receive context of its target.
        NAMED_RX_CTX = 58,
        /// A receive can name its sender.
        DIRECTED_RECV = 59,
    }
}

flag_set! {
    /// What a provider requires of its caller. This crate meets the requirements; they are here to
    /// be looked at.
    Mode, "a mode", "" {
        /// The provider holds received messages until they are claimed.
        BUFFERED_RECV = 51,
        /// Each operation lends the provider eight words.
        CONTEXT2 = 52,
        /// Only endpoints with equal capabilities share a queue.
        RESTRICTED_COMP = 53,
        /// Completions do not say what kind of operation ended.
        NOTIFY_FLAGS_ONLY = 54,
        /// The older form of [`MrMode::LOCAL`].
        LOCAL_MR = 55,
        /// A write with remote data consumes a posted receive.
        RX_CQ_DATA = 56,
        /// A list of buffers must last as long as its operation.
        ASYNC_IOV = 57,
        /// Each message begins with room for the provider's header.
        MSG_PREFIX = 58,
        /// Each operation lends the provider four words.
        CONTEXT = 59,
    }
}

flag_set! {
    /// What a provider requires of memory registration. This crate meets the requirements.
    #[doc(alias = "mr_mode")]
    MrMode, "a registration mode", "MR_" {
        /// The older form of `VIRT_ADDR | ALLOCATED | PROV_KEY`.
        BASIC = 0,
        /// The older form of no requirements.
        SCALABLE = 1,
        /// Local buffers must be registered too.
        LOCAL = 2,
        /// Keys are longer than 64 bits.
        RAW = 3,
        /// Peers address a region by virtual address, not by offset.
        VIRT_ADDR = 4,
        /// Registered addresses must be mapped.
        ALLOCATED = 5,
        /// The provider chooses keys.
        PROV_KEY = 6,
        /// The provider must be told when a region's pages change.
        MMU_NOTIFY = 7,
        /// A region must be enabled after its counters are bound.
        RMA_EVENT = 8,
        /// A region belongs to an endpoint.
        ENDPOINT = 9,
        /// Device memory must be registered.
        HMEM = 10,
        /// The buffers of collectives must be registered.
        COLLECTIVE = 11,
    }
}

flag_set! {
    /// Which operations between two endpoints are carried out in the order that they were posted.
    #[doc(alias = "msg_order")]
    Order, "an order", "ORDER_" {
        /// A read follows an earlier read.
        RAR = 0,
        /// A read follows an earlier write.
        RAW = 1,
        /// A read follows an earlier send.
        RAS = 2,
        /// A write follows an earlier read.
        WAR = 3,
        /// A write follows an earlier write.
        WAW = 4,
        /// A write follows an earlier send.
        WAS = 5,
        /// A send follows an earlier read.
        SAR = 6,
        /// A send follows an earlier write.
        SAW = 7,
        /// A send follows an earlier send.
        SAS = 8,
        /// Received data is placed in memory in order.
        DATA = 16,
        /// `RAR`, among reads and writes that are not atomic.
        RMA_RAR = 32,
        /// `RAW`, among reads and writes that are not atomic.
        RMA_RAW = 33,
        /// `WAR`, among reads and writes that are not atomic.
        RMA_WAR = 34,
        /// `WAW`, among reads and writes that are not atomic.
        RMA_WAW = 35,
        /// `RAR`, among atomic operations.
        ATOMIC_RAR = 36,
        /// `RAW`, among atomic operations.
        ATOMIC_RAW = 37,
        /// `WAR`, among atomic operations.
        ATOMIC_WAR = 38,
        /// `WAW`, among atomic operations.
        ATOMIC_WAW = 39,
    }
}

flag_set! {
    /// The flags that a provider applies to operations that have none of their own.
    #[doc(alias = "op_flags")]
    OpFlags, "an operation flag", "" {
        /// The destination is a multicast group.
        MULTICAST = 5,
        /// A buffer receives many messages.
        MULTI_RECV = 16,
        /// Success is reported.
        COMPLETION = 24,
        /// The buffer is copied before the call returns.
        INJECT = 25,
        /// Complete once the buffer can be reused.
        INJECT_COMPLETE = 26,
        /// Complete once the peer's provider has the data.
        TRANSMIT_COMPLETE = 27,
        /// Complete once the data is in the peer's memory.
        DELIVERY_COMPLETE = 28,
        /// Complete once the data is persistent.
        COMMIT_COMPLETE = 30,
        /// Complete once the message has matched a receive.
        MATCH_COMPLETE = 31,
    }
}

impl Caps {
    /// With the directions that are implied by naming none.
    pub(crate) fn with_directions(mut self) -> Self {
        for directions in [
            Self::SEND | Self::RECV,
            Self::READ | Self::WRITE | Self::REMOTE_READ | Self::REMOTE_WRITE,
        ] {
            if !self.intersects(directions) {
                self |= directions;
            }
        }
        self
    }
}

//! What crosses threads in the default mode, in both crates.
use libfabric::*;

fn send<T: Send>() {}
fn send_and_sync<T: Send + Sync>() {}

macro_rules! each {
    ($check:ident: $($type:ty),*) => { $($check::<$type>();)* };
}

/// It is checked as it compiles.
#[expect(dead_code)]
fn handles_cross_threads() {
    type Bytes = Vec<u8>;
    each!(send_and_sync: Domain, AddressVector, CompletionQueue, Counter, Endpoint, EndpointBuilder, Group, Multicast);
    each!(send_and_sync: Listener, Connecting, Connection, ByteStream, Inbox, InboxBuilder, Message, Claim, PeekBuilder);
    each!(send_and_sync: ScalableEndpoint, TransmitContext, ReceiveContext, SharedTransmitContext, SharedReceiveContext);
    each!(send_and_sync: MemoryRegion, RegionSlice, Pool, PoolBuffer, Registered<Bytes>);
    each!(send_and_sync: Op<Bytes>, Op<Received<Bytes>>, OpSet<Bytes>, ClaimedRecvBuilder<Bytes>);
    each!(send: SendBuilder<Bytes>, RecvBuilder<Bytes>, WriteBuilder<Bytes>, ReadBuilder<Bytes>);
    each!(send: AtomicBuilder<Bytes>, FetchBuilder<Bytes>, CollectiveBuilder<Bytes>);
    each!(send_and_sync: efa::Domain, efa::Gda, efa::Rails, efa::Rail, efa::RailRegion, efa::RailSlice, efa::RailOp);
    each!(send_and_sync: efa::RailWriteBuilder, efa::RailReadBuilder);
}

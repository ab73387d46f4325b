// error[E0308]: RemoteRegion<u8>
use libfabric::*;

fn misuse(e: Endpoint, p: Peer, r: RemoteRegion<u64>) {
    e.write(p, vec![0u8], &r);
}

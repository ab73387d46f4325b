// error[E0277]: RecvBuffer
use libfabric::*;

fn misuse(e: Endpoint, b: PoolBuffer<u8, Local>) {
    e.recv(b);
}

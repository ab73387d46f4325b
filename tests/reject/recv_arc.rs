// error[E0277]: RecvBuffer
use libfabric::*;

fn misuse(e: Endpoint, b: std::sync::Arc<[u8]>) {
    e.recv(b);
}

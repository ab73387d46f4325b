// error[E0277]: RecvBuffer
use libfabric::*;

fn misuse(e: Endpoint, b: &[u8]) {
    e.recv(b);
}

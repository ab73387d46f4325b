// error[E0277]: RecvBuffer
use libfabric::*;

fn misuse(e: Endpoint) {
    e.recv([0u8; 8]);
}

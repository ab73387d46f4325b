// error[E0277]: Pod
use libfabric::*;

fn misuse(e: Endpoint) {
    e.recv(vec![Box::new(0u64)]);
}

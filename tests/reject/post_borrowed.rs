// error[E0597]: `b` does not live long enough
use libfabric::*;

fn misuse(e: Endpoint) {
    let mut b = [0u8; 8];
    e.recv(&mut b).post();
}

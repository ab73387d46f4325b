// error[E0597]: `b` does not live long enough
use libfabric::*;

fn misuse(e: Endpoint) {
    scope(|s| {
        let mut b = [0u8; 8];
        std::mem::forget(e.recv(&mut b).post_in(s));
    });
}

// error[E0506]: because it is borrowed
use libfabric::*;

fn misuse(e: Endpoint) {
    let mut b = [0u8; 8];
    scope(|s| {
        std::mem::forget(e.recv(&mut b).post_in(s));
        b = [1; 8];
    });
}

// error[E0277]: Integer
use libfabric::*;

fn misuse(e: Endpoint, p: Peer, r: RemoteRegion<f64>) {
    e.atomic(p, atomic::Xor, vec![1.0_f64], &r);
}

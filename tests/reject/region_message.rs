// error[E0277]: AsRef
use libfabric::*;

fn misuse(e: Endpoint, r: RegionSlice) {
    e.recv(r).wait().unwrap().message();
}

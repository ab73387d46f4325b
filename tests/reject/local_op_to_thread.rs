// error[E0277]: cannot be sent between threads
use libfabric::*;

fn misuse(e: Op<Vec<u8>, Local>) {
    std::thread::spawn(move || drop(e));
}

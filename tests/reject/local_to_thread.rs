// error[E0277]: cannot be sent between threads
use libfabric::*;

fn misuse(e: Endpoint<Local>) {
    std::thread::spawn(move || drop(e));
}

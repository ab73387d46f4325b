// error[E0277]: cannot be shared between threads
use libfabric::*;

fn misuse() {
    scope(|s| {
        std::thread::scope(|t| {
            t.spawn(|| {
                let _x = &s;
            });
        });
    });
}

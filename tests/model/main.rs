//! Careless use at random, failures of every call, and long runs. `scripts/stress` runs them at
//! full size.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MODEL_STEPS` | steps on each provider, in each of the random tests |
//! | `MODEL_SEED` | the seed of the first episode; each later one has the next |
//! | `SOAK_OPERATIONS`, `SOAK_CYCLES` | operations, and endpoints opened and closed, on each provider |

mod calls;
mod ending;
mod episodes;
mod held;
mod ledger;
mod oracle;
mod posting;
mod soak;
mod world;

use libfabric::{Caps, Info};
use support::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} should be a number"))
    })
}

/// Each tested provider, with atomics if it has them.
fn capable() -> Vec<Info> {
    let caps = Caps::MSG | Caps::TAGGED | Caps::RMA;
    let best = |name: &String| hints(name).caps(caps | Caps::ATOMIC).first().ok();
    let mut infos: Vec<Info> = Vec::new();
    // Asking for atomics can give a layered provider in place of the plain one; then both are
    // wanted.
    for info in tested()
        .iter()
        .flat_map(|name| best(name).into_iter().chain([info(name, caps)]))
    {
        if infos
            .iter()
            .all(|other| other.provider() != info.provider())
        {
            infos.push(info);
        }
    }
    infos
}

/// Asks for the same provider again, and for `more` if it has that.
fn again(info: &Info, more: Caps) -> libfabric::Result<Info> {
    let caps = info.caps() & (Caps::MSG | Caps::TAGGED | Caps::RMA | Caps::ATOMIC);
    let ask = |caps| {
        hints(info.provider())
            .fabric(info.fabric_name())
            .caps(caps)
            .first()
    };
    ask(caps | more).or_else(|_| ask(caps))
}

/// Runs `test` in a network of its own, where what is sent to a closed endpoint's port can reach no
/// stranger.
#[track_caller]
fn alone(test: impl FnOnce() -> TestResult) {
    isolated_with_network(&[], &[], test);
}

/// Like [`alone`], under the test layer.
#[track_caller]
fn alone_with_layer(test: impl FnOnce(Layer) -> TestResult) {
    isolated_with_network(&["with-test-layer"], &[], || test(Layer::loaded()));
}

//! Four processes exchange messages, reads, writes and atomics, while one is killed, stopped or
//! drops its endpoint.
//!
//! The survivors check every byte and every sender, and must finish with each other. They live on
//! into the next round, where a new process takes the victim's place. `scripts/stress chaos` runs
//! it at full size.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `CHAOS_ROUNDS` | rounds on each provider |
//! | `CHAOS_SEED` | the seed of the first round; each later one has the next |

mod conductor;
mod plan;
mod rank;

use support::*;

/// The rounds that one set of processes lives through, with one set of capabilities.
const ROUNDS_PER_JOB: u64 = 25;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} should be a number"))
    })
}

cases! {
    #[on(tcp, rxm, sockets, shm, rxd)]
    fn survivors_finish_with_each_other(provider: &str) -> TestResult {
        // In a network of its own, nothing else can take a victim's port.
        isolated_with_network(&[], &[], || run_jobs(provider));
        Ok(())
    }
}

#[test]
fn survivors_finish_with_each_other_on_efa() {
    isolated_under(&["with-efa-sim"], &[], || run_jobs("efa"));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test-verbs"]
fn survivors_finish_with_each_other_on_verbs() {
    support::isolated(|| run_jobs("verbs;ofi_rxm"));
}

fn run_jobs(provider: &str) -> TestResult {
    let first = setting("CHAOS_SEED", 0);
    let end = first + setting("CHAOS_ROUNDS", 6);
    for start in (first..end).step_by(ROUNDS_PER_JOB as usize) {
        conductor::run_job(provider, start..end.min(start + ROUNDS_PER_JOB))?;
    }
    println!(
        "{} rounds on {provider}, libfabric {}",
        end - first,
        libfabric::version()
    );
    Ok(())
}

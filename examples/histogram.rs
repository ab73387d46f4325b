//! One histogram, spread over all ranks as a partitioned global array. Every rank counts its
//! samples into whichever rank owns the bin, by remote atomics; the owner posts nothing.
//!
//! `mpiexec -n 4 histogram [PROVIDER]`; with no provider, it stays on this host.
#![forbid(unsafe_code)]

use libfabric::{
    Access, Caps, Domain, Endpoint, Hints, Local, Memory, MemoryRegion, OpSet, Result, atomic,
    job::Job,
};

const BINS_PER_RANK: usize = 16;
const SAMPLES_PER_RANK: usize = 500;
const MOST_UNDER_WAY: usize = 64;

fn main() -> Result<()> {
    let hints = std::env::args()
        .nth(1)
        .map_or(Hints::rdm().loopback(), |name| Hints::rdm().provider(&name));
    solve(&Job::from_env()?, hints)
}

pub(crate) fn solve(job: &Job, hints: Hints) -> Result<()> {
    let domain = Domain::open_as::<Local>(&hints.caps(Caps::ATOMIC).first()?)?;
    let endpoint = Endpoint::open(&domain)?;
    let own_bins = Memory::<u64>::zeroed(BINS_PER_RANK)?;
    let region = MemoryRegion::new(
        &endpoint,
        &own_bins,
        Access::REMOTE_READ | Access::REMOTE_WRITE,
    )?;
    let peers = job.peers(&endpoint)?;
    let regions = job.remote_regions(&domain, &region)?;

    // A rank's own bins go through the fabric too: its atomics need not exclude the processor's.
    let bins = job.size() * BINS_PER_RANK;
    let mut updates = OpSet::new();
    for bin in samples(job.rank(), bins) {
        let owner = bin / BINS_PER_RANK;
        let place = bin % BINS_PER_RANK;
        let count = regions[owner].slice(place..=place)?;
        updates.insert(
            (),
            endpoint
                .fetch_atomic(peers[owner], atomic::Sum, vec![1], &count)
                .post()?,
        );
        if updates.len() == MOST_UNDER_WAY {
            updates.wait_next().expect("the set is full").1?;
        }
    }
    // An atomic that fetches has been applied by the time that it completes.
    while let Some(((), update)) = updates.wait_next() {
        update?;
    }
    job.barrier_while_polling(&domain)?;

    let mut expected = vec![0; bins];
    for bin in (0..job.size()).flat_map(|rank| samples(rank, bins)) {
        expected[bin] += 1;
    }
    let counts = own_bins.to_vec(..)?;
    assert_eq!(
        counts,
        expected[job.rank() * BINS_PER_RANK..][..BINS_PER_RANK]
    );
    println!(
        "rank {} has {counts:?}, on {}",
        job.rank(),
        domain.info().provider()
    );
    Ok(())
}

/// The sum of two dice, so that the ranks contend for the middle bins.
fn samples(rank: usize, bins: usize) -> impl Iterator<Item = usize> {
    (rank * SAMPLES_PER_RANK..)
        .take(SAMPLES_PER_RANK)
        .map(move |index| {
            let noise = index
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(32)
                .wrapping_mul(0x2545_f491_4f6c_dd1d);
            ((noise >> 48) % bins + (noise >> 32 & 0xffff) % bins) / 2
        })
}

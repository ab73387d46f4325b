//! Sums a vector over all ranks, as gradients are summed in training. Pieces go round a ring twice:
//! once to be added up, and once to be handed out.
//!
//! `mpiexec -n 4 ring_allreduce [PROVIDER]`; with no provider, it stays on this host.
#![forbid(unsafe_code)]

use libfabric::{Caps, Domain, Endpoint, Hints, Local, Peer, Result, job::Job, scope};

const LEN: usize = 100_003;

fn main() -> Result<()> {
    let hints = std::env::args()
        .nth(1)
        .map_or(Hints::rdm().loopback(), |name| Hints::rdm().provider(&name));
    solve(&Job::from_env()?, hints)
}

pub(crate) fn solve(job: &Job, hints: Hints) -> Result<()> {
    let domain = Domain::open_as::<Local>(&hints.caps(Caps::MSG).first()?)?;
    let endpoint = Endpoint::open(&domain)?;
    let peers = job.peers(&endpoint)?;

    // Whole numbers, so that the sum is exact in any order.
    let value = |rank: usize, place: usize| (place * (rank + 1) % 1009) as f32;
    let mut values: Vec<f32> = (0..LEN).map(|place| value(job.rank(), place)).collect();
    allreduce(&endpoint, &peers, job.rank(), &mut values)?;
    job.barrier_while_polling(&domain)?;

    let expected =
        (0..LEN).map(|place| (0..job.size()).map(|rank| value(rank, place)).sum::<f32>());
    assert!(expected.eq(values), "rank {} has a wrong sum", job.rank());
    println!(
        "rank {} has the sums of {LEN} values, on {}",
        job.rank(),
        domain.info().provider()
    );
    Ok(())
}

fn allreduce(
    endpoint: &Endpoint<Local>,
    peers: &[Peer],
    rank: usize,
    values: &mut [f32],
) -> Result<()> {
    let size = peers.len();
    let len = values.len();
    let next = peers[(rank + 1) % size];
    // Each step passes on the piece that the step before received.
    let piece = |step: usize| {
        let index = (rank + 2 * size - step) % size;
        index * len / size..(index + 1) * len / size
    };
    let mut addends = vec![0.0; len.div_ceil(size)];
    for step in 0..2 * (size - 1) {
        let (from, to) = (piece(step), piece(step + 1));
        let (leaving, arriving) = if from.end <= to.start {
            let (low, high) = values.split_at_mut(to.start);
            (&low[from], &mut high[..to.len()])
        } else {
            let (low, high) = values.split_at_mut(from.start);
            (&high[..from.len()], &mut low[to])
        };
        if step < size - 1 {
            pass(endpoint, next, leaving, &mut addends[..arriving.len()])?;
            for (sum, addend) in arriving.iter_mut().zip(&addends) {
                *sum += addend;
            }
        } else {
            pass(endpoint, next, leaving, arriving)?;
        }
    }
    Ok(())
}

/// Sends to the next rank while receiving from the one before.
fn pass(
    endpoint: &Endpoint<Local>,
    next: Peer,
    leaving: &[f32],
    arriving: &mut [f32],
) -> Result<()> {
    scope(|scope| {
        let receive = endpoint.recv(arriving).post_in(scope)?;
        endpoint.send(next, leaving).wait()?;
        receive.wait()?;
        Ok(())
    })
}

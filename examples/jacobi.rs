//! Heat spreading through a plate, by Jacobi iteration. Each rank has a band of rows, and trades
//! the edges with its neighbours straight from the grid while it works on the rest.
//!
//! `mpiexec -n 4 jacobi [PROVIDER]`; with no provider, it stays on this host.
#![forbid(unsafe_code)]

use libfabric::{Caps, Domain, Endpoint, Hints, Local, Result, job::Job, scope};

const ROWS: usize = 61;
const WIDTH: usize = 48;
const STEPS: usize = 40;
/// Tags: the way that a row travels.
const UPWARDS: u64 = 0;
const DOWNWARDS: u64 = 1;

fn main() -> Result<()> {
    let hints = std::env::args()
        .nth(1)
        .map_or(Hints::rdm().loopback(), |name| Hints::rdm().provider(&name));
    solve(&Job::from_env()?, hints)
}

pub(crate) fn solve(job: &Job, hints: Hints) -> Result<()> {
    assert!(job.size() <= ROWS, "every rank needs a row");
    let domain = Domain::open_as::<Local>(&hints.caps(Caps::TAGGED).first()?)?;
    let endpoint = Endpoint::open(&domain)?;
    let peers = job.peers(&endpoint)?;
    let above = job.rank().checked_sub(1).map(|rank| peers[rank]);
    let below = peers.get(job.rank() + 1).copied();

    // A band has a halo row on each side: a neighbour's edge, or the plate's fixed border.
    let [first, last] = [job.rank(), job.rank() + 1].map(|rank| rank * ROWS / job.size());
    let rows = last - first;
    let band = first * WIDTH..(last + 2) * WIDTH;
    let mut grid = plate()[band.clone()].to_vec();
    let mut next = grid.clone();
    for _ in 0..STEPS {
        let (upper_halo, rest) = grid.split_at_mut(WIDTH);
        let (own, lower_halo) = rest.split_at_mut(rows * WIDTH);
        let top = &own[..WIDTH];
        let bottom = &own[own.len() - WIDTH..];
        scope(|scope| -> Result<()> {
            let mut receives = Vec::new();
            let mut sends = Vec::new();
            for (neighbour, halo, arriving, edge, leaving) in [
                (above, upper_halo, DOWNWARDS, top, UPWARDS),
                (below, lower_halo, UPWARDS, bottom, DOWNWARDS),
            ] {
                if let Some(peer) = neighbour {
                    receives.push(endpoint.recv(halo).tag(arriving).post_in(scope)?);
                    sends.push(endpoint.send(peer, edge).tag(leaving).post_in(scope)?);
                }
            }
            // The inner rows need no halo.
            relax(own, &mut next[WIDTH..]);
            receives
                .into_iter()
                .try_for_each(|receive| receive.wait().map(drop))?;
            Ok(sends
                .into_iter()
                .try_for_each(|send| send.wait().map(drop))?)
        })?;
        for edge in [0, rows - 1] {
            relax(
                &grid[edge * WIDTH..][..3 * WIDTH],
                &mut next[edge * WIDTH..],
            );
        }
        std::mem::swap(&mut grid, &mut next);
    }
    job.barrier_while_polling(&domain)?;

    let own = WIDTH..(rows + 1) * WIDTH;
    assert!(
        grid[own.clone()] == solve_serially()[band][own],
        "rank {} differs from the serial answer",
        job.rank()
    );
    println!(
        "rows {first} to {last} equal the serial answer, on {}",
        domain.info().provider()
    );
    Ok(())
}

/// Uneven everywhere, so that a halo that is stale or misplaced changes the answer.
fn plate() -> Vec<f64> {
    (0..(ROWS + 2) * WIDTH)
        .map(|cell| (cell * cell % 101) as f64)
        .collect()
}

/// Sets each cell that is not on the border of `from` to the mean of its four neighbours.
fn relax(from: &[f64], to: &mut [f64]) {
    for row in 1..from.len() / WIDTH - 1 {
        for cell in row * WIDTH + 1..(row + 1) * WIDTH - 1 {
            to[cell] =
                (from[cell - WIDTH] + from[cell - 1] + from[cell + 1] + from[cell + WIDTH]) / 4.0;
        }
    }
}

fn solve_serially() -> Vec<f64> {
    let mut grid = plate();
    let mut next = plate();
    for _ in 0..STEPS {
        relax(&grid, &mut next);
        std::mem::swap(&mut grid, &mut next);
    }
    grid
}

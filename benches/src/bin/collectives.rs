//! Each collective, under a launcher: `collectives check|time PROVIDER`. It prints a hash of each
//! rank's result, or the microseconds that one takes.
#![forbid(unsafe_code)]

use libfabric::{Caps, Domain, Endpoint, Hints, Local, Result, job::Job};
use libfabric_protocols::Communicator;
use std::time::Instant;

const NAMES: [&str; 5] = [
    "barrier",
    "broadcast",
    "all-gather",
    "all-reduce",
    "all-to-all",
];

fn work(ranks: &mut Communicator<Local>, name: &str, len: usize, times: bool) -> Result<()> {
    let (rank, size) = (ranks.rank(), ranks.size());
    let mut own: Vec<u64> = (0..len * size)
        .map(|place| ((place + 1) * 1_000_003 * (rank + 1)) as u64)
        .collect();
    let mut all = vec![0; own.len()];
    let run = |ranks: &mut Communicator<Local>, own: &mut [u64], all: &mut [u64]| match name {
        "barrier" => ranks.barrier(),
        "broadcast" => ranks.broadcast(size - 1, &mut own[..len]),
        "all-gather" => ranks.all_gather(&own[..len], all),
        "all-reduce" => ranks.all_reduce(&mut own[..len], u64::wrapping_add),
        _ => ranks.all_to_all(own, all),
    };
    run(ranks, &mut own, &mut all)?;
    let elements = own.iter().zip(&all).flat_map(|(&own, &all)| [own, all]);
    let hash = elements.fold(0u64, |hash, element| {
        hash.wrapping_mul(31).wrapping_add(element)
    });
    if !times {
        println!("{name} {} {rank} {hash:x}", 8 * len);
        return Ok(());
    }
    let rounds = if len > 1 { 40 } else { 20_000 };
    ranks.barrier()?;
    let start = Instant::now();
    (0..rounds).try_for_each(|_| run(ranks, &mut own, &mut all))?;
    ranks.barrier()?;
    if rank == 0 {
        println!(
            "{name} {} {:.2}",
            8 * len,
            start.elapsed().as_secs_f64() * 1e6 / f64::from(rounds)
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |place| std::env::args().nth(place).unwrap_or_default();
    let times = argument(1) == "time";
    let job = Job::from_env()?;
    let info = Hints::rdm()
        .provider(&argument(2))
        .caps(Caps::TAGGED | Caps::DIRECTED_RECV)
        .loopback()
        .first()?;
    let endpoint = Endpoint::open(&Domain::open_as(&info)?)?;
    let peers = job.peers(&endpoint)?;
    let mut ranks = Communicator::new(endpoint, peers, job.rank())?;
    for name in NAMES {
        work(&mut ranks, name, 1, times)?;
        if name != "barrier" {
            work(
                &mut ranks,
                name,
                if times { 1 << 19 } else { 30_011 },
                times,
            )?;
        }
    }
    ranks.barrier()
}

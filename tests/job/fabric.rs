//! Every rank's peer and region, and the barrier that serves them.

use crate::launch::{LAUNCHERS, Launcher, Run, ranks};
use libfabric::{Access, Caps, Domain, Endpoint, Memory, MemoryRegion, job::Job};
use support::{LONG, assert_contains, info, tested};

/// Rank 0 alone reads and writes, so the others answer from inside the barrier, or from the next
/// collective.
#[test]
fn ranks_serve_their_regions_while_they_wait() {
    ranks(|| {
        let job = Job::from_env()?;
        for provider in tested() {
            let domain = Domain::open(&info(&provider, Caps::RMA))?;
            let endpoint = Endpoint::open(&domain)?;
            let memory = Memory::from_vec(vec![job.rank(); job.rank() + 1]);
            let region = MemoryRegion::new(
                &endpoint,
                &memory,
                Access::REMOTE_READ | Access::REMOTE_WRITE,
            )?;
            let peers = job.peers(&endpoint)?;
            let regions = job.remote_regions(&domain, &region)?;
            assert_eq!(
                endpoint.address_vector().address(peers[job.rank()])?,
                endpoint.address()?
            );
            let targets = || {
                peers
                    .iter()
                    .zip(&regions)
                    .enumerate()
                    .filter(|_| job.rank() == 0)
            };

            for (rank, (&peer, remote)) in targets() {
                let copy = endpoint
                    .read(peer, vec![9; remote.len()], remote)
                    .post()?
                    .wait_timeout(LONG)?;
                assert_eq!(copy, vec![rank; rank + 1]);
            }
            assert_eq!(job.peers(&endpoint)?, peers);
            for (rank, (&peer, remote)) in targets() {
                endpoint
                    .write(peer, vec![100 + rank], remote)
                    .delivered()
                    .post()?
                    .wait_timeout(LONG)?;
            }
            job.barrier_while_polling(&domain)?;
            assert_eq!(memory.to_vec(..1)?, [100 + job.rank()]);
        }
        Ok("served".into())
    });
    for launcher in LAUNCHERS {
        assert_eq!(
            Run::expecting(3).launch(launcher, 3).reports(),
            ["served"; 3],
            "{launcher:?}"
        );
    }
}

#[test]
fn a_rank_that_differs_is_named_and_the_job_goes_on() {
    ranks(|| {
        let job = Job::from_env()?;
        let domain = Domain::open(&info(["tcp", "shm"][job.rank()], Caps::RMA))?;
        let other = 1 - job.rank();
        assert_contains(
            job.peers(&Endpoint::open(&domain)?).unwrap_err(),
            &format!("rank {other}'s address"),
        );

        let memory = Memory::<u64>::zeroed(1)?;
        let error = match job.rank() {
            0 => job
                .remote_regions(
                    &domain,
                    &MemoryRegion::new(&domain, &memory, Access::REMOTE_READ)?,
                )
                .err(),
            _ => {
                let region =
                    MemoryRegion::new(&domain, &memory.cast::<f32>()?, Access::REMOTE_READ)?;
                job.remote_regions(&domain, &region).err()
            }
        };
        assert_contains(error.unwrap(), &format!("rank {other}'s region"));
        job.barrier()?;
        Ok("in step".into())
    });
    assert_eq!(
        Run::expecting(2).launch(Launcher::Variables, 2).reports(),
        ["in step"; 2]
    );
}

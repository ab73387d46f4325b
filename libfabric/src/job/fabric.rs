//! The collectives that know about the fabric. Each keeps a domain moving while it waits.

use super::Job;
use crate::{
    Address, Domain, Endpoint, Error, ErrorKind, MemoryRegion, Peer, RemoteRegion, Result,
    Threading, domain::DomainInner, progress::wait::Wait,
};
use bytemuck::Pod;
use std::time::{Duration, Instant};

/// How long a gather sleeps on the launcher between polls. It takes many steps, so the launcher
/// comes first.
const GATHER_NAP: Duration = Duration::from_millis(1);
/// How long a barrier serves the domain between looks at the launcher, each of which is a system
/// call.
const SERVICE_SPELL: Duration = Duration::from_micros(100);

impl Job {
    /// Makes every rank's endpoint a peer of this one, and returns the peers in order of rank, this
    /// rank included.
    ///
    /// It is collective. When it returns, every rank has inserted every address, so any may send.
    ///
    /// ```
    /// use libfabric::{Domain, Endpoint, Hints, job::Job};
    ///
    /// let job = Job::from_env()?;
    /// let domain = Domain::open(&Hints::rdm().provider("tcp").loopback().first()?)?;
    /// let endpoint = Endpoint::open(&domain)?;
    /// let peers = job.peers(&endpoint)?;
    ///
    /// let incoming = endpoint.recv(vec![0usize]).post()?;
    /// endpoint.send(peers[(job.rank() + 1) % job.size()], &[job.rank()]).wait()?;
    /// assert_eq!(incoming.wait()?.message(), [(job.rank() + job.size() - 1) % job.size()]);
    /// job.barrier_while_polling(&domain)?;
    /// # Ok::<(), libfabric::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier). An address that cannot be inserted, such as another
    /// provider's, is an error at every rank, and names the ranks concerned. The job stays usable
    /// then.
    pub fn peers<M: Threading>(&self, endpoint: &Endpoint<M>) -> Result<Vec<Peer>> {
        let domain = &*endpoint.domain().0;
        let addresses = self.gather_while_polling(domain, &endpoint.address()?.to_bytes())?;
        let peers = read_each(&addresses, "address", |bytes| {
            endpoint.insert(&Address::from_bytes(bytes)?)
        });
        let failures =
            self.gather_while_polling(domain, if peers.is_ok() { b"" } else { b"failed" })?;
        match failures.iter().position(|failure| !failure.is_empty()) {
            Some(rank) if peers.is_ok() => Err(Error::new(
                ErrorKind::Other,
                format!("rank {rank} could not insert every address"),
            )),
            _ => peers,
        }
    }

    /// Gives every rank the ticket to `region`, and returns the ticket that each gave, in order of
    /// rank.
    ///
    /// It is collective, and keeps `domain` moving meanwhile. The regions may differ in length and
    /// access.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier). A region of another type of element is an error that
    /// names its rank.
    pub fn remote_regions<T: Pod, M: Threading>(
        &self,
        domain: &Domain<M>,
        region: &MemoryRegion<T, M>,
    ) -> Result<Vec<RemoteRegion<T>>> {
        let tickets = self.gather_while_polling(&domain.0, &region.remote().to_bytes())?;
        read_each(&tickets, "region", RemoteRegion::from_bytes)
    }

    /// Like [`barrier`](Self::barrier), and keeps `domain` moving meanwhile.
    ///
    /// On most providers, a peer's operation completes only while this rank polls. So call this,
    /// and not `barrier`, to end a phase of reads, writes or atomics, and before closing an
    /// endpoint that others may still need.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier).
    pub fn barrier_while_polling<M: Threading>(&self, domain: &Domain<M>) -> Result<()> {
        domain.0.check()?;
        let mut wait = Wait::on_timer(None);
        self.barrier_with(&mut || {
            let start = Instant::now();
            while wait.idle(false, [(&*domain.0.drivers, None)]) && start.elapsed() < SERVICE_SPELL
            {
            }
            Ok(Duration::ZERO)
        })
    }

    fn gather_while_polling(&self, domain: &DomainInner, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        domain.check()?;
        self.all_gather_with(bytes, &mut || {
            Ok(if domain.drivers.progress_all() {
                Duration::ZERO
            } else {
                GATHER_NAP
            })
        })
    }
}

fn read_each<T>(
    entries: &[Vec<u8>],
    what: &str,
    read: impl Fn(&[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    let entries = entries.iter().enumerate();
    entries
        .map(|(rank, bytes)| {
            read(bytes).map_err(|error| error.context(format!("rank {rank}'s {what}")))
        })
        .collect()
}

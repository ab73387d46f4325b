//! Ranks and address exchange under the launchers that clusters already have.
//!
//! | Launcher | Recognised by | Reached through |
//! |---|---|---|
//! | MPICH's `mpiexec`, `srun --mpi=pmi2` | `PMI_FD` | the PMI wire protocol |
//! | Open MPI's `mpirun`, `srun --mpi=pmix` | `PMIX_NAMESPACE` | `libpmix`, loaded at run time |
//! | torchrun, Kubernetes | `RANK`, `WORLD_SIZE` | TCP to rank 0, at `MASTER_ADDR` and `MASTER_PORT` |
//! | none | | nothing: a job of one |
//!
//! Building needs no MPI. Start with [`Job::from_env`].

mod environment;
mod fabric;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod link;
mod membership;
mod os;
mod pmi;
mod pmix;
mod table;
mod tcp;
#[cfg(test)]
mod tests;
mod wait;

use crate::{Error, ErrorKind, Result};
use environment::{Environment, Launcher};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, process, thread, time::Duration};
use wait::{Progress, Wait, no_progress};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RANKS: usize = 1 << 20;
const MAX_GATHER_TOTAL: usize = 1 << 30;

/// A launcher accepts one connection from each process, ever.
static JOINED: AtomicBool = AtomicBool::new(false);

/// This process's place in a parallel job, and the means to meet the other processes.
///
/// [`barrier`](Self::barrier) and [`all_gather`](Self::all_gather) are collective: every rank calls
/// them, in the same order. They go through the launcher or rank 0, not the fabric, so they suit
/// setting up and not an inner loop. Once one has failed, the ranks are out of step, and every
/// later call returns the same error.
///
/// Drop the job before the process exits: MPI launchers take an exit without that for a crash, and
/// end the other ranks.
///
/// ```
/// use libfabric::job::Job;
///
/// let job = Job::from_env()?;
/// let greetings = job.all_gather(format!("hello from rank {}", job.rank()).as_bytes())?;
/// assert_eq!(greetings.len(), job.size());
/// assert_eq!(greetings[0], b"hello from rank 0");
/// job.barrier()?;
/// # Ok::<(), libfabric::Error>(())
/// ```
pub struct Job {
    place: Place,
    local_rank: usize,
    timeout: Duration,
    process: u32,
    /// The way to the other ranks, or why it is no longer usable.
    exchange: Mutex<Result<Box<dyn Exchange>>>,
}

/// `rank < size <= MAX_RANKS`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Place {
    rank: usize,
    size: usize,
}

impl Place {
    fn new(rank: usize, size: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::invalid(format!(
                "a job has from 1 to {MAX_RANKS} ranks, not {size}"
            )));
        }
        if rank >= size {
            return Err(Error::invalid(format!(
                "there is no rank {rank} in a job of {size}"
            )));
        }
        Ok(Self { rank, size })
    }
}

/// The collectives of one kind of launcher.
trait Exchange: Send {
    fn barrier(&mut self, wait: &mut Wait<'_>) -> Result<()>;

    fn all_gather(&mut self, bytes: &[u8], wait: &mut Wait<'_>) -> Result<Vec<Vec<u8>>>;

    /// Tells the launcher that this rank has ended in good order.
    fn finish(&mut self, _: &mut Wait<'_>) -> Result<()> {
        Ok(())
    }
}

struct Alone;

impl Exchange for Alone {
    fn barrier(&mut self, _: &mut Wait<'_>) -> Result<()> {
        Ok(())
    }

    fn all_gather(&mut self, bytes: &[u8], _: &mut Wait<'_>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![bytes.to_vec()])
    }
}

impl Job {
    /// The most that one rank can give to [`all_gather`](Self::all_gather): 64 KiB.
    ///
    /// Above 16,384 ranks the limit is lower: an equal share of 1 GiB.
    pub const MAX_GATHER_LEN: usize = 64 << 10;

    /// Joins the job that the environment describes, and waits for the other ranks to join too.
    ///
    /// This and each later collective may wait for 60 seconds, or the number of seconds in
    /// `LIBFABRIC_JOB_TIMEOUT`.
    ///
    /// Call it before starting threads: `libpmix` sets environment variables as it starts.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) names the ranks that did not come, and
    /// [`Unreachable`](ErrorKind::Unreachable) one that has gone.
    /// [`InvalidInput`](ErrorKind::InvalidInput) names a bad variable or a rank that two processes
    /// claim, or says that this process has joined its job before.
    pub fn from_env() -> Result<Self> {
        Self::from_env_timeout(
            Environment::of_process()
                .timeout()?
                .unwrap_or(DEFAULT_TIMEOUT),
        )
    }

    /// Like [`from_env`](Self::from_env), with this timeout whatever the environment says.
    pub fn from_env_timeout(timeout: Duration) -> Result<Self> {
        Self::join(timeout).map_err(|error| error.context("joining the job"))
    }

    /// Whether a launcher started this process, even as its only rank. Only the environment is
    /// consulted.
    pub fn is_launched() -> bool {
        !matches!(Environment::of_process().launcher(), Ok(None))
    }

    /// This process's number, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// This process's number among the ranks on its host, from 0: the usual way to choose a GPU or
    /// a network card.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// How long a collective waits for the other ranks. Finding out who is missing may take a
    /// second more.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Sets how long later collectives wait. `Duration::MAX` waits for ever.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Waits until every rank has called this.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) names the ranks that did not come, and
    /// [`Unreachable`](ErrorKind::Unreachable) one that has gone.
    pub fn barrier(&self) -> Result<()> {
        self.barrier_with(&mut no_progress)
    }

    /// Gives `bytes` to every rank, and returns what each gave, in order of rank. Lengths may
    /// differ.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier). More than [`MAX_GATHER_LEN`](Self::MAX_GATHER_LEN) bytes
    /// is [`InvalidInput`](ErrorKind::InvalidInput); nothing is sent then, and the job stays
    /// usable.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.all_gather_with(bytes, &mut no_progress)
    }

    fn barrier_with(&self, progress: Progress<'_>) -> Result<()> {
        self.collective("barrier", progress, |exchange, wait| exchange.barrier(wait))
    }

    fn all_gather_with(&self, bytes: &[u8], progress: Progress<'_>) -> Result<Vec<Vec<u8>>> {
        let len = bytes.len();
        let limit = Self::MAX_GATHER_LEN.min(MAX_GATHER_TOTAL / self.size());
        if len > limit {
            return Err(Error::invalid(format!(
                "all_gather takes at most {limit} bytes from a rank, not {len}"
            )));
        }
        self.collective("all_gather", progress, |exchange, wait| {
            exchange.all_gather(bytes, wait)
        })
    }

    fn collective<T>(
        &self,
        name: &str,
        progress: Progress<'_>,
        run: impl FnOnce(&mut dyn Exchange, &mut Wait<'_>) -> Result<T>,
    ) -> Result<T> {
        if process::id() != self.process {
            return Err(Error::new(
                ErrorKind::Forked,
                "the job belongs to the process that this one was forked from",
            ));
        }
        let Some(mut slot) = self.exchange.try_lock() else {
            return Err(Error::invalid(format!(
                "{name}: this rank is already in a collective"
            )));
        };
        // The exchange goes back only on success, so neither an error nor a panic leaves it
        // half-way through a round.
        let interrupted = Error::new(
            ErrorKind::Other,
            "a panic interrupted an earlier collective",
        );
        let result = std::mem::replace(&mut *slot, Err(interrupted)).and_then(|mut exchange| {
            let value = run(&mut *exchange, &mut Wait::new(self.timeout, progress))
                .map_err(|e| e.context(name))?;
            *slot = Ok(exchange);
            Ok(value)
        });
        result.inspect_err(|error| *slot = Err(error.clone()))
    }

    fn join(timeout: Duration) -> Result<Self> {
        let launcher = Environment::of_process().launcher()?;
        if launcher.is_some() && JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid(
                "a process can join its job only once; keep the first `Job`",
            ));
        }
        let mut idle = no_progress;
        let wait = &mut Wait::new(timeout, &mut idle);
        let (place, local_rank, exchange): (_, _, Box<dyn Exchange>) = match launcher {
            None => (Place { rank: 0, size: 1 }, 0, Box::new(Alone)),
            Some(Launcher::Pmi {
                descriptor,
                place,
                local_rank,
            }) => {
                let mut pmi = pmi::Pmi::connect(descriptor, place, wait)?;
                let local_rank = match local_rank {
                    Some(given) => pmi.barrier(wait).map(|()| given)?,
                    None => count_local_rank(&mut pmi, place, wait)?,
                };
                (place, local_rank, Box::new(pmi))
            }
            Some(Launcher::Pmix) => {
                let (mut pmix, place, local_rank) = pmix::Pmix::connect(wait)?;
                pmix.barrier(wait)?;
                (place, local_rank, Box::new(pmix))
            }
            Some(Launcher::Tcp {
                master,
                place,
                local_rank,
            }) => {
                let mut exchange = master.map_or(Ok(Box::new(Alone) as _), |at| {
                    tcp::connect(&at, place, wait)
                })?;
                // Always counted: these variables are often set by hand, and some ranks may lack
                // `LOCAL_RANK`.
                let counted = count_local_rank(&mut *exchange, place, wait)?;
                (place, local_rank.unwrap_or(counted), exchange)
            }
        };
        Ok(Self {
            place,
            local_rank,
            timeout,
            process: process::id(),
            exchange: Mutex::new(Ok(exchange)),
        })
    }
}

/// The number of lower ranks that have this host's name.
fn count_local_rank(
    exchange: &mut dyn Exchange,
    place: Place,
    wait: &mut Wait<'_>,
) -> Result<usize> {
    let host = digest(&os::host_name()?).to_le_bytes();
    Ok(exchange.all_gather(&host, wait)?[..place.rank]
        .iter()
        .filter(|other| **other == host)
        .count())
}

/// FNV-1a, which unlike the standard library's hashers is the same in every build.
fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Drop for Job {
    fn drop(&mut self) {
        const FAREWELL: Duration = Duration::from_secs(5);
        // A rank that fails says no farewell, so that the launcher ends the others and does not
        // leave them waiting.
        if let Ok(exchange) = self.exchange.get_mut() {
            if process::id() == self.process && !thread::panicking() {
                if let Err(error) = exchange.finish(&mut Wait::new(FAREWELL, &mut no_progress)) {
                    log::warn!("leaving the job: {error}");
                }
            }
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("local_rank", &self.local_rank)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

//! Endpoints of one process that use each other's shared memory.
//!
//! The shm provider lends a neighbour its own mapping, and unmaps it on close. So an endpoint that
//! a neighbour knows is *parked* instead, and closed once nothing can progress any endpoint of its
//! circle. A circle is a set of address vectors, linked by holding the names of each other's
//! endpoints.

use super::names::{self, file_of};
use crate::{
    error::{Error, Result},
    ffi::fid::Fid,
    os::{
        exit_files::ExitFile,
        process::{self, PerProcess, Process},
    },
    take::take_all_if,
};
use nix::sys::pthread::{Pthread, pthread_self};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

type Name = Box<[u8]>;

/// Progresses a parked endpoint one last time, before any of its circle closes. False if closing
/// could crash.
pub(crate) type FinalPoll = Arc<dyn Fn() -> bool + Send + Sync>;

/// Lives as long as users can reach some object. Its holder drops it last.
pub(crate) struct Tether(Process);

/// A `Local` domain, whose objects another thread may close only after its last handle has gone.
#[derive(Clone)]
pub(crate) struct Confinement {
    /// Rust's own thread handle is gone by the time thread-local destructors run. An id can be
    /// reused, but only after the thread that had it, and so every use of its domain, has ended.
    thread: Pthread,
    domain: Weak<Tether>,
}

#[derive(Default)]
struct Registry {
    vectors: HashMap<u64, Vector>,
    /// Each endpoint that is open or parked, and its vector.
    endpoints: HashMap<Name, u64>,
    /// The files of those, for the ones that are never closed.
    files: HashMap<Name, ExitFile>,
    parked: Vec<Parked>,
    /// The files of fixed names that endpoints have had. The provider gives out their first
    /// mappings for ever.
    spent: HashSet<Name>,
}

struct Vector {
    tether: Weak<Tether>,
    holds: HashSet<Name>,
}

struct Parked {
    fid: Arc<Fid>,
    member: Member,
}

/// An endpoint's entry.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) name: Name,
    pub(crate) vector: u64,
    /// The queues and counters whose reads progress it.
    pub(crate) drivers: Vec<Weak<Tether>>,
    pub(crate) confinement: Option<Confinement>,
    pub(crate) final_poll: Option<FinalPoll>,
}

impl Tether {
    pub(crate) fn new(process: Process) -> Arc<Self> {
        Arc::new(Self(process))
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        if self.0.is_usable() && !self.0.is_exiting() {
            sweep();
        }
    }
}

impl Confinement {
    pub(crate) fn to_this_thread(domain: &Arc<Tether>) -> Self {
        Self {
            thread: pthread_self(),
            domain: Arc::downgrade(domain),
        }
    }
}

impl Member {
    fn is_another_threads(&self) -> bool {
        self.confinement
            .as_ref()
            .is_some_and(|local| local.thread != pthread_self() && is_alive(&local.domain))
    }

    fn may_be_progressed(&self) -> bool {
        self.drivers.iter().any(is_alive)
            || (self.final_poll.is_some() && self.is_another_threads())
    }
}

fn is_alive(tether: &Weak<Tether>) -> bool {
    let alive = tether.strong_count() > 0;
    // Pairs with the release of the last count, so that its holder's calls happen before ours.
    std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    alive
}

pub(crate) fn add_vector(id: u64, tether: &Arc<Tether>) -> Result<()> {
    REGISTRY.get()?.lock().vectors.insert(
        id,
        Vector {
            tether: Arc::downgrade(tether),
            holds: HashSet::new(),
        },
    );
    Ok(())
}

/// Fails unless an endpoint can be opened with this source address.
pub(crate) fn check_source(source: &[u8]) -> Result<()> {
    names::check_can_create(source)?;
    REGISTRY.get()?.lock().check_unspent(source)
}

pub(crate) fn add_endpoint(member: &Member) -> Result<()> {
    let mut registry = REGISTRY.get()?.lock();
    registry
        .endpoints
        .insert(member.name.clone(), member.vector);
    if let Some(path) = names::path_of(&member.name).filter(|_| names::is_endpoint(&member.name)) {
        registry
            .files
            .insert(member.name.clone(), ExitFile::new(path)?);
    }
    if names::is_fixed(&member.name) {
        registry.spent.insert(file_of(&member.name).into());
    }
    Ok(())
}

/// Runs `insert`, which puts `name` into a vector, while no neighbour is closing. It is told
/// whether the provider has that endpoint's mapping: its own, or one inherited by `fork`.
pub(crate) fn inserting<R>(
    vector: u64,
    name: &[u8],
    insert: impl FnOnce(bool) -> Result<R>,
) -> Result<R> {
    let _call = Process::current()?.control_call_or_pause()?;
    let mut registry = REGISTRY.get()?.lock();
    // The provider ignores the scheme, so it would lend its mapping to a vector that is not known
    // to hold it.
    if let Some(own) = registry
        .endpoints
        .keys()
        .find(|own| ***own != *name && file_of(own) == file_of(name))
    {
        let own = String::from_utf8_lossy(own);
        return Err(Error::invalid(format!(
            "that endpoint's address is {}",
            own.trim_end_matches('\0')
        )));
    }
    if !registry.endpoints.contains_key(name) {
        registry.check_unspent(name)?;
    }
    let is_inherited =
        process::ancestors().any(|id| name.starts_with(format!("fi_shm://{id}:").as_bytes()));
    let result = insert(is_inherited || registry.endpoints.contains_key(name))?;
    if let Some(vector) = registry.vectors.get_mut(&vector) {
        vector.holds.insert(name.into());
    }
    Ok(result)
}

/// Closes the endpoint and returns true, or parks it.
pub(crate) fn close_or_park(fid: &Arc<Fid>, member: &Member) -> Result<bool> {
    let mut registry = REGISTRY.get()?.lock();
    let is_known = registry
        .vectors
        .values()
        .any(|vector| vector.holds.contains(&member.name));
    let own = registry.vectors.get(&member.vector);
    let knows_others = own.is_some_and(|own| {
        own.holds
            .iter()
            .any(|name| registry.endpoints.contains_key(name))
    });
    if is_known || knows_others {
        registry.parked.push(Parked {
            fid: fid.clone(),
            member: member.clone(),
        });
        return Ok(false);
    }
    let kept = fid.close()?;
    registry.forget(&member.name);
    drop(registry);
    drop(kept);
    Ok(true)
}

fn sweep() {
    let Ok(registry) = REGISTRY.get() else { return };
    let mut registry = registry.lock();
    let active = if registry.parked.is_empty() {
        HashSet::new()
    } else {
        registry.active_vectors()
    };
    let is_due = |parked: &Parked| {
        !active.contains(&parked.member.vector) && !parked.member.is_another_threads()
    };
    let due: Vec<_> = take_all_if(&mut registry.parked, is_due);
    if !due
        .iter()
        .filter_map(|parked| parked.member.final_poll.as_ref())
        .all(|poll| poll())
    {
        return std::mem::forget(due);
    }
    let mut kept = Vec::new();
    for parked in &due {
        if let Ok(more) = parked.fid.close() {
            registry.forget(&parked.member.name);
            kept.push(more);
        }
    }
    let in_use: HashSet<u64> = registry.endpoints.values().copied().collect();
    registry
        .vectors
        .retain(|id, vector| in_use.contains(id) || is_alive(&vector.tether));
    // Letting go of memory runs users' code.
    drop(registry);
}

impl Registry {
    fn forget(&mut self, name: &[u8]) {
        self.endpoints.remove(name);
        self.files.remove(name);
    }

    fn check_unspent(&self, name: &[u8]) -> Result<()> {
        self.spent.get(file_of(name)).map_or(Ok(()), |file| {
            let file = String::from_utf8_lossy(file);
            Err(Error::invalid(format!(
                "an endpoint of this process was called {file}, and shm never forgets that"
            )))
        })
    }

    /// The vectors of every circle in which something can still be progressed.
    fn active_vectors(&self) -> HashSet<u64> {
        let mut links: HashMap<u64, Vec<u64>> = HashMap::new();
        for (&id, vector) in &self.vectors {
            for &other in vector
                .holds
                .iter()
                .filter_map(|name| self.endpoints.get(name))
            {
                links.entry(id).or_default().push(other);
                links.entry(other).or_default().push(id);
            }
        }
        let held = self
            .vectors
            .iter()
            .filter(|(_, vector)| is_alive(&vector.tether))
            .map(|(&id, _)| id);
        let driven = self
            .parked
            .iter()
            .filter(|parked| parked.member.may_be_progressed());
        let mut unvisited: Vec<u64> = held
            .chain(driven.map(|parked| parked.member.vector))
            .collect();
        let mut active = HashSet::new();
        while let Some(id) = unvisited.pop() {
            if active.insert(id) {
                unvisited.extend(links.remove(&id).unwrap_or_default());
            }
        }
        active
    }
}

/// The provider names endpoints after the process that asked for the `fi_info`. If that was before
/// a `fork`, this is the source address to use instead, whose names the parent will not take too.
pub(crate) fn source_after_fork(source: &[u8]) -> Option<Vec<u8>> {
    let named_after = |id| format!("fi_shm://{id}\0").into_bytes();
    process::ancestors()
        .any(|id| source.starts_with(&named_after(id)))
        .then(|| named_after(std::process::id()))
}

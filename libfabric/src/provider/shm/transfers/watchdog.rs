//! Finishing what a killed process left half done in an endpoint's file.
//!
//! This takes a thread, because one that meets a lock of the dead spins inside the provider. It
//! runs while the process has an endpoint of shm, and takes no lock of a domain.
#![allow(unsafe_code)]

use super::{
    parts::{COMMAND_CREDIT, Queue},
    suspects::Suspects,
};
use crate::{
    error::{Result, check},
    ffi::fid::Fid,
    os::{process::PerProcess, shortage},
    provider::shm::{
        PeerMap,
        file::EndpointFile,
        layout::Protocol,
        region::{Command, Region},
    },
};
use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::Mutex;
use std::{sync::Arc, thread, time::Duration};

const INTERVAL: Duration = Duration::from_millis(200);
/// How many looks a stall must last, for the sake of processes that `/proc` does not show. A writer
/// may hold its place in a queue while it waits for a lock, so locks go first.
const LOOKS_AT_LOCK: u32 = 2;
const LOOKS_AT_QUEUE: u32 = 5;

static WATCHED: PerProcess<Mutex<Watched>> = PerProcess::new();

#[derive(Default)]
struct Watched {
    files: Vec<File>,
    has_thread: bool,
}

struct File {
    /// A mapping of its own, which outlasts the provider's.
    region: Region,
    inode: u64,
    peers: Arc<PeerMap>,
    stall: Option<Stall>,
}

struct Stall {
    cause: Cause,
    looks: u32,
    suspects: Option<Suspects>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Lock,
    /// A position that was reserved, and not committed.
    Reservation(Queue, usize),
}

/// Its file is watched until it drops.
pub(super) struct Watch {
    region: Region,
    /// Keeps the peers' files mapped.
    _vector: Arc<Fid>,
}

pub(super) fn watch(file: &EndpointFile, vector: &Arc<Fid>, peers: &Arc<PeerMap>) -> Result<Watch> {
    let all = WATCHED.get()?;
    let region = Region::map(file)?;
    region.keep_from_children();
    let watch = Watch {
        region,
        _vector: vector.clone(),
    };
    let mut watched = all.lock();
    watched.files.push(File {
        region,
        inode: file.owner.inode,
        peers: peers.clone(),
        stall: None,
    });
    if !watched.has_thread {
        // It inherits the mask, and so takes none of the program's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        let spawned = thread::Builder::new()
            .name("ofi-shm-watch".into())
            .spawn(|| run(all));
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        let code = spawned.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EAGAIN), |_| 0);
        check("pthread_create", code).map_err(shortage::explain)?;
        watched.has_thread = true;
    }
    Ok(watch)
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Ok(watched) = WATCHED.get() else { return };
        watched
            .lock()
            .files
            .retain(|file| file.region.start != self.region.start);
        // SAFETY: `watch` mapped it, and the thread no longer has it.
        unsafe { self.region.unmap() };
    }
}

fn run(all: &Mutex<Watched>) {
    loop {
        thread::sleep(INTERVAL);
        let mut watched = all.lock();
        watched.has_thread = !watched.files.is_empty();
        if !watched.has_thread {
            return;
        }
        for each in watched.files.iter_mut() {
            File::look(each);
        }
    }
}

impl File {
    fn look(&mut self) {
        // Nothing in the file of an endpoint that has ended matters any more.
        self.peers.visit_ended(
            |peer| peer.lock().is_held(),
            |peer| drop(peer.lock().stands().then(|| peer.lock().inherit())),
        );

        let Some(cause) = self.cause() else {
            return self.stall = None;
        };
        self.stall.take_if(|stall| stall.cause != cause);
        let stall = self.stall.get_or_insert(Stall {
            cause,
            looks: 0,
            suspects: None,
        });
        stall.looks = stall.looks.saturating_add(1);
        if stall.suspects.is_none() && (cause == Cause::Lock || stall.looks > 1) {
            stall.suspects = Suspects::of(self.inode);
        }
        let is_old = stall.looks
            >= if cause == Cause::Lock {
                LOOKS_AT_LOCK
            } else {
                LOOKS_AT_QUEUE
            };
        // A suspect may have been cleared because it has just finished.
        if stall.suspects.as_mut().is_some_and(Suspects::are_cleared)
            && is_old
            && self.cause() == Some(cause)
        {
            self.stall = None;
            match cause {
                Cause::Lock => release(self.region),
                Cause::Reservation(queue, position) => queue.void(position),
            }
        }
    }

    fn cause(&self) -> Option<Cause> {
        let queues = [self.region.command_queue(), self.region.return_queue()]
            .into_iter()
            .flatten();
        let mut reservations =
            queues.filter_map(|queue| Some(Cause::Reservation(queue, queue.awaited()?)));
        self.region
            .lock()
            .stands()
            .then_some(Cause::Lock)
            .or_else(|| reservations.next())
    }
}

/// Unlocks a file whose lock was held by a process that has died.
fn release(region: Region) {
    const COMMAND_SIZE: usize = 256;
    let _held = region.lock().inherit();
    if region.layout.protocol != Protocol::V4 {
        return;
    }
    // It may have queued half of a command that takes two entries, and may not have paid.
    let ring = region.command_ring();
    let size = |position| {
        1 + usize::from(
            Command::new(ring.entry(position, COMMAND_SIZE), region.layout).has_second_entry(),
        )
    };
    let mut end = ring.read();
    while end < ring.written() && end + size(end) <= ring.written() {
        end += size(end);
    }
    ring.truncate(end);
    region.start.set(
        COMMAND_CREDIT,
        region.start.get::<usize>(COMMAND_CREDIT).saturating_sub(2),
    );
    region.signal();
}

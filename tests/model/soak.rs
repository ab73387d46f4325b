//! Long runs leave the heap, resident memory, mappings, descriptors and shared-memory files flat.

use crate::{alone, setting};
use libfabric::*;
use std::{fs, process, time::Instant};
use support::*;

const WINDOW: u64 = 16;
const CAPS: Caps = Caps::MSG.union(Caps::TAGGED).union(Caps::RMA);

/// What the process holds.
#[derive(Debug, Clone, Copy, Default)]
struct Usage {
    heap: i64,
    resident: i64,
    mappings: i64,
    descriptors: i64,
    files: i64,
}

impl Usage {
    fn now() -> Self {
        let read = |path| fs::read_to_string(path).unwrap();
        let own = format!("{}:", process::id());
        let files = fs::read_dir("/dev/shm").unwrap().flatten();
        let status = read("/proc/self/status");
        // A ring in shared memory becomes resident as it is first gone round, so only private
        // memory is counted.
        let resident = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB"));
        // SAFETY: no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            heap: (heap.uordblks + heap.hblkhd) as i64,
            resident: resident.unwrap().parse::<i64>().unwrap() << 10,
            mappings: read("/proc/self/maps").lines().count() as i64,
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count() as i64,
            files: files
                .filter(|file| file.file_name().to_string_lossy().starts_with(&own))
                .count() as i64,
        }
    }

    fn growth(self) -> Self {
        let now = Self::now();
        Self {
            heap: now.heap - self.heap,
            resident: now.resident - self.resident,
            mappings: now.mappings - self.mappings,
            descriptors: now.descriptors - self.descriptors,
            files: now.files - self.files,
        }
    }

    /// The allowances do not depend on the length of the run.
    fn is_flat(self) -> bool {
        self.heap < 256 << 10
            && self.resident < 16 << 20
            && self.mappings < 16
            && self.descriptors <= 0
            && self.files <= 0
    }
}

/// Runs `round` so many times, after a tenth as many in which pools and caches fill. Each opens
/// `endpoints`.
fn assert_flat(
    info: &Info,
    what: &str,
    rounds: u64,
    endpoints: u64,
    mut round: impl FnMut() -> Result<()>,
) -> Result<()> {
    (0..rounds / 10 + 2).try_for_each(|_| round())?;
    let before = Usage::now();
    let start = Instant::now();
    (0..rounds).try_for_each(|_| round())?;
    let growth = before.growth();
    println!(
        "{}: {what} in {:.1?} grew {growth:?}",
        info.provider(),
        start.elapsed()
    );
    // shm, also inside efa, keeps the name of each endpoint until the process ends; see
    // docs/providers.md.
    let names = if matches!(info.provider(), "shm" | "efa") {
        288 * endpoints * rounds
    } else {
        0
    };
    assert!(
        Usage {
            heap: growth.heap - names as i64,
            ..growth
        }
        .is_flat()
    );
    Ok(())
}

fn exchange(from: &Endpoint, peer: Peer, to: &Endpoint) -> Result<()> {
    let incoming = to.recv(vec![0u8; 8]).post()?;
    from.send(peer, b"cycle").post()?.wait_timeout(LONG)?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"cycle");
    Ok(())
}

/// A round is a window of each of four kinds: receives, sends that are dropped, receives that are
/// dropped, and accesses to a region. It also makes a registration and an event.
fn operations(info: &Info) -> TestResult {
    let count = setting("SOAK_OPERATIONS", 5000);
    let Pair { a, b, to_b, .. } = Pair::open(info)?;
    // A thread opens one descriptor the first time that it sleeps.
    a.receive_queue().wait_event(SHORT).unwrap_err();
    let memory = Memory::from_vec(pattern(4096, 1));
    let region = MemoryRegion::new(&b, &memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let mut receives = OpSet::new();
    let mut accesses = OpSet::new();
    let remote = region.remote();
    let short = pattern(40, 1);
    let long = pattern(5000, 1);
    assert_flat(
        info,
        &format!("{count} operations"),
        count.div_ceil(4 * WINDOW),
        0,
        || {
            for tag in 0..WINDOW {
                let sent = if tag == 0 { &long } else { &short };
                receives.insert(sent, b.recv(vec![0u8; sent.len()]).tag(tag).post()?);
                drop(a.send(to_b, sent.clone()).tag(tag).post()?);
                drop(b.recv(vec![0u8; 8]).tag(WINDOW).post()?);
                let access = match tag {
                    0 => a.write(to_b, short.clone(), &remote).data(1).post(),
                    _ if tag % 2 == 0 => a.write(to_b, short.clone(), &remote).post(),
                    _ => a.read(to_b, vec![0; short.len()], &remote).post(),
                };
                accesses.insert((), access?);
            }
            while let Some((sent, received)) = receives.wait_next() {
                assert!(received?.message() == sent);
            }
            while let Some(((), buffer)) = accesses.wait_next() {
                assert!(buffer? == short);
            }
            drop(MemoryRegion::new(&b, &memory, Access::REMOTE_READ)?);
            b.receive_queue().wait_immediates(1, 1, LONG)?;
            a.flush(LONG)
        },
    )?;
    Ok(())
}

/// Two endpoints are opened, talk and are closed, in a domain that stays.
fn pairs(info: &Info) -> TestResult {
    let count = setting("SOAK_CYCLES", 10);
    let domain = Domain::open(info)?;
    assert_flat(
        info,
        &format!("{count} endpoints in pairs"),
        count.div_ceil(2),
        2,
        || {
            let Pair { a, b, to_b, .. } =
                Pair::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)?;
            exchange(&a, to_b, &b)
        },
    )?;
    Ok(())
}

/// Everything is opened and closed, from the fabric down.
fn domains(info: &Info) -> TestResult {
    let count = setting("SOAK_CYCLES", 10) / 10;
    assert_flat(info, &format!("{count} domains"), count, 2, || {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        exchange(&a, to_b, &b)
    })?;
    Ok(())
}

/// What is not flat: a shm endpoint stays for as long as a neighbour that knows it, and no longer.
fn visitors(info: &Info) -> TestResult {
    const VISITORS: i64 = 8;
    let domain = Domain::open(info)?;
    let before = Usage::now();
    let host = Endpoint::open(&domain)?;
    for _ in 0..VISITORS {
        let Pair { a, to_b, .. } = Pair::of(Endpoint::open(&domain)?, host.clone())?;
        exchange(&a, to_b, &host)?;
    }
    let growth = before.growth();
    println!(
        "{}: a host and {VISITORS} visitors that have gone hold {growth:?}",
        info.provider()
    );
    assert_eq!(growth.files, 1 + VISITORS);
    drop(host);
    assert!(before.growth().is_flat(), "{:?}", before.growth());
    Ok(())
}

#[test]
fn long_runs_leave_nothing_behind() {
    alone(|| {
        // Left to choose, the allocator keeps the pages of a provider's large pools after they are
        // freed.
        // SAFETY: no preconditions.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20) };
        each(CAPS, |info| {
            operations(info)
                .and_then(|()| pairs(info))
                .and_then(|()| domains(info))
        });
        visitors(&info("shm", CAPS))
    });
}

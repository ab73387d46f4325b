//! In the steady state, an operation allocates nothing.

use crate::fixtures::*;
use libfabric::*;
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::Instant,
};
use support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Tables grow at moments that depend on timing, and then stay: so some run of rounds must allocate
/// nothing. Only on a machine so busy that patrols fall into every run may a round allocate, once
/// for each of them.
#[track_caller]
fn assert_settles(rounds: usize, mut round: impl FnMut() -> Result<()>) {
    const BETWEEN_PATROLS_MS: u128 = 200;
    let mut allocates = || {
        let before = ALLOCATIONS.get();
        round().unwrap();
        ALLOCATIONS.get() > before
    };
    let mut run = || {
        let start = Instant::now();
        let count = (0..rounds).filter(|_| allocates()).count() as u128;
        count.saturating_sub(start.elapsed().as_millis() / BETWEEN_PATROLS_MS)
    };
    let counts: Vec<_> = (0..8)
        .map(|_| run())
        .take_while(|&count| count > 0)
        .collect();
    assert!(
        counts.len() < 8,
        "of each {rounds} rounds, so many allocated: {counts:?}"
    );
}

#[test]
fn the_allocator_counts() {
    let before = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(1)));
    assert_eq!(ALLOCATIONS.get(), before + 1);
}

in_both_modes! {
    #[caps(Caps::TAGGED)]
    fn posting_and_waiting_allocate_nothing<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        for len in [8, 8192] {
            let (mut sent, mut filled) = (vec![1u8; len], vec![0u8; len]);
            assert_settles(8, || {
                let incoming = b.recv(std::mem::take(&mut filled)).tag(1).post()?;
                sent = a.send(to_b, std::mem::take(&mut sent)).tag(1).data(2).post()?.wait()?;
                a.send(to_b, &[3u8; 8]).tag(2).inject().wait()?;
                filled = incoming.wait_timeout(LONG)?.into_buffer();
                Ok(b.recv(&mut filled).tag(2).wait().map(drop)?)
            });
        }
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_set_allocates_nothing<M>(info: &Info) -> TestResult {
        const WINDOW: usize = 16;
        let Pair { a, b, to_b, .. } = acquainted::<M>(info)?;
        let (mut sends, mut receives, mut free) = (OpSet::new(), OpSet::new(), vec![vec![0u8; 8]; 2 * WINDOW]);
        assert_settles(4, || {
            for key in 0..WINDOW {
                receives.insert(key, b.recv(free.pop().unwrap()).post()?);
                let send = a.send(to_b, free.pop().unwrap());
                sends.insert(key, if key % 2 == 0 { send.more() } else { send }.post()?);
            }
            while let (Some((_, sent)), Some((_, received))) = (sends.wait_next(), receives.wait_next()) {
                free.extend([sent?, received?.into_buffer()]);
            }
            Ok(())
        });
        Ok(())
    }
}

#[test]
fn a_wait_that_sleeps_allocates_nothing() {
    each(Caps::MSG, |info| {
        let pair = Pair::open(info)?;
        let incoming = pair.b.recv(vec![0u8]).post()?;
        assert_settles(2, || {
            assert!(!incoming.done_within(SHORT / 3));
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn an_outstanding_operation_costs_at_most_256_bytes() {
    const COUNT: usize = 2048;
    on(&["shm"], Caps::TAGGED, |info| {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        let mut buffers = vec![vec![0u8; 8]; COUNT];
        let mut set = OpSet::new();
        let before = BYTES.get();
        while let Some(buffer) = buffers.pop() {
            set.insert((), endpoint.recv(buffer).tag(1).post()?);
        }
        let each = BYTES.get().wrapping_sub(before) / COUNT;
        println!("{each} bytes each");
        assert!((1..=256).contains(&each), "{each} bytes each");
        Ok(())
    });
}

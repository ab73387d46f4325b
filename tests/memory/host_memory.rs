//! `Memory`, `Registered` and `Pool`, and when their pages go back.

use crate::*;
use ErrorKind::InvalidInput;
use std::{
    fs,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering},
};

#[test]
fn memory_is_copied_in_and_out_within_its_bounds() -> TestResult {
    for memory in [
        Memory::<u32>::zeroed(1000)?,
        Memory::zeroed_huge(1000)?,
        Memory::from(vec![0; 1000]),
    ] {
        assert_eq!(
            (memory.to_vec(..)?, memory.accelerator()),
            (vec![0; 1000], None)
        );
        memory.write(998, &[1, 2])?;
        memory.clone().as_atomic()?[999].fetch_add(5, Ordering::Relaxed);
        assert_fails(
            memory.write(999, &[9, 9]),
            InvalidInput,
            "999..1001 is not within the 1000 elements",
        );
        assert_fails(
            memory.read(usize::MAX, &mut [0; 2]),
            InvalidInput,
            "not within",
        );
        assert_fails(memory.to_vec(1001..), InvalidInput, "not within");
        assert_fails(memory.cast::<[u32; 3]>(), InvalidInput, "whole");
        let mut tail = [9; 3];
        memory.read(997, &mut tail)?;
        assert_eq!(
            (tail, memory.cast::<[u32; 2]>()?.to_vec(499..)?),
            ([0, 1, 7], vec![[1, 7]])
        );
    }
    assert!(Memory::<u8>::zeroed(0)?.to_vec(..)?.is_empty());
    assert_fails(
        Memory::<u64>::zeroed(usize::MAX),
        InvalidInput,
        "do not fit",
    );
    assert_fails(
        Memory::<u8>::zeroed(1 << 60),
        ErrorKind::Exhausted,
        "cannot map",
    );
    Ok(())
}

#[test]
fn huge_memory_starts_on_a_huge_page() -> TestResult {
    for len in [1, 2 << 20, 5 << 20] {
        let _misaligning = Memory::<u8>::zeroed(1)?;
        let memory = Memory::<u8>::zeroed_huge(len)?;
        memory.write(len - 1, &[1])?;
        assert_eq!((memory.as_ptr().addr() % (2 << 20), memory.len()), (0, len));
    }
    Ok(())
}

#[test]
fn buffers_with_one_owner_keep_their_elements() {
    each(Caps::RMA, |info| {
        let endpoint = Endpoint::open(&Domain::open(info)?)?;
        let mut registered = Registered::new(&endpoint, vec![1_u16, 2, 3].into_boxed_slice())?;
        registered.set_len(1)?;
        assert_fails(registered.set_len(4), InvalidInput, "holds 3 elements");
        assert_eq!(registered[..], [1]);
        assert_eq!(*registered.into_inner(), [1, 2, 3]);

        let pool = Pool::<u16>::new(&endpoint, 3, 33)?;
        assert_fails(
            Pool::<u16>::new(&endpoint, usize::MAX, 33),
            InvalidInput,
            "do not fit",
        );
        let mut taken: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        for (buffer, value) in taken.iter_mut().zip(1..) {
            buffer.fill(value);
        }
        drop((pool, endpoint));
        assert_eq!(
            taken
                .iter()
                .map(|buffer| buffer.to_vec())
                .collect::<Vec<_>>(),
            [[1; 33], [2; 33], [3; 33]]
        );
        Ok(())
    });
}

#[test]
fn a_foreign_owner_lives_until_the_endpoints_that_could_reach_it_have_closed() {
    on(&providers(), Caps::RMA, |info| {
        let domain = Domain::open(info)?;
        let alive = Arc::new(());
        let register = |on: &Endpoint, access| {
            let mut elements = vec![0_u8; 64];
            let start = NonNull::new(elements.as_mut_ptr()).expect("a `Vec` is never null");
            // SAFETY: the owner holds the elements, and nothing else uses them.
            MemoryRegion::new(
                on,
                &unsafe { Memory::from_raw_parts(start, 64, (elements, alive.clone())) },
                access,
            )
        };
        let first = Endpoint::open(&domain)?;
        let second = Endpoint::open(&domain)?;
        drop(register(&first, Access::empty())?);
        assert_eq!(Arc::strong_count(&alive), 1, "no peer could reach it");
        drop(register(&first, BOTH)?);
        let _later = Endpoint::open(&domain)?;
        drop(first);
        assert_eq!(Arc::strong_count(&alive), 2, "a peer could still reach it");
        drop(second);
        assert_eq!(Arc::strong_count(&alive), 1);
        Ok(())
    });
}

/// Resident memory and page tables in KiB, and the number of mappings.
fn footprint() -> [usize; 3] {
    let status = fs::read_to_string("/proc/self/status").expect("Linux has it");
    let field = |name| {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        line.map_or(0, |line| {
            line.trim_end_matches("kB")
                .trim()
                .parse()
                .expect("it is a number")
        })
    };
    [
        field("VmRSS:"),
        field("VmPTE:"),
        fs::read_to_string("/proc/self/maps")
            .expect("Linux has it")
            .lines()
            .count(),
    ]
}

#[test]
fn a_hundred_thousand_dropped_regions_cost_nothing() {
    // A sanitizer would otherwise keep what has been freed.
    let options = format!(
        "{}:quarantine_size_mb=0",
        std::env::var("ASAN_OPTIONS").unwrap_or_default()
    );
    isolated_under(&[], &[("ASAN_OPTIONS", &options)], || {
        let pair = Pair::open(&info("tcp", Caps::RMA))?;
        let churn = |count, len| -> Result<_> {
            for _ in 0..count {
                MemoryRegion::new(&pair.b, &Memory::<u8>::zeroed(len)?, BOTH)?
                    .memory()
                    .write(0, &[1])?;
            }
            Ok(footprint())
        };
        transfers::sizes(&pair, &[8])?;
        let before = churn(1000, 4096)?;
        for (count, len) in [(100_000, 4096), (10_000, 1 << 20)] {
            let after = churn(count, len)?;
            println!(
                "resident KiB, page table KiB, mappings: {before:?}, then {after:?} after {count} of {len} bytes"
            );
            assert!(
                after[0] < before[0] + 4096
                    && after[1] < before[1] + 4096
                    && after[2] < before[2] + 100
            );
        }
        transfers::sizes(&pair, &[8])
    });
}

#[test]
fn one_memory_lends_atomics_of_one_size() -> TestResult {
    let words = Memory::<u64>::zeroed(4)?;
    assert_eq!(
        words.as_atomic()?.len(),
        words.cast::<i64>()?.as_atomic()?.len()
    );
    assert_fails(
        words.cast::<u32>()?.as_atomic(),
        ErrorKind::InvalidInput,
        "atomics of 8 bytes",
    );
    Ok(())
}

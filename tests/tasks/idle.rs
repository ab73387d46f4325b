//! What it costs to wait.

use crate::executor::*;
use libfabric::*;
use std::time::{Duration, Instant};
use support::*;

const WAITING: u64 = 1000;
/// A virtual machine charges a thread for the odd millisecond in which its host ran something else.
const WINDOW: Duration = Duration::from_secs(2);

/// Of all this process's threads. Reading it from `/proc` would itself take a good part of what is
/// allowed.
fn processor_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    assert_eq!(
        // SAFETY: the result has room.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) },
        0
    );
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The percentage of a core that is used while the receives wait; they all complete afterwards.
async fn load(
    Pair { a, b, to_b, .. }: &Pair,
    spawner: &Spawner,
) -> std::result::Result<f64, Error> {
    a.send(*to_b, b"connect").tag(WAITING).await?;
    b.recv(vec![0u8; 8]).tag(WAITING).await?;
    let polls = Polls::default();
    let mut tasks = Vec::new();
    for tag in 0..WAITING {
        tasks.push(spawner.spawn(polls.of(b.recv(vec![0u8; 8]).tag(tag).post()?)));
    }
    polls.settled(WAITING as usize).await;
    // Naps take a while to reach their full length.
    pause(2 * SHORT).await;
    let start = Instant::now();
    let before = processor_time();
    assert!(
        before > Duration::ZERO,
        "the kernel should report processor time"
    );
    pause(WINDOW).await;
    let load = 100.0 * (processor_time() - before).div_duration_f64(start.elapsed());
    for tag in 0..WAITING {
        drop(a.send(*to_b, b"at last").tag(tag).post()?);
    }
    for task in tasks {
        assert_eq!(task.await?.message(), b"at last");
    }
    Ok(load)
}

#[test]
fn a_thousand_waiting_receives_cost_almost_nothing() {
    isolated(|| {
        for (provider, most) in [("tcp", 1.0), ("shm", 5.0)] {
            for executor in [Executor::TokioThreads, Executor::Smol] {
                let pair = Pair::open(&info(provider, Caps::TAGGED))?;
                executor.run(&pair.domain, async |spawner| {
                    let load = in_time(load(&pair, spawner)).await?;
                    println!("{provider}: {load:.2}% of a core");
                    assert!(
                        load < most,
                        "{provider} on {executor:?} took {load:.2}% of a core"
                    );
                    Ok(())
                })?;
            }
        }
        Ok(())
    });
}

/// Unlike processor time, this count can only fall on a slower or busier machine.
#[test]
fn naps_grow_long_where_there_is_no_descriptor() -> TestResult {
    let pair = Pair::open(&info("shm", Caps::TAGGED))?;
    let turns = Polls::default();
    let _driving = smol::spawn(turns.of(pair.domain.drive()));
    smol::block_on(in_time(async {
        while turns.count() == 0 {
            pause(SHORT).await;
        }
        pause(Duration::from_millis(300)).await;
        let start = Instant::now();
        let before = turns.count();
        pause(Duration::from_millis(300)).await;
        let count = turns.count() - before;
        let time = start.elapsed();
        assert!(
            count as u128 <= time.as_millis() / 16 + 2,
            "{count} turns in {time:?}"
        );
    }));
    Ok(())
}

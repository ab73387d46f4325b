//! What it costs to wait.

use crate::executor::*;
use libfabric::*;
use std::{
    fs,
    time::{Duration, Instant},
};
use support::*;

const WAITING: u64 = 1000;
const WINDOW: Duration = Duration::from_millis(500);

/// Of all this process's threads. None ends during a measurement.
fn processor_time() -> Duration {
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(of_thread).sum())
}

/// The percentage of a core that is used while the receives wait; they all complete afterwards.
async fn load(Pair { a, b, to_b, .. }: &Pair, spawner: &Spawner) -> std::result::Result<f64, Error> {
    a.send(*to_b, b"connect").tag(WAITING).await?;
    b.recv(vec![0u8; 8]).tag(WAITING).await?;
    let (polls, mut tasks) = (Polls::default(), Vec::new());
    for tag in 0..WAITING {
        tasks.push(spawner.spawn(polls.of(b.recv(vec![0u8; 8]).tag(tag).post()?)));
    }
    polls.settled(WAITING as usize).await;
    // Naps take a while to reach their full length.
    pause(WINDOW / 10).await;
    let (start, before) = (Instant::now(), processor_time());
    assert!(before > Duration::ZERO, "the kernel should report processor time");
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
                    assert!(load < most);
                    Ok(())
                })?;
            }
        }
        Ok(())
    });
}

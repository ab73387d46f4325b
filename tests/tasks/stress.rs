//! No wake-up is lost among many tasks. `STRESS_MESSAGES` sets the length of each run.

use crate::executor::*;
use libfabric::*;
use support::*;

const TASKS: u64 = 1000;

/// One side of a conversation in which each message answers the one before, so a lost wake-up ends
/// it.
async fn converse(
    endpoint: Endpoint,
    peer: Peer,
    tag: u64,
    begins: bool,
    rounds: u64,
) -> Result<()> {
    let mut buffer = vec![0u64; 2];
    for round in 0..rounds {
        let incoming = endpoint.recv(buffer).tag(tag).post()?;
        if begins {
            endpoint.send(peer, vec![tag, round]).tag(tag).await?;
        }
        let received = incoming.await?;
        assert_eq!(received.message(), [tag, round]);
        buffer = received.into_buffer();
        if !begins {
            buffer = endpoint.send(peer, buffer).tag(tag).await?;
        }
    }
    Ok(())
}

#[test]
fn a_thousand_tasks_share_two_endpoints() {
    let messages: u64 = std::env::var("STRESS_MESSAGES").map_or(3000, |text| {
        text.parse().expect("STRESS_MESSAGES should be a number")
    });
    let rounds = messages.div_ceil(TASKS);
    each(Caps::TAGGED, |info| {
        DRIVEN.iter().try_for_each(|executor| {
            let Pair {
                domain,
                a,
                b,
                to_a,
                to_b,
            } = Pair::open(info)?;
            let polls = Polls::default();
            executor.run(&domain, async |spawner| {
                let start = |tag| {
                    [(&a, to_b, true), (&b, to_a, false)].map(|(endpoint, peer, begins)| {
                        spawner.spawn(polls.of(converse(
                            endpoint.clone(),
                            peer,
                            tag,
                            begins,
                            rounds,
                        )))
                    })
                };
                for task in Vec::from_iter((0..TASKS / 2).flat_map(start)) {
                    smol::future::or(stall(&polls), task).await?;
                }
                println!("{} messages, {} polls", rounds * TASKS, polls.count());
                Ok(())
            })
        })
    });
}

/// Panics once no task has been polled for a long time.
async fn stall<T>(polls: &Polls) -> T {
    loop {
        let before = polls.count();
        pause(LONG).await;
        assert!(polls.count() > before, "a wake-up was lost");
    }
}

//! Rails that survive, with nothing broken. `networks` breaks them.

use efa::{RailRegion, Rails};
use libfabric::{ErrorKind::*, *};
use libfabric_protocols::Failover;
use std::time::Instant;
use support::*;

const CAPS: Caps = Caps::MSG.union(Caps::RMA);

fn open(info: &Info, rails: usize) -> Result<Failover> {
    Failover::new(Rails::open(&vec![info.clone(); rails])?)
}

#[test]
fn groups_of_any_width_count_each_transfer_once() {
    const LEN: usize = 3 << 20;
    each(CAPS, |info| {
        for (ours, theirs) in [(1, 2), (2, 1)] {
            let (mut a, mut b) = (open(info, ours)?, open(info, theirs)?);
            let to_b = a.insert(&b.rails().address()?)?;
            let source = RailRegion::new(
                a.rails(),
                &Memory::from_vec(pattern(LEN, 1)),
                Access::empty(),
            )?;
            let target =
                RailRegion::new(b.rails(), &Memory::zeroed(LEN + 20)?, Access::REMOTE_WRITE)?;
            let (remote, tail) = (target.remote(), target.remote().slice(LEN..)?);
            assert_fails(
                a.write(to_b, &source, .., &tail, 1),
                InvalidInput,
                "do not fit",
            );
            assert_fails(
                a.write_pages(to_b, &source, &tail, 10, [(0, 2)], 1),
                InvalidInput,
                "(0, 2)",
            );
            let transfers = [
                a.write(to_b, &source, .., &remote, 1)?,
                a.write_pages(to_b, &source, &tail, 10, [(0, 1), (5, 0)], 2)?,
                a.write(to_b, &source, ..0, &remote, 2)?,
            ];
            std::thread::scope(|threads| {
                let sender = threads.spawn(|| {
                    transfers
                        .into_iter()
                        .try_for_each(|transfer| a.wait(transfer))
                });
                [2, 1, 2]
                    .into_iter()
                    .try_for_each(|id| b.wait_landed(id, LONG))?;
                let start = Instant::now();
                while !sender.is_finished() && start.elapsed() < LONG {
                    assert_fails(b.wait_landed(2, SHORT), TimedOut, "id 2");
                }
                sender.join().unwrap()
            })?;
            assert_fails(b.wait_landed(1, SHORT), TimedOut, "id 1");
            let bytes = pattern(LEN, 1);
            assert!(target.memory().to_vec(..)? == [&bytes, &bytes[50..60], &bytes[..10]].concat());
        }
        Ok(())
    });
}

#[test]
fn a_peer_that_is_silent_or_of_another_version_fails_the_transfer() {
    each(CAPS, |info| {
        let (mut a, b) = (open(info, 1)?, Rails::open(std::slice::from_ref(info))?);
        let region = RailRegion::new(a.rails(), &Memory::<u8>::zeroed(8)?, Access::REMOTE_WRITE)?;
        let to_b = a.insert(&b.address()?)?;
        a.set_timeouts(SHORT, 4 * SHORT);
        let transfer = a.write(to_b, &region, .., &region.remote(), 0)?;
        assert_fails(
            a.wait(transfer),
            Unreachable,
            "no rail has carried anything",
        );

        a.set_timeouts(LONG, LONG);
        let transfer = a.write(to_b, &region, .., &region.remote(), 0)?;
        let control = b.rails()[0].control();
        let _polling = control.domain().progress_thread()?;
        let to_a = control.insert(&a.rails().rails()[0].control().address()?)?;
        let _answer = control
            .send(to_a, [&b"FF\x02\x03"[..], &[0; 36]].concat())
            .post()?;
        assert_fails(
            a.wait(transfer),
            Unsupported,
            "version 2 of the failover protocol",
        );
        Ok(())
    });
}

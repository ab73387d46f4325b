//! Targets that post nothing.

use crate::*;

#[test]
fn a_target_is_served_by_polling_or_by_a_thread_until_its_guard_drops() {
    on(&providers(), Caps::RMA, |info| {
        // A wait moves only its own domain.
        let here = Domain::open(info)?;
        let there = Domain::open(info)?;
        let Pair { a, b, to_b, .. } = Pair::of(Endpoint::open(&here)?, Endpoint::open(&there)?)?;
        let region = exposed(&b, vec![0_u8; 1 << 20])?;
        let write = |seed| {
            a.write(to_b, pattern(1 << 20, seed), &region.remote())
                .delivered()
                .post()
        };

        let thread = there.progress_thread()?;
        write(1)?.wait_timeout(LONG)?;
        assert!(
            a.read(to_b, vec![0; 1 << 20], &region.remote())
                .post()?
                .wait_timeout(LONG)?
                == pattern(1 << 20, 1)
        );
        drop(thread);

        let unserved = write(2)?;
        let moves_by_itself = ["sockets", "efa", "verbs;ofi_rxm"].contains(&info.provider());
        assert!(
            moves_by_itself || !unserved.done_within(SHORT),
            "the thread is still running"
        );
        poll_until(&there, || Ok(unserved.is_done()))?;
        assert!(region.memory().to_vec(..)? == unserved.wait()?);
        Ok(())
    });
}

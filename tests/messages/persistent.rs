//! Operations that are started again and again.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

in_both_modes! {
    #[caps(Caps::MSG | Caps::TAGGED)]
    fn each_start_takes_the_buffer_as_it_is_then<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
                let can_ignore = info.provider() != "shm" || version() >= Version::new(1, 22);
        let (wanted, ignored) = if can_ignore { (8, 1) } else { (9, 0) };
        for tag in [None, Some(9)] {
            let (send, receive) = (a.send(to_b, Vec::<u8>::new()).data(5), b.recv(vec![0u8; 200_000]));
            let (mut send, mut receive) = match tag {
                Some(tag) => (send.tag(tag).persistent()?, receive.tag(wanted).ignore(ignored).persistent()?),
                None => (send.persistent()?, receive.persistent()?),
            };
            assert_eq!(receive.wait()?.byte_len(), 0);
            for (seed, len) in (0..).zip([8, 8, 0, 5000, 200_000, 8, 8]) {
                receive.start()?;
                assert_fails(receive.start(), InvalidInput, "still under way");
                assert!(receive.try_wait()?.is_none());
                *send.wait_timeout(LONG)? = pattern(len, seed);
                send.start()?;
                let received = receive.wait_timeout(LONG)?;
                assert!(received.message() == pattern(len, seed), "{len} bytes");
                assert_eq!((received.tag(), received.data()), (tag.unwrap_or(0), Some(5)));
            }
            send.wait_timeout(LONG)?;
        }
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn it_goes_on_after_a_deadline_and_a_failure<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let mut send = a.send(to_b, vec![1u8; 8]).persistent()?;
        let mut receive = b.recv(vec![0u8; 8]).persistent()?;
        for len in [8, 9, 8, 8] {
            receive.start()?;
            assert_fails(receive.wait_timeout(SHORT), TimedOut, "");
            receive.start()?;
            send.wait_timeout(LONG)?.resize(len, 1);
            send.start()?;
            match smol::block_on(receive.done()) {
                Ok(received) => assert_eq!((len, received.message()), (8, &[1; 8][..])),
                Err(error) => assert_eq!((len, error.kind()), (9, Truncated)),
            }
        }
        // Dropping it cancels it.
        receive.start()?;
        drop(receive);
        assert_delivers(&a, to_b, &b);
        Ok(())
    }

    #[caps(Caps::RMA)]
    fn a_write_is_checked_against_its_region_at_each_start<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let region = MemoryRegion::new(&b, &Memory::<u64>::zeroed(2)?, Access::REMOTE_WRITE)?;
        let first = region.remote().slice(..1)?;
        let mut write = a.write(to_b, vec![0], &first).data(3).persistent()?;
        for value in 1..4 {
            write.wait_timeout(LONG)?[0] = value;
            write.start()?;
            b.receive_queue().wait_immediates(3, 1, LONG)?;
            assert_eq!(region.memory().to_vec(..)?, [value, 0]);
        }
        let mut write = a.write(to_b, vec![7], &first).persistent()?;
        write.wait()?.push(7);
        assert_fails(write.start(), InvalidInput, "the remote region only 8");
        write.wait()?.pop();
        a.address_vector().remove(to_b)?;
        assert_fails(write.start(), InvalidInput, "has been removed");
        let pages = a.write_pages(to_b, vec![7], &first, 1, [(0, 0)]).persistent();
        assert_eq!(pages.unwrap_err().into_buffer(), Some(vec![7]));
        Ok(())
    }
}

//! `OpSet`.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

in_both_modes! {
    #[caps(Caps::TAGGED)]
    fn results_come_as_operations_end<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let mut set: OpSet<_, _, M> = (0..6).map(|tag| (tag, b.recv(vec![0_u64]).tag(tag).post().unwrap())).collect();
        assert!(set.try_next().is_none());
        assert_fails(set.wait_next_timeout(SHORT / 10), ErrorKind::TimedOut, "operations ended");
        for tag in [4, 0, 2] {
            a.send(to_b, &[tag]).tag(tag).wait()?;
            let (key, result) = set.wait_next_timeout(LONG)?.expect("a message came");
            assert_eq!((key, result?.message()), (tag, &[tag][..]));
        }
        set.cancel(|&tag| tag == 3);
        let (key, result) = set.wait_next().expect("one is cancelled");
        assert_eq!((key, returned(result, Cancelled, ""), set.len()), (3, vec![0], 2));
        drop(b);
        for _ in 0..2 {
            returned(set.wait_next().expect("two are left").1, Closed, "");
        }
        assert!(set.is_empty() && set.wait_next().is_none());
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn dropping_a_set_cancels_its_receives<M>(info: &Info) -> TestResult {
        let (Pair { domain, a, b, to_b, .. }, drops) = (Pair::open_as::<M>(info)?, Drops::default());
        let mut set = OpSet::new();
        set.extend((0..40).map(|_| ((), b.recv(drops.watch(vec![0; 8])).post().unwrap())));
        drop(set);
        poll_until(&domain, || drops.count() == 40);
        assert_delivers(&a, to_b, &b);
        Ok(())
    }
}

#[test]
fn one_set_spans_providers_and_takes_what_is_already_over() -> TestResult {
    let pairs: Vec<_> = reliable()
        .iter()
        .map(|name| Pair::open(&info(name, Caps::MSG)).unwrap())
        .collect();
    let mut sends = OpSet::new();
    let mut receives = OpSet::new();
    for (key, Pair { a, b, to_b, .. }) in pairs.iter().enumerate() {
        receives.extend([
            (key, b.recv(vec![0_usize]).post()?),
            (key, b.recv(vec![0_usize]).post()?),
        ]);
        let over = a.send(*to_b, vec![key]).post()?;
        assert!(over.done_within(LONG));
        sends.extend([(key, over), (key, a.send(*to_b, vec![key]).post()?)]);
    }
    for _ in 0..2 * pairs.len() {
        let (key, result) = receives
            .wait_next_timeout(LONG)?
            .expect("each message comes");
        assert_eq!(result?.message(), [key]);
        let (key, result) = sends.wait_next_timeout(LONG)?.expect("each send ends");
        assert_eq!(result?, [key]);
    }
    assert!(sends.is_empty() && receives.is_empty());
    Ok(())
}

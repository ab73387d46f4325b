//! A scope ends only when the provider is done with what it borrowed.

use crate::fixtures::*;
use libfabric::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use support::*;

in_both_modes! {
    #[caps(Caps::MSG)]
    fn sends_are_awaited_and_open_receives_cancelled<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let (mut message, mut unused) = (pattern(1 << 20, 1), [0u8; 16]);
        let incoming = b.recv(vec![0u8; 1 << 20]).post()?;
        let escaped = scope(|s| {
            drop(a.send(to_b, &message).post_in(s)?);
            b.recv(&mut unused).post_in(s)
        })?;
        message.fill(0);
        assert_fails(escaped.wait(), ErrorKind::Cancelled, "");
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(1 << 20, 1));
        assert_delivers(&a, to_b, &b);
        assert_eq!(unused, [0; 16]);
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn unwinding_takes_back_what_was_lent<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let (mut kept, mut dropped) = ([0u8; 16], [0u8; 16]);
        let mut outside = Vec::new();
        let (lent, holder) = (&mut kept, &mut outside);
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            scope(|s| {
                holder.push(b.recv(lent).post_in(s).unwrap());
                let _op = b.recv(&mut dropped).post_in(s).unwrap();
                let _panics = b.recv(Hooked::new(vec![0; 16], || unwind())).post_in(s).unwrap();
                unwind()
            })
        }));
        assert!(unwound.is_err());
        assert_delivers(&a, to_b, &b);
        drop(outside);
        assert_eq!([kept, dropped], [[0; 16]; 2]);
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_buffer_dropped_by_its_scope_may_use_the_endpoint<M>(info: &Info) -> TestResult {
        let (Pair { a, b, to_b, .. }, drops) = (Pair::open_as::<M>(info)?, Drops::default());
        let (sender, incoming) = (a.clone(), b.recv(vec![0u8; 16]).post()?);
        let reenter = move || scope(|inner| drop(sender.send(to_b, b"from drop").post_in(inner).unwrap()));
        scope(|s| {
            drop(a.recv(Hooked::new(vec![0; 8], reenter)).post_in(s).unwrap());
            // Enough for the scope to sweep its list meanwhile.
            (0..200).for_each(|_| drop(a.recv(drops.watch(vec![0; 8])).post_in(s).unwrap()));
        });
        assert_eq!(drops.count(), 200);
        assert_eq!(incoming.wait_timeout(LONG)?.message(), b"from drop");
        Ok(())
    }
}

#[test]
fn forgetting_an_operation_does_not_get_it_past_its_scope() {
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let mut message = pattern(1 << 20, 1);
        let mut unused = [0u8; 16];
        let incoming = b.recv(vec![0u8; 1 << 20]).post()?;
        scope(|s| {
            std::mem::forget((
                a.send(to_b, &message).post_in(s).unwrap(),
                b.recv(&mut unused).post_in(s).unwrap(),
            ))
        });
        message.fill(0);
        assert!(incoming.wait_timeout(LONG)?.message() == pattern(1 << 20, 1));
        assert_delivers(&a, to_b, &b);
        assert_eq!(unused, [0; 16]);
        Ok(())
    });
}

#[test]
fn a_receive_that_the_provider_cannot_cancel_ends_with_its_scope() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&udp()?)?;
    let mut lent = [0u8; 16];
    scope(|s| b.recv(&mut lent).post_in(s).map(drop))?;
    assert_delivers(&a, to_b, &b);
    assert_eq!(lent, [0; 16]);
    Ok(())
}

#[test]
fn the_end_of_a_scope_moves_all_its_domains() {
    on(&polled(), Caps::MSG, |info| {
        let a = Endpoint::open(&Domain::open_as::<Local>(info)?)?;
        let b = Endpoint::open(&Domain::open(info)?)?;
        let to_b = a.insert(&b.address()?)?;
        let message = pattern(1 << 20, 1);
        let mut buffer = vec![0u8; 1 << 20];
        let posted = scope(|s| {
            Ok::<_, Error>((
                b.recv(&mut buffer).post_in(s)?,
                a.send(to_b, &message).post_in(s)?,
            ))
        });
        // The receive is cancelled unless the message has matched it, which no provider promises by
        // then.
        posted?.1.wait()?;
        Ok(())
    });
}
